"""The KV cache of targets and heads.

A forward pass reserves entries past each sequence's end and writes its keys and values there. Afterwards the caller
commits the accepted path, and the entries of rejected drafts are simply overwritten by the next pass.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from drafthead.kernels import pages
from drafthead.model.attention import CacheView
from drafthead.model.tree import ForwardBatch
from drafthead.runtime.memory import check_memory

# Attention reads a multiple of this many tokens, so that passes have few distinct shapes. oneDNN compiles a kernel for
# each shape, and a CUDA graph is valid for one shape only.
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
    """One dense tensor with a row for each sequence. Callers identify a sequence by an integer, its slot.

    The sequences of a pass are moved into adjacent rows, so that attention reads a view and never a copy. All rows have
    the same capacity, so the memory is the number of rows times the longest sequence.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self.layout, self.token_bytes = layout, layout.token_bytes
        self.lengths: dict[int, int] = {}  # committed tokens by slot
        self._slot_in_row: list[int | None] = []
        self._bucket = _CPU_BUCKET if layout.device.type == "cpu" else _GPU_BUCKET
        self._budget: int | None = None  # in tokens over all rows
        self._memory = self._allocate(0)  # [layers, 2, tokens, G * d]
        self._store = self._view_as(0, 0)  # a view of it: [layers, 2, rows, G, capacity, d]

    def preallocate(self, tokens: int) -> None:
        """Allocate memory for this many tokens now. The cache is then reshaped within it, and never grows."""
        assert not self.lengths
        self._budget, self._memory, self._slot_in_row = tokens, self._allocate(tokens), []
        self._store = self._view_as(0, 0)

    def grow_to(self, slots: int, tokens: int) -> None:
        """Grow to hold `slots` sequences of `tokens` each. Calling this is optional, and saves growing in steps."""
        if self._budget and not self.lengths:  # an empty cache may shrink its rows after a long request
            self._reshape(slots, self.round_to_bucket(tokens))
        self._ensure_capacity(slots, self.round_to_bucket(tokens))

    def round_to_bucket(self, tokens: int) -> int:
        return math.ceil(tokens / self._bucket) * self._bucket

    def reserve(self, forward_batch: ForwardBatch) -> CacheView:
        """Make room for the batch's tokens past the end of each sequence. Only `commit` makes them part of it."""
        lengths = [self.lengths.setdefault(slot, 0) for slot in forward_batch.slots]
        widths = [self.round_to_bucket(length + forward_batch.visible.shape[2]) for length in lengths]
        self._ensure_capacity(len(self.lengths), max(widths))
        first = self._make_adjacent(forward_batch.slots)
        store = self._store[:, :, first : first + len(lengths), :, : max(widths)]
        return CacheView(store, torch.tensor(lengths, device=store.device), forward_batch, widths)

    def commit(self, slots: Sequence[int], paths: Sequence[Sequence[int]]) -> None:
        """Append to each sequence the reserved entries that its path lists, by their index in the pass.

        A node's key was rotated for its position in the text, so it only has to be moved there.
        """
        moves = []
        for slot, path in zip(slots, paths, strict=True):
            row, end = self._slot_in_row.index(slot), self.lengths[slot]
            moves += [(row, end + node, end + depth) for depth, node in enumerate(path) if node != depth]
            self.lengths[slot] += len(path)
        if moves:
            rows, sources, destinations = torch.tensor(moves, device=self.layout.device).T
            self._store[:, :, rows, :, destinations] = self._store[:, :, rows, :, sources]

    def fork(self, slots: Sequence[int]) -> None:
        """Copy the first slot's committed entries to the other slots, which share that prefix."""
        length = self.lengths[slots[0]]
        self.lengths |= dict.fromkeys(slots, length)
        self._ensure_capacity(len(self.lengths), self.round_to_bucket(length))
        first = self._make_adjacent(slots)
        rows = self._store[:, :, first : first + len(slots), :, :length]
        rows[:, :, 1:] = rows[:, :, :1].clone()

    def release(self, slot: int) -> None:
        self.lengths.pop(slot, None)
        self._slot_in_row = [None if slot_in_row == slot else slot_in_row for slot_in_row in self._slot_in_row]

    def _make_adjacent(self, slots: Sequence[int]) -> int:
        """Put `slots` in adjacent rows, in order, and return the first. Usually nothing has to move."""
        slot_in_row = self._slot_in_row
        for slot in slots:
            if slot not in slot_in_row:
                row = slot_in_row.index(None)
                slot_in_row[row] = slot
                self._store[:, :, row] = 0  # a stale NaN would survive the mask's zero weight
        starts = Counter(slot_in_row.index(slot) - index for index, slot in enumerate(slots))
        first = max(range(len(slot_in_row) - len(slots) + 1), key=starts.__getitem__)  # this needs the fewest moves
        for row, slot in enumerate(slots, start=first):
            if slot_in_row[row] != slot:
                other = slot_in_row.index(slot)
                if slot_in_row[row] is None:
                    self._store[:, :, row] = self._store[:, :, other]
                else:
                    self._store[:, :, [row, other]] = self._store[:, :, [other, row]]
                slot_in_row[row], slot_in_row[other] = slot, slot_in_row[row]
        return first

    def _ensure_capacity(self, slots: int, tokens: int) -> None:
        """Grow geometrically. If that would exceed the budget, keep only the rows in use and share it among them."""
        rows, capacity = self._store.shape[2], self._store.shape[4]
        if slots <= rows and tokens <= capacity:
            return
        rows, capacity = _grown(rows, slots), self.round_to_bucket(_grown(capacity, tokens))
        if self._budget and rows * capacity > self._budget:
            rows = max(slots, len(self.lengths))
            needed = max(tokens, self.round_to_bucket(max(self.lengths.values(), default=0)))
            capacity = max(needed, min(capacity, self._budget // rows // self._bucket * self._bucket))
        self._reshape(rows, capacity)

    def _reshape(self, rows: int, capacity: int) -> None:
        """Copy one layer's keys or values at a time, so that the old shape and the new one can share their memory."""
        old, slots = self._store, [slot for slot in self._slot_in_row if slot is not None]
        if rows * capacity > self._memory.shape[2]:
            self._memory = self._allocate(rows * capacity)
        self._store = self._view_as(rows, capacity)
        if slots:
            live, width = list(map(self._slot_in_row.index, slots)), min(capacity, old.shape[4])
            for before, after in zip(old.flatten(0, 1), self._store.flatten(0, 1), strict=True):
                after[: len(slots), :, :width] = before[live, :, :width]
                after[: len(slots), :, width:] = 0
        self._slot_in_row = [*slots, *[None] * (rows - len(slots))]

    def _view_as(self, rows: int, capacity: int) -> Tensor:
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
