"""From the stored tensors of a model's own MTP module to the modules that compute it, and back.

Every layout has two input norms, a projection, one of the model's decoder layers and a final norm. The names of the
first three and the last vary. The layer's tensors are stored as the model's are, so transformers' rules convert them.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from drafthead.model.dequantize import UnknownLayoutError, dequantize, is_plain
from drafthead.model.info import ModelInfo
from drafthead.model.loaded_info import LoadedModelInfo
from drafthead.model.module_loader import ModuleLoader
from drafthead.model.mtp_block import Block, candidate_blocks
from drafthead.model.mtp_tensors import MtpTensors
from drafthead.model.skeleton import build_skeleton
from drafthead.model.wrapper import text_model
from drafthead.runtime.errors import InputError, first_line

BLOCK, FINAL_NORM = "block.layer.", "norm.weight"
_STORED_NAMES = {
    "enorm": ("enorm", "pre_fc_norm_embedding", "token_layernorm", "mtp_emb_norm"),
    "hnorm": ("hnorm", "pre_fc_norm_hidden", "hidden_layernorm", "mtp_hidden_norm"),
    "eh_proj": ("eh_proj", "fc", "input_proj", "mtp_linear_proj"),
    "norm": ("norm", "shared_head.norm", "transformer.shared_head.norm", "final_layernorm"),
    "lm_head": ("shared_head.output", "transformer.shared_head.output"),
    f"{BLOCK}post_attention_layernorm": ("pre_mlp_layernorm",),
}
_PARTS = {stored: ours for ours, names in _STORED_NAMES.items() for stored in names}
# Engines put the model's own tensors in place of these copies. The scales are for a quantized KV cache.
_UNUSED = re.compile(r"^(embed_tokens|shared_head\.head|lm_head)\.|\.inv_freq$|\.[kv]_scale$")
_QUANTIZED_PART = re.compile(r"\.(weight_\w+|input_(scale|global_scale|zero_point)\w*|qweight|qzeros|scales|g_idx)$")


class UnreadableModuleError(InputError):
    """The checkpoint has an MTP module, but not one that drafthead can compute."""


class Conventions(NamedTuple):
    """How a layout departs from the usual module, as vLLM computes it. Only the tensors' names tell."""

    state_first: bool  # the projection reads the hidden state and then the embedding
    reads_before_norm: bool  # it reads the target's last hidden state before the final norm, and not after
    feeds_back_before_norm: bool  # the same for its own output, in later steps
    vllm_drops_first_token: bool  # vLLM zeroes the embedding at a text's first position, and transformers does not

    @classmethod
    def of(cls, names: Mapping[str, str]) -> "Conventions":
        """`names` are those of `MtpTensors`."""
        state_first = "input_proj.weight" in names.values()
        has_output_layer = any("shared_head.output." in name for name in names)
        is_under_mtp = any("mtp" in name.split(".") for name in names)
        return cls(
            state_first, state_first or has_output_layer, has_output_layer, not (is_under_mtp or has_output_layer)
        )


@dataclass
class _Conversion:
    """Stored tensors that become one or more of ours together, such as the matrices of all experts."""

    converter: Any = None
    # By the name after transformers' renamings, which is all that a converter sees: the stored name and its pattern.
    sources: dict[str, tuple[str, str | None]] = field(default_factory=dict)

    def names(self, first: str) -> list[str]:
        targets = self.converter.target_patterns if self.converter else [first]
        return [first.replace(targets[0], each) for each in targets]

    def our_names(self, first: str) -> list[str]:
        return list(map(_our_name, self.names(first)))


class MtpLayout:
    """It reads only names until `load` is called, so a run can be planned before any weights are downloaded."""

    def __init__(self, tensors: MtpTensors, model_info: ModelInfo, owner: str) -> None:
        """`model_info` is the target, and `owner` is what messages call the holder of the `tensors`."""
        self._tensors, self._owner, self.model_info = tensors, owner, model_info
        self._skeleton = build_skeleton(model_info)
        decoder = text_model(self._skeleton)
        if not all(hasattr(decoder, name) for name in ("layers", "norm", "rotary_emb")):
            raise self._unreadable("the model is not a stack of rotary decoder layers with one final norm")
        self.final_norm: nn.Module = decoder.norm
        self._layer_path = next(
            f"{name}." for name, each in self._skeleton.named_modules() if each is decoder.layers[-1]
        )
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)  # a quantized matrix has several stored tensors
        for stored, name in tensors.names.items():
            if not _UNUSED.search(name):
                self._parts[_QUANTIZED_PART.sub(".weight", stored)][stored.rpartition(".")[2]] = stored
        self._conversions = self._find_conversions()
        self.names = {name for first, each in self._conversions.items() for name in each.our_names(first)}
        self.conventions = Conventions.of(tensors.names)
        if missing := [part for part in ("enorm", "hnorm", "eh_proj") if f"{part}.weight" not in self.names]:
            raise self._unreadable(f"it has no {_STORED_NAMES[missing[0]][0]} under any known name")
        self.block = self._matching_block(decoder)
        try:
            self.attention = self.block.try_attention()
        except Exception as error:
            raise self._unreadable(f"its layer is not one of plain attention ({first_line(error)})") from error

    def _unreadable(self, reason: str) -> UnreadableModuleError:
        return UnreadableModuleError(
            f"drafthead cannot compute the MTP module of {self._owner}: {reason}. A serving engine may: "
            "measure it there with `drafthead eval --endpoint`. Here, use or train a head."
        )

    def _find_conversions(self) -> dict[str, _Conversion]:
        """By the name of each one's first result. A tensor of the block is converted as if it were the last layer's."""
        transforms = get_model_conversion_mapping(self._skeleton)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        conversions: dict[str, _Conversion] = defaultdict(_Conversion)
        for stored in sorted(self._parts, key=dot_natural_key):  # experts are stacked in this order
            name = _QUANTIZED_PART.sub(".weight", self._tensors.names[next(iter(self._parts[stored].values()))])
            if ".indexer." in name:  # the block does without it, but it stays among the stored tensors
                continue
            part, _, leaf = name.rpartition(".")
            if part in _PARTS:
                conversions[f"{_PARTS[part]}.{leaf}"].sources[name] = stored, None
                continue
            renamed, _ = rename_source_key(self._layer_path + name, renamings, [])
            first, pattern = rename_source_key(renamed, [], converters)
            conversions[first].sources[renamed] = stored, pattern
            conversions[first].converter = next((each for each in converters if pattern in each.source_patterns), None)
        return dict(conversions)

    def _matching_block(self, decoder: Any) -> Block:
        stored = {name.removeprefix(BLOCK) for name in self.names if name.startswith(BLOCK)}
        nearest = sorted(stored)
        for block in candidate_blocks(decoder):
            if not (differing := sorted(stored ^ block.layer.state_dict().keys())):
                return block
            nearest = min(nearest, differing, key=len)
        example = "".join(f", such as in {'having' if name in stored else 'lacking'} {name}" for name in nearest[:1])
        raise self._unreadable(f"its block differs from the model's own layers{example}")

    @property
    def stored_names(self) -> list[str]:
        """The module's stored tensors, without its copies of the model's."""
        return [stored for parts in self._parts.values() for stored in parts.values()]

    @property
    def quantized(self) -> set[str]:
        """Our tensors that are stored quantized."""
        return {
            name
            for first, conversion in self._conversions.items()
            if any(
                self._parts[stored].keys() - {stored.rpartition(".")[2]} for stored, _ in conversion.sources.values()
            )
            for name in conversion.our_names(first)
        }

    def load(self, expected: Mapping[str, Tensor], dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
        """Our tensors, with the shapes of the `expected` ones. With no `dtype`, each keeps the type that it has."""
        found = self._tensors.read(self.stored_names)
        for first, conversion in self._conversions.items():
            columns = expected[_our_name(first)].shape[-1]
            sources = {
                renamed: (self._values(stored, found, columns, dtype), pattern)
                for renamed, (stored, pattern) in conversion.sources.items()
            }
            with self.model_info.reading("MTP module"):
                converted = self._convert(conversion.converter, first, sources)
            for name, values in ((_our_name(name), values) for name, values in converted.items()):
                if values.shape != expected[name].shape:
                    raise self._unreadable(f"its {name} is {list(values.shape)}, not {list(expected[name].shape)}")
                if not values.isfinite().all():
                    raise self._unreadable(f"its {name} holds values that are not finite")
                yield name, values

    def load_final_norm(self) -> nn.Module:
        """The target's own, in float32."""
        model_info, cpu = self.model_info, torch.device("cpu")
        if isinstance(model_info, LoadedModelInfo):
            loaded: nn.Module = text_model(model_info.borrowed.model).norm
            return copy.deepcopy(loaded).to(cpu, torch.float32).requires_grad_(False)
        skeleton = build_skeleton(model_info)
        norm: nn.Module = text_model(skeleton).norm
        ModuleLoader(model_info, skeleton, torch.float32, cpu).load(norm)
        return norm

    def _values(self, stored: str, found: Mapping[str, Tensor], columns: int, dtype: torch.dtype | None) -> Tensor:
        parts = {leaf: found[name] for leaf, name in self._parts[stored].items()}
        if not stored.endswith(".weight") or is_plain(parts):  # the copy lets go of the file
            return found[stored].to(dtype or found[stored].dtype, copy=True)
        dtype = dtype or self.model_info.stored_dtype or torch.float32
        try:
            return dequantize(parts, columns, self._tensors.quantization, dtype, torch.device("cpu"))
        except UnknownLayoutError as error:
            raise self._unreadable(f"{stored} is quantized in an unknown way, as {error}") from error

    def to_stored(self, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The stored tensors, with their own names and types, and with the values of those that `ours` has."""
        tensors = self._tensors.read(self.stored_names)
        for first, conversion in self._conversions.items():
            if _our_name(first) not in ours:
                continue
            values = {renamed: ours[_our_name(first)] for renamed in conversion.sources}
            if conversion.converter:
                reverse = conversion.converter.reverse_transform()
                matches = {name: rename_source_key(name, [], [reverse]) for name in conversion.names(first)}
                sources = {name: (ours[_our_name(name)], pattern) for name, (_, pattern) in matches.items()}
                values = self._convert(reverse, matches[first][0], sources)
            for renamed, (stored, _) in conversion.sources.items():
                assert values[renamed].shape == tensors[stored].shape
                tensors[stored] = values[renamed].detach().to("cpu", tensors[stored].dtype, copy=True)
        return tensors

    def _convert(self, converter: Any, first: str, sources: Mapping[str, tuple[Tensor, Any]]) -> dict[str, Tensor]:
        if not converter:
            ((values, _),) = sources.values()
            return {first: values}
        converter = copy.deepcopy(converter)  # it collects its inputs
        for name, (values, pattern) in sources.items():
            converter.add_tensor(first, name, pattern, values)
        converted = converter.convert(first, model=self._skeleton, config=self._skeleton.config)
        return {name: values[0] if isinstance(values, list) else values for name, values in converted.items()}


def _our_name(name: str) -> str:
    """A name that transformers' rules have seen starts with the path of the model's last layer."""
    return re.sub(r"^.*?layers\.\d+\.", BLOCK, name)
