"""The Python side of linear.h: frozen weight matrices, prepacked into panels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.huge_pages import Arena
from drafthead.kernels.library import launch, library
from drafthead.kernels.quantized import Quantized

_arena = Arena()


class PackedLinear:
    """A linear layer on our kernel. It rounds no weight, but the inputs of a quantized one are rounded to 8 bits."""

    def __init__(
        self, parts: Sequence[Quantized], bias: Tensor | None, gain: Tensor | None, eps: float, gated: bool
    ) -> None:
        """The `parts` have one format, and follow each other. With `eps`, the input is RMS-normed before the gain."""
        self.kind, self._inputs, self._dtype = parts[0].kind, parts[0].inputs, parts[0].dtype
        self._outputs = sum(map(len, parts)) // (2 if gated else 1)
        self._matrix, self._eps = (self.kind, self._inputs, self._outputs, gated), eps
        width = 2 * library().lanes
        height, panel_bytes = width // (2 if gated else 1), width * library().channel_bytes(self.kind, self._inputs)
        panels = _arena.empty(-(-self._outputs // height) * panel_bytes)
        panels[-panel_bytes:] = 0  # it may have channels past the last output
        first = 0
        for part in parts:
            blocks = part.blocks.contiguous()
            launch("pack", self._dtype, blocks.numel(), (blocks, panels), (*self._matrix, first, *blocks.shape))
            first += len(part)
        if bias is not None:
            halves = F.pad(bias.float().view(-1, self._outputs), (0, -self._outputs % height))
            bias = torch.unflatten(halves, 1, (-1, height)).transpose(0, 1).contiguous()
        self._tensors = panels, None if gain is None else gain.detach().float().contiguous(), bias

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        *leading, width = x.shape
        assert width == self._inputs and x.dtype == self._dtype and x.is_cpu
        y, count = x.new_empty((*leading, self._outputs)), x.numel()
        if residual is not None:
            assert residual.shape == y.shape and residual.dtype == y.dtype and residual.is_contiguous()
        tensors, numbers = (x.contiguous(), residual, y, *self._tensors), (*self._matrix, count // width, self._eps)
        launch("linear", self._dtype, count * self._outputs, tensors, numbers)
        return y
