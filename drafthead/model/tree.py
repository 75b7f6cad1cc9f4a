"""The draft tree, and the block of tokens that one pass runs.

Shape letters, here and everywhere: B sequences, N tokens in a pass, S cache rows attended to, T packed
tokens, R rows, H hidden width, V vocabulary, D draft vocabulary, A query heads, G key/value heads,
d head size.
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
    """New tokens for some cache slots. Each sees its slot's committed rows, and what `visible` marks."""

    slots: Sequence[int]
    tokens: Tensor  # [B, N]
    depths: Tensor  # [B, N]: position, less the slot's committed length
    visible: Tensor  # [B, N, P + N] bool, over P uncommitted rows written earlier and the N new ones
    tentative: bool = False  # drafts, of which only some will be committed

    @classmethod
    def of_runs(cls, slots: Sequence[int], runs: Sequence[Sequence[int]], device: torch.device) -> Self:
        """Consecutive tokens, such as prompt chunks, padded on the right."""
        width = max(map(len, runs))
        tokens = torch.tensor([[*run, *[0] * (width - len(run))] for run in runs], device=device)
        # Padding repeats the last position, so that it never runs off a table of learned positions.
        last = torch.tensor([[len(run) - 1] for run in runs], device=device)
        depths = torch.arange(width, device=device).minimum(last)
        causal = torch.ones(width, width, dtype=torch.bool, device=device).tril()
        return cls(slots, tokens, depths, causal.expand(len(runs), -1, -1))


class Node(NamedTuple):
    """One node of a tree. A list of them starts with the root, and parents come first."""

    token: int
    parent: int = 0
    score: float = 0.0  # log chance of being accepted; never above the parent's
    candidate: bool = True  # a guess is run for the target's choice after it, but never accepted


TokenPath = tuple[int, ...]  # from below the root down to a node


class Draft(NamedTuple):
    token: int
    q: Tensor  # the distribution that it was drawn from


@dataclass(frozen=True)
class DraftTree:
    """A tree per sequence. Node 0 is the root: emitted, but not yet fed to the target.

    Trees live on the host. They are so small that a loop over one takes less time than a tensor operator or two.
    """

    nodes: Sequence[Sequence[Node]]
    q: Tensor | None = None  # [B, N - 1, V], for sampled chains: what each draft was drawn from
    min_width: int = 0  # to time a pass of that size

    @classmethod
    def of_roots(cls, roots: Sequence[int]) -> Self:
        """Nothing drafted: verifying this is plain decoding."""
        return cls([[Node(root)] for root in roots])

    @property
    def width(self) -> int:
        """Tokens per sequence in a pass, padding included."""
        return max(self.min_width, *map(len, self.nodes))

    @property
    def max_guesses(self) -> int:
        return max(sum(not node.candidate for node in nodes) for nodes in self.nodes)

    def sampled_child(self, row: int, node: int) -> Draft | None:
        if self.q is None or node + 1 >= len(self.nodes[row]):
            return None
        return Draft(self.nodes[row][node + 1].token, self.q[row, node])

    def forward_batch(self, slots: Sequence[int], device: torch.device) -> ForwardBatch:
        """A node sees itself and its ancestors. Padding sees only itself."""
        shape = len(self.nodes), self.width
        tokens, visible = np.zeros(shape, np.int64), np.tile(np.eye(shape[1], dtype=bool), (shape[0], 1, 1))
        for nodes, own_tokens, sees in zip(self.nodes, tokens, visible, strict=True):
            own_tokens[: len(nodes)] = [node.token for node in nodes]
            for index, node in enumerate(nodes[1:], start=1):
                sees[index, :index] = sees[node.parent, :index]
        arrays = (tokens, visible.sum(2) - 1, visible)
        on_device = [torch.from_numpy(array).to(device) for array in arrays]
        return ForwardBatch(slots, on_device[0], on_device[1], on_device[2], tentative=True)


def depths_of(nodes: Sequence[Node]) -> list[int]:
    depths = [0]
    for node in nodes[1:]:
        depths.append(depths[node.parent] + 1)
    return depths


def conditional_probabilities(nodes: Sequence[Node]) -> Iterator[tuple[int, float]]:
    """Each candidate, and the chance that its drafter gives it once its parent stands."""
    for index, node in enumerate(nodes):
        if index and node.candidate:
            yield index, math.exp(node.score - nodes[node.parent].score)


def path_to(nodes: Sequence[Node], index: int) -> TokenPath:
    tokens = []
    while index:
        tokens.append(nodes[index].token)
        index = nodes[index].parent
    return tuple(reversed(tokens))
