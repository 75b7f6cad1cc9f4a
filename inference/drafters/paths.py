"""Trees built on the host, from scored paths."""

import math

from drafthead.inference.policy import Budget
from drafthead.model.tree import Node


class PathTree:
    """Proposals that share a beginning share its nodes."""

    def __init__(self, root: int) -> None:
        self._edges = [(0, root)]  # by node: its parent and its token
        self._nodes: dict[tuple[int, int], int] = {}
        self.chances = [1.0]

    def child(self, parent: int, token: int) -> int:
        """The node for `token` below `parent`. A new one has a chance of 0, for the caller to raise."""
        if (parent, token) not in self._nodes:
            self._nodes[parent, token] = len(self._edges)
            self._edges.append((parent, token))
            self.chances.append(0.0)
        return self._nodes[parent, token]

    def best(self, budget: Budget) -> list[Node]:
        """The likeliest nodes within `budget`. No node's chance may be above its parent's."""
        nodes, depths, kept = [Node(self._edges[0][1])], [0], {0: 0}
        for index in sorted(range(1, len(self._edges)), key=lambda index: -self.chances[index]):
            if len(nodes) > budget.nodes:
                break
            parent, token = self._edges[index]
            if parent not in kept or depths[kept[parent]] >= budget.depth:
                continue
            if budget.chain and kept[parent] != len(nodes) - 1:
                continue
            kept[index] = len(nodes)
            depths.append(depths[kept[parent]] + 1)
            nodes.append(Node(token, kept[parent], math.log(max(self.chances[index], 1e-300))))
        return nodes
