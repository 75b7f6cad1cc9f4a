"""The target's logits after a tree's nodes, computed only where a walk is likely to need them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, Node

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
