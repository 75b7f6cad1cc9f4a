"""The logits processors of OpenAI's API, which transformers does not have."""

from collections.abc import Mapping

import torch
from torch import Tensor

from drafthead.inference.sequence import LogitsProcessor


def logit_bias(biases: Mapping[int, float], device: torch.device) -> LogitsProcessor:
    tokens = torch.tensor(list(biases), device=device)
    values = torch.tensor([list(biases.values())], dtype=torch.float32, device=device)
    return lambda _, scores: scores.index_add(1, tokens, values)


def reply_penalties(presence: float, frequency: float, prompt_length: int) -> LogitsProcessor:
    """Unlike the repetition penalty, these count the tokens of the reply and not those of the prompt."""

    def penalize(ids: Tensor, scores: Tensor) -> Tensor:
        tokens, counts = ids[0, prompt_length:].unique(return_counts=True)
        return scores.index_add(1, tokens, (counts * -frequency - presence).to(scores.dtype)[None])

    return penalize
