"""The paged caches: keys and values for targets and heads, and the target's features for the drafters that read them.

A forward pass writes its keys and values past each sequence's end. Afterwards the caller commits the accepted path, and
the entries of rejected drafts are simply overwritten by the next pass.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from drafthead.kernels import huge_pages
from drafthead.kernels.attention import PAGE_SIZE, PageTable
from drafthead.model.attention import CacheView
from drafthead.model.graphs import Arrays, upload
from drafthead.model.pages import PageAllocator, pages_for
from drafthead.model.tree import ForwardBatch
from drafthead.runtime.memory import check_memory

_MIN_PADDED_PAGES = 64

_Features = dict[int, Tensor]  # by layer


@dataclass(frozen=True)
class CacheLayout:
    layers: int
    heads: int
    head_size: int
    dtype: torch.dtype
    device: torch.device


class PagedTensor:
    """A pool of shape [*planes, tokens, width], in which each page is a run of tokens."""

    def __init__(
        self, planes: Sequence[int], width: int, dtype: torch.dtype, device: torch.device, allocator: PageAllocator
    ) -> None:
        self.allocator, self.device = allocator, device
        self.token_bytes = math.prod(planes) * width * dtype.itemsize
        self._pool = torch.empty(*planes, 0, width, dtype=dtype, device=device)

    @property
    def pool(self) -> Tensor:
        """It is allocated here if the allocator has grown."""
        if (needed := self.allocator.capacity * PAGE_SIZE) > self._pool.shape[-2]:
            *planes, tokens, width = self._pool.shape
            if self.device.type == "cpu":
                check_memory(needed * self.token_bytes, "the KV cache")
                pool = huge_pages.empty((*planes, needed, width), self._pool.dtype)
            else:
                pool = self._pool.new_empty((*planes, needed, width))
            pool[..., :PAGE_SIZE, :] = 0  # padding reads the null page, where a stale NaN would survive a mask
            pool[..., :tokens, :] = self._pool
            self._pool = pool
        return self._pool

    def move_paths(self, table: PageTable, paths: Tensor) -> None:
        """Move the entries of the [B, D] nodes, given by their index in the last pass, to the end of each sequence.

        A node's key was rotated for its position in the text, so nothing is computed again. The root is in place.
        """
        if self.token_bytes:
            table.move_paths(self.pool, paths)

    def copy_page(self, source: int, destination: int) -> None:
        pages = self.pool.unflatten(-2, (-1, PAGE_SIZE))
        pages[..., destination, :, :] = pages[..., source, :, :]


class KVCache(PagedTensor):
    """Its pool is [layers, 2, G, tokens, d]. A model with recurrent layers has a `StateCache`, which holds more."""

    def __init__(self, layout: CacheLayout) -> None:
        planes = (layout.layers, 2, layout.heads)
        super().__init__(planes, layout.head_size, layout.dtype, layout.device, PageAllocator())
        self.layout = layout
        self.lengths: dict[int, int] = {}  # committed tokens by slot

    @property
    def capacity(self) -> int:
        """It changes whenever a pool moves in memory."""
        return self.allocator.capacity

    @property
    def sequence_bytes(self) -> int:
        """What a sequence takes besides its pages."""
        return 0

    def expect_trees(self, width: int) -> None:
        """Make room for what a sequence keeps of so many drafts outside its pages."""

    def preallocate(self, sequences: int) -> None:
        """Allocate the `sequence_bytes` of so many sequences now."""

    def admit(self, slot: int) -> None:
        """Give the slot its `sequence_bytes`, unless it has them."""

    def table_arrays(self, slots: Sequence[int], new_tokens: int, padded: bool = False) -> Arrays:
        """The fields of a `PageTable` for passes that write up to `new_tokens` past each end.

        A `padded` table has one of a few widths, so that one CUDA graph serves many lengths.
        """
        lengths = [self.lengths.get(slot, 0) for slot in slots]
        width = pages_for(max(lengths) + new_tokens)
        # Any other is of even width, because oneDNN compiles a kernel for each shape of PyTorch's attention.
        width = max(1 << (width - 1).bit_length(), _MIN_PADDED_PAGES) if padded else width + width % 2
        return {"pages": self.allocator.page_array(slots, width), "lengths": np.array(lengths, np.int64)}

    def table(self, slots: Sequence[int], new_tokens: int) -> PageTable:
        (fields,) = upload([self.table_arrays(slots, new_tokens)], self.device)
        return PageTable(**fields)

    def view(self, forward_batch: ForwardBatch) -> CacheView:
        """Outside an engine no scheduler has allocated the batch's pages, so that is done here."""
        if (table := forward_batch.table) is None:
            slots, new_tokens = forward_batch.slots, forward_batch.visible.shape[2]
            for slot in slots:
                self.admit(slot)
                self.allocator.reserve(slot, self.lengths.get(slot, 0) + new_tokens)
            table = self.table(slots, new_tokens)
        return CacheView(self.pool, table, forward_batch)

    def commit(self, slots: Sequence[int], counts: Sequence[int]) -> None:
        """Make the first `counts` entries past each end a part of the sequence."""
        for slot, count in zip(slots, counts, strict=True):
            self.lengths[slot] = self.lengths.get(slot, 0) + count

    def release(self, slot: int) -> None:
        """Its pages are the allocator's to release, since other caches have them too."""
        self.lengths.pop(slot, None)


class FeatureCache(PagedTensor):
    """Some layers' hidden states for each token in the target's KV cache. Its pool is [layers, tokens, H].

    With them a head can read a text at any time: after a pause in drafting, or when another request shares its prefix.
    """

    def __init__(self, cache: KVCache, layers: Collection[int], hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__([len(layers)], hidden_size, dtype, cache.device, cache.allocator)
        self.layers, self._cache = tuple(layers), cache

    def write(self, table: PageTable, features: _Features) -> None:
        """Store [B, N, H] features past each sequence's end."""
        if self.layers:
            states = torch.stack([features[layer] for layer in self.layers])
            locations = table.locate(torch.arange(states.shape[2], device=self.device))
            self.pool.index_copy_(1, locations.flatten(), states.flatten(1, 2))

    def read(self, table: PageTable, offsets: Tensor) -> _Features:
        """The [B, N, H] features at [B, N] offsets from the table's lengths."""
        states = self.pool.index_select(1, table.locate(offsets).flatten()).unflatten(1, offsets.shape)
        return dict(zip(self.layers, states, strict=True))

    def of_slot(self, slot: int) -> _Features:
        """The [T, H] features of all its committed tokens."""
        offsets = torch.arange(-self._cache.lengths.get(slot, 0), 0, device=self.device)[None]
        return {layer: states[0] for layer, states in self.read(self._cache.table([slot], 0), offsets).items()}
