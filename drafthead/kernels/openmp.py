"""PyTorch's OpenMP runtime, whose threads the kernels use. Those of a second runtime would compete for the cores."""

import ctypes
import sys
from contextlib import suppress

import torch


def parallel_entry() -> int | None:
    """The address of `GOMP_parallel` in the runtime that PyTorch calls, or None if it has none.

    GNU's, LLVM's and Intel's runtimes all export `void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned)`.
    """
    if not torch.backends.openmp.is_available():  # type: ignore[no-untyped-call]
        return None
    # This searches as the loader did for PyTorch. On Linux a preloaded runtime wins over the one that it links to.
    scopes = [None, torch._C.__file__] if sys.platform == "linux" else [torch._C.__file__]
    for scope in scopes:
        with suppress(AttributeError):
            return ctypes.cast(ctypes.CDLL(scope).GOMP_parallel, ctypes.c_void_p).value
    return None
