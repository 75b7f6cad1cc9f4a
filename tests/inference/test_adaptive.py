"""The policy against simulated devices and drafters, where the best choice can be worked out and no clock runs."""

import json
import math
import random

import pytest
from helpers.common import thorough

from drafthead.inference.adaptive import MOST_NODES, AdaptivePolicy
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.latency import LatencyModel, RoundSeconds
from drafthead.inference.options import TreeOptions
from drafthead.inference.policy import FixedPolicy, RoundResult, fixed_tree
from drafthead.model.tree import DraftTree, Node

DEVICES = {"cpu": lambda tokens: 0.030 + 0.003 * tokens, "gpu": lambda tokens: 0.010 + 0.00004 * tokens}
DRAFTING, STATED, WRONG = 0.08, 0.65, -1  # of a plain round; the probability that a drafter claims for each step


class World:
    """Drafts a chain whose every step is right with probability `accuracy`, on a machine that drifts by a fifth."""

    def __init__(self, policy, device):
        self.policy, self.cost, self.luck, self.rounds = policy, DEVICES[device], random.Random(0), 0

    def speedup(self, rounds, sequences, accuracy):
        """Over plain decoding. Also leaves the mean tree size in `nodes`."""
        tokens = seconds = nodes = 0
        for _ in range(rounds):
            depth = (tree_config := self.policy.tree_config(sequences)).depth
            chain = [Node(0), *(Node(0, at, (at + 1) * math.log(STATED)) for at in range(depth))]
            proposed = DraftTree([chain] * sequences) if depth else None
            width = self.policy.prune(proposed).width if proposed else 1
            chosen = [self._walk(width, accuracy) for _ in range(sequences)]
            parts = (DRAFTING * self.cost(sequences) * bool(depth), self.cost(sequences * width))
            self.rounds += 1
            pace = (1 + 0.2 * math.sin(self.rounds / 30)) * self.luck.lognormvariate(0, 0.05)
            pace *= 3 if self.luck.random() < 0.01 else 1
            self.policy.record_round(
                RoundResult(tree_config, proposed, width, chosen, RoundSeconds(*(part * pace for part in parts)))
            )
            tokens, seconds, nodes = tokens + sum(map(len, chosen)), seconds + sum(parts), nodes + width - 1
        self.nodes = nodes / rounds
        return tokens / seconds / (sequences / self.cost(sequences))

    def _walk(self, width, accuracy):
        steps = [0 if self.luck.random() < accuracy else WRONG for _ in range(width)]
        return steps[: steps.index(WRONG) + 1] if WRONG in steps else steps


def adaptive(device):
    return World(AdaptivePolicy(fixed_tree(MOST_NODES)), device)


def best_speedup(device, sequences, accuracy):
    cost = DEVICES[device]
    chains = [
        sum(accuracy**depth for depth in range(width)) / (cost(sequences * width) / cost(sequences) + DRAFTING)
        for width in range(2, 18)
    ]
    return max(1.0, *chains)


@pytest.mark.parametrize("accuracy", [0.0, 0.65, 0.9])
@pytest.mark.parametrize(("device", "sequences"), [("cpu", 1), thorough("cpu", 4), thorough("cpu", 16), ("gpu", 8)])
def test_it_comes_near_the_best_fixed_choice_however_wrong_the_drafters_confidence(device, sequences, accuracy):
    world = adaptive(device)
    assert world.speedup(600 if sequences == 1 else 200, sequences, accuracy) > 0.93 * best_speedup(
        device, sequences, accuracy
    )


def test_it_stops_drafting_under_load_and_comes_back_after():
    world = adaptive("cpu")
    for _ in range(2):
        assert world.speedup(100, 1, 0.65) > 1.4 and world.nodes > 2
        assert world.speedup(100, 32, 0.65) > 0.95 and world.nodes < 0.3


def test_it_stops_for_a_drafter_that_has_turned_bad_and_probes_until_it_is_good_again():
    world = adaptive("cpu")
    world.speedup(100, 2, 0.8), world.speedup(300, 2, 0.0)
    assert world.speedup(600, 2, 0.0) > 0.98
    world.speedup(400, 2, 0.8)
    assert world.speedup(100, 2, 0.8) > 1.5


def test_one_stall_of_the_drafter_does_not_end_its_trial():
    world, sure = adaptive("cpu"), DraftTree([[Node(0), Node(0, 0, -0.1)]])
    world.policy.record_round(
        RoundResult(fixed_tree(1), sure, 2, [[0, 0]], RoundSeconds(draft=1.0, target=DEVICES["cpu"](2)))
    )
    assert world.speedup(50, 1, 0.65) > 1.3


def test_what_a_drafter_spends_on_prompts_counts_against_it():
    world = adaptive("cpu")
    world.speedup(50, 1, 0.65)
    world.policy.record_prefill(1, 200 * DEVICES["cpu"](1))
    world.speedup(20, 1, 0.65)
    assert not world.policy.tree_config(1).nodes


def test_a_machine_that_slows_down_is_not_taken_for_an_expensive_tree():
    latency = LatencyModel()
    for turn in range(200):  # the wide passes come mostly in the slow half
        width = 8 if (turn % 5 == 0) == (turn < 100) else 1
        latency.record(2, width, DEVICES["cpu"](2 * width) * (1 + min(max(turn - 90, 0), 20) / 20))
    assert latency.costs(2, [8])[0] == pytest.approx(DEVICES["cpu"](16) / DEVICES["cpu"](2), rel=0.05)


def test_a_sure_draft_is_verified_and_a_hopeless_one_is_cut_but_for_its_guesses():
    policy, guesses = (AdaptivePolicy(fixed_tree(MOST_NODES)), [Node(7, 0, is_draft=False), Node(8, 4, is_draft=False)])
    sure = [Node(0), *(Node(5, at, -0.01 * (at + 1)) for at in range(3))]
    hopeless = [Node(0), Node(1, 0, -0.01), Node(2, 0, -30.0), Node(3, 0, -30.0), *guesses]
    assert len(policy.prune(DraftTree([sure])).nodes[0]) == 4
    (kept,) = policy.prune(DraftTree([hopeless])).nodes
    assert [(node.token, node.parent) for node in kept] == [(0, 0), (1, 0), (7, 0), (8, 2)]


@pytest.mark.parametrize(
    ("adaptive", "options", "kind"),
    [
        (True, {}, AdaptivePolicy),
        (True, {"depth": 3}, AdaptivePolicy),
        (True, {"nodes": 8}, FixedPolicy),
        (True, {"chain": 2}, FixedPolicy),
        (True, {"rule": "rejection"}, FixedPolicy),  # its text would come to depend on timing
        (False, {}, FixedPolicy),
    ],
)
def test_trees_adapt_unless_their_size_is_given(adaptive, options, kind, target):
    policy = DecoderPlan(target.model_info, ["ngram"], TreeOptions(**options), adaptive=adaptive).engine(target).policy
    assert type(policy) is kind and policy.max_tree.depth <= options.get("depth", 16)


def test_generate_follows_a_tuning_and_says_when_it_was_made_for_another_setup(cli, model_folder, tmp_path):
    def tuned(nodes):
        return {"batch_sizes": [{"batch_size": 1, "best": {"nodes": nodes, "depth": nodes, "chain": False}}]}

    setup = {"target": "another", "drafter": {"type": "ngram"}, "device": "cpu", "dtype": "float32"}
    tuning = {"format": 1, "tuned_for": setup, "overall": tuned(8), "workloads": {"chat": tuned(0)}}
    (tmp_path / "tuning.json").write_text(json.dumps(tuning))
    command = ["generate", "--target", model_folder(), "--prompt", "Hello", "--drafter", "ngram", "--device", "cpu"]
    command += ["--max-new-tokens", 30, "--json"]
    fixed, overall, chat = (
        cli(*command, *options)
        for options in (["--nodes", 8], ["--tuned", tmp_path], ["--tuned", tmp_path, "--workload", "chat"])
    )
    rounds = [json.loads(each.out)["rounds"] for each in (fixed, overall, chat)]
    assert rounds[0] == rounds[1] < rounds[2] == 29 and "another target" in overall.err
