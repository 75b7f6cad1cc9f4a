"""Two ways to build a draft tree within a `TreeConfig`.

`PathTree` collects paths whose probabilities are already known. `DraftTreeBuilder` grows EAGLE-2's dynamic tree (Li et
al., arXiv 2406.16858) from logits that a drafter computes level by level.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.inference.drafters.base import DraftRequest
from drafthead.inference.policy import TreeConfig
from drafthead.inference.sampling import distribution, perturb
from drafthead.kernels.rows import top
from drafthead.model.tree import DraftTree, ForwardBatch, Node

_MIN_LOGPROB = -1e4
_TYPICAL_CHILD_PROBABILITY = 0.6  # that a node's best child is accepted, given that the node is
_TYPICAL_SPEEDUP = 1.8  # the tokens that speculative decoding yields in the time of one plain target pass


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


class Frontier(NamedTuple):
    """The W nodes of each tree, all at one depth, whose children the drafter is to predict next."""

    depth: int
    tokens: Tensor  # [B, W]
    parents: Tensor  # [B, W]: the index of each node's parent in the previous frontier

    def forward_batch(self, slots: Sequence[int], previous_visible: Tensor) -> ForwardBatch:
        """The batch for a drafter whose cache ends with the root. `previous_visible` is the previous batch's mask."""
        batch_size, width = self.tokens.shape
        itself = torch.eye(width, dtype=torch.bool, device=self.tokens.device).expand(batch_size, -1, -1)
        ancestors = previous_visible.take_along_dim(self.parents[..., None], 1)
        depths = torch.full_like(self.tokens, self.depth - 1)
        return ForwardBatch(slots, self.tokens, depths, torch.cat([ancestors, itself], dim=2))


class _PartialTree:
    """One sequence's tree while it grows. It holds more nodes than the budget allows until `best_nodes` selects."""

    def __init__(self, root: int, tree_config: TreeConfig, max_frontier: int) -> None:
        self.tree_config = tree_config
        self._max_frontier, self.max_children = (1, 1) if tree_config.chain else (max_frontier, tree_config.nodes)
        self._nodes = [Node(root)]
        self._best_scores: list[float] = []  # of the nodes that are within the budget so far, descending
        # The nodes to expand next, likeliest first, each with its parent's index in the previous frontier.
        self.frontier = [(0, 0)] if tree_config.nodes and tree_config.depth else []

    def add_level(self, logprobs: Sequence[Sequence[float]], tokens: Sequence[Sequence[int]]) -> None:
        """Add children, given in descending order for each frontier node or in one list that serves them all."""
        threshold, max_nodes, level = self._threshold(), self.tree_config.nodes, []
        for frontier_index, (parent, _) in enumerate(self.frontier):
            row, parent_score = min(frontier_index, len(logprobs) - 1), self._nodes[parent].score
            for logprob, token in zip(logprobs[row][: self.max_children], tokens[row], strict=False):
                # The comparison also replaces NaN. A broken head may cost speed, but must not break the tree's order.
                score = parent_score + (min(logprob, 0.0) if logprob > _MIN_LOGPROB else _MIN_LOGPROB)
                if score <= threshold:
                    break
                level.append((score, token, parent, frontier_index))
        level.sort(key=lambda child: -child[0])
        del level[max_nodes:]
        self._best_scores = sorted([*self._best_scores, *(child[0] for child in level)], reverse=True)[:max_nodes]
        # Children score no higher than their parent, so a node at or below the threshold is not worth expanding.
        threshold, expandable = self._threshold(), enumerate(level[: self._max_frontier], start=len(self._nodes))
        self.frontier = [(node, parent_index) for node, (score, _, _, parent_index) in expandable if score > threshold]
        self._nodes += [Node(token, parent, score) for score, token, parent, _ in level]

    def _threshold(self) -> float:
        """The score that a node must exceed to enter the budget."""
        scores = self._best_scores
        return scores[-1] if scores and len(scores) == self.tree_config.nodes else -math.inf

    def prune_frontier(self, min_probability: float) -> float:
        """Drop the frontier nodes below `min_probability`, and return the total probability of the others."""
        kept = [p for node, _ in self.frontier if (p := math.exp(self._nodes[node].score)) >= min_probability]
        del self.frontier[len(kept) :]
        return sum(kept)

    def padded_frontier(self, width: int) -> list[list[int]]:
        """This tree's rows of `Frontier.tokens` and `Frontier.parents`."""
        padding = [0] * (width - len(self.frontier))
        tokens = [self._nodes[node].token for node, _ in self.frontier]
        return [tokens + padding, [parent_index for _, parent_index in self.frontier] + padding]

    def best_nodes(self) -> list[Node]:
        """The best nodes form a tree, because no child outscores its parent and the stable sort puts parents first."""
        by_score = sorted(range(len(self._nodes)), key=lambda index: -self._nodes[index].score)
        new_index = {index: rank for rank, index in enumerate(by_score[: self.tree_config.nodes + 1])}
        return [
            Node(node.token, new_index[node.parent], node.score) for node in map(self._nodes.__getitem__, new_index)
        ]


@dataclass(frozen=True)
class DraftTreeBuilder:
    vocabulary: Tensor  # [D]: the target's token id for each of the drafter's logits
    sharpness: Sequence[float]  # calibrating factors for the logits by depth; the last one serves all deeper levels
    max_frontier: Callable[[int], int]  # from the node budget to the number of nodes that are expanded per level
    min_frontier_probability: float = 0.1  # a tree of fixed size stops growing when its frontier's total is lower
    level_cost: float = 0.1  # the time of one level in target passes, which decides when an adaptive tree stops

    def grow(
        self, draft_requests: Sequence[DraftRequest], logits: Tensor, expand: Callable[[Frontier], Tensor]
    ) -> DraftTree:
        """`logits` [B, 1, D] follow the roots, and `expand` returns those that follow a frontier, [B, W or 1, D].

        A sequence's tree does not depend on the rest of the batch, unless the policy has set a `min_probability`.
        """
        trees = [
            _PartialTree(each.root, each.tree_config, self.max_frontier(each.tree_config.nodes))
            for each in draft_requests
        ]
        sampling_params = [each.sampling_params for each in draft_requests]
        max_children = min(max(1, *(tree.max_children for tree in trees)), logits.shape[-1])
        sampled, q_by_depth = all(tree.tree_config.sampled for tree in trees), []
        for depth in count(1):
            if sampled:  # with the noise below, the likeliest child is an exact draw from this distribution
                logits = logits.float().nan_to_num(0.0, 0.0, 0.0)
                q_by_depth.append(torch.stack(list(map(distribution, logits[:, 0], sampling_params))))
            # The target will add the same noise, so the drafter predicts its sample and not merely its mode.
            scores = perturb(
                logits, sampling_params, [each.position + depth for each in draft_requests], self.vocabulary
            )
            logprobs, indices = top(scores, max_children, self.sharpness[min(depth, len(self.sharpness)) - 1])
            for tree, *children in zip(trees, logprobs.tolist(), self.vocabulary.take(indices).tolist(), strict=True):
                tree.add_level(*children)
            self._stop_unprofitable(trees, depth)
            if not (width := max(len(tree.frontier) for tree in trees)):
                break
            frontier = torch.tensor([tree.padded_frontier(width) for tree in trees], device=logits.device)
            logits = expand(Frontier(depth, *frontier.unbind(1)))
        q = self._to_target_ids(torch.stack(q_by_depth, dim=1)) if sampled else None
        return DraftTree([tree.best_nodes() for tree in trees], q)

    def _stop_unprofitable(self, trees: Sequence[_PartialTree], depth: int) -> None:
        """Clear the frontier of each tree that is at its full depth, or for which another level would not pay."""
        min_probability = min(tree.tree_config.min_probability for tree in trees)
        totals = [tree.prune_frontier(min_probability) for tree in trees]
        for tree, total in zip(trees, totals, strict=True):
            if min_probability:  # in tokens per sequence: the whole batch waits for a level, and verifies its nodes
                expected_gain = _TYPICAL_CHILD_PROBABILITY * sum(totals) / len(totals)
                pays = expected_gain >= _TYPICAL_SPEEDUP * self.level_cost + min_probability
            else:
                pays = tree.tree_config.chain or total >= self.min_frontier_probability
            if not pays or depth >= tree.tree_config.depth:
                tree.frontier = []

    def _to_target_ids(self, q: Tensor) -> Tensor:
        """Spread [B, N, D] probabilities over the target's token ids, up to the highest that the drafter knows."""
        return q.new_zeros(*q.shape[:2], int(self.vocabulary[-1]) + 1).index_copy_(2, self.vocabulary, q)
