"""Gumbel noise from the twin's hash, so that a seed draws the same uniform numbers on every device."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.gpu.common import aligned, launch

_BLOCK = 1024


def add_noise(logits: Tensor, temperatures: Tensor, keys: Tensor, tokens: Tensor, floors: Tensor | None) -> Tensor:
    (rows, nodes, width), scores = logits.shape, logits.new_empty(logits.shape)
    tensors = aligned(logits), temperatures, keys, aligned(tokens), None if floors is None else aligned(floors), scores
    strides = *temperatures.stride(), *keys.stride()
    launch(_add_noise, (rows * nodes, triton.cdiv(width, _BLOCK)), *tensors, nodes, width, *strides, _BLOCK)
    return scores


@triton.jit(do_not_specialize=["temperatures", "keys", "nodes", "temperature_stride", "row_stride", "key_stride"])
def _add_noise(
    logits: tl.tensor,
    temperatures: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    floors: tl.tensor,
    scores: tl.tensor,
    nodes: tl.int32,
    width: tl.int32,
    temperature_stride: tl.int32,
    row_stride: tl.int32,
    key_stride: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    node, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, offsets, inside = node // nodes, node.to(tl.int64) * width + columns, columns < width
    key = keys + row * row_stride
    bits = _scramble(tl.load(tokens + columns, inside, 0).to(tl.uint32) + tl.load(key).to(tl.uint32))
    bits = _scramble(bits ^ tl.load(key + key_stride).to(tl.uint32))
    values = tl.load(logits + offsets, inside, 0.0)
    noisy = values + _gumbel(bits) * tl.load(temperatures + row * temperature_stride)
    if floors is not None:
        noisy = tl.where(values < tl.load(floors + node), float("-inf"), noisy)
    tl.store(scores + offsets, noisy, inside)


@triton.jit
def _gumbel(bits: tl.tensor) -> tl.tensor:
    uniform = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Triton has no log1p. The quotient undoes the rounding of 1 - u, which would otherwise lose a small u (Kahan).
    rest = 1.0 - uniform
    exponential = tl.where(rest == 1.0, uniform, tl.log(rest) * (uniform / (rest - 1.0)))
    return -tl.log(exponential)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
