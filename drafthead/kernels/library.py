"""Loading the compiled library, deciding whether a tensor can go to its kernels, and launching them."""

import ctypes
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from struct import Struct

import torch
from torch import Tensor

from drafthead.kernels.build import SWITCH, start_building
from drafthead.kernels.compiler import BuildError
from drafthead.kernels.openmp import openmp_functions
from drafthead.runtime.progress import warn

_TYPES = (torch.float32, torch.bfloat16)
_MIN_PARALLEL = 1 << 15  # calls with fewer multiplications run on one thread
# The fields of each kernel's struct, in the order of `Kernels` in library.cpp: pointers, integers and perhaps a double.
_SIGNATURES = {"linear": "6P5qd", "pack": "2P7q", "embed": "3P5q", "rescore": "3P4q", "attend": "9P13q"}
_SIGNATURES |= {"delta_rule": "13P9qd", "rms_norm": "3P4qd", "angles": "4P2qd", "rotate": "4P4q", "pairwise": "3P4q"}
_SIGNATURES |= {"perturb": "6P3q", "top": "3P3qd", "gather": "3P20q", "tree_mask": "3P2q", "locate": "4P4q"}
_SIGNATURES |= {"move_paths": "4P6q"}
_CALLS = {name: (number, Struct(f"2q{fields}").pack) for number, (name, fields) in enumerate(_SIGNATURES.items())}

Tensors = Sequence[Tensor | None]
# While a pass is recorded, this is told of each call: its bytes, its work and its tensors.
on_launch: ContextVar[Callable[[bytes, int, Tensors], None] | None] = ContextVar("on_launch", default=None)


class Library:
    def __init__(self, path: Path) -> None:
        opened, self._openmp = ctypes.CDLL(str(path)), openmp_functions()
        self._run, self.channel_bytes = opened.run_calls, opened.run_channel_bytes
        self._run.argtypes, self._run.restype = [ctypes.c_char_p, ctypes.c_long, ctypes.c_void_p, ctypes.c_long], None
        self.channel_bytes.argtypes = [ctypes.c_long, ctypes.c_long]  # of a panel, by its format and its inputs
        self.lanes: int = opened.run_lanes()

    def run(self, calls: bytes, work: int) -> None:
        """Run calls in one parallel region."""
        self._run(calls, len(calls), self._openmp, torch.get_num_threads() if work > _MIN_PARALLEL else 1)


@cache
def _opened() -> Library | None:
    try:
        return Library(built.result()) if (built := start_building()) else None
    except (BuildError, OSError) as error:
        warn(f"The CPU kernels are off ({error}), so decoding is several times slower. {SWITCH}=0 hides this.")
        return None


def library() -> Library:
    opened = _opened()
    assert opened
    return opened


def launch(kernel: str, dtype: torch.dtype, work: int, tensors: Tensors, numbers: Sequence[float]) -> None:
    """Run a kernel on activations of `dtype`. `work` is about the number of its multiplications."""
    number, pack = _CALLS[kernel]
    call = pack(
        number, dtype == torch.bfloat16, *[0 if each is None else each.data_ptr() for each in tensors], *numbers
    )
    if record := on_launch.get():
        record(call, work, tensors)
    library().run(call, work)


def kernels_run_in(dtype: torch.dtype) -> bool:
    """The first call may have to wait for the compiler."""
    return dtype in _TYPES and _opened() is not None


def kernels_run_on(x: Tensor) -> bool:
    """For kernels that take any dtype."""
    return x.is_cpu and _opened() is not None


def kernels_support(x: Tensor) -> bool:
    """The kernels compute no gradients."""
    return x.is_cpu and x.dtype in _TYPES and not x.requires_grad and _opened() is not None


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
