"""Weights in GGUF's formats, as a file stores them."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.library import kernels_run_in, launch


class Kind(IntEnum):
    """The formats that our kernels read, by ggml's numbers."""

    F32, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, BF16 = 0, 2, 3, 6, 7, 8, 10, 11, 12, 13, 14, 30


BLOCK = 32  # the weights in a block of the formats that are no K-quants
FLOAT_KINDS = {Kind.F32: torch.float32, 1: torch.float16, Kind.BF16: torch.bfloat16}
KERNEL_KINDS = frozenset[int](Kind)


@dataclass(frozen=True)
class Quantized:
    """It stands in for the [outputs, inputs] weight of a layer that computes in `dtype`, on a CPU."""

    blocks: Tensor  # [outputs, bytes] uint8
    kind: int
    inputs: int
    dtype: torch.dtype = torch.float32

    @classmethod
    def exactly(cls, weight: "Tensor | Self") -> Self:
        """The same numbers in a format of our kernels. Floats are narrowed to bfloat16 if that rounds none of them."""
        if not isinstance(weight, Tensor) and weight.kind in KERNEL_KINDS and weight.kind != Kind.F32:
            return weight
        values = (weight.detach() if isinstance(weight, Tensor) else weight.widened()).contiguous()
        if values.dtype == torch.float32 and not values.view(torch.int16)[:, ::2].any():
            values = values.bfloat16()
        kind = Kind.BF16 if values.dtype == torch.bfloat16 else Kind.F32
        return cls(values.view(torch.uint8), kind, values.shape[1], weight.dtype)

    @classmethod
    def rounded(cls, weight: Tensor, bits: int, dtype: torch.dtype) -> Self:
        """Round to Q8_0 or Q4_0. The last block of a row is filled up with zeros."""
        blocks = torch.unflatten(F.pad(weight, (0, -weight.shape[1] % BLOCK)), 1, (-1, BLOCK))
        low, high = blocks.amin(2, keepdim=True), blocks.amax(2, keepdim=True)
        half = 2 ** (bits - 1)  # the integers run from -half to half - 1, so the largest weight becomes -half
        scales = (low.where(low < -high, high) / -half).half()
        q = (blocks / scales.float()).nan_to_num_(0, 0, 0).round_().clamp_(-half, half - 1).to(torch.int8)
        if bits == 4:
            q = (q[..., : BLOCK // 2] + half) | (q[..., BLOCK // 2 :] + half) << 4
        stored = torch.cat([scales.view(torch.uint8), q.view(torch.uint8)], 2).flatten(1)
        return cls(stored, {4: Kind.Q4_0, 8: Kind.Q8_0}[bits], weight.shape[1], dtype)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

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
        if plain := FLOAT_KINDS.get(self.kind):
            return self.blocks.view(plain).to(torch.float32, copy=True)
        from gguf import GGMLQuantizationType, dequantize  # most starts do without this package

        return torch.from_numpy(dequantize(self.blocks.contiguous().numpy(), GGMLQuantizationType(self.kind)).copy())

    def embed(self, rows: Tensor) -> Tensor:
        """The widened rows at these indices, in `dtype`."""
        if not (self.kind in KERNEL_KINDS and kernels_run_in(self.dtype) and self.blocks.is_contiguous()):
            return self[rows.flatten()].widened().view(*rows.shape, self.inputs).to(self.dtype)
        y = self.blocks.new_empty((*rows.shape, self.inputs), dtype=self.dtype)
        sizes = self.kind, *self.shape, self.blocks.shape[1], rows.numel()
        launch("embed", self.dtype, 8 * y.numel(), (self.blocks, rows.long().contiguous(), y), sizes)
        return y
