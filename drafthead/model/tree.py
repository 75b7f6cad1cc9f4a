"""The draft tree, and the block of tokens that one pass runs.

Shape letters, here and everywhere: B sequences, N tokens in a pass, S cache rows attended to, T packed
tokens, R rows, H hidden width, V vocabulary, D draft vocabulary, A query heads, G key/value heads,
d head size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Block:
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
    """One node of a tree on the host. A list of them starts with the root, and parents come first."""

    token: int
    parent: int = 0
    score: float = 0.0
    candidate: bool = True


class Draft(NamedTuple):
    token: int
    q: Tensor  # the distribution that it was drawn from


@dataclass(frozen=True)
class DraftTree:
    """A tree per sequence, padded to [B, N]. Node 0 is the root: emitted, but not yet fed to the target.

    Parents come before their children, and the root and all padding have parent 0.
    """

    tokens: Tensor
    parents: Tensor
    depths: Tensor
    scores: Tensor  # log chance of being accepted; never above the parent's, and -inf for padding
    guesses: Tensor | None = None  # marks nodes that are run for the target's choice after them, but never accepted
    q: Tensor | None = None  # [B, N - 1, V], for sampled chains: what each draft was drawn from

    @classmethod
    def from_nodes(cls, trees: Sequence[Sequence[Node]]) -> Self:
        width = max(map(len, trees))
        rows = [[*nodes, *[Node(0, score=-math.inf)] * (width - len(nodes))] for nodes in trees]
        guesses = [[not node.candidate for node in row] for row in rows]
        depths = [[0] * width for _ in trees]
        for nodes, depth in zip(trees, depths, strict=True):
            for index, node in enumerate(nodes[1:], start=1):
                depth[index] = depth[node.parent] + 1
        return cls(
            tokens=torch.tensor([[node.token for node in row] for row in rows]),
            parents=torch.tensor([[node.parent for node in row] for row in rows]),
            depths=torch.tensor(depths),
            scores=torch.tensor([[node.score for node in row] for row in rows]),
            guesses=torch.tensor(guesses) if any(map(any, guesses)) else None,
        )

    @classmethod
    def of_roots(cls, roots: Sequence[int]) -> Self:
        """Nothing drafted: verifying this is plain decoding."""
        return cls.from_nodes([[Node(root)] for root in roots])

    def to_nodes(self) -> list[list[Node]]:
        columns = [self.tokens.tolist(), self.parents.tolist(), self.scores.tolist()]
        columns += [] if self.guesses is None else [(~self.guesses).tolist()]
        return [[node for node in map(Node, *row) if node.score > -math.inf] for row in zip(*columns, strict=True)]

    def sampled_child(self, row: int, node: int) -> Draft | None:
        if self.q is None or node + 1 >= self.scores.shape[1] or self.scores[row, node + 1].isneginf():
            return None
        return Draft(int(self.tokens[row, node + 1]), self.q[row, node])

    def ancestor_mask(self) -> Tensor:
        """[B, N, N] bool: what each node may attend to, which is itself and its ancestors."""
        batch, width = self.parents.shape
        visible = torch.eye(width, dtype=torch.bool, device=self.parents.device).expand(batch, -1, -1)
        jump = self.parents
        for _ in range((width - 1).bit_length()):  # each turn doubles how far up a node sees
            visible = visible | visible.gather(1, jump[..., None].expand(-1, -1, width))
            jump = jump.gather(1, jump)
        return visible

    def block(self, slots: Sequence[int], device: torch.device) -> Block:
        return Block(
            slots, self.tokens.to(device), self.depths.to(device), self.ancestor_mask().to(device), tentative=True
        )

    def prune(self, nodes: Sequence[int], depths: Sequence[int]) -> "DraftTree":
        """Keep each row's best `nodes[b]` nodes, besides the root, among those no deeper than `depths[b]`."""
        assert self.guesses is None and self.q is None
        device = self.scores.device
        node_limit, depth_limit = torch.tensor([nodes, depths], device=device)[..., None]
        scores = self.scores.masked_fill(self.depths > depth_limit, -math.inf)
        # No child outscores its parent and the stable sort puts the parent first, so the best are connected.
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        width = min(max(nodes) + 1, order.shape[1])
        new_index, kept = order.argsort(dim=1), order[:, :width]
        padding = (torch.arange(width, device=device) > node_limit) | scores[:, :width].isneginf()
        return DraftTree(
            tokens=self.tokens.gather(1, kept).masked_fill(padding, 0),
            parents=new_index.gather(1, self.parents.gather(1, kept)).masked_fill(padding, 0),
            depths=self.depths.gather(1, kept).masked_fill(padding, 0),
            scores=scores[:, :width].masked_fill(padding, -math.inf),
        )
