"""Row-wise operations: RMSNorm, RoPE, gates and top-k. Each takes a kernel if one fits, or its PyTorch twin."""

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels import gpu
from drafthead.kernels.library import is_bfloat16, kernels_support, library, with_token_stride

_MAX_KERNEL_K = 128  # the kernel's insertion sort is slower than PyTorch for a larger k


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """`gain` is [H], or [A, d] to give each attention head its own. It has the dtype of `x`, or float32."""
    fits = gain.dtype in (x.dtype, torch.float32) and gain.shape == x.shape[-gain.dim() :] and not gain.requires_grad
    width = x.shape[-1]
    if not (fits and kernels_support(x)):
        kernel = gpu.kernel("rms_norm", _rms_norm, x, width) if fits and gain.dim() == 1 else None
        return (kernel or _rms_norm)(x, gain, eps)
    x, gain, y = x.contiguous(), gain.contiguous(), x.new_empty(x.shape)
    rows = (x.numel() // width, gain.numel() // width)
    pointers = (x.data_ptr(), gain.data_ptr(), y.data_ptr())
    library().run_rms_norm(is_bfloat16(x), is_bfloat16(gain), *pointers, *rows, width, eps)
    return y


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    if gain.dtype != x.dtype:
        return _rms_norm(x.to(gain.dtype), gain, eps).to(x.dtype)
    if gain.dim() > 1:
        return torch.rms_norm(x, x.shape[-1:], None, eps) * gain
    return torch.rms_norm(x, x.shape[-1:], gain, eps)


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
    pointers = (cos.data_ptr(), sin.data_ptr(), y.data_ptr())
    library().run_rotate(is_bfloat16(x), x.data_ptr(), stride, *pointers, batch * new, heads, size)
    return y


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, gains: Tensor | None, eps: float) -> Tensor:
    x = x if gains is None else _rms_norm(x, gains, eps)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def silu_gate(x: Tensor) -> Tensor:
    """silu(gate) * up, where the last axis is the gate and then the up projection. A CPU's is part of linear.h."""
    return (gpu.kernel("silu_gate", _silu_gate, x, x.shape[-1]) or _silu_gate)(x)


def _silu_gate(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate).mul_(up)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate). On a CPU, PyTorch's sigmoid rounds a value differently near the end of a tensor."""
    if not kernels_support(x):
        return x * gate.sigmoid()
    assert x.dtype == gate.dtype
    x, gate, y = x.contiguous(), gate.expand_as(x).contiguous(), x.new_empty(x.shape)
    library().run_sigmoid_gate(is_bfloat16(x), x.data_ptr(), gate.data_ptr(), y.data_ptr(), x.numel())
    return y


def top(scores: Tensor, count: int, sharpness: float = 0.0) -> tuple[Tensor, Tensor]:
    """Like `topk` along the last axis. With a `sharpness`, the values are those of log_softmax(sharpness * scores)."""
    *leading, width = scores.shape
    if not (kernels_support(scores) and scores.dtype == torch.float32 and 0 < count <= min(width, _MAX_KERNEL_K)):
        scores = (scores * sharpness).log_softmax(-1) if sharpness else scores
        return scores.max(-1, keepdim=True) if count == 1 else scores.topk(count)  # `max` breaks ties by index
    scores, values = scores.contiguous(), scores.new_empty((*leading, count))
    indices = torch.empty_like(values, dtype=torch.long)
    pointers = (scores.data_ptr(), values.data_ptr(), indices.data_ptr())
    library().run_top(*pointers, scores.numel() // width, width, count, sharpness, torch.get_num_threads())
    return values, indices
