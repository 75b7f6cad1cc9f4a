"""Choose the reduced draft vocabulary. A full output layer would cost more than all the rest of a head."""

from collections.abc import Iterable

import torch
from torch import Tensor


def count_tokens(replies: Iterable[Tensor], vocab_size: int) -> Tensor:
    counts = torch.zeros(vocab_size, dtype=torch.long)
    for tokens in replies:
        counts += tokens.bincount(minlength=vocab_size)
    return counts


def most_frequent_tokens(counts: Tensor, size: int) -> Tensor:
    """The `size` most frequent ids, ascending. Ties go to low ids, which most tokenizers give to common text."""
    return counts.argsort(descending=True, stable=True)[:size].sort().values
