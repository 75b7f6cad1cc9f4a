"""A batch-invariant matmul. It has one tile shape and no split-K, so a row's sums have one order in any batch."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.gpu.common import aligned, dot, launch

# Decoding is bound by reading the weights, so a tile is narrow enough to occupy the device and deep enough to prefetch.
_BLOCK_M, _BLOCK_N, _BLOCK_K = 64, 64, 128


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    rows, y = x.numel() // inputs, x.new_empty((*x.shape[:-1], outputs))
    grid = (triton.cdiv(rows, _BLOCK_M), triton.cdiv(outputs, _BLOCK_N))  # neighbours share their weights in L2
    tensors = aligned(x), aligned(weight), None if bias is None else aligned(bias), y
    launch(_matmul, grid, *tensors, rows, outputs, inputs, _BLOCK_M, _BLOCK_N, _BLOCK_K, num_stages=4)
    return y


@triton.jit(do_not_specialize=["row_count"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    row_count: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        left = tl.load(x + rows * INPUTS + inner[None, :], (rows < row_count) & (inner[None, :] < INPUTS), 0.0)
        right = tl.load(
            weight + columns * INPUTS + inner[:, None], (columns < OUTPUTS) & (inner[:, None] < INPUTS), 0.0
        )
        sums = dot(left, right, sums)
    if bias is not None:
        sums += tl.load(bias + columns, columns < OUTPUTS, 0.0).to(tl.float32)
    tl.store(y + rows * OUTPUTS + columns, sums, (rows < row_count) & (columns < OUTPUTS))
