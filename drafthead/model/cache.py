"""One KV cache for targets and heads: reserve room for a block, commit a path of it, release the slot."""

import math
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


@dataclass(frozen=True)
class CacheLayout:
    layers: int
    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


class KVCache:
    """Callers name sequences by slot. Inside, a pass's slots sit in adjacent rows, so it reads a view."""

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.lengths: dict[int, int] = {}  # committed tokens by slot
        self._slot_in_row: list[int | None] = []
        self._bucket = _CPU_BUCKET if layout.device.type == "cpu" else _GPU_BUCKET
        self._store = self._allocate(0, 0)  # [layers, 2, rows, G, capacity, d]

    def make_room(self, slots: int, tokens: int) -> None:
        """Grow to hold this many slots of this many tokens. Optional: it saves growing in steps."""
        old = self._store
        rows, capacity = old.shape[2], old.shape[4]
        if slots <= rows and tokens <= capacity:
            return
        self._store = self._allocate(max(slots, rows), max(self._whole_buckets(tokens), capacity))
        self._store[:, :, :rows, :, :capacity] = old
        self._slot_in_row += [None] * (slots - rows)

    def reserve(self, block: Block) -> "CacheView":
        """Open rows past each slot's end for `block`. They count for nothing until they are committed."""
        lengths = [self.lengths.setdefault(slot, 0) for slot in block.slots]
        width = self._whole_buckets(max(lengths) + block.visible.shape[2])
        rows, capacity = self._store.shape[2], self._store.shape[4]
        self.make_room(_grown(rows, len(self.lengths)), _grown(capacity, width))
        first = self._bring_together(block.slots)
        store = self._store[:, :, first : first + len(lengths), :, :width]
        return CacheView(store, torch.tensor(lengths, device=store.device), block)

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
        self.make_room(len(self.lengths), length)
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
                held[held.index(None)] = slot
        first = min(map(held.index, slots))
        for row, slot in enumerate(slots, start=first):
            if held[row] != slot:
                other = held.index(slot)
                if held[row] is None:
                    self._store[:, :, row] = self._store[:, :, other]
                else:
                    self._store[:, :, [row, other]] = self._store[:, :, [other, row]]
                held[row], held[other] = slot, held[row]
        return first

    def _whole_buckets(self, tokens: int) -> int:
        return math.ceil(tokens / self._bucket) * self._bucket

    def _allocate(self, rows: int, capacity: int) -> Tensor:
        layout = self.layout
        shape = (layout.layers, 2, rows, layout.heads, capacity, layout.head_size)
        if layout.device.type == "cpu":
            check_memory(math.prod(shape) * layout.dtype.itemsize, "the KV cache")
        # Zeros, because a masked row is still multiplied by its weight of 0.
        return torch.zeros(shape, dtype=layout.dtype, device=layout.device)


def _grown(size: int, needed: int) -> int:
    return size if needed <= size else max(needed, int(size * _GROWTH))


class CacheView:
    """What one pass sees of the cache. Everything in it is a tensor, so a pass never waits for the host."""

    def __init__(self, store: Tensor, lengths: Tensor, block: Block) -> None:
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
        return grouped_attention(q, keys, values, self._masks[window])
