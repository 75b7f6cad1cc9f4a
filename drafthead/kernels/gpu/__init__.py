"""Triton kernels for CUDA devices. Each has a twin in PyTorch, which runs wherever the kernel cannot.

A CPU calls `kernel` too, so this module must stay cheap, and only the others import Triton.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from drafthead.kernels.build import SWITCH, acceleration_is_off
from drafthead.runtime.errors import first_line
from drafthead.runtime.progress import warn

_INEXACT = "output may differ from plain decoding's at near-ties"
_NEEDED_FOR_EXACTNESS = ("attention", "matmul", "delta_rule", "experts")

_checked: dict[Hashable, Any] = {}


def kernel(name: str, twin: Callable[..., Any], x: Tensor, *sizes: int) -> Any:
    """The kernel `name` for tensors like `x`, with the signature of `twin`, or None if the twin has to run.

    `sizes` are those that the kernel is compiled for. The first call with them checks it against the twin.
    """
    if not x.is_cuda or x.requires_grad or not is_available():
        return None
    key = name, x.device, x.dtype, sizes
    if key not in _checked:
        if torch.cuda.is_current_stream_capturing():  # a check waits for the device, which would end the capture
            return None
        _checked[key] = load(name, twin, x.device, x.dtype, *sizes)
    return _checked[key]


def load(name: str, twin: Callable[..., Any], device: torch.device, dtype: torch.dtype, *sizes: int) -> Any:
    """The kernel if it passes its check, or else None, with a warning."""
    try:
        from drafthead.kernels.gpu.checks import checked_kernel

        return checked_kernel(name, twin, device, dtype, *sizes)
    except Exception as error:  # Triton's compiler and its driver raise errors of many kinds
        cost = f"slower, and {_INEXACT}" if name in _NEEDED_FOR_EXACTNESS else "slower"
        warn(f"The GPU kernel {name} is off ({first_line(error)}), so decoding is {cost}.")
        return None


def is_available() -> bool:
    return not acceleration_is_off() and _triton_finds_a_device()


@cache
def _triton_finds_a_device() -> bool:
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # its driver needs libcuda and a C compiler, and reports their absence in several ways
        warn(
            f"The GPU kernels are off, as Triton cannot run ({first_line(error)}). So decoding is slower, and "
            f"{_INEXACT}. {SWITCH}=0 hides this."
        )
        return False
    return True
