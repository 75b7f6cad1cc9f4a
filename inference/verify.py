"""Verification: walk down each tree for as long as the target's own next token is among the children."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from drafthead.model.tree import DraftTree


@dataclass
class AcceptedPath:
    row: int
    candidates: int  # in its tree
    path: list[int] = field(default_factory=lambda: [0])  # the root and the accepted nodes
    tokens: list[int] = field(default_factory=list)  # the target's token after each node of the path
    refused: bool = False  # it ended at a node that had children, not at a leaf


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
                walk.refused = any(parent == node for parent, _ in edges)
        walking = going_on
    return walks
