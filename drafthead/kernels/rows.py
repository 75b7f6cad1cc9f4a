"""The Python side of rows.h: RMSNorm, RoPE, top-k and Gumbel noise, each with its PyTorch fallback."""

import torch
from torch import Tensor

from drafthead.kernels.library import is_bfloat16, kernels_support, library, with_token_stride

_MAX_KERNEL_K = 128  # the kernel's insertion sort is slower than PyTorch for a larger k


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    if not (kernels_support(x) and kernels_support(gain) and x.dtype == gain.dtype and gain.shape == x.shape[-1:]):
        return torch.rms_norm(x, x.shape[-1:], gain, eps)
    x, gain, y, width = x.contiguous(), gain.contiguous(), x.new_empty(x.shape), len(gain)
    library().run_rms_norm(is_bfloat16(x), x.data_ptr(), gain.data_ptr(), y.data_ptr(), x.numel() // width, width, eps)
    return y


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to [B, N, A, d] in transformers' rotate-half form. `cos` and `sin` are those of a `Rotation`."""
    batch, new, heads, size = x.shape
    if not (
        kernels_support(x) and cos.shape == sin.shape == (batch, new, 1, size) and x.dtype == cos.dtype == sin.dtype
    ):
        return torch.addcmul(x * cos, x.roll(size // 2, -1), sin)
    (x, stride), cos, sin, y = with_token_stride(x), cos.contiguous(), sin.contiguous(), x.new_empty(x.shape)
    pointers = (cos.data_ptr(), sin.data_ptr(), y.data_ptr())
    library().run_rotate(is_bfloat16(x), x.data_ptr(), stride, *pointers, batch * new, heads, size)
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


def keyed_gumbel(keys: Tensor, tokens: Tensor) -> Tensor:
    """[R, D] standard Gumbel noise: a hash of [R, 2] keys and [D] tokens, which are int32."""
    assert keys.dtype == tokens.dtype == torch.int32 and keys.shape[1:] == (2,)
    noise = keys.new_empty((len(keys), len(tokens)), dtype=torch.float32)
    if kernels_support(noise):
        keys, tokens = keys.contiguous(), tokens.contiguous()
        pointers = (keys.data_ptr(), tokens.data_ptr(), noise.data_ptr())
        library().run_gumbel(*pointers, *noise.shape, torch.get_num_threads())
        return noise
    bits = _scramble(_scramble(tokens + keys[:, :1]).bitwise_xor_(keys[:, 1:]))
    # An unlikely token is sampled only when its uniform number is near 0, which is where floats are most precise.
    uniform = noise.copy_(bits.bitwise_and_(0x7FFFFFFF)).add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in place. Products wrap, and the masks make signed shifts logical."""
    x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(0x85EBCA6B - 2**32)
    x.bitwise_xor_((x >> 13).bitwise_and_(0x7FFFF)).mul_(0xC2B2AE35 - 2**32)
    return x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF))
