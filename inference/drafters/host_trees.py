"""The trees of tree_builder.py, grown by the host. It sees each level, and expands only what may be verified."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from drafthead.inference.drafters.tree_builder import MIN_LOGPROB, DraftTreeBuilder
from drafthead.inference.policy import TreeConfig
from drafthead.model.graphs import Arrays
from drafthead.model.tree import Node

_TYPICAL_CHILD_PROBABILITY = 0.6  # that a node's best child is accepted, given that the node is
_TYPICAL_SPEEDUP = 1.8  # the tokens that speculative decoding yields in the time of one plain target pass
_NEAR_MISS = math.log(2)
_DEAR_NODES = 0.02  # where a node must be likelier than this, the third of a level seldom has a child that is verified


class _Candidate(NamedTuple):
    """They sort from the likeliest down, and parents before their children."""

    cost: float  # minus its score
    number: int  # in the order of creation; the root is 0
    token: int
    parent: int  # its number
    place: int  # of the parent in its frontier


class _Tree:
    def __init__(self, root: int, config: TreeConfig, builder: DraftTreeBuilder) -> None:
        self._root, self._config, self._builder = root, config, builder
        self._budget = config.nodes if config.depth else 0
        self.width = 1 if config.chain else builder.max_frontier(self._budget)  # the most nodes to expand on a level
        if builder.level_cost and config.min_probability > _DEAR_NODES:
            self.width = min(self.width, 2)
        self._best: list[_Candidate] = []
        self._created = 0
        self.frontier = [_Candidate(0.0, 0, root, 0, 0)] if self._budget else []

    def add_level(self, depth: int, logprobs: Sequence[Sequence[float]], indices: Sequence[Sequence[int]]) -> None:
        """The children of each node of the frontier, the likeliest first. One row may stand for all its nodes."""
        config, token_ids, level = self._config, self._builder.token_ids, []
        useful = -math.log(config.min_probability) if config.min_probability else math.inf
        # The policy learns from the first draft whether drafting pays, and from near misses how sure the drafter is.
        cutoff = min(self._cutoff(), useful + _NEAR_MISS)
        for place, parent in enumerate(self.frontier):
            row = min(place, len(logprobs) - 1)
            for logprob, index in zip(logprobs[row][: 1 if config.chain else self._budget], indices[row], strict=False):
                # A broken head may cost speed, but its NaN must not break the tree's order.
                cost = parent.cost - (min(logprob, 0.0) if logprob > MIN_LOGPROB else MIN_LOGPROB)
                if cost >= cutoff and self._created:
                    break
                self._created += 1
                level.append(_Candidate(cost, self._created, token_ids[index], parent.number, place))
        level.sort()
        self._best = sorted(self._best + level)[: self._budget]
        # Children score no higher than their parent, so the last node within the budget is not worth expanding.
        cutoff = min(self._cutoff(), useful)
        self.frontier = [each for each in level[: self.width] if each.cost < cutoff and depth < config.depth]
        if not (config.chain or config.min_probability) and self.probability < self._builder.min_frontier_probability:
            self.frontier = []

    def _cutoff(self) -> float:
        return self._best[-1].cost if self._best and len(self._best) == self._budget else math.inf

    @property
    def probability(self) -> float:
        """That a node of the frontier is accepted."""
        return sum(math.exp(-each.cost) for each in self.frontier)

    def nodes(self) -> list[Node]:
        index = {0: 0} | {each.number: rank for rank, each in enumerate(self._best, start=1)}
        return [Node(self._root), *(Node(each.token, index[each.parent], -each.cost) for each in self._best)]


class HostTrees:
    """A sequence's tree does not depend on the rest of the batch, unless the policy has set a `min_probability`."""

    def __init__(self, roots: Sequence[int], configs: Sequence[TreeConfig], builder: DraftTreeBuilder) -> None:
        self._trees = [_Tree(root, config, builder) for root, config in zip(roots, configs, strict=True)]
        self._min_probability, self._level_cost = configs[0].min_probability, builder.level_cost
        self.depth = 0

    def add_level(self, logprobs: list[list[list[float]]], indices: list[list[list[int]]]) -> Arrays | None:
        """Take the `children` of the last frontier. Returns the fields of the next `Frontier`, if it repays a pass."""
        self.depth += 1
        for tree, own_logprobs, own_indices in zip(self._trees, logprobs, indices, strict=True):
            tree.add_level(self.depth, own_logprobs, own_indices)
        if not (width := max(len(tree.frontier) for tree in self._trees)):
            return None
        if self._min_probability:  # in tokens per sequence: the whole batch waits for a level, and verifies its nodes
            gain = _TYPICAL_CHILD_PROBABILITY * sum(tree.probability for tree in self._trees) / len(self._trees)
            if gain < _TYPICAL_SPEEDUP * self._level_cost + self._min_probability:
                return None
        # Each sequence of widths needs recordings of its own. For one tree, a row of padding costs less than those.
        if len(self._trees) == 1:
            width = min(width + width % 2, self._trees[0].width)
        padding = [_Candidate(math.inf, 0, 0, 0, 0)] * width
        rows = [(tree.frontier + padding)[:width] for tree in self._trees]
        return {
            "tokens": np.array([[each.token for each in row] for row in rows], np.int64),
            "parents": np.array([[each.place for each in row] for row in rows], np.int64),
        }

    def nodes(self) -> list[list[Node]]:
        return [tree.nodes() for tree in self._trees]
