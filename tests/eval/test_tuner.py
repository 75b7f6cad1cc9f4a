import json

import numpy as np
import pytest
from helpers.common import EVAL_ROWS as ROWS

from drafthead.eval import tuner
from drafthead.eval.costs import RoundCosts, RoundTiming
from drafthead.inference.policy import TreeConfig, fixed_tree, load_tuning
from drafthead.runtime.errors import InputError

pytestmark = pytest.mark.usefixtures("no_plots")


def test_costs_recover_the_device_that_made_the_timings():
    """A step takes 10 ms and each node 0.5 more. Drafting takes 1 ms, and 2 for each level."""
    timings = [
        RoundTiming(size, depth, 0.001 + 0.002 * depth, size, 0.010 + 0.0005 * size)
        for depth in (1, 2, 3, 4, 5)
        for size in (0, 4, 16)
    ]
    timings[1] = RoundTiming(4, 1, 0.030, 4, 0.5)  # something else took the machine
    costs = RoundCosts.fit(timings, batch_size=1)
    assert (costs.decode_seconds, costs.alpha) == pytest.approx((0.010, 0.05), rel=0.01)
    assert costs.verify_cost(np.array([0, 8, 40])) == pytest.approx([1, 1.4, 3], rel=0.01)
    assert costs.draft_cost(np.array([8.0]), np.array([6.0])) == pytest.approx([1.3])


def test_a_step_in_the_cost_of_a_pass_is_not_smoothed_away():
    """The kernel works in tiles of five tokens, so a chain of 5 costs half as much again as a chain of 4."""
    timings = [RoundTiming(size, size, 0, size, 1 + 0.5 * (size // 5)) for _ in range(4) for size in range(7)]
    assert RoundCosts.fit(timings, batch_size=1).verify_costs == pytest.approx([1] * 5 + [1.5] * 2, rel=0.05)


def test_a_wider_pass_never_comes_out_cheaper():
    timings = [RoundTiming(size, 1, 0, size, seconds) for size, seconds in {0: 4, 1: 5, 2: 1.5, 4: 7}.items()]
    costs = RoundCosts.fit(timings, batch_size=1).verify_costs
    assert costs[0] == 1 < costs[-1] and costs == sorted(costs)


def test_the_grid_stays_within_its_bounds():
    trees = [(each.nodes, each.depth) for each in tuner.grid(fixed_tree(6, 3))]
    assert trees == [(1, 1), (2, 1), (2, 2), (4, 2), (4, 3), (6, 2), (6, 3)]
    assert tuner.grid(fixed_tree(chain=2)) == [TreeConfig(1, 1, chain=True), TreeConfig(2, 2, chain=True)]


@pytest.fixture
def tune(cli, tiny_options, jsonl, finished_run, tmp_path):
    def call(*options):
        options = ["--drafter", finished_run / "head", "--temperature", 2, "--turns", 1, *options]
        outcome = cli("tune", *tiny_options, "--data", jsonl(ROWS[:2]), "--out", tmp_path / "tuned", *options)
        assert outcome.status == 0, outcome
        return json.loads((tmp_path / "tuned" / "tuning.json").read_text()), outcome.out

    return call


def test_the_choice_follows_from_acceptance_and_cost(tune, evaluate, jsonl, finished_run, tmp_path, monkeypatch):
    """Nodes are free at batch size 1, and at 4 and 8 each costs a whole step. 16 do not fit."""

    def measure_costs(target, drafter, prompts, tree_configs, batch_size, *_):
        if batch_size > 8:
            raise MemoryError
        return RoundCosts(0.01, [0, 4], [1, 1 if batch_size == 1 else 5], [0.1, 0, 0])

    monkeypatch.setattr(tuner, "measure_costs", measure_costs)
    tuning, printed = tune("--nodes", 4, "--batch-sizes", "8,1,4,16")
    one, four, _ = tuning["workloads"]["rows"]["batch_sizes"]
    options = ["--drafter", finished_run / "head", "--temperature", 2, "--turns", 1, "--no-timing"]
    live = evaluate("--data", jsonl(ROWS[:2]), *options, "--nodes", 4, "--depth", one["best"]["depth"])["overall"]
    assert (one["best"]["nodes"], one["alpha"], four["alpha"], four["best"]["nodes"]) == (4, 0, 1, 0)
    assert one["best"]["speedup"] == pytest.approx(live["acceptance_length"] / 1.1) == one["best"]["fitted_speedup"]
    assert tuning["overall"]["stops_paying_at"] == 4 and "stops paying at batch size 4" in printed
    policy = load_tuning(str(tmp_path / "tuned"), "rows")
    assert [policy.tree_config(size).nodes for size in (1, 2, 100)] == [4, 0, 0]


def test_a_tuning_from_real_timings_drives_generate(tune, cli, tiny_options, finished_run, tmp_path):
    tuning, printed = tune("--chain", 2, "--batch-sizes", "1,3", "--repeats", 2, "--drafter", "lookahead")
    assert [row["batch_size"] for row in tuning["overall"]["batch_sizes"]] == [1, 3]
    for row in tuning["overall"]["batch_sizes"]:
        one, two = row["trees"]
        assert (one["depth"], two["depth"]) == (1, 2) and 1 <= one["acceptance_length"] <= two["acceptance_length"] <= 3
        # Whatever the clock says, a round costs more than a plain step, so it gains less than it accepts.
        assert all(tree["draft_cost"] > 0 and tree["speedup"] < tree["acceptance_length"] for tree in (one, two))
    assert "T_draft / T_decode + 1 + alpha x N" in printed
    options = [*tiny_options, "--prompt", "the cat", "--json"]
    tuned = cli("generate", *options, "--drafter", finished_run / "head", "--tuned", tmp_path / "tuned")
    assert json.loads(tuned.out)["token_ids"] == json.loads(cli("generate", *options).out)["token_ids"]
    assert "another drafter" in tuned.err
    with pytest.raises(InputError, match="no workload 'chat'"):
        load_tuning(str(tmp_path / "tuned"), "chat")


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ([], "--drafter"),
        (["--drafter", "ngram", "--batch-sizes", "0"], "--batch-sizes"),
        (["--drafter", "ngram", "--nodes", "0"], "nothing to tune"),
        (["--drafter", "ngram", "--max-new-tokens", "1"], "--max-new-tokens"),
    ],
)
def test_bad_options_are_refused(options, word, cli, tiny_options, jsonl, tmp_path):
    cli("tune", *tiny_options, "--data", jsonl(ROWS[:1]), "--out", tmp_path, *options).refused(word)
