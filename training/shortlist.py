"""The draft tokens that a step's loss scores. The output layer would otherwise be half of a step's work.

The target's distribution and the head's are both renormalised over the shortlist. A head that equals the target is
best on every such list, so the loss needs no correction for how the list was drawn.
"""

import torch
from torch import Tensor

from drafthead.data.vocabulary import most_frequent_tokens

_COMMON_SHARE = 0.75


class SampledSoftmax:
    """The step's own tokens, the commonest ones, and a random few, so that no token goes unscored for long."""

    def __init__(self, vocabulary: Tensor, counts: Tensor, size: int | None) -> None:
        self._vocabulary, self._size = vocabulary, min(size or len(vocabulary), len(vocabulary))
        self._is_common = torch.zeros(len(vocabulary))
        self._is_common[most_frequent_tokens(counts[vocabulary], int(_COMMON_SHARE * self._size))] = 1

    def rows(self, replies: Tensor, seed: int) -> Tensor | None:
        """Of the draft vocabulary, or None for all. Every rank gets the same."""
        if self._size == len(self._vocabulary):
            return None
        needed = torch.isin(self._vocabulary, replies)
        luck = torch.rand(len(needed), generator=torch.Generator().manual_seed(seed))
        return (2 * needed + self._is_common + luck).topk(max(self._size, int(needed.sum()))).indices.sort().values
