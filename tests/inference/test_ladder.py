"""The policy of a drafter in a CUDA graph, on a simulated GPU."""

import math
import random

import pytest

from drafthead.inference.ladder import LadderPolicy
from drafthead.inference.latency import RoundSeconds
from drafthead.inference.policy import FixedPolicy, RoundResult, fixed_tree
from drafthead.model.tree import DraftTree, Node


def tokens_per_second(policy, batch_size, accuracy, rounds):
    """The drafter claims 0.7 for each step of a chain. A pass is bound by memory up to about 200 tokens."""
    luck, tokens, seconds = random.Random(0), 0, 0.0
    for _ in range(rounds):
        config = policy.tree_config(batch_size)
        chain = [Node(0), *(Node(0, at, (at + 1) * math.log(0.7)) for at in range(config.depth))]
        chosen = []
        for _ in range(batch_size):
            steps = [0 if luck.random() < accuracy else -1 for _ in range(config.depth)] + [-1]
            chosen.append(steps[: steps.index(-1) + 1])
        draft, verify = 0.0004 * config.depth, math.hypot(0.006, 0.00003 * batch_size * (1 + config.nodes))
        timing = RoundSeconds(draft, verify * luck.lognormvariate(0, 0.02))
        proposed = DraftTree([chain] * batch_size) if config.nodes else None
        policy.record_round(RoundResult(config, proposed, 1 + config.nodes, chosen, timing))
        tokens, seconds = tokens + sum(map(len, chosen)), seconds + draft + verify
    return tokens / seconds


@pytest.mark.parametrize(("batch_size", "accuracy"), [(1, 0.8), (1, 0.3), (1, 0.0), (16, 0.7), (128, 0.7), (256, 0.1)])
def test_it_comes_close_to_the_best_fixed_tree(batch_size, accuracy):
    rounds = max(2000 // batch_size, 200)
    trees = [fixed_tree(*size) for size in ((0, 0), (1, 1), (3, 2), (7, 4), (15, 5), (31, 6), (63, 8))]
    best = max(tokens_per_second(FixedPolicy(tree), batch_size, accuracy, rounds) for tree in trees)
    assert tokens_per_second(LadderPolicy(fixed_tree(63)), batch_size, accuracy, rounds) > 0.93 * best


@pytest.mark.parametrize("max_tree", [fixed_tree(63, 3), fixed_tree(chain=4), fixed_tree(63, 0)])
def test_it_stays_within_the_users_depth(max_tree):
    policy = LadderPolicy(max_tree)
    tokens_per_second(policy, 1, 0.95, 200)
    assert policy.tree_config(1).depth <= policy.max_tree.depth == max_tree.depth
