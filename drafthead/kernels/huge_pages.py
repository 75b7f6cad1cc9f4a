"""Allocation in huge pages. A pass reads all weights and keys once, so small pages would cost a TLB miss every 4 KB."""

import math
import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE, _ALIGNMENT = 2 << 20, 128


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty`. Pages that are never touched take no memory."""
    size = math.prod(shape) * dtype.itemsize
    if size < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype)
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"{size / 1e9:.1f} GB were refused") from error
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)


class Arena:
    """A bump allocator, so that tensors smaller than a huge page can share one."""

    def __init__(self) -> None:
        self._free, self._lock = torch.empty(0, dtype=torch.uint8), threading.Lock()

    @torch.inference_mode(False)
    def empty(self, size: int) -> Tensor:
        """So many bytes."""
        with self._lock:
            if size > len(self._free):
                self._free = empty([max(size, min(8 * size, 64 * _HUGE_PAGE))], torch.uint8)
            place, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return place
