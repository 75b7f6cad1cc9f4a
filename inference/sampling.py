"""Seeded sampling that no drafter can influence, by the Gumbel-max trick.

The token at a position is the argmax of the logits plus Gumbel noise, and the noise is a hash of the seed, the position
and the token id. That is an exact draw from the distribution. Whoever has the seed can repeat it: the verifier in any
round, and a drafter that wants to guess the sample.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from drafthead.inference.options import SamplingParams
from drafthead.kernels.rows import keyed_gumbel, top

_FIRST_NUCLEUS_SIZE = 64
_NOISE_ELEMENTS = 1 << 17  # a CPU adds noise to this many logits at once, so that the temporaries stay in its cache


def truncate(logits: Tensor, params: SamplingParams) -> Tensor:
    """Apply top-k, top-p and min-p, in that order, to [..., V] logits. Tokens that tie at a cut-off are all kept."""
    if 0 < params.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < top(logits, params.top_k)[0][..., -1:], -math.inf)
    if params.top_p < 1:
        logits = logits.masked_fill(logits < _nucleus_floor(logits, params), -math.inf)
    if params.min_p > 0:
        floor = logits.amax(-1, keepdim=True) + params.temperature * math.log(params.min_p)
        logits = logits.masked_fill(logits < floor, -math.inf)
    return logits


def _nucleus_floor(logits: Tensor, params: SamplingParams) -> Tensor:
    """The lowest logit that top-p keeps. Most nuclei are small, so this sorts only as many tokens as it must."""
    probabilities = _scale(logits, params.temperature).softmax(-1)
    size = _FIRST_NUCLEUS_SIZE
    while True:
        best, tokens = top(logits, min(size, logits.shape[-1]))
        below_top_p = probabilities.gather(-1, tokens).cumsum(-1) < params.top_p
        if size >= logits.shape[-1] or not below_top_p[..., -1].any():
            return best.gather(-1, below_top_p[..., :-1].sum(-1, keepdim=True))
        size *= 8


def warp(logits: Tensor, params: SamplingParams) -> Tensor:
    """Apply the temperature and the filters, like transformers' logits warpers."""
    return _scale(truncate(logits, params), params.temperature)


def distribution(logits: Tensor, params: SamplingParams) -> Tensor:
    """The probabilities with which the argmax of `perturb` picks each token."""
    return warp(logits.float(), params).softmax(-1)


def _scale(logits: Tensor, temperature: float) -> Tensor:
    floor = torch.finfo(logits.dtype).tiny  # a temperature may be too small for float32
    return (logits - logits.amax(-1, keepdim=True)) / max(temperature, floor)


def perturb(
    logits: Tensor, sampling_params: Sequence[SamplingParams], positions: Sequence[int], token_ids: Tensor
) -> Tensor:
    """Turn [B, N, D] logits into float32 scores whose argmax is the sample. `token_ids` [D] are the target's ids.

    The N distributions of batch row b are all for position `positions[b]`, so they share that position's noise.
    """
    rows_by_params: dict[SamplingParams, list[int]] = defaultdict(list)
    for row, params in enumerate(sampling_params):
        if params.temperature > 0:
            rows_by_params[params].append(row)
    scores = logits.to(torch.float32, copy=bool(rows_by_params))
    for params, all_rows in rows_by_params.items():
        step = max(_NOISE_ELEMENTS // scores[0].numel(), 1) if scores.is_cpu else len(all_rows)
        for start in range(0, len(all_rows), step):
            rows = all_rows[start : start + step]
            noise = gumbel([(sampling_params[row].seed, positions[row]) for row in rows], token_ids)
            # Multiplying the noise by the temperature picks the same token as dividing the logits, and cannot overflow.
            scores[rows] = truncate(scores[rows], params).add_(noise[:, None], alpha=params.temperature)
    return scores


def gumbel(keys: Sequence[tuple[int, int]], token_ids: Tensor) -> Tensor:
    """Standard Gumbel noise, [R, D], for R keys of (seed, position) and D token ids.

    It comes from an integer hash, because a torch.Generator differs by device and drops half of a seed on a CPU.
    """
    words = torch.tensor([_key_words(*key) for key in keys], dtype=torch.int32, device=token_ids.device)
    return keyed_gumbel(words, token_ids.int())


def _key_words(seed: int, position: int) -> tuple[int, int]:
    key = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=8).digest()
    return int.from_bytes(key[:4], "little", signed=True), int.from_bytes(key[4:], "little", signed=True)
