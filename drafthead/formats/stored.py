"""Tell a head from a draft model, in a folder or on the Hub."""

from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.head import CONFIG, HEAD_FORMAT
from drafthead.formats.importers import has_tensors_of_a_head, names_a_head
from drafthead.formats.stored_head import StoredHead
from drafthead.formats.weights import WeightFiles
from drafthead.model import hub
from drafthead.runtime.files import check_format, read_json

Stored = StoredHead | StoredDraftModel


def open_stored(name: str) -> Stored:
    """`name` is a folder, a run's folder, or a Hub id with an optional `@revision`."""
    folder, revision = hub.locate(name, "drafter")
    if not (folder / CONFIG).exists() and (folder / "head" / CONFIG).exists():
        folder /= "head"
        name = str(folder)

    def fetch(patterns: tuple[str, ...]) -> None:
        if revision:
            hub.download_weights(name, "head", revision, patterns)

    config, weights = read_json(folder / CONFIG, "drafter's configuration"), WeightFiles(folder, fetch)
    about = config.get("drafthead")
    if isinstance(about, dict):
        check_format(about.get("format"), HEAD_FORMAT, folder / CONFIG)
        if about.get("type") == StoredDraftModel.kind:
            return StoredDraftModel(name, about)
    elif not names_a_head(config):
        # An EAGLE head's configuration is that of a Llama with one layer. Only its tensors give it away.
        is_suspect = config.get("num_hidden_layers") == 1 or not any(folder.glob("tokenizer*"))
        if not (is_suspect and has_tensors_of_a_head(weights.shapes)):
            return StoredDraftModel(name, {})
    return StoredHead(name, folder, config, weights)
