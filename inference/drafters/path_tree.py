"""A draft tree built on the host, from paths whose probabilities are already known."""

import math

from drafthead.inference.policy import TreeConfig
from drafthead.model.tree import Node


class PathTree:
    """A trie of proposed paths below a root. Each node has the probability that its whole path is accepted."""

    def __init__(self, root: int) -> None:
        self._edges = [(0, root)]  # each node's parent and token
        self._node_by_edge: dict[tuple[int, int], int] = {}
        self.probabilities = [1.0]

    def add(self, parent: int, token: int, probability: float) -> int:
        """Return the node for `token` below `parent`. A node that is added again keeps its highest probability."""
        node = self._node_by_edge.setdefault((parent, token), len(self._edges))
        if node == len(self._edges):
            self._edges.append((parent, token))
            self.probabilities.append(probability)
        self.probabilities[node] = max(self.probabilities[node], probability)
        return node

    def best_nodes(self, tree_config: TreeConfig) -> list[Node]:
        """The likeliest nodes that fit `tree_config`. No node's probability may be above its parent's."""
        nodes, depths, new_index = [Node(self._edges[0][1])], [0], {0: 0}
        for index in sorted(range(1, len(self._edges)), key=lambda index: -self.probabilities[index]):
            if len(nodes) > tree_config.nodes:
                break
            parent, token = self._edges[index]
            if parent not in new_index or depths[new_index[parent]] >= tree_config.depth:
                continue
            if tree_config.chain and new_index[parent] != len(nodes) - 1:
                continue
            new_index[index] = len(nodes)
            depths.append(depths[new_index[parent]] + 1)
            nodes.append(Node(token, new_index[parent], math.log(max(self.probabilities[index], 1e-300))))
        return nodes
