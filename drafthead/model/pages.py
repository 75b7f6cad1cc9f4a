"""The pages of a KV cache: which are free, and which belong to each sequence. All of this lives on the host."""

import heapq
import math
from collections.abc import Iterable, Sequence

import numpy as np

from drafthead.kernels.attention import PAGE_SIZE

# A table is padded with this page, which no sequence owns. The padding of a pass writes there, and harms nothing.
NULL_PAGE = 0
_GROWTH = 1.5


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_SIZE)


class PageAllocator:
    """Hands out pages to slots, which are the integers that name sequences. Several slots may share a page.

    The caches of a target and of its drafter have one allocator, so a page holds the same tokens in each of them.
    """

    def __init__(self) -> None:
        self.tables: dict[int, list[int]] = {}  # by slot, its pages in the order of its text
        self.references = [1]  # by page; it is free at 0
        self._free: list[int] = []  # a heap, since taking the lowest leaves a CPU's unused memory untouched

    @property
    def capacity(self) -> int:
        return len(self.references)

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def add_pages(self, count: int) -> None:
        """Every cache of this allocator is enlarged when it is next used."""
        self._free += range(self.capacity, self.capacity + count)
        self.references += [0] * count

    def grow(self, needed: int) -> None:
        """Add at least `needed` pages. Growing copies the caches, so it is done in large steps."""
        self.add_pages(max(needed, math.ceil(self.capacity * (_GROWTH - 1))))

    def missing_pages(self, slot: int, tokens: int) -> int:
        return max(pages_for(tokens) - len(self.tables.get(slot, ())), 0)

    def reserve(self, slot: int, tokens: int) -> None:
        """Extend the slot's table to hold `tokens`."""
        missing = self.missing_pages(slot, tokens)
        if missing > self.free_pages:
            self.grow(missing - self.free_pages)
        self.append(slot, [heapq.heappop(self._free) for _ in range(missing)])

    def append(self, slot: int, pages: Sequence[int]) -> None:
        self.tables.setdefault(slot, []).extend(pages)
        for page in pages:
            self.references[page] += 1

    def release(self, slot: int) -> list[int]:
        """Returns the pages that the slot had."""
        self.dereference(pages := self.tables.pop(slot, []))
        return pages

    def dereference(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.references[page] -= 1
            if not self.references[page]:
                heapq.heappush(self._free, page)

    def page_array(self, slots: Sequence[int], width: int) -> np.ndarray:
        """The first `width` pages of each slot, as int32 [B, width]."""
        array = np.full((len(slots), width), NULL_PAGE, np.int32)
        for row, slot in zip(array, slots, strict=True):
            pages = self.tables[slot][:width]
            row[: len(pages)] = pages
        return array
