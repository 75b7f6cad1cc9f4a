"""Tell a head from a draft model, in a folder or on the Hub."""

from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.head import CONFIG, HEAD_FORMAT, StoredHead
from drafthead.model import hub
from drafthead.runtime.errors import require
from drafthead.runtime.files import check_format, read_json

# Keys that only heads' configurations have.
_SIGNS_OF_A_HEAD = {"draft_vocab_size", "medusa_num_heads", "dflash_config", "speculators_model_type", "markov_rank"}


def open_stored(name: str) -> StoredHead | StoredDraftModel:
    folder, revision = hub.locate(name, "drafter")
    if not (folder / CONFIG).exists() and (folder / "head" / CONFIG).exists():  # a run's folder
        folder /= "head"
        name = str(folder)
    config = read_json(folder / CONFIG, "drafter's configuration")
    about = config.get("drafthead")
    if not isinstance(about, dict):
        require(
            not _SIGNS_OF_A_HEAD & config.keys(),
            f"{name} is a head that drafthead did not write, and other layouts are not read. Train one for the target.",
        )
        return StoredDraftModel(name, {})
    check_format(about.get("format"), HEAD_FORMAT, folder / CONFIG)
    if about.get("type") == StoredDraftModel.kind:
        return StoredDraftModel(name, about)
    return StoredHead(name, folder, revision, config)
