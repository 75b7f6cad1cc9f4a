"""Verification: walk down each tree for as long as the target's own next token is among the children."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, Node


@dataclass
class AcceptedPath:
    row: int
    candidates: int  # in its tree
    path: list[int] = field(default_factory=lambda: [0])  # the root and the accepted nodes
    tokens: list[int] = field(default_factory=list)  # the target's token after each node of the path
    rejected: bool = False  # it ended at a node that had children, not at a leaf


# The target's token after the last node of each walk. It is asked only for nodes that a walk reaches,
# which spares a CPU the sampling of all the others.
Choose = Callable[[Sequence[AcceptedPath]], Sequence[int]]


def verify(tree: DraftTree, choose: Choose) -> list[AcceptedPath]:
    children = [
        {(node.parent, node.token): index for index, node in enumerate(nodes) if index and node.candidate}
        for nodes in tree.nodes
    ]
    walking = walks = [AcceptedPath(row, len(edges)) for row, edges in enumerate(children)]
    while walking:
        going_on = []
        for walk, token in zip(walking, choose(walking), strict=True):
            node, edges = walk.path[-1], children[walk.row]
            walk.tokens.append(token)
            if (node, token) in edges:
                walk.path.append(edges[node, token])
                going_on.append(walk)
            else:
                walk.rejected = any(parent == node for parent, _ in edges)
        walking = going_on
    return walks


# Rows that the output layer takes at hardly more cost than one, since reading its weights takes longer.
_CPU_FREE_ROWS, _GPU_FREE_ROWS = 5, 256

Place = tuple[int, int]  # a tree in the batch, and a node of it


class TreeLogits:
    """A walk visits a few nodes of its tree, and a small model's output layer is a fifth of a node's cost."""

    def __init__(self, target: Target, tree: DraftTree, hidden: Tensor) -> None:
        self._target, self._trees, self._hidden = target, tree.nodes, hidden
        self._free_rows = _CPU_FREE_ROWS if hidden.is_cpu else _GPU_FREE_ROWS
        self._known: dict[Place, tuple[Tensor, int]] = {}

    def compute(self, places: Sequence[Place]) -> None:
        """Those at `places`, and as many of the likeliest below them as come free."""
        if missing := [place for place in places if place not in self._known]:
            each = max(self._free_rows // len(missing), 1)
            wanted = [(row, below) for row, node in missing for below in _subtree(self._trees[row], node, each)]
            logits = self._target.logits(self._states(wanted))
            self._known |= {place: (logits, index) for index, place in enumerate(wanted)}

    def take(self, places: Sequence[Place]) -> Tensor:
        """[R, V], which the caller may change."""
        self.compute(places)
        found = [self._known.pop(place) for place in places]
        first, start = found[0]
        if all(logits is first and index == at for at, (logits, index) in enumerate(found, start)):
            return first[start : start + len(found)]
        return torch.stack([logits[index] for logits, index in found])

    def after_guesses(self) -> list[list[int]]:
        """By tree, the likeliest token after each node that is no candidate."""
        guesses = [[index for index, node in enumerate(nodes) if not node.candidate] for nodes in self._trees]
        if not (places := [(row, node) for row, nodes in enumerate(guesses) for node in nodes]):
            return []
        tokens = iter(self._target.logits(self._states(places)).max(-1).indices.tolist())
        return [[next(tokens) for _ in nodes] for nodes in guesses]

    def _states(self, places: Sequence[Place]) -> Tensor:
        rows = [row * self._hidden.shape[1] + node for row, node in places]
        return self._hidden.flatten(0, 1).index_select(0, torch.tensor(rows, device=self._hidden.device))


def _subtree(nodes: Sequence[Node], top: int, most: int) -> list[int]:
    found = [top]
    for index in range(top + 1, len(nodes)):
        if len(found) == most:
            break
        if nodes[index].candidate and nodes[index].parent in found:
            found.append(index)
    return found
