"""Rotary position embeddings (RoPE), for the fused backend and the heads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from drafthead.kernels.rows import angles, rotate
from drafthead.model.llama_config import LlamaConfig

# The other types, dynamic and longrope, choose frequencies by the largest position in a pass, which a tree changes.
STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_LARGEST_HEAD = 1 << 16


class Rotation(NamedTuple):
    cos: Tensor  # [..., 1, d]
    sin: Tensor  # [..., 1, d], with its first half negated

    def apply(self, x: Tensor) -> Tensor:
        return rotate(x, self.cos, self.sin)


def rope_frequencies(parameters: Mapping[str, Any], head_size: int, max_positions: int) -> tuple[Tensor, float]:
    """The [d / 2] inverse frequencies, and the factor on the cosines and sines, to the bit as Llama's code has them."""
    config: Any = LlamaConfig(
        hidden_size=head_size,
        num_attention_heads=1,
        max_position_embeddings=max_positions,
        rope_parameters=dict(parameters),
    )
    if (kind := config.rope_parameters["rope_type"]) != "default":
        frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config)
        return frequencies, float(factor)
    exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
    return 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0


class Rotary:
    """This is no nn.Module, so that casting a model to 16 bits cannot round the frequencies."""

    def __init__(self, parameters: Mapping[str, Any], head_size: int, max_positions: int) -> None:
        if head_size > _LARGEST_HEAD:
            raise ValueError(f"an attention head cannot have {head_size} channels")
        with torch.device("cpu"):  # also for a module on the meta device, where arithmetic is slow to start
            frequencies, self._attention_scaling = rope_frequencies(parameters, head_size, max_positions)
            self.frequencies = torch.cat([-frequencies, frequencies])  # the cosine is even, so only the sine is negated

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        self.frequencies = self.frequencies.to(positions.device)
        return Rotation(*angles(positions, self.frequencies, self._attention_scaling, dtype))
