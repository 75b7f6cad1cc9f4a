"""Reading a head, in our layout or another's. Every tensor must be there, and no other."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.formats.fit import check_fits, check_sizes
from drafthead.formats.head import CONFIG, read_sharpness
from drafthead.formats.importers import Converted, convert_from
from drafthead.formats.target_rows import are_copies, embedding_of, output_rows_of
from drafthead.formats.weights import Tensors, WeightFiles
from drafthead.heads.base import Head, HeadSettings
from drafthead.heads.eagle import EagleSettings
from drafthead.heads.families import family
from drafthead.heads.shape import HeadShape
from drafthead.heads.taps import USUAL_MIDDLE, TapSettings
from drafthead.model.identity import TargetIdentity
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import warn

EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"
_BY_DRAFT_TOKEN = (OUTPUT, "markov_head.markov_w2.weight")


class StoredHead:
    """A head in a folder or on the Hub. One that drafthead wrote, in any layout, also knows its target."""

    def __init__(self, name: str, folder: Path, config: dict[str, Any], weights: WeightFiles) -> None:
        self.name, self.folder, self.config, self._weights = name, folder, config, weights
        with self._reading_config():
            self.about: dict[str, Any] = dict(config.get("drafthead") or {})
            self.target = TargetIdentity(**self.about["target"]) if self.about else None
            self.template_args = dict(self.about["template_args"]) if self.about else {}
            self._sharpness = read_sharpness(self.about, name)
            self.is_native = bool(self.about) and "layout" not in self.about
            self.is_imported = not self.about or bool(self.about.get("imported"))  # or trained from one that is
            self._read = weights.tensors
            self._restated = Converted(self.about["type"], config) if self.is_native else self._restate()
            self.kind = self._restated.kind
            self._family = family(self.kind)
            self._fixed = self._family.stored_settings(self._restated.config)
            self._family.Settings(type=self.kind, **self._fixed)

    def _restate(self) -> Converted:
        if self.about and self._weights.paths[0].suffix == ".gguf":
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

    def settings_within(self, recipe: HeadSettings | None, model_info: ModelInfo | None) -> HeadSettings:
        """`recipe`, or the family's defaults, except for what the stored weights fix."""
        recipe = recipe or self._family.Settings(type=self.kind)
        if isinstance(recipe, TapSettings):
            recipe = replace(recipe, middle_tap=USUAL_MIDDLE)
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
            settings = self.settings_within(None, model_info)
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
        about, fix = f"The draft vocabulary (d2t) of {self.name}", "Copy or train the head again."
        require(not offsets.is_floating_point(), f"{about} must hold whole numbers. {fix}")
        require(
            vocabulary[0] >= 0 and vocabulary[-1] < shape.vocab_size,
            f"{about} points outside the target's {shape.vocab_size:,} tokens, to "
            f"{int(vocabulary[0 if vocabulary[0] < 0 else -1]):,}. It must hold offsets, not ids. {fix}",
        )
        require(vocabulary.diff().gt(0).all(), f"{about} names a token twice. {fix}")
        if kept is not None and not torch.equal(kept.nonzero()[:, 0], vocabulary):
            warn(f"{about} disagrees with its t2d. drafthead follows d2t, as serving engines do.")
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
