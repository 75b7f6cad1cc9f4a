"""Trees built on the host, from scored paths."""

import math

from drafthead.inference.policy import TreeConfig
from drafthead.model.tree import Node

LEAST_CHANCE = 0.02  # a less likely node would cost a CPU more than it brings


class PathTree:
    """Proposals that share a beginning share its nodes."""

    def __init__(self, root: int) -> None:
        self._edges = [(0, root)]  # by node: its parent and its token
        self._nodes: dict[tuple[int, int], int] = {}
        self.chances = [1.0]

    def offer(self, parent: int, token: int, chance: float) -> int:
        """The node for `token` below `parent`. It keeps the best chance that was offered for it."""
        node = self._nodes.setdefault((parent, token), len(self._edges))
        if node == len(self._edges):
            self._edges.append((parent, token))
            self.chances.append(chance)
        self.chances[node] = max(self.chances[node], chance)
        return node

    def best(self, budget: TreeConfig) -> list[Node]:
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
