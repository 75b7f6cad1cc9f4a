"""One KV cache for targets and heads: reserve room for a block, commit a path of it, release the slot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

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
        _, _, batch, heads, width, head_size = store.shape
        new, uncommitted = block.visible.shape[1:]
        self.positions = lengths[:, None] + block.depths  # [B, N]
        self._planes = store.flatten(0, 1).unbind()  # each layer's keys, then its values: [B, G, S, d]
        self._columns = torch.arange(width, device=store.device).expand(batch, -1)  # [B, S]
        tail = lengths[:, None] + torch.arange(uncommitted, device=store.device)  # [B, P + N]
        self._index = tail[:, None, -new:, None].expand(-1, heads, -1, head_size)
        committed = (self._columns < lengths[:, None])[:, None].expand(-1, new, -1)
        self._visible = committed.scatter(2, tail[:, None].expand(-1, new, -1), block.visible)  # [B, N, S]
        self._tail, self._tail_visible, self._lengths = tail, block.visible, lengths
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def mask(self, window: int | None = None, chunk: int | None = None) -> Tensor:
        """[B, 1, N, S], to be added to attention scores. Floats, since eager attention would add booleans."""
        visible = self._visible
        if window or chunk:
            # Windows count positions, not rows. A node's uncommitted ancestors stand at consecutive positions.
            positions = self._lengths[:, None, None] + self._tail_visible.cumsum(2) - 1
            keys = self._columns[:, None].expand_as(visible)
            keys = keys.scatter(2, self._tail[:, None].expand_as(positions), positions)
            queries = self.positions[..., None]
            if window:
                visible = visible & (queries - keys < window)
            if chunk:
                visible = visible & (queries // chunk == keys // chunk)
            visible = visible | (self._columns[:, None] == self._index[:, 0, :, :1])  # padding needs one key
        dtype = self._planes[0].dtype
        return torch.where(visible, 0.0, torch.finfo(dtype).min).to(dtype)[:, None]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store [B, G, N, d] keys and values, and return all of the layer's, [B, G, S, d]."""
        return self._write(self._planes[2 * layer], keys), self._write(self._planes[2 * layer + 1], values)

    def _write(self, plane: Tensor, rows: Tensor) -> Tensor:
        index = self._index
        if rows.shape != index.shape:  # the layout fits a model's widest layer
            heads, head_size = rows.shape[1], rows.shape[3]
            plane, index = plane[:, :heads, :, :head_size], index[:, :heads, :, :head_size]
        return plane.scatter_(2, index, rows)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
        """Cache `k` and `v`, [B, N, G, d], and attend from `q`, [B, N, A, d]. Returns [B, N, A * d]."""
        keys, values = self.write(layer, k.transpose(1, 2), v.transpose(1, 2))
        batch, new, heads, head_size = q.shape
        groups = keys.shape[1]
        key = (window, heads // groups)
        if key not in self._masks:
            self._masks[key] = self.mask(window).repeat(1, 1, heads // groups, 1)
        # The query heads of a group become more rows of one head, so that the cache is read once, not copied.
        folded = q.transpose(1, 2).reshape(batch, groups, -1, head_size)
        out = F.scaled_dot_product_attention(folded, keys, values, self._masks[key])
        return out.unflatten(2, (-1, new)).permute(0, 3, 1, 2, 4).reshape(batch, new, heads * head_size)
