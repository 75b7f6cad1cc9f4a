"""The page table that the attention kernels read, and the Python side of attention.h."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.kernels.library import is_bfloat16, kernels_support, library, with_token_stride

PAGE_SIZE = 16  # tokens; attention.h has the same constant


class PageTable(NamedTuple):
    """Where the sequences of a pass lie in the pool of a paged cache."""

    pages: Tensor  # [B, P] int32
    lengths: Tensor  # [B] int64: the committed tokens
    state_rows: Tensor | None = None  # [B] int64: where their states are, if the model has recurrent layers

    def locate(self, offsets: Tensor) -> Tensor:
        """The [B, N] places in the pool of the entries at [B, N] or [N] offsets from each sequence's end."""
        indices = self.lengths[:, None] + offsets
        return torch.add(indices % PAGE_SIZE, self.pages.gather(1, indices // PAGE_SIZE), alpha=PAGE_SIZE)


class _Pass(ctypes.Structure):
    """This mirrors `struct Pass` in attention.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("pool", "pages", "lengths", "visible", "widening")),
        *((name, ctypes.c_long) for name in ("groups", "capacity", "head_size", "table_width")),
        *((name, ctypes.c_long) for name in ("batch", "nodes", "tail")),
    )


def can_attend(pool: Tensor) -> bool:
    return kernels_support(pool) and pool.shape[-1] % library().run_lanes() == 0


class CpuAttention:
    def __init__(
        self, pool: Tensor, table: PageTable, visible: Tensor, _is_causal: bool, widening: Tensor | None = None
    ) -> None:
        """The tensors are kept, since the kernel holds pointers into them."""
        self._tensors = pool, table.pages.contiguous(), table.lengths.contiguous(), visible.contiguous()
        self._layers, _, groups, _, size = pool.shape
        self._new_keys, self._dtype = (*visible.shape[:2], groups, size), pool.dtype
        assert len(visible) == len(table.lengths) == len(table.pages) and pool.is_contiguous()
        assert (table.pages.dtype, table.lengths.dtype, visible.dtype) == (torch.int32, torch.int64, torch.bool)
        assert max(table.lengths.tolist()) + visible.shape[2] <= table.pages.shape[1] * PAGE_SIZE
        assert widening is None or (widening.shape, widening.dtype) == (visible.shape[:2], torch.int64)
        self._widening = None if widening is None else widening.contiguous()
        pointers = (None if each is None else each.data_ptr() for each in (*self._tensors, self._widening))
        self._pass = ctypes.pointer(_Pass(*pointers, *pool.shape[2:], table.pages.shape[1], *visible.shape))
        self._run = library().run_attend

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        batch, new, heads, size = q.shape
        assert k.shape == v.shape == self._new_keys and q.dtype == k.dtype == v.dtype == self._dtype
        assert layer < self._layers and (batch, new) == self._new_keys[:2]
        (q, q_stride), (k, k_stride), (v, v_stride) = with_token_stride(q), with_token_stride(k), with_token_stride(v)
        out = q.new_empty((batch, new, heads * size))
        inputs = (q.data_ptr(), q_stride, k.data_ptr(), k_stride, v.data_ptr(), v_stride)
        self._run(
            is_bfloat16(q), self._pass, layer, window or 0, heads, *inputs, out.data_ptr(), torch.get_num_threads()
        )
        return out
