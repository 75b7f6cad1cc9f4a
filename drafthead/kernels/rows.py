"""Row-wise operations: RMSNorm, RoPE, gates and top-k. Each takes a kernel if one fits, or its PyTorch twin."""

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels import gpu
from drafthead.kernels.library import kernels_run_in, kernels_support, launch, with_token_stride

_MAX_KERNEL_K = 128  # the kernel's insertion sort is slower than PyTorch for a larger k
_ADD, _SIGMOID_GATE, _SILU_GATE = range(3)  # the operations of `Pairwise` in rows.h


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """`gain` is [H], or [A, d] to give each attention head its own. It has the dtype of `x`, or float32."""
    fits = gain.dtype in (x.dtype, torch.float32) and gain.shape == x.shape[-gain.dim() :] and not gain.requires_grad
    width = x.shape[-1]
    if not (fits and kernels_support(x)):
        kernel = gpu.kernel("rms_norm", _rms_norm, x, width) if fits and gain.dim() == 1 else None
        return (kernel or _rms_norm)(x, gain, eps)
    x, gain, y = x.contiguous(), gain.contiguous(), x.new_empty(x.shape)
    numbers = gain.dtype == torch.bfloat16, x.numel() // width, gain.numel() // width, width, eps
    launch("rms_norm", x.dtype, x.numel(), (x, gain, y), numbers)
    return y


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    if gain.dtype != x.dtype:
        return _rms_norm(x.to(gain.dtype), gain, eps).to(x.dtype)
    if gain.dim() > 1:
        return torch.rms_norm(x, x.shape[-1:], None, eps) * gain
    return torch.rms_norm(x, x.shape[-1:], gain, eps)


def angles(positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """RoPE's [..., 1, d] cosines and sines, times `scale`. Half of the [d] frequencies negate the rest."""
    if not (kernels_support(frequencies) and kernels_run_in(dtype) and positions.dtype == torch.int64):
        turned = positions[..., None, None] * frequencies
        cos, sin = (turned.cos(), turned.sin()) if scale == 1 else (turned.cos() * scale, turned.sin() * scale)
        return cos.to(dtype), sin.to(dtype)
    cos, sin = (positions.new_empty((*positions.shape, 1, len(frequencies)), dtype=dtype) for _ in range(2))
    tensors = positions.contiguous(), frequencies, cos, sin
    launch("angles", dtype, 32 * cos.numel(), tensors, (positions.numel(), len(frequencies), scale))
    return cos, sin


def rotate(x: Tensor, cos: Tensor, sin: Tensor, gains: Tensor | None = None, eps: float = 0.0) -> Tensor:
    """Apply RoPE to [B, N, A, d] in transformers' rotate-half form. `cos` and `sin` are those of a `Rotation`.

    With [A, d] `gains`, each head is RMS-normed first.
    """
    batch, new, heads, size = x.shape
    fits = cos.shape == sin.shape == (batch, new, 1, size) and x.dtype == cos.dtype == sin.dtype
    if not (fits and kernels_support(x)):
        kernel = gpu.kernel("rotate", _rotate, x, heads, size) if fits else None
        return (kernel or _rotate)(x, cos, sin, gains, eps)
    x, stride = with_token_stride(x if gains is None else rms_norm(x, gains, eps))
    cos, sin, y = cos.contiguous(), sin.contiguous(), x.new_empty(x.shape)
    launch("rotate", x.dtype, y.numel(), (x, cos, sin, y), (stride, batch * new, heads, size))
    return y


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, gains: Tensor | None, eps: float) -> Tensor:
    x = x if gains is None else _rms_norm(x, gains, eps)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def silu_gate(x: Tensor) -> Tensor:
    """silu(gate) * up, where the last axis is the gate and then the up projection."""
    if kernels_support(x):
        gate, up = x.contiguous().chunk(2, -1)
        return _pairwise(_SILU_GATE, gate, up, stride=x.shape[-1])
    return (gpu.kernel("silu_gate", _silu_gate, x, x.shape[-1]) or _silu_gate)(x)


def _silu_gate(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate).mul_(up)


def silu_times(gate: Tensor, up: Tensor) -> Tensor:
    """The same for two tensors, and with gradients."""
    if not (kernels_support(gate) and kernels_support(up)):
        return F.silu(gate) * up
    return _pairwise(_SILU_GATE, gate.contiguous(), up.contiguous())


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate). On a CPU, PyTorch's sigmoid rounds a value differently near the end of a tensor."""
    if not kernels_support(x):
        return x * gate.sigmoid()
    return _pairwise(_SIGMOID_GATE, x.contiguous(), gate.expand_as(x).contiguous())


def add_into(y: Tensor, a: Tensor, b: Tensor) -> bool:
    """y = a + b with PyTorch's bits, or False if the kernel cannot add these."""
    fits = all(each.shape == y.shape and each.dtype == y.dtype and each.is_contiguous() for each in (y, a, b))
    if fits := fits and y.dim() > 0 and kernels_support(y):
        _pairwise(_ADD, a, b, y=y)
    return fits


def _pairwise(operation: int, a: Tensor, b: Tensor, stride: int = 0, y: Tensor | None = None) -> Tensor:
    assert a.dtype == b.dtype and a.shape == b.shape
    y, width = a.new_empty(a.shape) if y is None else y, a.shape[-1]
    launch("pairwise", a.dtype, a.numel(), (a, b, y), (operation, a.numel() // width, width, stride or width))
    return y


def top(scores: Tensor, count: int, sharpness: float = 0.0) -> tuple[Tensor, Tensor]:
    """Like `topk` along the last axis. With a `sharpness`, the values are those of log_softmax(sharpness * scores)."""
    *leading, width = scores.shape
    if not (kernels_support(scores) and scores.dtype == torch.float32 and 0 < count <= min(width, _MAX_KERNEL_K)):
        scores = (scores * sharpness).log_softmax(-1) if sharpness else scores
        return scores.max(-1, keepdim=True) if count == 1 else scores.topk(count)  # `max` breaks ties by index
    scores, values = scores.contiguous(), scores.new_empty((*leading, count))
    indices = scores.new_empty((*leading, count), dtype=torch.long)
    rows = scores.numel() // width
    launch("top", scores.dtype, (rows - 1) * 4 * width, (scores, values, indices), (rows, width, count, sharpness))
    return values, indices
