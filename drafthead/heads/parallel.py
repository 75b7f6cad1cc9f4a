"""Heads that draft all positions in one forward pass."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.layers import Context
from drafthead.heads.packed_attention import KeysAndValues, PackedAttention
from drafthead.model.attention import FULL_ATTENTION, AttentionPattern
from drafthead.model.packed import PackedBatch, to_device
from drafthead.model.target import Embed, Features

# Returns the context for a block: [B, N] tokens that start at the root's position and all attend to each other.
OpenBlock = Callable[[Tensor], Context]


class ParallelHead(Head):
    """With the root at position s, the head reads the features before s, and predicts tokens s + 1 to s + K."""

    def write_context(self, features: Features, context: Context) -> None:
        """Write the keys and values of [B, N, H] features, for later blocks to attend to."""

    @abstractmethod
    def draft(self, last: Features, roots: Tensor, embed: Embed, open_block: OpenBlock) -> Tensor:
        """The [B, K, H] input of `lm_head`, from the [B] root tokens and the [B, H] features just before them."""

    def logits_after(self, hidden: Tensor, logits: Tensor, previous: Tensor) -> Tensor:
        """The [B, W or 1, D] logits of a draft position after each of the [B, W] tokens at the position before it.

        `hidden`, [B, H], and `logits`, [B, D], are the input and the output of `lm_head` at that position.
        """
        return logits[:, None]


class PackedBlocks:
    """The `Context` of a parallel head in training, with one block after each of the [R] `rows` of a packed batch.

    A block attends to itself, and to its sample strictly before its root. `context` has the keys and values of the
    samples, if other blocks have written them already.
    """

    def __init__(self, packed: PackedBatch, rows: Tensor, context: "PackedBlocks | None" = None) -> None:
        self.positions = packed.positions[None]
        self._attention = PackedAttention(packed, rows)
        self._root_positions = to_device(packed.host_positions[rows, None] + 1, packed.device)
        self._prefix: dict[int, KeysAndValues] = context._prefix if context else {}

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._prefix[layer] = keys[0], values[0]

    def open(self, tokens: Tensor) -> Context:
        self.positions = self._root_positions + torch.arange(tokens.shape[1], device=tokens.device)
        return self

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, pattern: AttentionPattern = FULL_ATTENTION) -> Tensor:
        return self._attention.attend(q, self._prefix[layer], (k, v), pattern)
