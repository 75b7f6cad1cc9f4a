"""The two rules for the target's token after a node. Verification then only asks whether a child carries it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.inference.options import SamplingParams
from drafthead.inference.sampling import distribution, gumbel, perturb
from drafthead.kernels.rows import top
from drafthead.model.tree import Draft
from drafthead.runtime.hashing import derive_seed

NOT_FINITE = -1  # in place of a token, for logits that have overflowed


@dataclass(frozen=True)
class Decision:
    """R nodes at which the target is to choose."""

    logits: Tensor  # [R, V] float32, after the logits processors
    sampling_params: Sequence[SamplingParams]
    positions: Sequence[int]
    drafts: Sequence[Draft | None]  # each node's child, where it was sampled


Rule = Callable[[Decision], list[int]]


def keyed(decision: Decision) -> list[int]:
    """The argmax under noise keyed by seed and position, which is the same token whatever was drafted."""
    vocabulary = _all_tokens(decision.logits.shape[1], decision.logits.device)
    scores = perturb(decision.logits[:, None], decision.sampling_params, decision.positions, vocabulary)
    best, tokens = (found[:, 0].tolist() for found in top(scores[:, 0], 1))
    return [token if math.isfinite(score) else NOT_FINITE for score, token in zip(best, tokens, strict=True)]


def rejection(decision: Decision) -> list[int]:
    """Keep a sampled draft with chance min(1, p / q), or else draw from what is left of p (Leviathan et al., 2023).

    Where no draft was sampled, the keyed draw is this very rule: a fixed draft passes with chance p.
    """
    tokens = keyed(decision)
    for row, (draft, sampling_params) in enumerate(zip(decision.drafts, decision.sampling_params, strict=True)):
        if draft and sampling_params.temperature and tokens[row] != NOT_FINITE:
            seed = derive_seed(sampling_params.seed, "rejection")  # apart from the noise that drew the draft
            p = distribution(decision.logits[row], sampling_params)
            tokens[row] = _keep_or_replace(p, *draft, seed, decision.positions[row])
    return tokens


def _keep_or_replace(p: Tensor, token: int, q: Tensor, seed: int, position: int) -> int:
    q = F.pad(q.to(p.device), (0, len(p) - len(q)))
    residual = (p - q).clamp(min=0)
    uniform = derive_seed(seed, position) / 2**63
    if uniform * float(q[token]) < float(p[token]) or not residual.any():
        return token
    noise = gumbel([(seed, position)], _all_tokens(len(p), p.device))[0]
    return int((residual.log() + noise).argmax())


@lru_cache(maxsize=4)
def _all_tokens(count: int, device: torch.device) -> Tensor:
    """Making them anew would take longer than the argmax does."""
    return torch.arange(count, device=device)
