"""Log-probabilities under the target's raw logits, before any processor or temperature, as vLLM reports them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.model.target import Target

_LOGITS_PER_SLICE = 2**24  # a prompt's logits are computed in slices of this many values, which is 64 MiB


class TokenLogprobs(NamedTuple):
    logprob: float  # of the token that stands at this position
    top: Sequence[tuple[int, float]]  # the likeliest tokens there with their log-probabilities, the likeliest first


def token_logprobs(logprobs: Tensor, tokens: Sequence[int], count: int) -> list[TokenLogprobs]:
    """Pick the R `tokens` and the `count` likeliest from [R, V] log-probabilities."""
    own = logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])[:, 0].tolist()
    values, ids = (each.tolist() for each in logprobs.topk(min(count, logprobs.shape[1])))
    return [TokenLogprobs(own[row], list(zip(ids[row], values[row], strict=True))) for row in range(len(own))]


def prompt_logprobs(target: Target, hidden: Tensor, next_tokens: Sequence[int], count: int) -> list[TokenLogprobs]:
    """Score the token that follows each of the first rows of the [T, H] last hidden states."""
    rows, result = max(_LOGITS_PER_SLICE // target.vocab_size, 1), []
    for start in range(0, len(next_tokens), rows):
        tokens = next_tokens[start : start + rows]
        logits = target.logits(hidden[start : start + len(tokens)])
        result += token_logprobs(logits.log_softmax(-1, dtype=torch.float32), tokens, count)
    return result
