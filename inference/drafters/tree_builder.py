"""EAGLE-2's dynamic tree (Li et al., arXiv 2406.16858), grown from logits that a drafter computes level by level.

`grow` is tensor operations alone, so that a CUDA graph can hold it. There a node that is out of the running has the
score minus infinity. `HostTrees` grows the same trees in Python, and so runs no pass for such nodes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drafthead.inference.policy import TreeConfig
from drafthead.inference.sampling import SamplingBatch
from drafthead.kernels.attention import PageTable
from drafthead.kernels.rows import top
from drafthead.model.graphs import Arrays, Tensors
from drafthead.model.tree import ForwardBatch, TreeTensors

MIN_LOGPROB = -1e4


class Frontier(NamedTuple):
    """The W nodes of each tree, all at one depth, whose children the drafter is to predict next."""

    depth: int
    tokens: Tensor  # [B, W]
    parents: Tensor  # [B, W]: the index of each node's parent in the previous frontier

    def forward_batch(self, slots: Sequence[int], table: PageTable, previous_visible: Tensor) -> ForwardBatch:
        """The batch for a drafter whose `table` ends with the root. `previous_visible` is the previous batch's mask."""
        batch_size, width = self.tokens.shape
        itself = torch.eye(width, dtype=torch.bool, device=self.tokens.device).expand(batch_size, -1, -1)
        ancestors = previous_visible.gather(1, self.parents[..., None].expand(-1, -1, previous_visible.shape[2]))
        depths = torch.full_like(self.tokens, self.depth - 1)
        return ForwardBatch(slots, self.tokens, depths, torch.cat([ancestors, itself], dim=2), table)


Expand = Callable[[Frontier], Tensor]  # returns the logits that follow a frontier, [B, W or 1, D]


class TreeLimits(NamedTuple):
    """The `TreeConfig` of each row as tensors. The masks are true for what a row may not have."""

    no_node: Tensor  # [B, 1 + N], by rank
    last_rank: Tensor  # [B, 1]: that of the last draft within the budget
    no_expansion: Tensor  # [B, depth - 1, W], by depth and by rank within a level
    min_total: Tensor  # [B, 1]: a tree stops growing when its frontier's total probability is lower
    no_child: Tensor | None = None  # [B, 1, N], by rank among siblings; only chains among trees need it


@dataclass(frozen=True, eq=False)
class DraftTreeBuilder:
    vocabulary: Tensor  # [D] int32: the target's token id for each of the drafter's logits
    sharpness: Sequence[float]  # calibrating factors for the logits by depth; the last one serves all deeper levels
    max_frontier: Callable[[int], int]  # from the node budget to the number of nodes that are expanded per level
    min_frontier_probability: float = 0.1  # a tree of fixed size stops growing when its frontier's total is lower
    level_cost: float = 0.1  # the time of one level in target passes, which decides when an adaptive tree stops

    def limit_arrays(self, tree_configs: Sequence[TreeConfig], shape: TreeConfig) -> Arrays:
        """The fields of `TreeLimits`, for rows that all fit in `shape`."""
        rows = tuple((each.nodes if each.depth else 0, each.depth, each.chain) for each in tree_configs)
        bounds = shape.nodes, shape.depth, shape.chain
        return _limit_arrays(rows, bounds, self.max_frontier, self.min_frontier_probability)

    def children(self, logits: Tensor, depth: int, count: int, sampled: bool, sampling: SamplingBatch) -> Tensors:
        """The `logprobs` and `indices`, [B, W, count], of the best nodes at `depth`. A sampled chain adds `q`."""
        found = {}
        if sampled:  # with the noise below, the likeliest child is an exact draw from this distribution
            logits = logits.float().nan_to_num(0.0, 0.0, 0.0)
            found["q"] = sampling.warp(logits[:, 0]).softmax(-1)
        # The target will add the same noise, so the drafter predicts its sample and not merely its mode.
        noisy = sampling.perturb(logits, self.vocabulary)
        sharpness = self.sharpness[min(depth, len(self.sharpness)) - 1]
        found["logprobs"], found["indices"] = top(noisy, min(count, logits.shape[-1]), sharpness)
        return found

    def grow(
        self,
        roots: Tensor,
        logits: Tensor,
        expand: Expand,
        shape: TreeConfig,
        limits: TreeLimits,
        sampling: SamplingBatch,
    ) -> TreeTensors:
        """`logits` [B, 1, D] follow the [B] `roots`. A sequence's tree does not depend on the rest of the batch."""
        children = 1 if shape.chain else max(min(shape.nodes, logits.shape[-1]), 1)
        frontier = logits.new_zeros((len(roots), 1), dtype=torch.float32)  # its scores
        scores, tokens, parents = [frontier], [roots[:, None]], [torch.zeros_like(roots)[:, None]]
        best, frontier_start, q_by_depth = frontier.new_full((len(roots), shape.nodes), -math.inf), 0, []
        for depth in range(1, max(shape.depth, 1) + 1):
            found = self.children(logits, depth, children, shape.sampled, sampling.from_step(depth - 1))
            logprobs, indices = found["logprobs"], found["indices"]
            q_by_depth += [found["q"]] if shape.sampled else []
            # A broken head may cost speed, but its NaN must not break the tree's order.
            candidates = frontier[..., None] + logprobs.nan_to_num_(MIN_LOGPROB).clamp_(MIN_LOGPROB, 0.0)
            if limits.no_child is not None:
                candidates.masked_fill_(limits.no_child[..., :children], -math.inf)
            level, order = top(candidates.flatten(1), max(min(shape.nodes, frontier.shape[1] * children), 1))
            level_tokens = self.vocabulary.take(indices.expand_as(candidates).flatten(1).gather(1, order)).long()
            level_parents = order // children
            parents.append(level_parents + frontier_start)
            frontier_start += scores[-1].shape[1]  # a frontier is the first nodes of its level
            scores.append(level)
            tokens.append(level_tokens)
            if depth >= shape.depth or not shape.nodes:
                break
            is_first = depth == 1 and level.shape == best.shape
            best = level if is_first else top(torch.cat([best, level], dim=1), shape.nodes)[0]
            frontier = _next_frontier(level, best.gather(1, limits.last_rank), depth, limits)
            width = frontier.shape[1]
            logits = expand(Frontier(depth, level_tokens[:, :width], level_parents[:, :width]))
        q = self.to_target_ids(q_by_depth) if shape.sampled else None
        return _best_nodes(torch.cat(tokens, 1), torch.cat(parents, 1), torch.cat(scores, 1), limits)._replace(q=q)

    def to_target_ids(self, q_by_depth: list[Tensor]) -> Tensor:
        """Spread N times [B, D] probabilities over the target's token ids, up to the highest that the drafter knows."""
        q = torch.stack(q_by_depth, dim=1)
        return q.new_zeros(*q.shape[:2], self.token_ids[-1] + 1).index_copy_(2, self.vocabulary.long(), q)

    @cached_property
    def token_ids(self) -> list[int]:
        """The vocabulary on the host."""
        return self.vocabulary.tolist()


def _next_frontier(level: Tensor, threshold: Tensor, depth: int, limits: TreeLimits) -> Tensor:
    """Children score no higher than their parent, so a node at or below the `threshold` is not worth expanding."""
    frontier = level[:, : limits.no_expansion.shape[2]]
    is_out = (frontier <= threshold) | limits.no_expansion[:, depth - 1, : frontier.shape[1]]
    frontier = frontier.masked_fill(is_out, -math.inf)
    return frontier.masked_fill_(frontier.exp().sum(1, keepdim=True) < limits.min_total, -math.inf)


def _best_nodes(tokens: Tensor, parents: Tensor, scores: Tensor, limits: TreeLimits) -> TreeTensors:
    """The best nodes form a tree, because no child outscores its parent and the stable sort puts parents first."""
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    indices = torch.arange(order.shape[1], device=order.device).expand_as(order)
    ranks, width = torch.empty_like(order).scatter_(1, order, indices), min(limits.no_node.shape[1], order.shape[1])
    order, scores = order[:, :width], scores[:, :width].masked_fill(limits.no_node[:, :width], -math.inf)
    parents = ranks.gather(1, parents.gather(1, order)).where(scores > -math.inf, indices[:, :width])
    return TreeTensors(tokens.gather(1, order), parents, scores)


@lru_cache(maxsize=256)  # most rounds have the limits of an earlier one
def _limit_arrays(
    rows: tuple[tuple[int, int, bool], ...],
    bounds: tuple[int, int, bool],
    max_frontier: Callable[[int], int],
    min_total: float,
) -> Arrays:
    nodes, depths, is_chain = (np.array(column)[:, None] for column in zip(*rows, strict=True))
    most_nodes, most_depth, all_chains = bounds
    widths = np.array([[1 if chain else max_frontier(count)] for count, _, chain in rows])
    too_wide = np.arange(1 if all_chains else max(max_frontier(most_nodes), 1)) >= widths
    arrays = {
        "no_node": np.arange(1 + most_nodes) > nodes,
        "last_rank": (nodes - 1).clip(min=0),
        "no_expansion": (np.arange(1, max(most_depth, 2)) >= depths)[..., None] | too_wide[:, None],
        "min_total": np.where(is_chain, 0, min_total).astype(np.float32),
    }
    if is_chain.any() and not all_chains:
        arrays["no_child"] = (is_chain & (np.arange(max(most_nodes, 1)) > 0))[:, None]
    return arrays
