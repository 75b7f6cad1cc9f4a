"""Matmuls on CUDA that give a row the same bits in any batch, so that a tree cannot change a 16-bit model's tokens.

cuBLAS picks a kernel by the number of rows, and kernels sum in different orders. With split-K off most of them agree,
but nothing promises it. So every row count is tried, and one that disagrees is padded to the next that agrees.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels import gpu

SWITCH = "DRAFTHEAD_EXACT"

_MAX_ROWS = 1024  # a larger input goes in chunks
_FREE_ROWS = 64  # up to here a matmul takes the time to read its weights, so padding is free
_DISTINCT_OUTPUTS = 256  # of the trial's weights
_ALIGNMENT = 16  # bytes; cuBLASLt picks other kernels for a pointer that is not aligned so
_SETTINGS = {
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
    torch.float16: "allow_fp16_reduced_precision_reduction",
}

_settings_lock = threading.Lock()


def exactness_is_off() -> bool:
    """Whether the user prefers the fastest matmuls to output that is exactly plain decoding's."""
    return os.environ.get(SWITCH, "").lower() in ("0", "false")


def invariant_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """cuBLASLt if it passes the trial, or else our Triton kernel. It is None where neither can serve."""
    # Without the attention kernel, a token's bits depend on the tree whatever the matmuls do.
    if not (weight.is_cuda and weight.dtype in _SETTINGS and gpu.is_available()):
        return None
    weight = _aligned(weight)
    if padded_rows := _padded_rows(*weight.shape, bias is not None, weight.dtype, weight.device):
        return partial(_padded_linear, weight=weight, bias=bias, padded_rows=padded_rows)
    kernel = gpu.kernel("matmul", F.linear, weight, *weight.shape)
    return partial(kernel, weight=weight, bias=bias) if kernel else None


def _padded_linear(x: Tensor, weight: Tensor, bias: Tensor | None, padded_rows: Sequence[int]) -> Tensor:
    rows = _aligned(x.reshape(-1, x.shape[-1]))
    whole, rest = divmod(len(rows), _MAX_ROWS)
    y = x.new_empty((whole * _MAX_ROWS + padded_rows[rest], len(weight)))
    with _without_split_k(x.dtype):
        for start in range(0, len(rows), _MAX_ROWS):
            chunk, out = rows[start : start + _MAX_ROWS], y[start : start + _MAX_ROWS]
            if len(chunk) < len(out):
                padded = x.new_empty((len(out), x.shape[-1]))  # rows do not mix, so the padding may hold anything
                padded[: len(chunk)] = chunk
                chunk = padded
            _matmul(chunk, weight, bias, out)
    return y[: len(rows)].view(*x.shape[:-1], len(weight))


def _matmul(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def _aligned(x: Tensor) -> Tensor:
    return x.contiguous() if x.data_ptr() % _ALIGNMENT == 0 else x.clone(memory_format=torch.contiguous_format)


@contextmanager
def _without_split_k(dtype: torch.dtype) -> Iterator[None]:
    """The settings belong to the process, so they are put back. Only cuBLASLt can run while split-K is off."""
    cuda, setting = torch.backends.cuda, _SETTINGS[dtype]
    with _settings_lock:
        reduction = getattr(cuda.matmul, setting), getattr(cuda.matmul, f"{setting}_split_k")
        library = cuda.preferred_blas_library()
        try:
            cuda.preferred_blas_library("cublaslt")
            setattr(cuda.matmul, setting, (False, False))
            yield
        finally:
            setattr(cuda.matmul, setting, reduction)
            cuda.preferred_blas_library(library)


@cache
def _padded_rows(
    outputs: int, inputs: int, has_bias: bool, dtype: torch.dtype, device: torch.device
) -> list[int] | None:
    """For each row count, the lowest from there on that gives a whole chunk's bits. None if that costs too much."""
    try:
        # PyTorch warns that choosing the library is experimental, which the user can do nothing about.
        with warnings.catch_warnings(action="ignore"), _without_split_k(dtype):
            agrees = _agreeing_row_counts(*_cancelling_inputs(outputs, inputs, has_bias, dtype, device))
    except (AttributeError, RuntimeError):  # before 2.10, PyTorch cannot turn split-K off
        return None
    if not agrees[-1]:
        return None
    padded = [agrees.index(True, rows) + 1 for rows in range(_MAX_ROWS)]
    is_cheap = all(count <= max(2 * rows, _FREE_ROWS) for rows, count in enumerate(padded, 1))
    return [0, *padded] if is_cheap else None


def _agreeing_row_counts(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[bool]:
    """All rows of `x` are the same, so this also finds a kernel in which a row's bits depend on its place."""
    y = x.new_empty((len(x), len(weight)))
    expected = _matmul(x, weight, bias, y)[0].clone()
    agrees = [(_matmul(x[:rows], weight, bias, y[:rows]) == expected).all() for rows in range(1, len(x) + 1)]
    return torch.stack(agrees).tolist()


def _cancelling_inputs(
    outputs: int, inputs: int, has_bias: bool, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Every product also occurs negated, so an output is nothing but rounding error, which any other order changes.

    With ordinary weights, rounding to 16 bits would hide nearly all such differences.
    """
    generator = torch.Generator().manual_seed(0)
    halves = 16 * torch.randn(1 + _DISTINCT_OUTPUTS, inputs // 2, generator=generator, device="cpu")
    mirrored = halves[:, torch.randperm(inputs // 2, generator=generator, device="cpu")]
    mirrored[0] *= -1
    rows = F.pad(torch.cat([halves, mirrored], 1), (0, inputs % 2)).to(device, dtype)
    weight = rows[1 + torch.arange(outputs, device=device) % _DISTINCT_OUTPUTS]
    bias = weight[:, 0] * 2**-14 if has_bias else None  # a larger bias would swamp the errors
    return rows[0].repeat(_MAX_ROWS, 1), weight, bias
