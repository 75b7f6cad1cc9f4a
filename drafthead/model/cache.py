"""One KV cache for targets and heads: reserve room for a block, commit a path of it, release the slot."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from drafthead.kernels import pages
from drafthead.model.tree import ForwardBatch
from drafthead.model.view import CacheView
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

    def preallocate(self, tokens: int) -> None:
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

    def reserve(self, block: ForwardBatch) -> CacheView:
        """Open rows past each slot's end for `block`. They count for nothing until they are committed."""
        lengths = [self.lengths.setdefault(slot, 0) for slot in block.slots]
        widths = [self.whole_buckets(length + block.visible.shape[2]) for length in lengths]
        self._fit(len(self.lengths), max(widths))
        first = self._bring_together(block.slots)
        store = self._store[:, :, first : first + len(lengths), :, : max(widths)]
        return CacheView(store, torch.tensor(lengths, device=store.device), block, widths)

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
        shape = (layout.layers, 2, tokens, layout.heads * layout.head_size)
        if layout.device.type != "cpu":
            return torch.empty(shape, dtype=layout.dtype, device=layout.device)
        check_memory(tokens * layout.token_bytes, "the KV cache")
        return pages.empty(shape, layout.dtype)


def _grown(size: int, needed: int) -> int:
    return size if needed <= size else max(needed, int(size * _GROWTH))
