"""Several drafters' proposals in one tree, under one node budget."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from drafthead.inference.drafters.base import AcceptedTokens, Drafter, DraftRequest
from drafthead.inference.drafters.lookahead import LookaheadDrafter
from drafthead.inference.drafters.ngram import NgramDrafter
from drafthead.inference.drafters.tree_builder import PathTree
from drafthead.inference.policy import TreeConfig
from drafthead.model.tree import DraftTree, Node, TokenPath, conditional_probabilities, path_to

_COPYING = (NgramDrafter, LookaheadDrafter)
# A model has read the text that is copied from, so beside its choices only a sure copy is news: a copied step's
# chance is raised to the power of 1 plus this, times the chance that the model's choices have together.
_DOUBT_OF_A_COPY = 3.0

Trees = Sequence[Sequence[Node]]


class MergedDrafter:
    """At most one of the drafters may add guesses to its tree."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self.drafters = drafters
        self.layers = {layer for drafter in drafters for layer in drafter.layers}

    def observe(self, commit: AcceptedTokens) -> None:
        for drafter in self.drafters:
            drafter.observe(commit)

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        """Copying is nearly free, so it goes first and may spare the models some levels."""

        def by_stem(copying: bool) -> list[Trees]:
            asked = [
                each.propose(draft_requests).nodes for each in self.drafters if isinstance(each, _COPYING) == copying
            ]
            return [[trees[row] for trees in asked] for row in range(len(draft_requests))]

        # Choosing among sampled drafts would break the rejection rule, so the members make fixed choices.
        draft_requests = [
            replace(draft_request, tree_config=replace(draft_request.tree_config, sampled=False))
            for draft_request in draft_requests
        ]
        copied = by_stem(copying=True)
        if any(
            draft_request.tree_config.min_probability for draft_request in draft_requests
        ):  # or else the time to draft does not count
            draft_requests = [
                replace(draft_request, foreseen=_foreseen(trees))
                for draft_request, trees in zip(draft_requests, copied, strict=True)
            ]
        rows = zip(by_stem(copying=False), copied, draft_requests, strict=True)
        return DraftTree(
            [merge(modelled, copies, draft_request.tree_config) for modelled, copies, draft_request in rows]
        )

    def release(self, slot: int) -> None:
        for drafter in self.drafters:
            drafter.release(slot)


def members(drafter: Drafter) -> list[Drafter]:
    if isinstance(drafter, MergedDrafter):
        return [member for each in drafter.drafters for member in members(each)]
    return [drafter]


def _foreseen(copied: Trees) -> dict[TokenPath, float]:
    """Squared, since a model would still add much beside a copy that is unsure, or beside two that disagree."""
    foreseen: dict[TokenPath, float] = {}
    for nodes in copied:
        by_parent = defaultdict(list)
        for index, step in conditional_probabilities(nodes):
            by_parent[nodes[index].parent].append(step)
        for parent, steps in by_parent.items():
            path, chance = path_to(nodes, parent), sum(step**2 for step in steps) / max(sum(steps), 1.0) ** 2
            foreseen[path] = max(foreseen.get(path, 0.0), chance)
    return foreseen


def merge(modelled: Trees, copied: Trees, tree_config: TreeConfig) -> list[Node]:
    """A step down the tree fails only if every drafter that proposed it is wrong.

    Combining step by step, not path by path, lets one drafter's confidence in a beginning carry over to the
    continuation that only another one knows.
    """
    trees = [*modelled, *copied]
    merged = PathTree(trees[0][0].token)
    all_wrong: dict[int, dict[int, float]] = defaultdict(dict)  # by parent, then by child

    def add(nodes: Sequence[Node], claimed: Mapping[int, float]) -> None:
        places = {0: 0}
        for index, step in conditional_probabilities(nodes):
            parent = places[nodes[index].parent]
            child = places[index] = merged.offer(parent, nodes[index].token, 0.0)
            step **= 1 + _DOUBT_OF_A_COPY * claimed.get(parent, 0.0)
            all_wrong[parent][child] = all_wrong[parent].get(child, 1.0) * (1 - step)

    for nodes in modelled:
        add(nodes, {})
    claimed = {parent: min(len(wrong) - sum(wrong.values()), 1.0) for parent, wrong in all_wrong.items()}
    for nodes in copied:
        add(nodes, claimed)
    for parent in sorted(all_wrong):
        total = max(sum(1 - wrong for wrong in all_wrong[parent].values()), 1.0)  # only one child can be right
        for child, wrong in all_wrong[parent].items():
            merged.chances[child] = merged.chances[parent] * (1 - wrong) / total

    kept = merged.best(tree_config)
    for nodes in trees:  # guesses are outside the budget, and hang from the root or from each other
        places = {0: 0}
        for index, node in enumerate(nodes):
            if not node.candidate:
                places[index] = len(kept)
                kept.append(node._replace(parent=places[node.parent]))
    return kept
