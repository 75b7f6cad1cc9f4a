"""The tensors of a GGUF file by their names in transformers, either widened or in the file's own blocks."""

import re
from typing import Any

import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from drafthead.kernels.quantized import Quantized
from drafthead.model.gguf.configuration import ROPE_DIVISORS
from drafthead.model.gguf.reader import StoredTensor
from drafthead.model.stored_model import EMBEDDING, Shapes, parameter_shapes
from drafthead.runtime.errors import require

FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_HYBRID_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
_PARAMETER = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+?)(\.weight|\.bias|)")
_EXPERT = re.compile(r"(?<=experts)\.(\d+)")
_OPTIONAL = re.compile(r"attn_(q|k|v|output)\.bias$")  # llama.cpp takes each of these to be optional
_INTERLEAVED_ROPE = ("llama", "mistral", "mixtral")
_OUT, _INPUT_ORDER = "linear_attn.out_proj.weight", "linear_attn.out_proj.input_order"


class GgufWeights:
    """It undoes what llama.cpp's converter did to a tensor. Building it refuses a file that does not fit `config`."""

    def __init__(self, tensors: dict[str, StoredTensor], config: Any, subject: str) -> None:
        self._tensors, self._config = tensors, config
        self._is_hybrid = config.model_type.startswith("qwen3_5")
        self._names = _NAMES | _HYBRID_NAMES if self._is_hybrid else _NAMES
        self.shapes = parameter_shapes(config)
        self._check(subject)

    def _check(self, subject: str) -> None:
        """No tensor may be missing or misshapen, and none may be passed over."""
        expected: Shapes = {}
        for name, shape in self.shapes.items():
            stored_name, expert = self._place(name)
            expected[stored_name] = shape if expert is None else (expert + 1, *shape)
        if self._config.rope_parameters["rope_type"] == "llama3":
            expected[ROPE_DIVISORS] = (self._config.head_dim // 2,)
        for name, shape in expected.items():
            if not (stored := self._tensors.get(name)):
                require(_OPTIONAL.search(name), f"{subject} lacks the tensor {name}. Convert the model again.")
                continue
            require(
                [size for size in stored.shape if size != 1] == [size for size in shape if size != 1],
                f"{subject} has a {name} of shape {list(stored.shape)}, and its metadata calls for {list(shape)}. "
                "Convert the model again.",
            )
            require(
                stored.kind in FLOAT_TYPES or hasattr(quants, stored.kind.name),
                f"{subject} has the type {stored.kind.name}, which the gguf package cannot read. Use another "
                "quantization.",
            )
        for name in sorted(self._tensors.keys() - expected.keys()):
            # An MTP module follows the last layer, and Ollama may keep a vision encoder in the same file.
            layer = re.match(r"blk\.(\d{1,9})\.", name)
            is_later = layer and int(layer[1]) >= self._config.num_hidden_layers
            require(
                name.startswith(("v.", "mm."))
                or (layer and is_later and f"{layer[0]}nextn.enorm.weight" in self._tensors),
                f"{subject} has the tensor {name!r:.80}, for which drafthead has no place. Use the original "
                "checkpoint.",
            )

    def _place(self, name: str) -> tuple[str, int | None]:
        """The stored name, and the index of an expert. The file stacks a layer's experts."""
        expert, parts = _EXPERT.search(name), _PARAMETER.fullmatch(_EXPERT.sub("", name))
        assert parts
        return (f"blk.{parts[1]}." if parts[1] else "") + self._names[parts[2]] + parts[3], int(
            expert[1]
        ) if expert else None

    def _rows(self, name: str, dtype: torch.dtype = torch.float32) -> Quantized:
        stored_name, expert = self._place(name)
        stored = self._tensors[stored_name]
        return (stored if expert is None else stored.part(expert)).rows(dtype)

    @property
    def input_orders(self) -> list[str]:
        """More names that `stored` knows. A block can span two heads, so a layer's input is reordered instead."""
        return [name.replace(_OUT, _INPUT_ORDER) for name in self.shapes if name.endswith(_OUT)]

    def stored(self, name: str, dtype: torch.dtype) -> Tensor | Quantized:
        """What a `StoredModel` reads. No matrix is widened, whatever its type."""
        if name.endswith(_INPUT_ORDER):
            return self._value_order(self.shapes[name.replace(_INPUT_ORDER, _OUT)][1]).argsort()
        if len(self.shapes[name]) != 2:
            return self.widened(name).to(dtype)
        rows = self._rows(name, dtype)
        # The embedding is copied, since decoding reads it for as long as it runs, and the file may be written over.
        order = torch.arange(len(rows)) if name == EMBEDDING else self._row_order(name, len(rows))
        return rows if order is None else rows[order]

    def widened(self, name: str) -> Tensor:
        """In float32, which holds the numbers of every stored type."""
        if self._place(name)[0] not in self._tensors:
            return torch.zeros(self.shapes[name])
        values = self._rows(name).widened().view(self.shapes[name])
        if (order := self._row_order(name, len(values))) is not None:
            values = values[order]
        if name.endswith(_OUT):
            values = values[:, self._value_order(values.shape[1])]
        if self._is_hybrid and name.endswith("norm.weight") and "linear_attn" not in name:
            return values - 1
        return values.neg().log() if name.endswith("A_log") else values

    def _row_order(self, name: str, rows: int) -> Tensor | None:
        """The stored row for each of transformers'."""
        config = self._config
        if config.model_type in _INTERLEAVED_ROPE and re.search(r"\.[qk]_proj\.", name):
            # llama.cpp rotates neighbouring channels, and transformers pairs a head's two halves.
            return torch.arange(rows).view(-1, config.head_dim // 2, 2).transpose(1, 2).flatten()
        if not re.search(r"linear_attn\.(in_proj|conv1d|A_log|dt_bias)", name):
            return None
        has_keys = "qkv" in name or "conv1d" in name
        before = 2 * config.linear_num_key_heads * config.linear_key_head_dim if has_keys else 0
        return torch.cat([torch.arange(before), before + self._value_order(rows - before)])

    def _value_order(self, channels: int) -> Tensor:
        """llama.cpp deals the value heads out to the key heads in turn, and transformers gives each a run of them."""
        key_heads, value_heads = self._config.linear_num_key_heads, self._config.linear_num_value_heads
        return torch.arange(channels).view(value_heads // key_heads, key_heads, -1).transpose(0, 1).flatten()
