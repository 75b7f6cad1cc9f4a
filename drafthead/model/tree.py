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

from drafthead.kernels.attention import PageTable
from drafthead.kernels.copies import tree_mask
from drafthead.model.graphs import Arrays, upload
from drafthead.model.image_inputs import NO_IMAGES, ImageInputs


@dataclass(frozen=True)
class ForwardBatch:
    """New tokens for some slots of a KV cache. Each attends to its slot's committed tokens and those in `visible`."""

    slots: Sequence[int]
    tokens: Tensor  # [B, N]
    depths: Tensor  # [B, N]: each token's position minus its slot's committed length
    visible: Tensor  # [B, N, P + N] bool, over P uncommitted tokens from earlier passes and the N new ones
    table: PageTable | None = None  # the slots' pages; with None, the cache allocates them
    is_causal: bool = False  # `visible` is a lower triangle, so attention can serve many tokens at once
    tentative: bool = False  # the tokens are drafts, of which only some will be committed
    images: ImageInputs = NO_IMAGES

    @classmethod
    def of_spans(
        cls, slots: Sequence[int], spans: Sequence[Sequence[int]], device: torch.device, table: PageTable | None = None
    ) -> Self:
        """A batch with one span of consecutive tokens for each slot, such as a prompt chunk."""
        (fields,) = upload([span_arrays(spans)], device)
        return cls.of_padded_spans(slots, table, **fields)

    @classmethod
    def of_padded_spans(cls, slots: Sequence[int], table: PageTable | None, tokens: Tensor, last: Tensor) -> Self:
        steps = torch.arange(tokens.shape[1], device=tokens.device)
        # Padding repeats the last position, so that it never runs off a table of learned positions.
        depths, causal = steps.minimum(last[:, None]), steps <= steps[:, None]
        return cls(slots, tokens, depths, causal.expand(len(tokens), -1, -1), table, is_causal=True)

    def part(self, rows: list[int], width: int) -> "ForwardBatch":
        """The first `width` tokens of some spans."""
        tokens, depths, visible = (each[rows, :width] for each in (self.tokens, self.depths, self.visible))
        slots, images = [self.slots[row] for row in rows], self.images.part(rows, width)
        return ForwardBatch(slots, tokens, depths, visible[..., :width], is_causal=True, images=images)


def span_arrays(spans: Sequence[Sequence[int]], min_width: int = 0) -> Arrays:
    """The spans as [B, N] `tokens`, padded on the right, and the [B] index of each one's `last` token."""
    width = max(min_width, *map(len, spans))
    tokens = np.array([[*span, *[0] * (width - len(span))] for span in spans], np.int64)
    return {"tokens": tokens, "last": np.array([len(span) - 1 for span in spans], np.int64)}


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

    This is the host's form, which copying drafters build and policies read. `TreeTensors` is the device's.
    """

    nodes: Sequence[Sequence[Node]]
    q: Tensor | None = None  # [B, N - 1, V], only for sampled chains: the distribution of each draft
    min_width: int = 0  # pads the forward pass, so that the tuner can time a pass of this width

    @classmethod
    def of_roots(cls, roots: Sequence[int]) -> Self:
        """Trees without drafts. Verifying them is plain decoding."""
        return cls([[Node(root)] for root in roots])

    @classmethod
    def of_stacked(cls, rows: Sequence[Sequence[Sequence[float]]], q: Tensor | None = None) -> Self:
        """The inverse of `TreeTensors.stacked`, from its values as lists."""
        nodes = [
            [
                Node(int(token), int(parent), score)
                for token, parent, score in zip(*row, strict=True)
                if score > -math.inf
            ]
            for row in rows
        ]
        return cls(nodes, q)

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

    def arrays(self, width: int) -> Arrays:
        """The `tokens` and `parents` of `TreeTensors`."""
        tokens = [[node.token for node in nodes] + [0] * (width - len(nodes)) for nodes in self.nodes]
        parents = [[*(node.parent for node in nodes), *range(len(nodes), width)] for nodes in self.nodes]
        return {"tokens": np.array(tokens, np.int64), "parents": np.array(parents, np.int64)}

    def forward_batch(self, slots: Sequence[int], device: torch.device) -> ForwardBatch:
        (fields,) = upload([self.arrays(self.width)], device)
        return TreeTensors(**fields).forward_batch(slots)


class TreeTensors(NamedTuple):
    """A batch of trees on a device, in the order of `DraftTree`. Nodes of padding are their own parents."""

    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N]
    scores: Tensor | None = None  # [B, N], if they were drafted there
    q: Tensor | None = None

    def forward_batch(self, slots: Sequence[int], table: PageTable | None = None) -> ForwardBatch:
        """Each node attends to itself and its ancestors."""
        visible, depths = tree_mask(self.parents)
        return ForwardBatch(slots, self.tokens, depths, visible, table, self.tokens.shape[1] == 1, tentative=True)

    def stacked(self) -> Tensor:
        """[B, 3, N], for `DraftTree.of_stacked`. One float32 tensor is one read, and holds any token id exactly."""
        assert self.scores is not None
        return torch.stack([self.tokens.float(), self.parents.float(), self.scores], dim=1)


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
