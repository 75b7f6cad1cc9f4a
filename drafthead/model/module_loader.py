"""Fill single modules of a skeleton from a checkpoint, and read nothing else of it."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from drafthead.model.dequantize import UnknownLayoutError, dequantize, is_plain
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import InputError, require


class ModuleLoader:
    """It finds a module's tensors by the rules that `from_pretrained` would. With no `dtype`, they keep their own."""

    def __init__(self, model_info: ModelInfo, model: Any, dtype: torch.dtype | None, device: torch.device) -> None:
        self._model_info, self._model, self._dtype, self._device = model_info, model, dtype, device
        self._subject = f"The {model_info.role} {model_info.name}"
        self._expected: dict[str, Tensor] = model.state_dict(keep_vars=True)  # tied names have the same object
        self._files: dict[str, list[Path]] = defaultdict(list)  # by stored name
        self._loaded: dict[str, nn.Parameter] = {}  # by stored name
        with model_info.reading("weights"):
            for path in model_info.weight_files:
                with safe_open(path, "pt") as file:
                    for stored in file.keys():  # noqa: SIM118 (not a dict)
                        self._files[stored].append(path)
            self._sources, self._converters = self._match_names()

    def _match_names(self) -> tuple[dict[str, list[str]], dict[str, Any]]:
        """The stored names for each of the model's, and the converter for each stored name that needs one."""
        transforms, prefix = get_model_conversion_mapping(self._model), self._model.base_model_prefix
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        # A packed matrix is stored under other names than `weight`, but the rules know only that one.
        packed = {f"{name.rpartition('.')[0]}.weight" for name in self._files if "weight" in name.rpartition(".")[2]}
        sources, needed = defaultdict(list), {}
        for stored in sorted(packed | set(self._files), key=dot_natural_key):  # some rules depend on this order
            name, pattern = rename_source_key(stored, renamings, converters, prefix, self._expected)
            if name not in self._expected and stored in self._expected:
                name, pattern = stored, None
            if name in self._expected:
                sources[name].append(stored)
                if pattern:
                    needed[stored] = next(each for each in converters if pattern in each.source_patterns)
        return dict(sources), needed

    def load(self, module: nn.Module) -> None:
        path = next(name for name, each in self._model.named_modules() if each is module)
        with self._model_info.reading("weights"):
            self._compute_buffers(module, path)
            module.load_state_dict({name: self._tensor(f"{path}.{name}") for name in module.state_dict()}, assign=True)
            module.to(self._device)

    def _compute_buffers(self, module: nn.Module, path: str) -> None:
        """Constants such as an embedding's scale are not stored. The nearest model around them knows their values."""
        modules = self._model.named_modules()
        *_, owner = (
            each for name, each in modules if isinstance(each, PreTrainedModel) and (not name or path.startswith(name))
        )
        for part in module.modules():
            for name, buffer in part.named_buffers(recurse=False):
                if name in part._non_persistent_buffers_set and buffer.is_meta:
                    setattr(part, name, constant := torch.full(buffer.shape, torch.nan))
                    owner._init_weights(part)
                    require(
                        not constant.isnan().any(),
                        f"{self._subject} has a constant, {name} in {path}, that transformers does not compute on "
                        "its own. Use another target.",
                    )

    def _tensor(self, name: str) -> nn.Parameter:
        """A tied tensor may be stored under any of its names. Copies that differ are untied, as in transformers."""
        tied = [other for other, each in self._expected.items() if each is self._expected[name]]
        found = next((each for each in (name, *tied) if each in self._sources), None)
        require(
            found,
            f"{self._subject} lacks the tensor {name}, which its configuration calls for. Name a complete causal "
            "language model.",
        )
        stored, *others = self._sources[str(found)]
        require(
            not others,
            f"{self._subject} has both {stored} and {''.join(others[:1])}, and either could be its {name}. Remove one.",
        )
        if stored not in self._loaded:
            values = self._fitted(self._values(stored, name), stored, name)
            twins = (self._loaded.get(source) for other in tied for source in self._sources.get(other, ()))
            twin = next((each for each in twins if each is not None and torch.equal(each, values)), None)
            self._loaded[stored] = nn.Parameter(values, requires_grad=False) if twin is None else twin
        return self._loaded[stored]

    def _values(self, stored: str, name: str) -> Tensor:
        prefix, _, leaf = stored.rpartition(".")
        parts = self._parts(f"{prefix}.") if leaf == "weight" else {"weight": self._read(stored)}
        if is_plain(parts):  # the copy lets go of the file
            return parts["weight"].to(self._device, self._dtype or parts["weight"].dtype, copy=True)
        dtype = self._dtype or self._model_info.stored_dtype or torch.float32
        try:
            return dequantize(parts, self._expected[name].shape[-1], self._model_info.quantization, dtype, self._device)
        except UnknownLayoutError as error:
            raise InputError(
                f"{self._subject} stores {prefix} in a form that drafthead cannot read: {error}. Use a checkpoint "
                "that leaves the embedding and the output layer unquantized."
            ) from error

    def _parts(self, prefix: str) -> dict[str, Tensor]:
        """A module's stored `weight`, with whatever beside it is no other tensor of the model."""
        others = {stored for sources in self._sources.values() for stored in sources} - {f"{prefix}weight"}
        names = [stored for stored in self._files if stored.startswith(prefix) and stored not in others]
        parts = {stored.removeprefix(prefix): self._read(stored) for stored in names}
        # Some quantizers give a bias of zeros to a layer that has none.
        return {name: part for name, part in parts.items() if name != "bias" or part.any()}

    def _read(self, stored: str) -> Tensor:
        """The tensor maps its file, so its values are read only as they are used."""
        copies: list[Tensor] = []
        for path in self._files[stored]:
            with safe_open(path, "pt") as file:
                copies.append(file.get_tensor(stored))
        require(
            all(torch.equal(*(each.flatten().view(torch.uint8) for each in (copies[0], copy))) for copy in copies[1:]),
            f"{self._subject} has different values for {stored} in "
            f"{' and '.join(path.name for path in self._files[stored])}. Remove the files of the older checkpoint.",
        )
        return copies[0]

    def _fitted(self, values: Tensor, stored: str, name: str) -> Tensor:
        """Apply transformers' conversion, and drop rows that pad the vocabulary."""
        if converter := self._converters.get(stored):
            patterns = {"source_patterns": converter.source_patterns, "target_patterns": converter.target_patterns}
            tensors: dict[str, Any] = {converter.source_patterns[0]: [values]}
            for operation in converter.operations:
                tensors = operation.convert(
                    tensors, **patterns, full_layer_name=name, model=self._model, config=self._model.config
                )
            (values,) = [each.to(values.dtype) for each in tensors.values()]
        shape = self._expected[name].shape
        if shape[:1] == (self._model_info.config.vocab_size,) and len(values) > shape[0]:
            values = values[: max(shape[0], len(self._model_info.tokenizer))]  # a row that has a token is no padding
        require(
            values.shape == shape,
            f"{self._subject} has a {stored} of shape {list(values.shape)}, and its configuration calls for "
            f"{list(shape)}. Correct its config.json.",
        )
        return values
