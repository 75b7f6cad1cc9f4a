"""The Python side of linear.h: a frozen weight matrix, prepacked into panels in the smallest dtype that is exact."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.huge_pages import Arena
from drafthead.kernels.library import is_bfloat16, library

_arena = Arena()


class _Matrix(ctypes.Structure):
    """This mirrors `struct Matrix` in linear.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("panels", "input_gain", "output_gain", "bias")),
        *((name, ctypes.c_long) for name in ("inputs", "outputs", "storage", "gated")),
        ("eps", ctypes.c_float),
    )


class PackedLinear:
    """A linear layer on our kernel. Its weights are rounded only if `int8` is set.

    Most checkpoints are bfloat16. When they are loaded as float32, the weights are still stored in bfloat16, which
    halves the bytes that a pass reads and changes no result.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, gain: Tensor | None, eps: float, gated: bool, int8: bool
    ) -> None:
        """With `gain`, the input is RMS-normed first."""
        self._dtype, self._run = weight.dtype, library().run_linear
        self._inputs, self._outputs = weight.shape[1], len(weight) // (2 if gated else 1)
        input_gain, output_gain = None if gain is None else gain.float(), None
        if int8:
            weight, per_input, output_gain = _quantised(weight.float())
            input_gain = per_input if input_gain is None else input_gain * per_input
        elif torch.equal(weight.bfloat16().to(weight.dtype), weight):
            weight = weight.bfloat16()
        per_lane = 4 // weight.element_size()
        panels = _in_panels(F.pad(weight, (0, -self._inputs % per_lane)), gated)
        self.stored_dtype = weight.dtype
        self._tensors = (
            _arena.copy(panels.unflatten(2, (-1, per_lane)).transpose(1, 2)),
            None if input_gain is None else input_gain.contiguous(),
            *(None if each is None else _in_panels(each.float()[:, None], gated) for each in (output_gain, bias)),
        )
        pointers = (None if each is None else each.data_ptr() for each in self._tensors)
        eps = 0.0 if gain is None else max(eps, 1e-30)
        self._matrix = ctypes.pointer(_Matrix(*pointers, self._inputs, self._outputs, per_lane, gated, eps))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        *leading, width = x.shape
        assert width == self._inputs and x.dtype == self._dtype and x.is_cpu
        x, y, added = x.contiguous(), x.new_empty((*leading, self._outputs)), None
        if residual is not None:
            assert residual.shape == y.shape and residual.dtype == y.dtype and residual.is_contiguous()
            added = residual.data_ptr()
        rows = x.numel() // width
        self._run(is_bfloat16(x), self._matrix, x.data_ptr(), added, y.data_ptr(), rows, torch.get_num_threads())
        return y


def _in_panels(rows: Tensor, gated: bool) -> Tensor:
    """Reshape [outputs, inputs] to [panels, 2 * lanes, inputs]. A gated panel is half gate rows and half up rows."""
    parts = rows.unflatten(0, (2 if gated else 1, -1))
    height = 2 * library().run_lanes() // len(parts)
    parts = F.pad(parts, (0, 0, 0, -parts.shape[1] % height))
    return torch.unflatten(parts, 1, (-1, height)).transpose(0, 1).flatten(1, 2).contiguous()


def _quantised(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return int8 weights with a scale per input and per output channel, as the channels' magnitudes differ widely."""
    tiny = torch.finfo(weight.dtype).tiny
    per_input = weight.square().mean(0).sqrt().clamp(min=tiny)
    weight = weight / per_input
    per_output = (weight.abs().amax(1) / 127).clamp(min=tiny)
    return (weight / per_output[:, None]).round().to(torch.int8), per_input, per_output
