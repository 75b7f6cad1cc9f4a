"""PyTorch's OpenMP runtime, whose threads the kernels use. Those of a second runtime would compete for the cores."""

import ctypes
import sys
from contextlib import suppress

import torch

# GNU's, LLVM's and Intel's runtimes all export these. They are the fields of `struct OpenMp` in library.cpp.
_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


def openmp_functions() -> "ctypes.Array[ctypes.c_void_p] | None":
    """Their addresses in the runtime that PyTorch calls, or None if it has none."""
    if not torch.backends.openmp.is_available():
        return None
    # This searches as the loader did for PyTorch. On Linux a preloaded runtime wins over the one that it links to.
    scopes = [None, torch._C.__file__] if sys.platform == "linux" else [torch._C.__file__]
    for scope in map(ctypes.CDLL, scopes):
        with suppress(AttributeError):
            addresses = [ctypes.cast(getattr(scope, name), ctypes.c_void_p) for name in _FUNCTIONS]
            return (ctypes.c_void_p * len(addresses))(*addresses)
    return None
