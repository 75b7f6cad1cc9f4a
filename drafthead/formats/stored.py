"""Opening a stored drafter, from a folder or the Hub, and loading a head in any layout with strict checks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.families import convert_from, family_format, has_tensors_of_a_head, is_config_of_a_head
from drafthead.formats.head import (
    CONFIG,
    HEAD_FORMAT,
    LATEST_HEAD_FORMAT,
    TARGET_FILE,
    TARGET_NORMS,
    changed_weights,
    read_sharpness,
)
from drafthead.formats.layouts import EMBEDDING, OUTPUT, Config
from drafthead.formats.llama_layer import LM_HEAD_SCALE
from drafthead.formats.mtp import MTP_MODULE
from drafthead.formats.uninitialised import Uninitialised
from drafthead.formats.weights import (
    Tensors,
    WeightFiles,
    are_copies,
    target_embedding,
    target_output_rows,
    target_output_weight,
)
from drafthead.heads.base import STANDARD_MIDDLE_TAP, Head, HeadSettings, TapSettings
from drafthead.heads.families import family
from drafthead.heads.shape import HeadShape
from drafthead.model import hub
from drafthead.model.adapter import Files
from drafthead.model.gguf.source import names_gguf
from drafthead.model.identity import TargetIdentity
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import check_format, read_json
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import warn

_COMPARED_ROWS, _LEAST_SIMILARITY = 64, 0.8  # two bits leave a cosine of about 0.95, and another model has about 0


class StoredHead:
    """A head whose weights are not loaded yet. If drafthead wrote it, in any layout, its metadata names the target."""

    def __init__(self, name: str, folder: Path, config: dict[str, Any], weights: WeightFiles) -> None:
        self.name, self.folder, self.config, self._weights = name, folder, config, weights
        with self._reading_config():
            self.metadata: dict[str, Any] = dict(config.get("drafthead") or {})
            self.target = TargetIdentity(**self.metadata["target"]) if self.metadata else None
            self.template_args = dict(self.metadata["template_args"]) if self.metadata else {}
            self._sharpness = read_sharpness(self.metadata, name)
            self.is_native = bool(self.metadata) and "layout" not in self.metadata  # in drafthead's own layout
            # An imported head came from another project, or was trained from one that did.
            self.is_imported = not self.metadata or bool(self.metadata.get("imported"))
            self.head_type, self._our_config = self._convert_config()
            self._family = family(self.head_type)
            self._stored_settings = self._family.stored_settings(self._our_config)
            self._family.Settings(type=self.head_type, **self._stored_settings)  # validates them

    @property
    def _is_gguf(self) -> bool:
        return bool(self.metadata) and self._weights.paths[0].suffix == ".gguf"

    def _convert_config(self) -> tuple[str, Config]:
        """The head's type, and its configuration in drafthead's own layout."""
        if self.is_native:
            return self.metadata["type"], self.config
        if self._is_gguf:
            from drafthead.formats.gguf_file import GgufFile  # only GGUF needs the gguf package

            return GgufFile(self._weights.paths[0]).head_config(self.config)
        require(
            not (self.folder / "mask_embedding.pt").exists(),
            f"The head {self.name} has a mask_embedding.pt, which drafthead does not read. Use or train another.",
        )
        return convert_from(self.name, self.config, self._weights.shapes)

    def tensors(self) -> Tensors:
        """The stored tensors, under our names."""
        if self.is_native:
            return self._weights.tensors()
        if self._is_gguf:
            from drafthead.formats.gguf_file import GgufFile

            return GgufFile(self._weights.paths[0]).tensors()
        return family_format(self.head_type).import_tensors(self._weights.tensors(), self._our_config)

    def shape(self, model_info: ModelInfo | None) -> HeadShape:
        """The head's sizes. `model_info` is needed only for a head that does not record its target."""
        if self.target:
            layers, vocab_size = self.target.layers, self.target.vocab_size
        else:
            assert model_info
            layers, vocab_size = model_info.config.num_hidden_layers, model_info.config.vocab_size
        defaults = {} if self.is_native else {"vocab_size": vocab_size, "draft_vocab_size": vocab_size}
        with self._reading_config():
            return HeadShape.from_config({**defaults, **self._our_config}, layers)

    def resolve_settings(self, wanted: HeadSettings | None, model_info: ModelInfo | None) -> HeadSettings:
        """The `wanted` settings, or the family's defaults, overridden by those that the stored weights depend on."""
        wanted = wanted or self._family.Settings(type=self.head_type)
        if isinstance(wanted, TapSettings):
            wanted = replace(wanted, middle_tap=STANDARD_MIDDLE_TAP)
        with self._reading_config():
            return replace(wanted, draft_vocab_size=self.shape(model_info).draft_vocab_size, **self._stored_settings)

    def check_fits(self, model_info: ModelInfo) -> None:
        """Refuse a target whose hidden states the head cannot read, or whose tokens it cannot name."""
        target, config = self.target, self._our_config
        known = f", {target.name}" if target else ""
        fix = f"Use the target that it was trained on{known}, or train a new head for {model_info.name}."
        layers = model_info.config.num_hidden_layers
        for what, expected, found in (  # another project's head may leave the last two unstated
            ("hidden size", target.hidden_size if target else config["hidden_size"], model_info.config.hidden_size),
            ("layer count", target.layers if target else config.get("num_target_layers"), layers),
            (
                "vocabulary size",
                target.vocab_size if target else config.get("vocab_size"),
                model_info.config.vocab_size,
            ),
        ):
            require(
                expected in (None, found),
                f"The head {self.name} needs a target with a {what} of {expected}, but {model_info.name} has {found}. "
                f"{fix}",
            )
        if target:
            require(
                target.tokenizer == model_info.tokenizer_hash,
                f"The head {self.name} was trained with another tokenizer than that of {model_info.name}. {fix}",
            )
            return
        with self._reading_config():
            deepest = max(self._stored_settings.get("taps") or (0,))
            require(
                deepest <= layers,
                f"The head {self.name} reads layer {deepest}, but {model_info.name} has {layers}. {fix}",
            )

    def was_trained_on(self, model_info: ModelInfo) -> bool:
        """A model and its GGUF files count as one. They share no hash of all weights, so less is compared."""
        assert self.target
        if not (model_info.gguf or self.metadata.get(TARGET_FILE)):
            return self.target.has_weights_of(model_info.identity)
        if (recorded := self.metadata.get(TARGET_NORMS)) and model_info.norms_hash:
            return bool(recorded == model_info.norms_hash)
        # An earlier head has no such hash, but its output layer began as a copy of the target's.
        tensors = self.tensors()
        if not model_info.gguf or OUTPUT not in tensors:
            return True
        rows = torch.arange(len(tensors[OUTPUT]))[:: max(len(tensors[OUTPUT]) // _COMPARED_ROWS, 1)]
        theirs = target_output_rows(model_info, rows + tensors["d2t"][rows] if "d2t" in tensors else rows)
        ours = tensors[OUTPUT][rows, : theirs.shape[1]].float()
        return bool(torch.cosine_similarity(ours, theirs).mean() > _LEAST_SIMILARITY)

    def fingerprint(self) -> str:
        return digest(self.config, self._weights.fingerprint())

    def load(self, model_info: ModelInfo | None, settings: HeadSettings | None = None) -> Head:
        """Load the head in float32 on the CPU. `model_info` may be None for a head in drafthead's own layout."""
        if model_info:
            self.check_fits(model_info)
        shape, tensors = self.shape(model_info), self.tensors()
        if not settings:
            settings = family_format(self.head_type).drop_placeholders(tensors, self.resolve_settings(None, model_info))
        if not self.is_native:
            assert model_info
            if OUTPUT not in tensors and shape.draft_vocab_size == shape.vocab_size:
                tensors[OUTPUT] = target_output_weight(model_info)
            if EMBEDDING in tensors:
                shape = replace(shape, own_embedding=self._keeps_embedding(tensors, model_info))
        self._check_tensors(tensors, settings, shape)
        if changed := changed_weights(self.folder, self.metadata):
            warn(f"{changed} is damaged, or was changed. The output stays exact, but fewer drafts may be accepted.")
        if (scale := self._our_config.get(LM_HEAD_SCALE, 1)) != 1 and not self.is_native:
            tensors[OUTPUT] = tensors[OUTPUT].float() * scale
        with Uninitialised():
            head = self._family(settings, shape)
        head.vocabulary = self._pop_vocabulary(tensors, head)
        head.load_state_dict(tensors)
        head.sharpness = self._sharpness
        return head

    def _keeps_embedding(self, tensors: Tensors, model_info: ModelInfo) -> bool:
        """Whether the stored embedding is the head's own. If it is a copy of the target's, it is removed."""
        require(
            tensors[EMBEDDING].any(),
            f"The {EMBEDDING} of {self.name} is all zeros, as speculators saves one that it never loaded. "
            "Remove that tensor, so that the target's is used.",
        )
        of_target = target_embedding(model_info)
        if tensors[EMBEDDING].shape == of_target.shape and are_copies(tensors[EMBEDDING], of_target):
            del tensors[EMBEDDING]
            return False
        warn(
            f"The head {self.name} has another embedding than {model_info.name}, and drafts with its own. Either its "
            "maker trained that too, or it is for another model: measure with `drafthead eval`."
        )
        return True

    def _check_tensors(self, tensors: Tensors, settings: HeadSettings, shape: HeadShape) -> None:
        """Refuse a missing, extra, misshapen or non-finite tensor."""
        # Nothing is allocated until the weights confirm the sizes.
        with self._reading_config(), Uninitialised(), torch.device("meta"):
            expected = {name: list(t.shape) for name, t in self._family(settings, shape).state_dict().items()}
        is_reduced = shape.draft_vocab_size != shape.vocab_size
        for name, size, needed in (("d2t", shape.draft_vocab_size, True), ("t2d", shape.vocab_size, self.is_native)):
            if name in tensors or (is_reduced and needed):
                expected[name] = [size]
        found = {name: list(tensor.shape) for name, tensor in tensors.items()}
        for name in sorted(expected.keys() | found.keys(), key=lambda name: (name in found, name)):
            if expected.get(name) != found.get(name):
                problem = f"{name} should be {expected.get(name, 'absent')} but is {found.get(name, 'missing')}"
                raise InputError(self._describe_mismatch(problem, sorted(found.keys() - expected.keys())))
        for name in expected.keys() - {"d2t", "t2d"}:
            tensor = tensors[name]
            require(
                tensor.is_floating_point() and tensor.dtype.itemsize > 1 and _is_finite(tensor),
                f"The head {self.name} is damaged: {name} does not hold finite numbers of 16 bits or more. "
                "Copy or train it again.",
            )

    def _describe_mismatch(self, problem: str, unknown: list[str]) -> str:
        """drafthead's own head can only be damaged. Another project's is more likely of another architecture."""
        if self.metadata:
            return f"The head {self.name} does not match its config.json: {problem}. Copy or train it again."
        if unknown:
            return (
                f"The head {self.name} is of an architecture that drafthead does not have. The nearest is "
                f"{self.head_type}, in which {', '.join(unknown[:3])} should be absent. Use or train another."
            )
        return (
            f"The head {self.name} is incomplete, or is a variant of {self.head_type} that drafthead does not have: "
            f"{problem}. Use or train another."
        )

    def _pop_vocabulary(self, tensors: Tensors, head: Head) -> Tensor:
        """Remove `d2t` and `t2d`, and return the draft vocabulary, sorted. The output rows are reordered to match."""
        rows, vocab_size = torch.arange(head.shape.draft_vocab_size), head.shape.vocab_size
        offsets, kept = tensors.pop("d2t", torch.zeros_like(rows)), tensors.pop("t2d", None)
        vocabulary, order = (rows + offsets).sort()
        subject, fix = f"The draft vocabulary (d2t) of {self.name}", "Copy or train the head again."
        require(not offsets.is_floating_point(), f"{subject} must hold whole numbers. {fix}")
        require(
            vocabulary[0] >= 0 and vocabulary[-1] < vocab_size,
            f"{subject} points outside the target's {vocab_size:,} tokens, to "
            f"{int(vocabulary[0 if vocabulary[0] < 0 else -1]):,}. It must hold offsets, not ids. {fix}",
        )
        require(vocabulary.diff().gt(0).all(), f"{subject} names a token twice. {fix}")
        if kept is not None and not torch.equal(kept.nonzero()[:, 0], vocabulary):
            warn(f"{subject} disagrees with its t2d. drafthead follows d2t, as serving engines do.")
        if not torch.equal(order, rows):
            tensors |= {name: tensors[name][order] for name in head.output_weight_names()}
        return vocabulary

    @contextmanager
    def _reading_config(self) -> Iterator[None]:
        """Turn the errors that a bad config.json causes into messages for the user."""
        try:
            yield
        except KeyError as error:
            raise InputError(f"{self.folder / CONFIG} lacks the key {error}. Copy the head again.") from error
        except (TypeError, ValueError, RuntimeError, AttributeError, ArithmeticError, IndexError) as error:
            raise InputError(f"{self.folder / CONFIG} has a bad value: {first_line(error)}.") from error


Stored = StoredHead | StoredDraftModel


def _is_finite(tensor: Tensor) -> bool:
    """Both extremes are NaN if any value is. They take one pass, where `isfinite` takes four and as many copies."""
    return not tensor.numel() or all(map(math.isfinite, tensor.aminmax()))


def _locate(name: str) -> Files:
    files = Files.locate(name, "drafter")
    head = files.folder / "head"
    is_run = not (files.folder / CONFIG).exists() and (head / CONFIG).exists()
    return Files(str(head), head, files.revision) if is_run else files


def is_drafter(name: str) -> bool:
    """Whether the configuration under `name` is that of a head, or of a draft model that drafthead trained."""
    try:
        config = read_json(_locate(name).folder / CONFIG, "drafter's configuration")
    except InputError:
        return False
    return isinstance(config.get("drafthead"), dict) or is_config_of_a_head(config)


def open_stored(name: str) -> Stored:
    """Open a head or a draft model. `name` is a folder, a run's folder, or a Hub id with an optional `@revision`."""
    if names_gguf(name):
        return StoredDraftModel(name, {})
    name, folder, revision = _locate(name)

    def fetch(patterns: tuple[str, ...]) -> None:
        if revision:
            hub.download_weights(name, "head", revision, patterns)

    config, weights = read_json(folder / CONFIG, "drafter's configuration"), WeightFiles(folder, fetch)
    metadata = config.get("drafthead")
    if isinstance(metadata, dict):
        if metadata.get("format") != HEAD_FORMAT:
            check_format(metadata.get("format"), LATEST_HEAD_FORMAT, folder / CONFIG)
        if metadata.get("type") == StoredDraftModel.head_type:
            return StoredDraftModel(name, metadata)
        if MTP_MODULE in config:
            from drafthead.formats.mtp_module import StoredModule  # it extends StoredHead

            return StoredModule(name, folder, config, weights)
    elif not is_config_of_a_head(config):
        # Some heads have the configuration of a plain one-layer Llama, and only their tensors tell them apart.
        may_be_head = config.get("num_hidden_layers") == 1 or not any(folder.glob("tokenizer*"))
        if not (may_be_head and has_tensors_of_a_head(weights.shapes)):
            return StoredDraftModel(name, {})
    return StoredHead(name, folder, config, weights)


def warn_if_weights_differ(head: StoredHead, model_info: ModelInfo) -> None:
    """This is separate from `check_fits` because it downloads the target's weights."""
    if head.target and not head.was_trained_on(model_info):
        has = "has" if model_info.has_exact_identity else "may have"
        warn(
            f"The head {head.name} was trained on {head.target.name}, and {model_info.name} {has} other weights. The "
            "output stays exact, but fewer drafts may be accepted: measure with `drafthead eval`."
        )
