"""Tree attention over the paged KV cache, for one forward pass."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels import gpu
from drafthead.kernels.attention import PAGE_SIZE, CpuAttention, PageTable, can_attend
from drafthead.model.tree import ForwardBatch

# (layer, q [B, N, A, d], k and v [B, N, G, d], window) -> [B, N, A * d]
Attend = Callable[[int, Tensor, Tensor, Tensor, int | None], Tensor]

_MAX_PADDING = 1024  # on a CPU, this many tokens of padding cost as much as one more attention call
_CPU_BUCKET = 2 * PAGE_SIZE  # oneDNN compiles a kernel for each shape, so a CPU reads a multiple of this many tokens
# From this batch size on, a CPU's bfloat16 SDPA is slower for single-token queries than two batched matmuls.
_WIDE_BATCH = 16


class AttentionPattern(NamedTuple):
    """Which of the keys that a pass shows it a layer of a head attends to."""

    window: int | None = None  # a query sees back so many positions, its own included
    from_anchor: bool = False  # a block sees the last `window` keys before it instead, whatever the query's place in it
    causal: bool = False  # a block's queries do not see its later positions


FULL_ATTENTION = AttentionPattern()


class CacheView:
    """A pass's use of the cache. A token sees its sequence's committed entries, and the uncommitted ones in `visible`.

    Everything that varies between passes of one shape is held in tensors, so that a CUDA graph can replay the pass.
    """

    def __init__(self, pool: Tensor, table: PageTable, forward_batch: ForwardBatch) -> None:
        self.table = table
        self.positions = table.indices(forward_batch.depths)  # [B, N]
        self._arguments = pool, table, forward_batch.visible, forward_batch.is_causal
        self.dense = DenseAttention(*self._arguments)
        self._depths = forward_batch.depths
        self._attend: Attend | None = None
        self._by_pattern: dict[AttentionPattern, Attend] = {}

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.dense.write(layer, keys, values)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """Cache `k` and `v`, [B, N, G, d], and attend from `q`, [B, N, A, d]. Returns [B, N, A * d]."""
        if not self._attend:
            kernel = self._kernel(q, k)
            self._attend = kernel(*self._arguments) if kernel else self.dense
        return self._attend(layer, q, k, v, window)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, pattern: AttentionPattern = FULL_ATTENTION) -> Tensor:
        """The same for a head, whose pass may be a block: new tokens that all see each other."""
        if pattern == FULL_ATTENTION:
            return self(layer, q, k, v)
        if pattern not in self._by_pattern:
            pool, table, visible, is_causal = self._arguments
            if pattern.causal:
                visible = visible.tril(visible.shape[2] - visible.shape[1])
            # The kernels count a window back from the last key that a query sees, which in a block lies ahead of it.
            seen = visible.sum(2)
            widening = seen if pattern.from_anchor else (seen - 1 - self._depths).clamp(min=0)
            kernel = self._kernel(q, k) or DenseAttention
            self._by_pattern[pattern] = kernel(pool, table, visible, is_causal, widening)
        return self._by_pattern[pattern](layer, q, k, v, pattern.window)

    def _kernel(self, q: Tensor, k: Tensor) -> Callable[..., Attend] | None:
        pool, *_ = self._arguments
        if can_attend(pool):
            return CpuAttention
        kernel: Callable[..., Attend] | None = gpu.kernel("attention", DenseAttention, pool, q.shape[2], *k.shape[2:])
        return kernel


class DenseAttention:
    """The attention kernels' twin in PyTorch. It gathers each sequence's pages into a dense row, and masks the rest."""

    def __init__(
        self, pool: Tensor, table: PageTable, visible: Tensor, _is_causal: bool, widening: Tensor | None = None
    ) -> None:
        """Each query's window is longer than its layer's by the [B, N] `widening`."""
        self._pool, self._table, self._visible, self._widening = pool, table, visible, widening
        self._masks: dict[int | None, Tensor] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        self.write(layer, k, v)
        if window not in self._masks:
            self._masks[window] = self.mask(window).repeat(1, 1, q.shape[2] // k.shape[2], 1)
        parts = []
        for rows, width in self._spans:
            keys, values = self.read(layer, k.shape[2:], v.shape[2:], rows=rows, width=width)
            parts.append(grouped_attention(q[rows], keys, values, self._masks[window][rows, ..., :width]))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def mask(self, window: int | None = None, chunk: int | None = None) -> Tensor:
        """The additive attention mask [B, 1, N, S], for a sliding `window` or attention in fixed chunks if given."""
        batch, new, tail = self._visible.shape
        columns = self._columns.expand(batch, new, -1)  # [B, N, S]
        lengths = self._table.lengths[:, None, None]
        uncommitted = (lengths + self._columns[:tail]).expand(-1, new, -1)
        visible = (columns < lengths).scatter(2, uncommitted, self._visible)
        if window or chunk:
            # A window is measured in positions, not cache indices. A node's ancestors have consecutive positions.
            along_path = lengths + self._visible.cumsum(2) - 1
            keys, queries = columns.scatter(2, uncommitted, along_path), along_path[..., -1:]
            if window:
                origins = queries if self._widening is None else queries - self._widening[..., None]
                visible = visible & (origins - keys < window)
            if chunk:
                visible = visible & (queries // chunk == keys // chunk)
        return additive_mask(visible, self._pool.dtype)[:, None]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Store [B, N, G, d] keys and values."""
        for plane, rows in zip(self._pool[layer], (keys, values), strict=True):
            heads, head_size = rows.shape[2:]  # the cache is sized for the model's widest layer
            plane[:heads, :, :head_size].index_copy_(1, self._new_locations, rows.flatten(0, 1).transpose(0, 1))

    def read(
        self, layer: int, *heads: Sequence[int], rows: slice = slice(None), width: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The layer's keys and values, [B, G, S, d]. `heads` gives the (G, d) of each."""
        keys, values = (
            F.embedding(self._locations[rows, :count, :width], plane.flatten(0, 1))[..., :size]
            for plane, (count, size) in zip(self._pool[layer], heads, strict=True)
        )
        return keys, values

    @cached_property
    def _columns(self) -> Tensor:
        return torch.arange(self._table.pages.shape[1] * PAGE_SIZE, device=self._pool.device)

    @cached_property
    def _new_locations(self) -> Tensor:
        _, new, tail = self._visible.shape
        return self._table.locate(self._columns[tail - new : tail]).flatten()

    @cached_property
    def _locations(self) -> Tensor:
        """[B, G, S] rows of a layer's keys. The last entry repeats, as a stale NaN past it would survive the mask."""
        offsets = (self._columns - self._table.lengths[:, None]).clamp(max=self._visible.shape[2] - 1)
        groups, tokens = self._pool.shape[2:4]
        return self._table.locate(offsets)[:, None] + tokens * torch.arange(groups, device=offsets.device)[:, None]

    @cached_property
    def _spans(self) -> list[tuple[slice, int]]:
        if not self._pool.is_cpu:
            return [(slice(None), len(self._columns))]
        ends = (self._table.lengths + self._visible.shape[2]).tolist()
        return _group_by_length([end + -end % _CPU_BUCKET for end in ends])


def _group_by_length(widths: Sequence[int]) -> list[tuple[slice, int]]:
    """Split the batch into slices of similar length, so that one long sequence does not pad all the others."""
    spans: list[tuple[slice, int]] = []
    start, widest, filled = 0, widths[0], 0
    for row, width in enumerate(widths):
        if (row + 1 - start) * max(widest, width) - (filled + width) > _MAX_PADDING:
            spans.append((slice(start, row), widest))
            start, widest, filled = row, width, 0
        widest, filled = max(widest, width), filled + width
    return [*spans, (slice(start, len(widths)), widest)]


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean mask into a bias, which eager attention needs. It is finite, so padding rows give no NaN."""
    return torch.where(visible, 0.0, torch.finfo(dtype).min).to(dtype)


def grouped_attention(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attend from queries [B, N, A, d] to keys and values [B, G, S, d]. Returns [B, N, A * d].

    A group's query heads are folded into the token axis, so its keys are read once. `mask` is therefore
    [B, 1, N, S] repeated A / G times along N.
    """
    batch, new, heads, head_size = q.shape
    folded = q.transpose(1, 2).reshape(batch, keys.shape[1], -1, head_size)
    if q.is_cpu and q.dtype == torch.bfloat16 and new == 1 and batch >= _WIDE_BATCH:
        scores = (keys @ folded.mT).mT  # the matmul is faster with the longer matrix first
        out = torch.add(mask, scores, alpha=head_size**-0.5).softmax(-1) @ values
    else:
        out = F.scaled_dot_product_attention(folded, keys, values, mask)
    return torch.unflatten(out, 2, (-1, new)).permute(0, 3, 1, 2, 4).reshape(batch, new, heads * head_size)
