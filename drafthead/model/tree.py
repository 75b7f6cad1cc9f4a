"""Draft trees, and the batch of tokens that one forward pass runs.

The whole project uses these letters for shapes: B sequences, N tokens per sequence in a pass, S cache entries that are
attended to, T tokens of a text or a packed batch, R rows of any kind, H hidden size, V vocabulary size, D draft
vocabulary size, A query heads, G key/value heads, d head size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class ForwardBatch:
    """New tokens for some slots of a KV cache. Each attends to its slot's committed tokens and those in `visible`."""

    slots: Sequence[int]
    tokens: Tensor  # [B, N]
    depths: Tensor  # [B, N]: each token's position minus its slot's committed length
    visible: Tensor  # [B, N, P + N] bool, over P uncommitted tokens from earlier passes and the N new ones
    tentative: bool = False  # the tokens are drafts, of which only some will be committed

    @classmethod
    def of_spans(cls, slots: Sequence[int], spans: Sequence[Sequence[int]], device: torch.device) -> Self:
        """A batch with one span of consecutive tokens for each slot, such as a prompt chunk, padded on the right."""
        width = max(map(len, spans))
        tokens = torch.tensor([[*span, *[0] * (width - len(span))] for span in spans], device=device)
        # Padding repeats the last position, so that it never runs off a table of learned positions.
        last = torch.tensor([[len(span) - 1] for span in spans], device=device)
        depths = torch.arange(width, device=device).minimum(last)
        causal = torch.ones(width, width, dtype=torch.bool, device=device).tril()
        return cls(slots, tokens, depths, causal.expand(len(spans), -1, -1))


class Node(NamedTuple):
    """A tree is a list of nodes that starts with the root, and in which every parent comes before its children."""

    token: int
    parent: int = 0  # its index in the list
    score: float = 0.0  # the log-probability that the node is accepted, which is never above its parent's
    # False marks a guess, such as Lookahead's. A guess is never accepted: it is run only for the target's next token.
    is_draft: bool = True


class SampledDraft(NamedTuple):
    token: int
    q: Tensor  # [V]: the drafter's distribution, from which the token was sampled


@dataclass(frozen=True)
class DraftTree:
    """One tree for each sequence. Its root is the sequence's last token, which the target has not read yet.

    Trees are Python lists, because they are so small that a loop over one is faster than a few tensor operations.
    """

    nodes: Sequence[Sequence[Node]]
    q: Tensor | None = None  # [B, N - 1, V], only for sampled chains: the distribution of each draft
    min_width: int = 0  # pads the forward pass, so that the tuner can time a pass of this width

    @classmethod
    def of_roots(cls, roots: Sequence[int]) -> Self:
        """Trees without drafts. Verifying them is plain decoding."""
        return cls([[Node(root)] for root in roots])

    @property
    def width(self) -> int:
        """Tokens per sequence in a pass, padding included."""
        return max(self.min_width, *map(len, self.nodes))

    @property
    def max_guesses(self) -> int:
        return max(sum(not node.is_draft for node in nodes) for nodes in self.nodes)

    def sampled_child(self, row: int, node: int) -> SampledDraft | None:
        """The child of `node` in a sampled chain. It is None at the end of the chain, and for any other tree."""
        if self.q is None or node + 1 >= len(self.nodes[row]):
            return None
        return SampledDraft(self.nodes[row][node + 1].token, self.q[row, node])

    def forward_batch(self, slots: Sequence[int], device: torch.device) -> ForwardBatch:
        """Each node attends to itself and its ancestors. Padding attends only to itself."""
        shape = len(self.nodes), self.width
        tokens, visible = np.zeros(shape, np.int64), np.tile(np.eye(shape[1], dtype=bool), (shape[0], 1, 1))
        for nodes, row_tokens, row_visible in zip(self.nodes, tokens, visible, strict=True):
            row_tokens[: len(nodes)] = [node.token for node in nodes]
            for index, node in enumerate(nodes[1:], start=1):
                row_visible[index, :index] = row_visible[node.parent, :index]
        arrays = (tokens, visible.sum(2) - 1, visible)
        token_ids, depths, mask = (torch.from_numpy(array).to(device) for array in arrays)
        return ForwardBatch(slots, token_ids, depths, mask, tentative=True)


def depths_of(nodes: Sequence[Node]) -> list[int]:
    depths = [0]
    for node in nodes[1:]:
        depths.append(depths[node.parent] + 1)
    return depths


def conditional_probabilities(nodes: Sequence[Node]) -> Iterator[tuple[int, float]]:
    """The index of each draft token, and the probability that it is accepted given that its parent is."""
    for index, node in enumerate(nodes):
        if index and node.is_draft:
            yield index, math.exp(node.score - nodes[node.parent].score)
