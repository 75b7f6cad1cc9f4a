"""Loading the compiled library with ctypes, and deciding whether a tensor can go to its kernels."""

import ctypes
from ctypes import c_float, c_long, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from drafthead.kernels.build import SWITCH, start_building
from drafthead.kernels.compiler import BuildError
from drafthead.runtime.progress import warn

_TYPES = (torch.float32, torch.bfloat16)
# A signature has one letter for each argument of the function in library.cpp.
_KINDS = {"l": c_long, "p": c_void_p, "f": c_float}
_SIGNATURES = {"linear": "lppppll", "attend": "lplllplplplpl", "rms_norm": "llppplllf", "rotate": "lplppplll"}
_SIGNATURES |= {"top": "ppplllfl", "perturb": "ppppppllll", "delta_rule": "lpl", "sigmoid_gate": "lpppl"}


def open_library(path: Path) -> ctypes.CDLL:
    opened = ctypes.CDLL(str(path))
    for name, kinds in _SIGNATURES.items():
        function = getattr(opened, f"run_{name}")
        function.argtypes, function.restype = [_KINDS[kind] for kind in kinds], None
    return opened


@cache
def _opened() -> ctypes.CDLL | None:
    try:
        return open_library(built.result()) if (built := start_building()) else None
    except (BuildError, OSError) as error:
        warn(f"The CPU kernels are off ({error}), so decoding is about a third as fast. {SWITCH}=0 hides this.")
        return None


def library() -> ctypes.CDLL:
    opened = _opened()
    assert opened
    return opened


def kernels_support(x: Tensor) -> bool:
    """The kernels compute no gradients. The first call with a CPU tensor may have to wait for the compiler."""
    return x.is_cpu and x.dtype in _TYPES and not x.requires_grad and _opened() is not None


def is_bfloat16(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16


def token_stride(heads: Tensor) -> int:
    """The stride from one token to the next in [B, N, A, d], which may be a slice of a fused QKV, or 0 if it varies."""
    (batch, new, count, size), (per_sequence, per_token, per_head, per_value) = heads.shape, heads.stride()
    if per_value != 1 or (count > 1 and per_head != size):
        return 0
    if new == 1:
        return per_sequence
    return per_token if batch == 1 or per_sequence == new * per_token else 0


def with_token_stride(heads: Tensor) -> tuple[Tensor, int]:
    """Return `heads` and its token stride, after a copy if the kernels could not address it as it is."""
    if stride := token_stride(heads):
        return heads, stride
    return heads.contiguous(), heads.shape[2] * heads.shape[3]
