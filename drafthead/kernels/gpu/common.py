"""What the kernels share: launching, the layouts that they address, and the product of two tiles.

Triton compiles a kernel again for each alignment of its arguments, and two binaries may sum in different orders. So
inputs are brought to one alignment, and whatever varies between passes is named in `do_not_specialize`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.library import token_stride

_ALIGNMENT = 16  # bytes
_INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Triton launches on the current device, which need not be that of the tensors.

    Multiplies and adds are not fused, since a compiler may fuse them in one copy of an unrolled loop and not another.
    """
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, **constants, enable_fp_fusion=False)


def aligned(x: Tensor) -> Tensor:
    """`x` if it is contiguous and aligned, or else a copy that is."""
    if x.is_contiguous() and x.data_ptr() % _ALIGNMENT == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def with_head_stride(heads: Tensor) -> tuple[Tensor, int]:
    """Return [B, N, A, d] `heads`, which may be a slice of a fused QKV, and its token stride in units of d."""
    stride, size = token_stride(heads), heads.shape[3]
    if stride and stride % size == 0 and heads.data_ptr() % _ALIGNMENT == 0:
        return heads, stride // size
    return aligned(heads), heads.shape[2]


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    if _INTERPRETING:  # the interpreter would multiply the bits of bfloat16 numbers as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    # Three TF32 products are about as precise as one in float32, which has no tensor cores and would spill registers.
    return tl.dot(a, b, accumulator, input_precision="tf32x3" if a.dtype == tl.float32 else None)
