"""Several drafters' proposals in one tree, under one node budget."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from drafthead.inference.drafters.base import Commit, Drafter, Stem
from drafthead.inference.drafters.paths import PathTree
from drafthead.inference.policy import Budget
from drafthead.model.tree import DraftTree, Node


class MergedDrafter:
    """At most one of the drafters may add guesses to its tree."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self.drafters = drafters
        self.layers = {layer for drafter in drafters for layer in drafter.layers}

    def observe(self, commit: Commit) -> None:
        for drafter in self.drafters:
            drafter.observe(commit)

    def propose(self, stems: Sequence[Stem]) -> DraftTree:
        # Choosing among sampled drafts would break the rejection rule, so the members make fixed choices.
        stems = [replace(stem, budget=replace(stem.budget, sampled=False)) for stem in stems]
        proposals = zip(*(drafter.propose(stems).nodes for drafter in self.drafters), strict=True)
        return DraftTree([merge(trees, stem.budget) for trees, stem in zip(proposals, stems, strict=True)])

    def release(self, slot: int) -> None:
        for drafter in self.drafters:
            drafter.release(slot)


def members(drafter: Drafter) -> list[Drafter]:
    if isinstance(drafter, MergedDrafter):
        return [member for each in drafter.drafters for member in members(each)]
    return [drafter]


def merge(trees: Sequence[Sequence[Node]], budget: Budget) -> list[Node]:
    """A step down the tree fails only if every drafter that proposed it is wrong.

    Combining step by step, not path by path, lets one drafter's confidence in a beginning carry over to the
    continuation that only another one knows.
    """
    merged = PathTree(trees[0][0].token)
    all_wrong: dict[int, dict[int, float]] = defaultdict(dict)  # by parent, then by child
    for nodes in trees:
        places = {0: 0}
        for index, node in enumerate(nodes):
            if index and node.candidate:
                parent = places[node.parent]
                child = places[index] = merged.offer(parent, node.token, 0.0)
                step = math.exp(node.score - nodes[node.parent].score)
                all_wrong[parent][child] = all_wrong[parent].get(child, 1.0) * (1 - step)
    for parent in sorted(all_wrong):
        total = max(sum(1 - wrong for wrong in all_wrong[parent].values()), 1.0)  # only one child can be right
        for child, wrong in all_wrong[parent].items():
            merged.chances[child] = merged.chances[parent] * (1 - wrong) / total

    kept = merged.best(budget)
    for nodes in trees:  # guesses are outside the budget, and hang from the root or from each other
        places = {0: 0}
        for index, node in enumerate(nodes):
            if not node.candidate:
                places[index] = len(kept)
                kept.append(node._replace(parent=places[node.parent]))
    return kept
