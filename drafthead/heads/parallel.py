"""Heads that draft all positions in one pass."""

from abc import abstractmethod
from collections.abc import Callable

from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.layers import Context
from drafthead.model.target import Embed, Features

# Opens a context for [B, N] tokens that stand from the root's position on, and that all see each other.
OpenBlock = Callable[[Tensor], Context]


class ParallelHead(Head):
    """With the root at position s, it knows the features before s and predicts tokens s + 1 to s + `steps`."""

    cache_layers = 0

    def write_context(self, features: Features, context: Context) -> None:
        """Leave in the cache what later blocks will attend to."""

    @abstractmethod
    def draft(self, last: Features, roots: Tensor, embed: Embed, open_block: OpenBlock) -> Tensor:
        """[B, steps, width] for the output layer, from the [B, H] features before the [B] roots."""

    def bias_after(self, previous: Tensor) -> Tensor | float:
        """What the token before a draft adds to its logits: [..., D] for [...] tokens."""
        return 0.0
