"""RMSNorm, RoPE and the SiLU gate. They compute in float32 and round once, and no row's result depends on another."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.gpu.common import aligned, launch, with_head_stride

_ROTATED_HEADS = 8  # by one program
_GATE_BLOCK = 1024


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    width, y = x.shape[-1], x.new_empty(x.shape)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    launch(_rms_norm, (x.numel() // width,), aligned(x), aligned(gain), y, eps, width, block, num_warps=warps)
    return y


@triton.jit
def _rms_norm(
    x: tl.tensor, gain: tl.tensor, y: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + row + columns, inside, 0.0).to(tl.float32)
    gains = tl.load(gain + columns, inside, 0.0).to(tl.float32)
    tl.store(y + row + columns, values * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps) * gains, inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, gains: Tensor | None, eps: float) -> Tensor:
    batch, new, heads, size = x.shape
    (x, stride), y = with_head_stride(x), x.new_empty(x.shape)
    gains = None if gains is None else aligned(gains.expand(heads, size))
    grid = (batch * new, triton.cdiv(heads, _ROTATED_HEADS))
    sizes = heads, size // 2, _ROTATED_HEADS, triton.next_power_of_2(size // 2)
    launch(_rotate, grid, x, aligned(cos), aligned(sin), gains, y, stride, eps, *sizes, num_warps=2)
    return y


@triton.jit(do_not_specialize=["stride"])
def _rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gains: tl.tensor,
    y: tl.tensor,
    stride: tl.int32,
    eps: tl.float32,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channels = tl.arange(0, BLOCK_HALF)[None, :]
    offsets, inside = heads * 2 * HALF + channels, (heads < HEADS) & (channels < HALF)
    first, second = _halves(x + token * stride * 2 * HALF + offsets, inside, HALF)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first_gains, second_gains = _halves(gains + offsets, inside, HALF)
        first, second = first * scale * first_gains, second * scale * second_gains
    first_cos, second_cos = _halves(cos + token * 2 * HALF + channels, inside, HALF)
    first_sin, second_sin = _halves(sin + token * 2 * HALF + channels, inside, HALF)
    out = y + token * HEADS * 2 * HALF + offsets
    tl.store(out, first * first_cos + second * first_sin, inside)
    tl.store(out + HALF, second * second_cos + first * second_sin, inside)


def silu_gate(x: Tensor) -> Tensor:
    width = x.shape[-1] // 2
    y = x.new_empty((*x.shape[:-1], width))
    launch(_silu_gate, (y.numel() // width, triton.cdiv(width, _GATE_BLOCK)), aligned(x), y, width, _GATE_BLOCK)
    return y


@triton.jit
def _silu_gate(x: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate, up = _halves(x + row * 2 * WIDTH + columns, columns < WIDTH, WIDTH)
    tl.store(y + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


@triton.jit
def _halves(first: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return tl.load(first, inside, 0.0).to(tl.float32), tl.load(first + HALF, inside, 0.0).to(tl.float32)
