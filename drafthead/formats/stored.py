"""Tell a head from a draft model, in a folder or on the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.head import CONFIG, HEAD_FORMAT, read_sharpness
from drafthead.formats.importers import Converted, convert_from, has_tensors_of_a_head, names_a_head
from drafthead.formats.weights import Tensors, WeightFiles, are_copies, embedding_of, output_rows_of
from drafthead.heads.base import STANDARD_MIDDLE_TAP, Head, HeadSettings, TapSettings
from drafthead.heads.eagle import EagleSettings
from drafthead.heads.families import family
from drafthead.heads.shape import HeadShape
from drafthead.model import hub
from drafthead.model.identity import TargetIdentity
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import check_format, read_json
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import warn


def check_fits(head: str, trained_on: TargetIdentity, model_info: ModelInfo) -> None:
    """Refuse a head that cannot read this target's hidden states or name its tokens."""
    fix = f"Use the target that it was trained on, {trained_on.name}, or train a new head for {model_info.name}."
    check_sizes(head, model_info, trained_on.hidden_size, trained_on.layers, trained_on.vocab_size, fix)
    require(
        trained_on.tokenizer == model_info.tokenizer_hash,
        f"The head {head} was trained with another tokenizer than that of {model_info.name}. {fix}",
    )


def check_sizes(
    head: str, model_info: ModelInfo, hidden: int, layers: int | None, tokens: int | None, fix: str
) -> None:
    """All that a head from elsewhere tells of its target. None is what it leaves unsaid."""
    for what, expected, found in (
        ("hidden size", hidden, model_info.config.hidden_size),
        ("layer count", layers, model_info.config.num_hidden_layers),
        ("vocabulary size", tokens, model_info.config.vocab_size),
    ):
        require(
            expected in (None, found),
            f"The head {head} needs a target with a {what} of {expected}, but {model_info.name} has {found}. {fix}",
        )


def warn_if_weights_differ(head: str, trained_on: TargetIdentity | None, model_info: ModelInfo) -> None:
    """Apart from `check_fits`, because this downloads the target's weights."""
    if trained_on and not trained_on.has_weights_of(model_info.identity):
        warn(
            f"The head {head} was trained on {trained_on.name}, and {model_info.name} has other weights. The output "
            "stays exact, but fewer drafts may be accepted: measure with `drafthead eval`."
        )


EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"
_BY_DRAFT_TOKEN = (OUTPUT, "markov_head.markov_w2.weight")


class StoredHead:
    """A head in a folder or on the Hub. One that drafthead wrote, in any layout, also knows its target."""

    def __init__(self, name: str, folder: Path, config: dict[str, Any], weights: WeightFiles) -> None:
        self.name, self.folder, self.config, self._weights = name, folder, config, weights
        with self._reading_config():
            self.metadata: dict[str, Any] = dict(config.get("drafthead") or {})
            self.target = TargetIdentity(**self.metadata["target"]) if self.metadata else None
            self.template_args = dict(self.metadata["template_args"]) if self.metadata else {}
            self._sharpness = read_sharpness(self.metadata, name)
            self.is_native = bool(self.metadata) and "layout" not in self.metadata
            self.is_imported = not self.metadata or bool(self.metadata.get("imported"))  # or trained from one that is
            self._read = weights.tensors
            self._restated = Converted(self.metadata["type"], config) if self.is_native else self._restate()
            self.head_type = self._restated.kind
            self._family = family(self.head_type)
            self._fixed = self._family.stored_settings(self._restated.config)
            self._family.Settings(type=self.head_type, **self._fixed)

    def _restate(self) -> Converted:
        if self.metadata and self._weights.paths[0].suffix == ".gguf":
            from drafthead.formats.gguf_head import GgufHead  # only then is the gguf package needed

            file = GgufHead(self._weights.paths[0])
            self._read = file.tensors
            return Converted(file.kind, file.config(self.config))
        require(
            not (self.folder / "mask_embedding.pt").exists(),
            f"The head {self.name} has a mask_embedding.pt, which drafthead does not read. Use or train another.",
        )
        return convert_from(self.name, self.config, self._weights.shapes)

    def shape(self, model_info: ModelInfo | None) -> HeadShape:
        if self.target:
            layers, tokens = self.target.layers, self.target.vocab_size
        else:
            assert model_info
            layers, tokens = model_info.config.num_hidden_layers, model_info.config.vocab_size
        unsaid = {} if self.is_native else {"vocab_size": tokens, "draft_vocab_size": tokens}
        with self._reading_config():
            return HeadShape.from_config({**unsaid, **self._restated.config}, layers)

    def resolve_settings(self, recipe: HeadSettings | None, model_info: ModelInfo | None) -> HeadSettings:
        """`recipe`, or the family's defaults, except for what the stored weights fix."""
        recipe = recipe or self._family.Settings(type=self.head_type)
        if isinstance(recipe, TapSettings):
            recipe = replace(recipe, middle_tap=STANDARD_MIDDLE_TAP)
        with self._reading_config():
            return replace(recipe, draft_vocab_size=self.shape(model_info).draft_vocab_size, **self._fixed)

    def check_fits(self, model_info: ModelInfo) -> None:
        if self.target:
            check_fits(self.name, self.target, model_info)
            return
        config, layers = self._restated.config, model_info.config.num_hidden_layers
        fix = f"Use the target that it was trained on, or train a new head for {model_info.name}."
        check_sizes(
            self.name, model_info, config["hidden_size"], config.get("num_target_layers"), config.get("vocab_size"), fix
        )
        with self._reading_config():
            deepest = max(self._fixed.get("taps") or (0,))
            require(
                deepest <= layers,
                f"The head {self.name} reads layer {deepest}, but {model_info.name} has {layers}. {fix}",
            )

    def fingerprint(self) -> str:
        return digest(self.config, self._weights.fingerprint())

    def tensors(self) -> Tensors:
        """As stored, under our names."""
        return self._restated.rename(self._read())

    def load(self, model_info: ModelInfo | None, settings: HeadSettings | None = None) -> Head:
        """In float32 on the CPU. A head in our own layout can do without `model_info`."""
        if model_info:
            self.check_fits(model_info)
        shape, tensors = self.shape(model_info), self.tensors()
        if not settings:
            settings = self.resolve_settings(None, model_info)
            if isinstance(settings, EagleSettings) and "fc.bias" in tensors and not tensors["fc.bias"].any():
                settings = replace(settings, fc_bias=False)  # as written for SGLang; it would bar the way to vLLM
                del tensors["fc.bias"]
        if not self.is_native:
            assert model_info
            shape = self._borrow(tensors, shape, model_info)
        self._check_tensors(tensors, settings, shape)
        head = self._family(settings, shape)
        head.vocabulary = self._take_vocabulary(tensors, shape)
        head.load_state_dict(tensors)
        head.sharpness = self._sharpness
        return head

    def _borrow(self, tensors: Tensors, shape: HeadShape, model_info: ModelInfo) -> HeadShape:
        """Other layouts may leave the target's output layer out, and may bring a copy of its embedding."""
        if OUTPUT not in tensors and shape.draft_vocab_size == shape.vocab_size:
            tensors[OUTPUT] = output_rows_of(model_info)
        if EMBEDDING not in tensors:
            return shape
        require(
            tensors[EMBEDDING].any(),
            f"The {EMBEDDING} of {self.name} is all zeros, as speculators saves one that it never loaded. "
            "Remove that tensor, so that the target's is used.",
        )
        theirs = embedding_of(model_info)
        if tensors[EMBEDDING].shape == theirs.shape and are_copies(tensors[EMBEDDING], theirs):
            del tensors[EMBEDDING]
            return replace(shape, own_embedding=False)
        warn(
            f"The head {self.name} has another embedding than {model_info.name}, and drafts with its own. Either its "
            "maker trained that too, or it is for another model: measure with `drafthead eval`."
        )
        return replace(shape, own_embedding=True)

    def _check_tensors(self, tensors: Tensors, settings: HeadSettings, shape: HeadShape) -> None:
        with self._reading_config(), torch.device("meta"):  # sizes are believed only once the file agrees
            expected = {name: list(t.shape) for name, t in self._family(settings, shape).state_dict().items()}
        is_reduced = shape.draft_vocab_size != shape.vocab_size
        for name, size, needed in (("d2t", shape.draft_vocab_size, True), ("t2d", shape.vocab_size, self.is_native)):
            if name in tensors or (is_reduced and needed):
                expected[name] = [size]
        found = {name: list(tensor.shape) for name, tensor in tensors.items()}
        for name in sorted(expected.keys() | found.keys(), key=lambda name: (name in found, name)):
            require(
                expected.get(name) == found.get(name),
                f"The head {self.name} does not match its config.json: {name} should be "
                f"{expected.get(name, 'absent')} but is {found.get(name, 'missing')}. Copy or train it again.",
            )
        for name in expected.keys() - {"d2t", "t2d"}:
            tensor = tensors[name]
            require(
                tensor.is_floating_point() and tensor.dtype.itemsize > 1 and tensor.isfinite().all(),
                f"The head {self.name} is damaged: {name} does not hold finite numbers of 16 bits or more. "
                "Copy or train it again.",
            )

    def _take_vocabulary(self, tensors: Tensors, shape: HeadShape) -> Tensor:
        """Removes the two maps from `tensors`, and leaves the output rows in ascending order of their tokens."""
        rows = torch.arange(shape.draft_vocab_size)
        offsets, kept = tensors.pop("d2t", torch.zeros_like(rows)), tensors.pop("t2d", None)
        vocabulary, order = (rows + offsets).sort()
        metadata, fix = f"The draft vocabulary (d2t) of {self.name}", "Copy or train the head again."
        require(not offsets.is_floating_point(), f"{metadata} must hold whole numbers. {fix}")
        require(
            vocabulary[0] >= 0 and vocabulary[-1] < shape.vocab_size,
            f"{metadata} points outside the target's {shape.vocab_size:,} tokens, to "
            f"{int(vocabulary[0 if vocabulary[0] < 0 else -1]):,}. It must hold offsets, not ids. {fix}",
        )
        require(vocabulary.diff().gt(0).all(), f"{metadata} names a token twice. {fix}")
        if kept is not None and not torch.equal(kept.nonzero()[:, 0], vocabulary):
            warn(f"{metadata} disagrees with its t2d. drafthead follows d2t, as serving engines do.")
        if not torch.equal(order, rows):
            tensors |= {name: tensors[name][order] for name in _BY_DRAFT_TOKEN if name in tensors}
        return vocabulary

    @contextmanager
    def _reading_config(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise InputError(f"{self.folder / CONFIG} lacks the key {error}. Copy the head again.") from error
        except (TypeError, ValueError, RuntimeError, AttributeError, ArithmeticError, IndexError) as error:
            raise InputError(f"{self.folder / CONFIG} has a bad value: {first_line(error)}.") from error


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
    metadata = config.get("drafthead")
    if isinstance(metadata, dict):
        check_format(metadata.get("format"), HEAD_FORMAT, folder / CONFIG)
        if metadata.get("type") == StoredDraftModel.head_type:
            return StoredDraftModel(name, metadata)
    elif not names_a_head(config):
        # An EAGLE head's configuration is that of a Llama with one layer. Only its tensors give it away.
        is_suspect = config.get("num_hidden_layers") == 1 or not any(folder.glob("tokenizer*"))
        if not (is_suspect and has_tensors_of_a_head(weights.shapes)):
            return StoredDraftModel(name, {})
    return StoredHead(name, folder, config, weights)
