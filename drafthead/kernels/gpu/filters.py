"""Top-k, top-p and min-p without a sort. One program finds a row's cut-off by bisection on the values of its logits."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.gpu.common import aligned, launch

# A pass over a row is bound by latency, so it has many loads in flight. Each thread holds whole columns of the tile.
_LINES, _COLUMNS, _WARPS = tl.constexpr(8), tl.constexpr(2048), 16
_INF = tl.constexpr(float("inf"))
_TINY = tl.constexpr(2.0**-126)


def filter_floors(logits: Tensor, temperatures: Tensor, filters: Tensor) -> Tensor:
    """If top-k reaches past the finite logits, the floor is the lowest of those, which keeps the twin's tokens."""
    rows, width = logits.shape
    floors, strides = logits.new_empty(rows), (*temperatures.stride(), *filters.stride())
    launch(_filter_floors, (rows,), aligned(logits), temperatures, filters, floors, width, *strides, num_warps=_WARPS)
    return floors


@triton.jit(do_not_specialize=["temperatures", "filters", "temperature_stride", "row_stride", "filter_stride"])
def _filter_floors(
    logits: tl.tensor,
    temperatures: tl.tensor,
    filters: tl.tensor,
    floors: tl.tensor,
    width: tl.int32,
    temperature_stride: tl.int32,
    row_stride: tl.int32,
    filter_stride: tl.int32,
) -> None:
    index = tl.program_id(0)
    row, own = logits + index.to(tl.int64) * width, filters + index * row_stride
    top_k, top_p, min_p_offset = tl.load(own), tl.load(own + filter_stride), tl.load(own + 2 * filter_stride)
    scale = 1.0 / tl.maximum(tl.load(temperatures + index * temperature_stride), _TINY)
    lowest, best = _extremes(row, width)
    floor = best + min_p_offset
    if (top_k > 0) & (top_k < width):
        lowest = _bisect(row, width, lowest, best, top_k, scale, False)
        floor = tl.maximum(floor, lowest)
    if top_p < 1:
        total, _above, _below = _weigh(row, width, lowest, best, scale, True)
        floor = tl.maximum(floor, _bisect(row, width, lowest, best, top_p * total, scale, True))
    tl.store(floors + index, floor)


@triton.jit
def _bisect(
    row: tl.tensor,
    width: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    goal: tl.tensor,
    scale: tl.tensor,
    BY_PROBABILITY: tl.constexpr,
) -> tl.tensor:
    """The highest logit from `low` on at which those that are kept weigh at least `goal`.

    Each bound moves on to the nearest logit, so the search ends after about ten passes and not one for each bit.
    """
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((low < middle) & (middle < high), middle, high)
        weight, above, below = _weigh(row, width, pivot, best, scale, BY_PROBABILITY)
        low, high = tl.where(weight >= goal, above, low), tl.where(weight >= goal, high, below)
    return high


@triton.jit
def _weigh(
    row: tl.tensor, width: tl.tensor, pivot: tl.tensor, best: tl.tensor, scale: tl.tensor, BY_PROBABILITY: tl.constexpr
) -> tl.tuple:
    """The count or the unnormalised probability of the logits from `pivot` on, their lowest, and the next below."""
    weight = tl.zeros((_COLUMNS,), tl.float32)
    above, below = weight + _INF, weight - _INF
    for start in range(0, width, _LINES * _COLUMNS):
        tile = _load_tile(row, start, width)
        is_kept = tile >= pivot
        if BY_PROBABILITY:
            weight += tl.sum(tl.where(is_kept, tl.exp((tile - best) * scale), 0.0), 0)
        else:
            weight += tl.sum(is_kept.to(tl.float32), 0)
        above = tl.minimum(above, tl.min(tl.where(is_kept, tile, _INF), 0))
        below = tl.maximum(below, tl.max(tl.where(tile < pivot, tile, -_INF), 0))
    return tl.sum(weight, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _extremes(row: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The lowest logit that is not masked, and the highest."""
    lowest = tl.full((_COLUMNS,), _INF, tl.float32)
    highest = -lowest
    for start in range(0, width, _LINES * _COLUMNS):
        tile = _load_tile(row, start, width)
        lowest = tl.minimum(lowest, tl.min(tl.where(tile > -_INF, tile, _INF), 0))
        highest = tl.maximum(highest, tl.max(tile, 0))
    return tl.min(lowest, 0), tl.max(highest, 0)


@triton.jit
def _load_tile(row: tl.tensor, start: tl.tensor, width: tl.tensor) -> tl.tensor:
    tokens = start + tl.arange(0, _LINES)[:, None] * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    return tl.load(row + tokens, tokens < width, -_INF)
