"""The Python side of attention.h: tree attention over the KV cache."""

import ctypes

import torch
from torch import Tensor

from drafthead.kernels.library import is_bfloat16, kernels_support, library, with_token_stride

_SIZES = ("batch", "nodes", "tail", "groups", "head_size")


class _Pass(ctypes.Structure):
    """This mirrors `struct Pass` in attention.h."""

    _fields_ = (
        ("store", ctypes.c_void_p),
        *((name, ctypes.c_long) for name in ("plane_stride", "sequence_stride", "group_stride")),
        *((name, ctypes.c_void_p) for name in ("lengths", "visible")),
        *((name, ctypes.c_long) for name in _SIZES),
    )


def can_attend(store: Tensor) -> bool:
    return kernels_support(store) and store.shape[-1] % library().run_lanes() == 0


class CachedAttention:
    def __init__(self, store: Tensor, lengths: Tensor, visible: Tensor) -> None:
        """The arguments are those of `CacheView`. They are kept, since the kernel holds pointers into them."""
        self._tensors = store, lengths, (visible := visible.contiguous())
        self._layers, _, batch, groups, _, size = store.shape
        self._new_keys, self._dtype = (batch, visible.shape[1], groups, size), store.dtype
        assert len(visible) == len(lengths) == batch and visible.dtype == torch.bool
        pointers = (store.data_ptr(), *store.stride()[1:4], lengths.data_ptr(), visible.data_ptr())
        self._pass, self._run = ctypes.pointer(_Pass(*pointers, *visible.shape, groups, size)), library().run_attend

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
