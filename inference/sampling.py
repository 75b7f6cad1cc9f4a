"""Seeded sampling that no drafter can influence.

The token at a position is the argmax of the processed logits plus Gumbel noise keyed by (seed, position,
token). That is an exact draw from the distribution, and it can be repeated by anyone who holds the seed:
by the verifier in any round, and by a drafter that wants to guess it.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from drafthead.inference.options import SamplingParams
from drafthead.kernels.rows import keyed_gumbel, top

_NUCLEUS_GUESS = 64
_NOISE_ELEMENTS = 1 << 17  # per slice of work, so that the hash's temporaries stay in a CPU's cache


def truncate(logits: Tensor, sampling_params: SamplingParams) -> Tensor:
    """Set to -inf what top-k, top-p and min-p, in turn, rule out of [..., V] logits. Ties at the edge all stay."""
    if 0 < sampling_params.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < top(logits, sampling_params.top_k)[0][..., -1:], -math.inf)
    if sampling_params.top_p < 1:
        logits = logits.masked_fill(logits < _nucleus_floor(logits, sampling_params), -math.inf)
    if sampling_params.min_p > 0:
        floor = logits.amax(-1, keepdim=True) + sampling_params.temperature * math.log(sampling_params.min_p)
        logits = logits.masked_fill(logits < floor, -math.inf)
    return logits


def _nucleus_floor(logits: Tensor, sampling_params: SamplingParams) -> Tensor:
    """The lowest logit in the nucleus. Nuclei are mostly small, so this sorts only as much as it must."""
    probabilities = _scale(logits, sampling_params.temperature).softmax(-1)
    size = _NUCLEUS_GUESS
    while True:
        best, tokens = top(logits, min(size, logits.shape[-1]))
        short = probabilities.gather(-1, tokens).cumsum(-1) < sampling_params.top_p
        if size >= logits.shape[-1] or not short[..., -1].any():
            return best.gather(-1, short[..., :-1].sum(-1, keepdim=True))
        size *= 8


def distribution(logits: Tensor, sampling_params: SamplingParams) -> Tensor:
    """What `perturb` draws from."""
    return warp(logits.float(), sampling_params).softmax(-1)


def warp(logits: Tensor, sampling_params: SamplingParams) -> Tensor:
    """Apply the temperature and the filters, like transformers' sampling warpers."""
    return _scale(truncate(logits, sampling_params), sampling_params.temperature)


def _scale(logits: Tensor, temperature: float) -> Tensor:
    floor = torch.finfo(logits.dtype).tiny  # a temperature may be too small for float32
    return (logits - logits.amax(-1, keepdim=True)) / max(temperature, floor)


def perturb(
    logits: Tensor, sampling_params: Sequence[SamplingParams], positions: Sequence[int], tokens: Tensor
) -> Tensor:
    """Float32 scores whose argmax is the sample. `logits` is [B, N, D], over the target ids in `tokens`.

    Row b's N distributions are all for position `positions[b]`, so they share its noise.
    """
    scores = logits.to(torch.float32, copy=any(sampling_params.temperature for sampling_params in sampling_params))
    for params, rows in _alike(sampling_params):
        if params.temperature > 0:
            step = max(_NOISE_ELEMENTS // scores[0].numel(), 1) if scores.is_cpu else len(rows)
            for start in range(0, len(rows), step):
                some = rows[start : start + step]
                noise = gumbel([(sampling_params[row].seed, positions[row]) for row in some], tokens)
                # Scaling the noise up picks the same token as scaling the logits down, even as it nears 0.
                scores[some] = truncate(scores[some], params).add_(noise[:, None], alpha=params.temperature)
    return scores


def _alike(sampling_params: Sequence[SamplingParams]) -> Iterable[tuple[SamplingParams, list[int]]]:
    groups: dict[SamplingParams, list[int]] = {}
    for row, params in enumerate(sampling_params):
        groups.setdefault(params, []).append(row)
    return groups.items()


def gumbel(keys: Sequence[tuple[int, int]], tokens: Tensor) -> Tensor:
    """[R, D] standard Gumbel noise for each (seed, position) and token id.

    It is an integer hash, because a torch.Generator differs by device and drops half of a seed on a CPU.
    """
    words = torch.tensor([_key_words(*key) for key in keys], dtype=torch.int32, device=tokens.device)
    return keyed_gumbel(words, tokens.int())


def _key_words(seed: int, position: int) -> tuple[int, int]:
    key = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=8).digest()
    return int.from_bytes(key[:4], "little", signed=True), int.from_bytes(key[4:], "little", signed=True)
