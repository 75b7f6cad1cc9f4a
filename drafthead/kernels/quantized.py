"""Weights in GGUF's block formats, as a file stores them."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from torch import Tensor

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Quantized:
    """It stands in for the [outputs, inputs] weight of a layer that computes in `dtype`, on a CPU."""

    blocks: Tensor  # [outputs, bytes] uint8
    kind: GGMLQuantizationType
    dtype: torch.dtype = torch.float32

    @property
    def shape(self) -> tuple[int, int]:
        weights, size = GGML_QUANT_SIZES[self.kind]
        return len(self), self.blocks.shape[1] // size * weights

    @property
    def device(self) -> torch.device:
        return self.blocks.device

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        """No block spans two rows, so rows can be picked and reordered without any rounding."""
        return replace(self, blocks=self.blocks[rows])

    def widened(self) -> Tensor:
        """The same numbers in float32."""
        if plain := _FLOAT_TYPES.get(self.kind.name):
            return self.blocks.view(plain).to(torch.float32, copy=True)
        return torch.from_numpy(dequantize(self.blocks.contiguous().numpy(), self.kind).copy())
