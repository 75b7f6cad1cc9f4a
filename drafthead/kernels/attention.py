"""The page table that the attention kernels read, and the Python side of attention.h."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.kernels.library import kernels_run_on, kernels_support, launch, library, with_token_stride

PAGE_SIZE = 16  # tokens; attention.h has the same constant


class PageTable(NamedTuple):
    """Where the sequences of a pass lie in the pool of a paged cache."""

    pages: Tensor  # [B, P] int32
    lengths: Tensor  # [B] int64: the committed tokens
    state_rows: Tensor | None = None  # [B] int64: where their states are, if the model has recurrent layers

    def indices(self, offsets: Tensor) -> Tensor:
        """The [B, N] indices in their texts of the entries at [B, N] or [N] offsets from each sequence's end."""
        return self._launch_locate(None, offsets) if kernels_run_on(offsets) else self.lengths[:, None] + offsets

    def locate(self, offsets: Tensor) -> Tensor:
        """Their places in the pool."""
        if kernels_run_on(offsets):
            return self._launch_locate(self.pointed_to()[0], offsets)
        indices = self.indices(offsets)
        return torch.add(indices % PAGE_SIZE, self.pages.gather(1, indices // PAGE_SIZE), alpha=PAGE_SIZE)

    def _launch_locate(self, pages: Tensor | None, offsets: Tensor) -> Tensor:
        assert offsets.dtype == self.lengths.dtype == torch.int64
        (batch, width), count = self.pages.shape, offsets.shape[-1]
        places, stride = self.lengths.new_empty((batch, count)), count if offsets.numel() > count else 0
        tensors = pages, self.lengths.contiguous(), offsets.contiguous(), places
        launch("locate", offsets.dtype, batch * count, tensors, (width, batch, count, stride))
        return places

    def move_paths(self, pool: Tensor, paths: Tensor) -> None:
        """In a pool [..., tokens, d], move the entries at ascending [B, D] offsets to the first D. The first stays."""
        if not kernels_run_on(pool):
            steps = torch.arange(1, paths.shape[1], device=paths.device)
            sources, destinations = (self.locate(offsets).flatten() for offsets in (paths[:, 1:], steps))
            pool.index_copy_(-2, destinations, pool.index_select(-2, sources))
            return
        *planes, tokens, size = pool.shape
        sizes = math.prod(planes), tokens, size * pool.element_size(), self.pages.shape[1], *paths.shape
        tensors = pool, *self.pointed_to(), paths.contiguous()
        launch("move_paths", pool.dtype, 4 * sizes[0] * size * paths.numel(), tensors, sizes)

    def pointed_to(self) -> tuple[Tensor, Tensor]:
        """The pages and the lengths as the C++ kernels read them."""
        assert (self.pages.dtype, self.lengths.dtype) == (torch.int32, torch.int64)
        return self.pages.contiguous(), self.lengths.contiguous()


def can_attend(pool: Tensor) -> bool:
    return kernels_support(pool) and pool.shape[-1] % library().lanes == 0


class CpuAttention:
    def __init__(
        self, pool: Tensor, table: PageTable, visible: Tensor, _is_causal: bool, widening: Tensor | None = None
    ) -> None:
        self._layers, _, groups, _, size = pool.shape
        self._new_keys, self._dtype = (*visible.shape[:2], groups, size), pool.dtype
        assert len(visible) == len(table.lengths) == len(table.pages) and pool.is_contiguous()
        assert visible.dtype == torch.bool
        assert widening is None or (widening.shape, widening.dtype) == (visible.shape[:2], torch.int64)
        widening = None if widening is None else widening.contiguous()
        self._tensors = pool, *table.pointed_to(), visible.contiguous(), widening
        self._sizes = *pool.shape[2:], table.pages.shape[1], *visible.shape
        self._most_keys = table.pages.shape[1] * PAGE_SIZE

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        batch, new, heads, size = q.shape
        assert k.shape == v.shape == self._new_keys and q.dtype == k.dtype == v.dtype == self._dtype
        assert layer < self._layers and (batch, new) == self._new_keys[:2]
        (q, q_stride), (k, k_stride), (v, v_stride) = with_token_stride(q), with_token_stride(k), with_token_stride(v)
        out = q.new_empty((batch, new, heads * size))
        numbers = *self._sizes, q_stride, k_stride, v_stride, heads, layer, window or 0
        launch("attend", self._dtype, out.numel() * self._most_keys, (q, k, v, out, *self._tensors), numbers)
        return out
