"""The chosen experts as two grouped matmuls. Their one tile shape makes a token's bits the same in any batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.gpu.common import aligned, dot, launch
from drafthead.kernels.gpu.rows import silu_gate

_BLOCK_M, _BLOCK_N, _BLOCK_K = 32, 64, 64  # an expert gets few of a pass's tokens


def experts(x: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The choices are sorted by expert on the device, and each program finds its own there."""
    ordered, order = chosen.flatten().sort()
    starts = torch.searchsorted(ordered, torch.arange(len(down) + 1, device=x.device))
    hidden = silu_gate(_grouped(x, chosen.shape[1], gate_up, order, starts))
    return _grouped(hidden, 1, down, order, starts).view(*chosen.shape, -1)


def _grouped(x: Tensor, repeats: int, weights: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    """Row i of the result is that of choice i, which reads row i // repeats of `x`."""
    count, outputs, inputs = weights.shape
    y, grid = x.new_empty((len(order), outputs)), (triton.cdiv(outputs, _BLOCK_N), count)
    tensors = aligned(x), aligned(weights), order, starts, y
    launch(_grouped_matmul, grid, *tensors, repeats, outputs, inputs, _BLOCK_M, _BLOCK_N, _BLOCK_K, num_stages=4)
    return y


@triton.jit(do_not_specialize=["repeats"])
def _grouped_matmul(
    x: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    y: tl.tensor,
    repeats: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    expert, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    weight = weights + (expert * OUTPUTS + columns) * INPUTS
    first, end = tl.load(starts + expert), tl.load(starts + expert + 1)
    while first < end:
        places = first + tl.arange(0, BLOCK_M)[:, None]
        rows, sums = tl.load(order + places, places < end, 0), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, INPUTS, BLOCK_K):
            inner = start + tl.arange(0, BLOCK_K)
            left = tl.load(x + rows // repeats * INPUTS + inner[None, :], inner[None, :] < INPUTS, 0.0)
            right = tl.load(weight + inner[:, None], (columns < OUTPUTS) & (inner[:, None] < INPUTS), 0.0)
            sums = dot(left, right, sums)
        tl.store(y + rows * OUTPUTS + columns, sums, (places < end) & (columns < OUTPUTS))
        first += BLOCK_M
