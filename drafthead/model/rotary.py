"""Rotary positions, shared by the fused target and the heads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from drafthead.kernels.rows import rotate

# The other types (dynamic, longrope) choose their frequencies by the longest position in a pass.
STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class Rotation(NamedTuple):
    cos: Tensor  # [..., 1, d]
    sin: Tensor  # the same, with its first half negated

    def apply(self, x: Tensor) -> Tensor:
        return rotate(x, self.cos, self.sin)


class Rotary:
    """Not a module, so that casting a model to 16 bits cannot round the frequencies."""

    def __init__(self, parameters: Mapping[str, Any], head_size: int, max_positions: int) -> None:
        config = LlamaConfig(
            hidden_size=head_size,
            num_attention_heads=1,
            max_position_embeddings=max_positions,
            rope_parameters=dict(parameters),
        )
        reference = LlamaRotaryEmbedding(config)
        frequencies: Tensor = reference.inv_freq
        self.frequencies = torch.cat([-frequencies, frequencies])  # the sign reaches the sine only
        self._gain = float(reference.attention_scaling)

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        self.frequencies = self.frequencies.to(positions.device)
        angles = positions[..., None, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        if self._gain != 1:
            cos, sin = cos * self._gain, sin * self._gain
        return Rotation(cos.to(dtype), sin.to(dtype))
