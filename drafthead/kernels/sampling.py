"""The two steps of sampling that read every logit: finding where the filters cut off, and adding the noise."""

import math

import torch
from torch import Tensor

from drafthead.kernels import gpu
from drafthead.kernels.library import kernels_support, launch
from drafthead.kernels.rows import top

_FIRST_NUCLEUS_SIZE = 64


def filter_floors(logits: Tensor, temperatures: Tensor, filters: Tensor) -> Tensor:
    """The lowest of [R, V] float32 logits that top-k, top-p and min-p keep, applied in that order, as [R].

    A row of `filters` is k (0 is off), p, and the offset from the best logit at which min-p cuts.
    """
    return (gpu.kernel("filter_floors", _filter_floors, logits) or _filter_floors)(logits, temperatures, filters)


def _filter_floors(logits: Tensor, temperatures: Tensor, filters: Tensor) -> Tensor:
    """Most nuclei are small, so a CPU sorts only as many tokens as it must. A GPU cannot look without waiting."""
    (top_k, top_p, min_p_offset), width = filters.split(1, dim=1), logits.shape[1]
    top_k, has_top_p = top_k.long().masked_fill(top_k >= width, 0), top_p < 1
    size = min(max(int(top_k.max()), _FIRST_NUCLEUS_SIZE), width) if logits.is_cpu else width
    best, tokens = top(logits, size)
    floors = best.gather(1, (top_k - 1).clamp(min=0)).masked_fill(top_k == 0, -math.inf)
    if not logits.is_cpu or has_top_p.any():
        probabilities = scaled(logits.masked_fill(logits < floors, -math.inf), temperatures).softmax(-1)
        while True:
            is_short = (probabilities.gather(1, tokens).cumsum(1) < top_p) & has_top_p
            if size == width or not is_short[:, -1].any():
                break
            best, tokens = top(logits, size := min(8 * size, width))
        nucleus_floors = best.gather(1, is_short[:, :-1].sum(1, keepdim=True))
        floors = floors.maximum(nucleus_floors.masked_fill(~has_top_p, -math.inf))
    return floors.maximum(best[:, :1] + min_p_offset)[:, 0]


def scaled(logits: Tensor, temperatures: Tensor) -> Tensor:
    """Divide [R, V] logits by their [R] temperatures, which may be too small for float32 or 0."""
    return (logits - logits.amax(-1, keepdim=True)) / temperatures.clamp(min=torch.finfo(logits.dtype).tiny)[:, None]


def add_noise(logits: Tensor, temperatures: Tensor, keys: Tensor, tokens: Tensor, floors: Tensor | None) -> Tensor:
    """Add Gumbel noise times the [R] temperatures to [R, N, D] float32 logits, and drop those below [R, N] `floors`.

    The noise is a hash of [R, 2] keys and [D] tokens, both int32. Multiplying it by the temperature picks the same
    token as dividing the logits, and cannot overflow.
    """
    assert keys.dtype == tokens.dtype == torch.int32 and logits.dtype == temperatures.dtype == torch.float32
    assert keys.shape == (len(logits), 2) and tokens.shape == logits.shape[2:] and len(temperatures) == len(logits)
    if not kernels_support(logits):
        return (gpu.kernel("add_noise", _add_noise, logits) or _add_noise)(logits, temperatures, keys, tokens, floors)
    inputs = [None if each is None else each.contiguous() for each in (logits, temperatures, keys, tokens, floors)]
    scores = logits.new_empty(logits.shape)
    launch("perturb", logits.dtype, 4 * logits.numel(), (*inputs, scores), logits.shape)
    return scores


def _add_noise(logits: Tensor, temperatures: Tensor, keys: Tensor, tokens: Tensor, floors: Tensor | None) -> Tensor:
    scores = torch.addcmul(logits, _gumbel(keys, tokens)[:, None], temperatures[:, None, None])
    return scores if floors is None else scores.masked_fill_(logits < floors[..., None], -math.inf)


def _gumbel(keys: Tensor, tokens: Tensor) -> Tensor:
    bits = _scramble(_scramble(tokens + keys[:, :1]).bitwise_xor_(keys[:, 1:]))
    # An unlikely token is sampled only when its uniform number is near 0, which is where floats are most precise.
    uniform = bits.bitwise_and_(0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in place. Products wrap, and the masks make signed shifts logical."""
    x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(0x85EBCA6B - 2**32)
    x.bitwise_xor_((x >> 13).bitwise_and_(0x7FFFF)).mul_(0xC2B2AE35 - 2**32)
    return x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF))
