"""Merging the trees of several drafters into one tree, under one node budget."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from drafthead.inference.drafters.base import DrafterWrapper, DraftRequest
from drafthead.inference.drafters.path_tree import PathTree
from drafthead.inference.policy import TreeConfig
from drafthead.model.tree import DraftTree, Node, conditional_probabilities

# A head or draft model has read the text that is copied from, so a copy adds information only if it is very likely.
# Where the models' drafts have total probability m, a copied token's probability is raised to the power 1 + this * m.
_COPY_DISCOUNT = 3.0
# Most rounds of a chat have matches of one token, whose copies are right less often than this where a model has not
# proposed them too. Finding and merging them only costs time if the policy would not verify such a node.
_SHORT_MATCH_PROBABILITY = 0.04

Trees = Sequence[Sequence[Node]]


class MergedDrafter(DrafterWrapper):
    """At most one of the drafters may add guesses to its tree."""

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        # Choosing among sampled drafts would break the rejection rule, so the drafters are told not to sample.
        unsampled = [replace(each, full_config=replace(each.full_config, sampled=False)) for each in draft_requests]
        predicted = [drafter.propose(unsampled).nodes for drafter in self.drafters if not drafter.copies_text]
        if predicted and draft_requests[0].full_config.min_probability > _SHORT_MATCH_PROBABILITY:
            unsampled = [replace(each, min_match=2) for each in unsampled]
        copied = [drafter.propose(unsampled).nodes for drafter in self.drafters if drafter.copies_text]
        if len(predicted) == 1 and all(len(nodes) == 1 for trees in copied for nodes in trees):
            return DraftTree(predicted[0])
        merged = [
            merge([trees[row] for trees in predicted], [trees[row] for trees in copied], draft_request.tree_config)
            for row, draft_request in enumerate(unsampled)
        ]
        return DraftTree(merged)


def merge(predicted: Trees, copied: Trees, tree_config: TreeConfig) -> list[Node]:
    """Merge one sequence's trees, from models and from copying. An edge fails only if all its proposers are wrong.

    Probabilities are combined edge by edge, not path by path. So one drafter's confidence in the first tokens carries
    over to a continuation that only another drafter knows.
    """
    trees = [*predicted, *copied]
    merged = PathTree(trees[0][0].token)
    # The probability that every drafter that proposed an edge is wrong, by parent and then by child.
    all_wrong: dict[int, dict[int, float]] = defaultdict(dict)

    def add_tree(nodes: Sequence[Node], predicted_mass: Mapping[int, float]) -> None:
        merged_index = {0: 0}
        for index, probability in conditional_probabilities(nodes):
            parent = merged_index[nodes[index].parent]
            child = merged_index[index] = merged.add(parent, nodes[index].token, 0.0)
            probability **= 1 + _COPY_DISCOUNT * predicted_mass.get(parent, 0.0)
            all_wrong[parent][child] = all_wrong[parent].get(child, 1.0) * (1 - probability)

    for nodes in predicted:
        add_tree(nodes, {})
    predicted_mass = {parent: min(len(wrong) - sum(wrong.values()), 1.0) for parent, wrong in all_wrong.items()}
    for nodes in copied:
        add_tree(nodes, predicted_mass)
    for parent in sorted(all_wrong):
        total = max(sum(1 - wrong for wrong in all_wrong[parent].values()), 1.0)  # at most one child can be right
        for child, wrong in all_wrong[parent].items():
            merged.probabilities[child] = merged.probabilities[parent] * (1 - wrong) / total

    kept = merged.best_nodes(tree_config)
    for nodes in trees:  # guesses do not count against the budget, and their parents are the root or other guesses
        kept_index = {0: 0}
        for index, node in enumerate(nodes):
            if not node.is_draft:
                kept_index[index] = len(kept)
                kept.append(node._replace(parent=kept_index[node.parent]))
    return kept
