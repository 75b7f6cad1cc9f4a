"""Replay against the live decoder, round for round."""

from dataclasses import replace

import pytest
from helpers.common import thorough
from helpers.doubles import HEADS, random_head
from helpers.tiny import random_tokens, save_model

from drafthead.eval.recordings import Recorder
from drafthead.eval.sweep import ChainCounter, Sweep, chain_configs
from drafthead.formats.head import save_head
from drafthead.inference.drafters.choice import DrafterChoice
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.sequence import Request

# Greedy and seeded. Hot sampling leaves the choice to the noise, which even a random head then guesses.
REQUESTS = [
    Request(random_tokens(6, 1) * 2, 12),
    Request(random_tokens(6, 1) * 3, 16, SamplingParams(temperature=3.0, seed=1)),
]
TREES = [fixed_tree(3, 2), fixed_tree(24, 4)]
DRAFTERS = ["eagle3", "dflash", "draft model", "eagle3+suffix", "lookahead"]
DRAFTERS += [thorough(kind) for kind in (*HEADS, "ngram", "suffix") if kind not in DRAFTERS]


@pytest.fixture(scope="module")
def choose(target, model_folder, tmp_path_factory):
    def name_of(kind):
        if kind in HEADS:
            folder = tmp_path_factory.mktemp("head")
            save_head(random_head(target, kind), folder, target.model_info, {}, {})
            return str(folder)
        return str(save_model(tmp_path_factory.mktemp("draft"), seed=1)) if kind == "draft model" else kind

    return lambda kinds: DrafterChoice([name_of(kind) for kind in kinds.split("+")], target.model_info)


def live_rounds(choice, target, budget):
    engine = Engine(target, choice.build(target, measuring=True), FixedPolicy(budget))
    return [reply.accepted for reply in engine.run(REQUESTS)]


@pytest.mark.filterwarnings("ignore:A step of the draft model")
@pytest.mark.parametrize("kind", DRAFTERS)
def test_a_sweep_and_the_chains_give_the_live_decoders_rounds(kind, choose, target):
    choice = choose(kind)
    recordings = Recorder(target, choice.build(target).layers, batch_size=2).recordings(REQUESTS)
    sweep = Sweep(choice, target, TREES)
    swept = [[rounds.accepted for rounds in each] for each in zip(*map(sweep.run, recordings), strict=True)]
    assert swept == [live_rounds(choice, target, budget) for budget in TREES]
    assert sum(map(sum, swept[-1])) > 0
    if choice.replayable:
        counted = zip(*map(ChainCounter(choice, target, 2).count, recordings), strict=True)
        live = [list(map(len, live_rounds(choice, target, budget))) for budget in chain_configs(2)]
        assert [[rounds for rounds, _ in each] for each in counted] == live


def test_kept_recordings_need_no_target_pass(choose, target, tmp_path, monkeypatch):
    made = Recorder(target, (), 2, tmp_path).recordings(REQUESTS)
    live = {choice: live_rounds(choice, target, TREES[1])[1] for choice in map(choose, ("eagle3", "medusa"))}
    monkeypatch.setattr(type(target), "extend", None)
    for choice, accepted in live.items():
        kept = Recorder(target, choice.build(target).layers, 2, tmp_path).recordings(REQUESTS)
        assert [each.tokens for each in kept] == [each.tokens for each in made]
        assert Sweep(choice, target, TREES).run(kept[1])[1].accepted == accepted and sum(accepted) > 0


def test_a_recording_gains_the_layers_that_it_lacks_and_is_made_again_if_damaged(target, tmp_path):
    (expected,) = Recorder(target, [0], 1).recordings(REQUESTS[1:])
    Recorder(target, (), 1, tmp_path).recordings(REQUESTS[1:])
    (extended,) = Recorder(target, [0], 1, tmp_path).recordings(REQUESTS[1:])
    assert extended.features[0].equal(expected.features[0])
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:100])
    assert Recorder(target, (), 1, tmp_path).recordings(REQUESTS[1:])[0].tokens == expected.tokens


def test_a_recording_is_not_reused_for_another_seed_limit_or_target(target, target_of, tmp_path):
    sampled = replace(REQUESTS[1], max_new_tokens=2)
    others = [
        replace(sampled, sampling_params=SamplingParams(temperature=3.0, seed=2)),
        replace(sampled, max_new_tokens=3),
    ]
    Recorder(target, (), 4, tmp_path).recordings([sampled, *others])
    Recorder(target_of("qwen3"), (), 1, tmp_path).recordings([sampled])
    assert len(list(tmp_path.iterdir())) == 4
