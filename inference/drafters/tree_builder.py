"""EAGLE-2's dynamic tree (Li et al., arXiv 2406.16858), for any drafter that gives logits level by level."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from drafthead.inference.drafters.base import DraftRequest
from drafthead.inference.policy import TreeConfig
from drafthead.inference.sampling import distribution, perturb
from drafthead.kernels.rows import top
from drafthead.model.tree import DraftTree, ForwardBatch, Node, path_to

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

    def best(self, tree_config: TreeConfig) -> list[Node]:
        """The likeliest nodes within `tree_config`. No node's chance may be above its parent's."""
        nodes, depths, kept = [Node(self._edges[0][1])], [0], {0: 0}
        for index in sorted(range(1, len(self._edges)), key=lambda index: -self.chances[index]):
            if len(nodes) > tree_config.nodes:
                break
            parent, token = self._edges[index]
            if parent not in kept or depths[kept[parent]] >= tree_config.depth:
                continue
            if tree_config.chain and kept[parent] != len(nodes) - 1:
                continue
            kept[index] = len(nodes)
            depths.append(depths[kept[parent]] + 1)
            nodes.append(Node(token, kept[parent], math.log(max(self.chances[index], 1e-300))))
        return nodes


_LEAST_SCORE = -1e4
_USUAL_STEP = 0.6  # the chance of a likely node's best child, given the node
_USUAL_SPEEDUP = 1.8  # so the tokens that a target pass's time is worth


@dataclass(frozen=True)
class Frontier:
    """The W nodes of one level that get children."""

    depth: int
    tokens: Tensor  # [B, W]
    origins: Tensor  # [B, W]: each one's parent, among the frontier before

    def forward_batch(self, slots: Sequence[int], visible_before: Tensor) -> ForwardBatch:
        """For a cache that has the root committed. `visible_before` is that of the frontier before."""
        batch, width = self.tokens.shape
        itself = torch.eye(width, dtype=torch.bool, device=self.tokens.device).expand(batch, -1, -1)
        ancestors = visible_before.take_along_dim(self.origins[..., None], 1)
        depths = torch.full_like(self.tokens, self.depth - 1)
        return ForwardBatch(slots, self.tokens, depths, torch.cat([ancestors, itself], dim=2))


class _PartialTree:
    """One sequence's tree while it grows."""

    def __init__(self, draft_request: DraftRequest, expanded: int) -> None:
        self.tree_config, self._foreseen = draft_request.tree_config, draft_request.foreseen
        self._expanded, self.children = (
            (1, 1) if draft_request.tree_config.chain else (expanded, draft_request.tree_config.nodes)
        )
        self._nodes, self._best = [Node(draft_request.root)], list[float]()  # the scores of those within the budget
        # The nodes that get children next, each with its parent's place in the frontier before.
        self.frontier = [(0, 0)] if draft_request.tree_config.nodes and draft_request.tree_config.depth else []

    def add_level(self, chances: Sequence[Sequence[float]], tokens: Sequence[Sequence[int]]) -> None:
        """Each frontier node's likeliest children, or one list that serves them all."""
        floor, level = self._floor(), []
        for place, (parent, _) in enumerate(self.frontier):
            own, reached = min(place, len(chances) - 1), self._nodes[parent].score
            for chance, token in zip(chances[own][: self.children], tokens[own], strict=False):
                # A broken head may cost speed, but a NaN score would break the tree itself.
                if (score := reached + (min(chance, 0.0) if chance > _LEAST_SCORE else _LEAST_SCORE)) <= floor:
                    break
                level.append((score, token, parent, place))
        level.sort(key=lambda child: -child[0])
        del level[self.tree_config.nodes :]
        self._best = sorted([*self._best, *(child[0] for child in level)], reverse=True)[: self.tree_config.nodes]
        # Children score below their parent, so a node at the end of the budget has none worth keeping.
        floor, first = self._floor(), len(self._nodes)
        self._nodes += [Node(token, parent, score) for score, token, parent, _ in level]
        self.frontier = [(first + at, child[3]) for at, child in enumerate(level[: self._expanded]) if child[0] > floor]

    def _floor(self) -> float:
        """The score that a node must beat to get into the budget."""
        return self._best[-1] if self._best and len(self._best) == self.tree_config.nodes else -math.inf

    def promise(self, min_probability: float) -> float:
        """Drop the frontier's less likely nodes, and return the chance that the rest lead to anything new."""
        chances = [
            chance for node, _ in self.frontier if (chance := math.exp(self._nodes[node].score)) >= min_probability
        ]
        del self.frontier[len(chances) :]
        foreseen = [self._foreseen.get(path_to(self._nodes, node), 0.0) for node, _ in self.frontier]
        return sum(chance * (1 - known) for chance, known in zip(chances, foreseen, strict=True))

    def padded_frontier(self, width: int) -> list[list[int]]:
        padding = [0] * (width - len(self.frontier))
        tokens = [self._nodes[node].token for node, _ in self.frontier]
        return [tokens + padding, [origin for _, origin in self.frontier] + padding]

    def best_nodes(self) -> list[Node]:
        """No child outscores its parent and the stable sort puts the parent first, so the best are connected."""
        kept = sorted(range(len(self._nodes)), key=lambda index: -self._nodes[index].score)[
            : self.tree_config.nodes + 1
        ]
        places = {index: place for place, index in enumerate(kept)}
        return [Node(node.token, places[node.parent], node.score) for node in map(self._nodes.__getitem__, kept)]


@dataclass(frozen=True)
class DraftTreeBuilder:
    vocabulary: Tensor  # [D]: the target's id for each logit
    sharpness: Sequence[float]  # by depth; the last serves all deeper levels
    width: Callable[[int], int]  # nodes expanded per level, for a node budget
    worth_a_level: float = 0.1  # under a fixed budget, none is run for nodes that are, together, less likely
    level_cost: float = 0.1  # in target passes; it counts instead when the stems state a least chance

    def grow(
        self, draft_requests: Sequence[DraftRequest], logits: Tensor, expand: Callable[[Frontier], Tensor]
    ) -> DraftTree:
        """`logits`, [B, 1, D], follow the roots. `expand` gives those that follow a frontier, [B, W or 1, D].

        A row's tree does not depend on the other rows, unless the stems state a least chance.
        """
        saplings = [
            _PartialTree(draft_request, self.width(draft_request.tree_config.nodes)) for draft_request in draft_requests
        ]
        fan = min(max(1, *(sapling.children for sapling in saplings)), logits.shape[-1])
        sampled, drawn_from = all(draft_request.tree_config.sampled for draft_request in draft_requests), []
        for depth in count(1):
            if sampled:  # the noise below then makes each choice a draw from exactly this
                logits = logits.float().nan_to_num(0.0, 0.0, 0.0)
                drawn_from.append(self._distributions(logits[:, 0], draft_requests))
            for sapling, chances, tokens in zip(
                saplings, *self._likeliest(logits, draft_requests, depth, fan), strict=True
            ):
                sapling.add_level(chances, tokens)
            self._stop_the_unpromising(
                saplings, depth, min(draft_request.tree_config.min_probability for draft_request in draft_requests)
            )
            if not (width := max(len(sapling.frontier) for sapling in saplings)):
                break
            rows = torch.tensor([sapling.padded_frontier(width) for sapling in saplings], device=logits.device)
            logits = expand(Frontier(depth, *rows.unbind(1)))
        q = torch.stack(drawn_from, dim=1) if drawn_from else None
        return DraftTree([sapling.best_nodes() for sapling in saplings], q)

    def _stop_the_unpromising(self, saplings: Sequence[_PartialTree], depth: int, min_probability: float) -> None:
        promises = [sapling.promise(min_probability) for sapling in saplings]
        for sapling, promise in zip(saplings, promises, strict=True):
            if min_probability:  # all rows pay for a level, and for the nodes that it adds
                price = _USUAL_SPEEDUP * self.level_cost + min_probability
                goes_on = _USUAL_STEP * sum(promises) / len(promises) >= price
            else:
                goes_on = sapling.tree_config.chain or promise >= self.worth_a_level
            if not goes_on or depth >= sapling.tree_config.depth:
                sapling.frontier = []

    def _distributions(self, logits: Tensor, draft_requests: Sequence[DraftRequest]) -> Tensor:
        """Over the target's ids, up to the last that the drafter knows."""
        q = torch.stack(
            [
                distribution(row, draft_request.sampling_params)
                for row, draft_request in zip(logits, draft_requests, strict=True)
            ]
        )
        return q.new_zeros(len(q), int(self.vocabulary[-1]) + 1).index_copy_(1, self.vocabulary, q)

    def _likeliest(
        self, logits: Tensor, draft_requests: Sequence[DraftRequest], depth: int, fan: int
    ) -> tuple[list[list[list[float]]], list[list[list[int]]]]:
        """Log chances of being the target's token, and those tokens. It adds the noise that the target will."""
        sampling_params, positions = (
            [draft_request.sampling_params for draft_request in draft_requests],
            [draft_request.position + depth for draft_request in draft_requests],
        )
        scores = perturb(logits, sampling_params, positions, self.vocabulary)
        chances, picks = top(scores, fan, self.sharpness[min(depth, len(self.sharpness)) - 1])
        return chances.tolist(), self.vocabulary.take(picks).tolist()
