"""One KV cache for targets and heads: reserve room for a block, commit a path of it, release the slot."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from drafthead.model.attention import additive_mask, grouped_attention
from drafthead.model.tree import Block
from drafthead.runtime.memory import check_memory

# Attention reads a whole number of buckets, so that a reply meets few distinct shapes: kernels are
# compiled per shape on a CPU, and a CUDA graph holds one shape only.
_CPU_BUCKET, _GPU_BUCKET = 32, 256
_GROWTH = 1.5
_WORTH_A_CALL = 1024  # padding, in tokens, that costs a CPU more than another call of attention


@dataclass(frozen=True)
class CacheLayout:
    layers: int
    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.heads * self.head_size * self.dtype.itemsize


class KVCache:
    """Callers name sequences by slot. Inside, a pass's slots sit in adjacent rows, so it reads a view.

    All rows are equally long, so it takes the memory of its slots times the longest of them.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self.layout, self.token_bytes = layout, layout.token_bytes
        self.lengths: dict[int, int] = {}  # committed tokens by slot
        self._slot_in_row: list[int | None] = []
        self._bucket = _CPU_BUCKET if layout.device.type == "cpu" else _GPU_BUCKET
        self._budget: int | None = None
        self._memory = self._allocate(0)  # [layers, 2, tokens, G * d]
        self._store = self._shaped(0, 0)  # a view of it: [layers, 2, rows, G, capacity, d]

    def set_aside(self, tokens: int) -> None:
        """Take memory for this many tokens now, and from then on trade rows for length within it."""
        assert not self.lengths
        self._budget, self._memory, self._slot_in_row = tokens, self._allocate(tokens), []
        self._store = self._shaped(0, 0)

    def make_room(self, slots: int, tokens: int) -> None:
        """Grow to hold this many slots of this many tokens. Optional: it saves growing in steps."""
        if self._budget and not self.lengths:  # one long request must not leave every later one a long row
            self._reshape(slots, self.whole_buckets(tokens))
        self._fit(slots, self.whole_buckets(tokens))

    def whole_buckets(self, tokens: int) -> int:
        return math.ceil(tokens / self._bucket) * self._bucket

    def reserve(self, block: Block) -> "CacheView":
        """Open rows past each slot's end for `block`. They count for nothing until they are committed."""
        lengths = [self.lengths.setdefault(slot, 0) for slot in block.slots]
        widths = [self.whole_buckets(length + block.visible.shape[2]) for length in lengths]
        self._fit(len(self.lengths), max(widths))
        first = self._bring_together(block.slots)
        store = self._store[:, :, first : first + len(lengths), :, : max(widths)]
        spans = _spans_of_like_width(widths) if store.is_cpu else []
        return CacheView(store, torch.tensor(lengths, device=store.device), block, spans)

    def commit(self, slots: Sequence[int], paths: Sequence[Sequence[int]]) -> None:
        """Append the reserved rows that each path names. Keys were rotated for their depth, so they just move."""
        moves = []
        for slot, path in zip(slots, paths, strict=True):
            row, end = self._slot_in_row.index(slot), self.lengths[slot]
            moves += [(row, end + node, end + depth) for depth, node in enumerate(path) if node != depth]
            self.lengths[slot] += len(path)
        if moves:
            rows, sources, destinations = torch.tensor(moves, device=self.layout.device).T
            self._store[:, :, rows, :, destinations] = self._store[:, :, rows, :, sources]

    def fork(self, slots: Sequence[int]) -> None:
        """Start the other slots with a copy of what the first has committed."""
        length = self.lengths[slots[0]]
        self.lengths |= dict.fromkeys(slots, length)
        self._fit(len(self.lengths), self.whole_buckets(length))
        first = self._bring_together(slots)
        rows = self._store[:, :, first : first + len(slots), :, :length]
        rows[:, :, 1:] = rows[:, :, :1].clone()

    def release(self, slot: int) -> None:
        self.lengths.pop(slot, None)
        self._slot_in_row = [None if held == slot else held for held in self._slot_in_row]

    def _bring_together(self, slots: Sequence[int]) -> int:
        """Put `slots` in adjacent rows, in order, and return the first. Usually nothing has to move."""
        held = self._slot_in_row
        for slot in slots:
            if slot not in held:
                row = held.index(None)
                held[row] = slot
                self._store[:, :, row] = 0  # masking multiplies by 0, which a NaN left behind would survive
        starts = Counter(held.index(slot) - place for place, slot in enumerate(slots))
        first = max(range(len(held) - len(slots) + 1), key=starts.__getitem__)  # where most of them already are
        for row, slot in enumerate(slots, start=first):
            if held[row] != slot:
                other = held.index(slot)
                if held[row] is None:
                    self._store[:, :, row] = self._store[:, :, other]
                else:
                    self._store[:, :, [row, other]] = self._store[:, :, [other, row]]
                held[row], held[other] = slot, held[row]
        return first

    def _fit(self, slots: int, tokens: int) -> None:
        rows, capacity = self._store.shape[2], self._store.shape[4]
        if slots <= rows and tokens <= capacity:
            return
        rows, capacity = _grown(rows, slots), self.whole_buckets(_grown(capacity, tokens))
        if self._budget and rows * capacity > self._budget:
            rows = max(slots, len(self.lengths))
            needed = max(tokens, self.whole_buckets(max(self.lengths.values(), default=0)))
            capacity = max(needed, min(capacity, self._budget // rows // self._bucket * self._bucket))
        self._reshape(rows, capacity)

    def _reshape(self, rows: int, capacity: int) -> None:
        """Plane by plane, so that the old shape and the new can share their memory."""
        old, slots = self._store, [slot for slot in self._slot_in_row if slot is not None]
        if rows * capacity > self._memory.shape[2]:
            self._memory = self._allocate(rows * capacity)
        self._store = self._shaped(rows, capacity)
        if slots:
            live, width = list(map(self._slot_in_row.index, slots)), min(capacity, old.shape[4])
            for before, after in zip(old.flatten(0, 1), self._store.flatten(0, 1), strict=True):
                after[: len(slots), :, :width] = before[live, :, :width]
                after[: len(slots), :, width:] = 0
        self._slot_in_row = [*slots, *[None] * (rows - len(slots))]

    def _shaped(self, rows: int, capacity: int) -> Tensor:
        layout = self.layout
        return self._memory[:, :, : rows * capacity].view(
            layout.layers, 2, rows, layout.heads, capacity, layout.head_size
        )

    def _allocate(self, tokens: int) -> Tensor:
        layout = self.layout
        if layout.device.type == "cpu":
            check_memory(tokens * layout.token_bytes, "the KV cache")
        shape = (layout.layers, 2, tokens, layout.heads * layout.head_size)
        return torch.empty(shape, dtype=layout.dtype, device=layout.device)


def _grown(size: int, needed: int) -> int:
    return size if needed <= size else max(needed, int(size * _GROWTH))


def _spans_of_like_width(widths: Sequence[int]) -> list[tuple[slice, int]]:
    """Runs of rows that attend together, each with its width: one long sequence must not slow down all the rest."""
    spans: list[tuple[slice, int]] = []
    start, widest, filled = 0, widths[0], 0
    for row, width in enumerate(widths):
        if (row + 1 - start) * max(widest, width) - (filled + width) > _WORTH_A_CALL:
            spans.append((slice(start, row), widest))
            start, widest, filled = row, width, 0
        widest, filled = max(widest, width), filled + width
    return [*spans, (slice(start, len(widths)), widest)]


class CacheView:
    """What one pass sees of the cache. Everything in it is a tensor, so a pass never waits for the host."""

    def __init__(self, store: Tensor, lengths: Tensor, block: Block, spans: Sequence[tuple[slice, int]] = ()) -> None:
        batch, width = store.shape[2], store.shape[4]
        new, uncommitted = block.visible.shape[1:]
        self.positions = lengths[:, None] + block.depths  # [B, N]
        self._planes = store.flatten(0, 1).unbind()  # each layer's keys, then its values: [B, G, S, d]
        self._columns = torch.arange(width, device=store.device).expand(batch, new, -1)  # [B, N, S]
        self._lengths, self._tail_visible = lengths[:, None, None], block.visible
        tail = lengths[:, None] + torch.arange(uncommitted, device=store.device)  # [B, P + N]
        self._tail = tail[:, None].expand(-1, new, -1)
        self._new_rows = (torch.arange(batch, device=store.device)[:, None], tail[:, -new:])
        self._masks: dict[int | None, Tensor] = {}
        self._spans = spans

    def mask(self, window: int | None = None, chunk: int | None = None) -> Tensor:
        """[B, 1, N, S], to be added to attention scores."""
        visible = (self._columns < self._lengths).scatter(2, self._tail, self._tail_visible)
        if window or chunk:
            # Windows count positions, not rows. A node's uncommitted ancestors stand at consecutive positions.
            keys = self._columns.scatter(2, self._tail, self._lengths + self._tail_visible.cumsum(2) - 1)
            queries = self.positions[..., None]
            if window:
                visible = visible & (queries - keys < window)
            if chunk:
                visible = visible & (queries // chunk == keys // chunk)
        return additive_mask(visible, self._planes[0].dtype)[:, None]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store [B, N, G, d] keys and values, and return all of the layer's, as [B, G, S, d]."""
        return self._write(self._planes[2 * layer], keys), self._write(self._planes[2 * layer + 1], values)

    def _write(self, plane: Tensor, rows: Tensor) -> Tensor:
        heads, head_size = rows.shape[2:]
        if plane.shape[1::2] != (heads, head_size):  # the layout fits a model's widest layer
            plane = plane[:, :heads, :, :head_size]
        plane.transpose(1, 2).index_put_(self._new_rows, rows)  # `scatter_` would copy a 16-bit plane whole
        return plane

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """Cache `k` and `v`, [B, N, G, d], and attend from `q`, [B, N, A, d]. Returns [B, N, A * d]."""
        keys, values = self.write(layer, k, v)
        repeats = q.shape[2] // k.shape[2]
        if window not in self._masks:
            self._masks[window] = self.mask(window).repeat(1, 1, repeats, 1)
        mask = self._masks[window]
        if len(self._spans) <= 1:
            return grouped_attention(q, keys, values, mask)
        return torch.cat(
            [
                grouped_attention(q[rows], keys[rows, :, :width], values[rows, :, :width], mask[rows, ..., :width])
                for rows, width in self._spans
            ]
        )
