"""The reduced draft vocabulary: a head's output layer costs more than the rest of it together."""

from collections.abc import Iterable

import torch
from torch import Tensor


def commonest_tokens(replies: Iterable[Tensor], size: int, vocab_size: int) -> Tensor:
    """The `size` commonest tokens, ascending. Ties go to low ids, which most tokenizers give to common text."""
    counts = torch.zeros(vocab_size, dtype=torch.long)
    for tokens in replies:
        counts += tokens.bincount(minlength=vocab_size)
    return counts.argsort(descending=True, stable=True)[:size].sort().values
