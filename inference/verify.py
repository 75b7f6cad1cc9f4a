"""Verification: descend each draft tree for as long as the target's next token is among the current node's children.

Every emitted token is one that the sampler drew for the target, so the output does not depend on the drafts. For a
sampled chain, that draw is speculative sampling's accept-or-resample step; see sampler.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product

import torch
from torch import Tensor

from drafthead.kernels.library import kernels_support, library
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, Node, TreeTensors

_GPU_FREE_ROWS = 256

NodeRef = tuple[int, int]  # a tree's row in the batch, and the index of one of its nodes


@dataclass
class AcceptedPath:
    row: int  # of its tree in the batch
    num_drafts: int  # the draft tokens in that tree
    nodes: list[int] = field(default_factory=lambda: [0])  # the indices of the root and the accepted nodes
    tokens: list[int] = field(default_factory=list)  # the target's token after each of `nodes`
    rejected: bool = False  # the path ended because all children of its last node were rejected, not at a leaf


def verify(tree: DraftTree, next_tokens: Callable[[Sequence[AcceptedPath]], Sequence[int]]) -> list[AcceptedPath]:
    """Extend one path per tree, level by level. `next_tokens` gives the target's token after each path's last node.

    Only the nodes that a path reaches are sampled, which spares a CPU the sampling of all the others.
    """
    edges_by_row = [
        {(node.parent, node.token): index for index, node in enumerate(nodes) if index and node.is_draft}
        for nodes in tree.nodes
    ]
    growing = paths = [AcceptedPath(row, len(edges)) for row, edges in enumerate(edges_by_row)]
    while growing:
        still_growing = []
        for path, token in zip(growing, next_tokens(growing), strict=True):
            node, edges = path.nodes[-1], edges_by_row[path.row]
            path.tokens.append(token)
            if (node, token) in edges:
                path.nodes.append(edges[node, token])
                still_growing.append(path)
            else:
                path.rejected = any(parent == node for parent, _ in edges)
        growing = still_growing
    return paths


def accepted_nodes(tree: TreeTensors, visible: Tensor, choices: Tensor, longest: int) -> Tensor:
    """The nodes of the paths that `verify` finds, [B, longest], from the target's [B, N] `choices` after all nodes.

    This lets a device commit a path without the host. A shorter path is followed by arbitrary nodes.
    """
    is_wrong = tree.tokens[:, 1:] != choices.gather(1, tree.parents[:, 1:])
    is_rejected = (visible[..., 1:] & is_wrong[:, None]).any(2) | ~visible[..., 0]  # padding does not see the root
    return is_rejected.to(torch.uint8).argsort(dim=1, stable=True)[:, :longest]


def _free_rows(hidden: Tensor) -> int:
    """The output layer computes this many rows at hardly more cost than one, since reading its weights takes longer."""
    if not hidden.is_cpu:
        return _GPU_FREE_ROWS
    return 10 if kernels_support(hidden) and library().lanes == 16 else 5


def first_logits(target: Target, hidden: Tensor) -> Tensor:
    """From the last hidden states, [B, N, H], the logits after each root and as many further nodes as come free."""
    return target.logits(hidden[:, : max(_free_rows(hidden) // len(hidden), 1)])


class TreeLogits:
    """The target's logits after a tree's nodes, computed on demand from the last hidden states, [B, N, H].

    Verification visits few of the nodes, and a small model spends a fifth of a node's cost in its output layer.
    """

    def __init__(self, target: Target, tree: DraftTree, hidden: Tensor, first: Tensor | None = None) -> None:
        """`first` are the `first_logits`, if the pass has computed them."""
        self._target, self._trees, self._hidden = target, tree.nodes, hidden
        self._computed: dict[NodeRef, tuple[Tensor, int]] = {}  # a tensor of logits, and the node's row in it
        if first is not None:
            rows, refs = first.flatten(0, 1), product(*map(range, first.shape[:2]))
            self._computed = {(row, node): (rows, index) for index, (row, node) in enumerate(refs)}

    def compute(self, refs: Sequence[NodeRef]) -> None:
        """Compute the logits after these nodes, and after as many of their likeliest descendants as come free."""
        if missing := [ref for ref in refs if ref not in self._computed]:
            share = max(_free_rows(self._hidden) // len(missing), 1)
            wanted = [(row, index) for row, node in missing for index in _subtree(self._trees[row], node, share)]
            logits = self._target.logits(_gather(self._hidden, wanted))
            self._computed |= {ref: (logits, index) for index, ref in enumerate(wanted)}

    def take(self, refs: Sequence[NodeRef]) -> Tensor:
        """The [R, V] logits after these nodes. They are forgotten here, so the caller may overwrite them."""
        self.compute(refs)
        found = [self._computed.pop(ref) for ref in refs]
        first, start = found[0]
        if all(logits is first and index == expected for expected, (logits, index) in enumerate(found, start)):
            return first[start : start + len(found)]  # consecutive rows need no copy
        return torch.stack([logits[index] for logits, index in found])

    def tokens_after_guesses(self) -> list[list[int]]:
        """For each tree, the target's likeliest token after each of its guesses."""
        guesses = [[index for index, node in enumerate(nodes) if not node.is_draft] for nodes in self._trees]
        if not (refs := [(row, node) for row, nodes in enumerate(guesses) for node in nodes]):
            return []
        tokens = iter(self._target.logits(_gather(self._hidden, refs)).max(-1).indices.tolist())
        return [[next(tokens) for _ in nodes] for nodes in guesses]


def _gather(states: Tensor, refs: Sequence[NodeRef]) -> Tensor:
    """Select R nodes from [B, N, H], giving [R, H]."""
    index = torch.tensor([row * states.shape[1] + node for row, node in refs], device=states.device)
    return states.flatten(0, 1).index_select(0, index)


def _subtree(nodes: Sequence[Node], top: int, max_nodes: int) -> list[int]:
    """`top` and its first descendants. Drafters list the likeliest nodes first."""
    found = [top]
    for index in range(top + 1, len(nodes)):
        if len(found) == max_nodes:
            break
        if nodes[index].is_draft and nodes[index].parent in found:
            found.append(index)
    return found
