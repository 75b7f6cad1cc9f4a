import math

import pytest
import torch
from test_tree import paths

from drafthead.inference.drafters.base import Commit, Stem
from drafthead.inference.drafters.growing import TreeGrower
from drafthead.inference.drafters.ngram import NgramDrafter
from drafthead.inference.policy import Budget
from drafthead.inference.sampling import Sampling, perturb


def ngram_paths(text, budget):
    drafter = NgramDrafter()
    drafter.observe(Commit([0], [text[:3]], {}))
    drafter.observe(Commit([0], [text[2:]], {}))
    return paths(drafter.propose([Stem(0, text[-1], len(text) - 1, Sampling(), budget)]).to_nodes()[0])


def test_ngram_follows_the_longest_match_and_branches_for_the_others():
    text = [1, 2, 3, 7, 8, 9, 3, 4, 5, 6, 1, 2, 3]
    assert list(ngram_paths(text, Budget(3, 3, chain=True)))[-1] == (3, 7, 8, 9)
    assert set(ngram_paths(text, Budget(4, 2))) == {(3,), (3, 7), (3, 7, 8), (3, 4), (3, 4, 5)}


def test_ngram_goes_round_a_loop_and_proposes_nothing_without_a_match():
    assert list(ngram_paths([5, 1, 2, 1, 2], Budget(5, 5, chain=True)))[-1] == (2, 1, 2, 1, 2, 1)
    assert list(ngram_paths([1, 2, 3, 4], Budget(5, 5))) == [(4,)]


TABLE = torch.randn(6, 6, generator=torch.Generator().manual_seed(4)) * 3  # logits after each token


def grow(stems):
    grower = TreeGrower(torch.arange(6), [1.0], width=lambda nodes: nodes)
    roots = torch.tensor([[stem.root] for stem in stems])
    return grower.grow(stems, TABLE[roots], lambda frontier: TABLE[frontier.tokens]).to_nodes()


@pytest.mark.parametrize("root", range(6))
def test_the_dynamic_tree_holds_the_likeliest_paths_of_all(root):
    everything, level = {}, {(root,): 0.0}
    for _ in range(3):
        level = {
            (*path, token): score + float(TABLE[path[-1]].log_softmax(0)[token])
            for path, score in level.items()
            for token in range(6)
        }
        everything |= level
    best = dict(sorted(everything.items(), key=lambda item: -item[1])[:9])
    (nodes,) = grow([Stem(0, root, 0, Sampling(), Budget(9, 3))])
    assert paths(nodes) == pytest.approx({(root,): 0.0, **best}, abs=1e-5)


def test_each_row_of_a_batch_keeps_its_own_budget():
    budgets = [Budget(9, 4), Budget(3, 3, chain=True), Budget(0, 0), Budget(2, 1)]
    stems = [Stem(slot, slot, 0, Sampling(), budget) for slot, budget in enumerate(budgets)]
    together = grow(stems)
    assert together == [grow([stem])[0] for stem in stems]
    assert [len(nodes) for nodes in together] == [10, 4, 1, 3]
    assert [node.parent for node in together[1]] == [0, 0, 1, 2]


def test_a_drafter_with_the_targets_logits_guesses_the_targets_samples():
    sampling = Sampling(2.0, top_k=4, seed=11)
    (nodes,) = grow([Stem(0, 2, 30, sampling, Budget(8, 8, chain=True))])
    text = [2]
    for position in range(31, 39):
        text.append(int(perturb(TABLE[text[-1]][None, None], [sampling], [position], torch.arange(6)).argmax()))
    assert [node.token for node in nodes] == text
    assert all(node.score > -math.inf for node in nodes)
