"""EAGLE-2's dynamic tree (Li et al., arXiv 2406.16858), for any drafter that gives logits level by level."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drafthead.inference.drafters.base import Stem
from drafthead.inference.sampling import distribution, perturb
from drafthead.model.tree import Block, DraftTree

_LEAST_LOG_CHANCE = -1e4
_USUAL_STEP = 0.6  # the chance of a likely node's best child, given the node


@dataclass(frozen=True)
class Frontier:
    """The W nodes of one level that get children."""

    depth: int
    tokens: Tensor  # [B, W]
    origins: Tensor  # [B, W]: each one's parent, among the frontier before

    def block(self, slots: Sequence[int], visible_before: Tensor) -> Block:
        """For a cache that has the root committed. `visible_before` is that of the frontier before."""
        batch, width = self.tokens.shape
        itself = torch.eye(width, dtype=torch.bool, device=self.tokens.device).expand(batch, -1, -1)
        ancestors = visible_before.take_along_dim(self.origins[..., None], 1)
        depths = torch.full_like(self.tokens, self.depth - 1)
        return Block(slots, self.tokens, depths, torch.cat([ancestors, itself], dim=2))


@dataclass(frozen=True)
class TreeGrower:
    vocabulary: Tensor  # [D]: the target's id for each logit
    sharpness: Sequence[float]  # by depth; the last serves all deeper levels
    width: Callable[[int], int]  # nodes expanded per level, for a node budget
    worth_a_level: float = 0.1  # a level costs a pass: it is not run for nodes that are, together, less likely

    def grow(self, stems: Sequence[Stem], logits: Tensor, expand: Callable[[Frontier], Tensor]) -> DraftTree:
        """`logits`, [B, 1, D], follow the roots. `expand` gives those that follow a frontier, [B, W or 1, D].

        A row's tree does not depend on the other rows, unless the stems state a least chance.
        """
        device, budgets = logits.device, [stem.budget for stem in stems]
        # Per row: the node budget, the nodes expanded per level, and the children recorded for each.
        limits = [(b.nodes, 1, 1) if b.chain else (b.nodes, self.width(b.nodes), b.nodes) for b in budgets]
        most_nodes, most_expanded, most_children = map(max, zip(*limits, strict=True))
        nodes, expanded, children = torch.tensor(limits, device=device).T[..., None]
        worth = torch.tensor([[0.0 if budget.chain else self.worth_a_level] for budget in budgets], device=device)
        ranks = torch.arange(max(most_expanded, most_children, 1), device=device)

        tokens = torch.tensor([[stem.root] for stem in stems], device=device)
        parents, depths, scores = torch.zeros_like(tokens), torch.zeros_like(tokens), torch.zeros_like(worth)
        frontier, frontier_scores = parents, scores
        least_chance = min(stem.least_chance for stem in stems)
        deepest = max(budget.depth for budget in budgets)
        sampled, drawn_from = all(budget.sampled for budget in budgets), []
        for depth in range(1, deepest + 1):
            if sampled:  # the noise below then makes each choice a draw from exactly this
                logits = logits.float().nan_to_num(0.0, 0.0, 0.0)
                drawn_from.append(self._distributions(logits[:, 0], stems))
            chances, picks = self._log_chances(logits, stems, depth).topk(min(most_children, logits.shape[-1]))
            fan, level_start = chances.shape[-1], tokens.shape[1]
            chances = chances.masked_fill(ranks[:fan] >= children[..., None], -math.inf)
            level_scores = (frontier_scores[..., None] + chances).flatten(1)
            level_scores, best = level_scores.topk(min(most_nodes, level_scores.shape[1]))  # the rest cannot get in
            level_tokens = self.vocabulary[picks.expand(-1, frontier.shape[1], -1).flatten(1).gather(1, best)]
            origins = best // fan
            tokens = torch.cat([tokens, level_tokens], 1)
            scores = torch.cat([scores, level_scores], 1)
            parents = torch.cat([parents, frontier.gather(1, origins)], 1)
            depths = torch.cat([depths, torch.full_like(level_tokens, depth)], 1)
            if depth == deepest:
                break

            frontier_scores = level_scores[:, :most_expanded]
            width = frontier_scores.shape[1]
            # Children score below their parent, so a node at the end of the budget has none worth keeping.
            in_budget = (scores[:, None] > frontier_scores[..., None]).sum(-1) < nodes
            live = in_budget & (ranks[:width] < expanded)
            if least_chance:  # all rows pay for a level, and for the nodes that it adds
                live &= frontier_scores >= math.log(least_chance)
                promise = float((frontier_scores.exp() * live).sum(1).mean())
                live &= promise >= self.worth_a_level + least_chance / _USUAL_STEP
            else:
                live &= (frontier_scores.exp() * live).sum(1, keepdim=True) >= worth
            if not live.any():
                break
            frontier = (level_start + ranks[:width]).expand(len(stems), -1)
            frontier_scores = frontier_scores.masked_fill(~live, -math.inf)
            logits = expand(Frontier(depth, level_tokens[:, :width], origins[:, :width]))
        tree = DraftTree(tokens, parents, depths, scores)
        tree = tree.prune([budget.nodes for budget in budgets], [budget.depth for budget in budgets])
        return replace(tree, q=torch.stack(drawn_from, dim=1)) if drawn_from else tree

    def _distributions(self, logits: Tensor, stems: Sequence[Stem]) -> Tensor:
        """Over the target's ids, up to the last that the drafter knows."""
        q = torch.stack([distribution(row, stem.sampling) for row, stem in zip(logits, stems, strict=True)])
        return q.new_zeros(len(q), int(self.vocabulary[-1]) + 1).index_copy_(1, self.vocabulary, q)

    def _log_chances(self, logits: Tensor, stems: Sequence[Stem], depth: int) -> Tensor:
        """Of being the target's token. When sampling, the drafter adds the very noise that the target will."""
        samplings, positions = [stem.sampling for stem in stems], [stem.position + depth for stem in stems]
        scores = perturb(logits, samplings, positions, self.vocabulary)
        sharpness = self.sharpness[min(depth, len(self.sharpness)) - 1]
        # A broken head may cost speed, but a NaN score would break the tree itself.
        return (scores * sharpness).log_softmax(-1).nan_to_num_(_LEAST_LOG_CHANCE, neginf=_LEAST_LOG_CHANCE)
