"""What a recipe leaves open follows the job, is recorded, and never overrides the user."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from helpers.common import weights
from helpers.tiny import make_tokenizer, save_model

from drafthead.data.replies import SampleBuilder
from drafthead.heads.dflash import DFlashSettings
from drafthead.model.info import ModelInfo
from drafthead.pipeline.estimate import Speeds
from drafthead.training.forecast import gain_between_heads, gain_within_training

GENERATE = SampleBuilder.generate
THINKS = "{% for m in messages %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}<think>\n{% endif %}"
SMOLLM2 = {
    **{"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152, "max_position_embeddings": 8192},
}


@pytest.fixture
def open_run(cli, model_folder, tmp_path, no_plots):
    """A run that sets no size."""
    return lambda *words: cli("run", "eagle3", f"target={model_folder()}", f"output={tmp_path / 'run'}", *words)


def chosen(folder):
    return json.loads((folder / "run.json").read_text())["chosen"]


def with_speed(monkeypatch, seconds, reply_seconds=None):
    """The run's probe measures `seconds` for everything, and its clock moves only with the reply tokens."""
    speeds, clock = Speeds(seconds, seconds, seconds, [seconds]), SimpleNamespace(now=0.0)

    def generate(*arguments):
        samples = GENERATE(*arguments)
        clock.now += sum(sum(sample.supervised) for sample in samples) * (reply_seconds or 9 * seconds)
        return samples

    monkeypatch.setattr("drafthead.pipeline.run.measure_speeds", lambda *_: speeds)
    monkeypatch.setattr("drafthead.pipeline.run.time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(SampleBuilder, "generate", generate)
    return clock


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("eagle3", (140_000, 16384, 640, 0.003, 0.8, 96, 2560)),
        ("eagle3-long", (None, 24576, 1280, 0.0025, 0.85, 192, 3584)),
    ],
)
def test_the_small_target_gets_the_sizes_that_its_figures_were_measured_with(recipe, expected, cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMOLLM2))
    found = json.loads(cli("run", recipe, f"target={tmp_path}", "device=cpu", "--plan", "--json").out)["chosen"]
    keys = ["data.token_budget", "head.draft_vocab_size"]
    keys += [f"train.{key}" for key in ("batch_tokens", "learning_rate", "momentum", "muon_rows", "loss_tokens")]
    assert tuple(map(found.get, keys)) == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [([], (128, True, True)), (["head.markov_rank=0"], (None,) * 3), (["head.selector_rank=8"], (None,) * 3)],
)
def test_a_block_head_is_dspark_unless_the_user_asks_for_another(words, expected, open_run):
    found = json.loads(open_run("head.type=dflash", *words, "--plan", "--json").out)["chosen"]
    assert (
        tuple(found.get(f"head.{key}") for key in ("markov_rank", "sample_from_anchor", "confidence_head")) == expected
    )


def test_a_run_that_began_as_plain_dflash_stays_so(run, finished_run, tmp_path, monkeypatch):
    words = [f"data.replies={finished_run}", "train.max_steps=2"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(DFlashSettings, "sizes_for", lambda *_: {})
        assert run(*words, "stages=train", recipe="dflash").status == 0
    path, before = tmp_path / "run/run.json", weights(tmp_path / "run")
    manifest, new = json.loads(path.read_text()), ("markov", "confidence", "anchor", "share", "copying")
    for record in (manifest["chosen"], manifest["stages"]["train"]):
        for key in [key for key in record if key.startswith("head.") and any(word in key for word in new)]:
            del record[key]
    path.write_text(json.dumps(manifest))
    run(*words, "stages=train", "head.copying=true", recipe="dflash").refused("head.copying was false, now true")
    shutil.rmtree(tmp_path / "run/head")
    assert run(*words, "stages=train", recipe="dflash").status == 0 and weights(tmp_path / "run") == before


@pytest.mark.parametrize(
    ("family", "first", "later", "expected"),
    [
        ("dflash", [], ["head.markov_rank=0"], {"sample_from_anchor": None, "confidence_head": None}),
        ("dflash", ["head.markov_rank=8"], [], {"markov_rank": 8, "confidence_head": True}),
        ("medusa", [], ["head.own_outputs=true"], {"trained_output": False}),
    ],
)
def test_what_a_run_chose_does_not_contradict_a_later_command(family, first, later, expected, run):
    words = ["data.token_budget=16", "data.held_out=2"]
    assert run(*words, *first, "stages=replies", recipe=family).status == 0
    found = json.loads(run(*words, *later, "--plan", "--json", recipe=family).out)["chosen"]
    assert {key: found.get(f"head.{key}") for key in expected} == expected


def test_a_medusa_run_gets_four_epochs_unless_it_began_with_others(run, finished_run, tmp_path):
    words = [f"data.replies={finished_run}", "train.max_steps=2", "stages=train"]
    assert json.loads(run(*words, "--plan", "--json", recipe="medusa").out)["chosen"]["train.epochs"] == 4
    assert run(*words, "train.epochs=2", recipe="medusa").status == 0
    assert "Training is done" in run(*words, recipe="medusa").out and chosen(tmp_path / "run")["train.epochs"] == 2


@pytest.mark.parametrize(
    ("family", "word"), [("eagle3", "head.norm_output=true"), ("dflash", "head.final_logit_softcapping=30")]
)
def test_a_run_chooses_nothing_that_keeps_the_users_head_from_an_engine(family, word, run):
    outcome = run(word, "publish.format=sglang", "stages=fetch", recipe=family)
    assert outcome.status == 0, outcome


def test_a_key_that_the_user_sets_wins_even_if_it_is_null(open_run):
    words = ["hours=1", "data.token_budget=77", "data.max_new_tokens=160", "train.muon_rows=null", "head.steps=2"]
    found = json.loads(open_run(*words, "--plan", "--json").out)
    assert not {word.partition("=")[0] for word in words} & found["chosen"].keys()
    assert found["max_new_tokens"] == 160 and found["reply_tokens"] < 200


def test_speed_sets_only_the_budget_which_is_then_kept_until_there_are_more_hours(open_run, tmp_path, monkeypatch):
    words, first = ["data.max_new_tokens=24", "data.shard_size=4", "data.held_out=2", "stages=replies"], {}
    for seconds in (0.04, 0.08):
        with_speed(monkeypatch, seconds)
        assert open_run(*words, "hours=0.3", f"output={tmp_path / str(seconds)}").status == 0
        first[seconds] = chosen(tmp_path / str(seconds))
    assert [key for key in first[0.04] if first[0.04][key] != first[0.08][key]] == ["data.token_budget"]
    assert first[0.04]["data.token_budget"] > 2 * first[0.08]["data.token_budget"]
    out = f"output={tmp_path / '0.04'}"
    assert "Replies are done" in open_run(*words, "hours=0.3", out).out and chosen(tmp_path / "0.04") == first[0.04]
    with_speed(monkeypatch, 0.04)
    assert open_run(*words, "hours=0.6", out).status == 0
    assert chosen(tmp_path / "0.04")["data.token_budget"] > 1.9 * first[0.04]["data.token_budget"]


@pytest.mark.parametrize("reply_seconds", [0.05, 0.4])
def test_the_budget_is_corrected_when_replies_are_not_as_fast_as_the_probe_said(reply_seconds, open_run, monkeypatch):
    """Training and evaluation are left the time that the probe gave them, which is here little."""
    clock, speeds = with_speed(monkeypatch, 0.04, reply_seconds), Speeds(0.1, 0.1, 1e-5, [1e-5])
    monkeypatch.setattr("drafthead.pipeline.run.measure_speeds", lambda *_: speeds)
    words = ["data.max_new_tokens=24", "data.shard_size=2", "data.held_out=2", "eval.max_new_tokens=2", "hours=0.1"]
    assert "At the speed of the replies so far" in open_run(*words, "stages=replies").out
    assert 0.85 * 360 < clock.now < 360


def test_hours_may_be_added_to_a_run_that_was_interrupted(open_run, tmp_path, monkeypatch):
    words = ["data.max_new_tokens=24", "data.shard_size=4", "data.held_out=2", "stages=replies"]
    with_speed(monkeypatch, 0.08)
    with monkeypatch.context() as patch:
        patch.setattr(SampleBuilder, "generate", Mock(side_effect=KeyboardInterrupt))
        assert open_run(*words).status == 1 and chosen(tmp_path / "run")["data.token_budget"] > 90_000
    assert open_run(*words, "hours=0.2").status == 0 and chosen(tmp_path / "run")["data.token_budget"] < 2000


def test_rows_that_are_added_use_the_hours_that_are_left(open_run, jsonl):
    for rows in (5, 60):
        source = jsonl([{"prompt": f"question {n}"} for n in range(rows)])
        printed = open_run("hours=1", f"data.sources={source}", "data.max_new_tokens=4", "stages=replies").out
        assert "The prompts ran out" in printed


def test_a_run_remembers_the_users_budget_and_sizes_an_untrained_head_for_a_new_one(open_run):
    def planned(*words):
        return json.loads(open_run("data.max_new_tokens=8", *words, "--plan", "--json").out)["chosen"]

    assert open_run("data.max_new_tokens=8", "data.token_budget=16", "stages=replies").status == 0
    assert planned()["data.token_budget"] == 16 and planned("data.token_budget=2e7")["head.steps"] == 4


def test_a_resumed_run_keeps_its_sizes_when_the_rules_would_give_others(run, finished_run, tmp_path, monkeypatch):
    assert "train.momentum=0.8" in run("stages=replies").out
    monkeypatch.setattr("drafthead.pipeline.sizing.MEDIUM_RUN", 1)
    assert "as this run began" in run("stages=train").out and weights(tmp_path / "run") == weights(finished_run)


def test_long_prompts_are_kept_up_to_the_context(cli, jsonl, tmp_path):
    folder = save_model(tmp_path / "model", max_position_embeddings=4096)
    rows = [{"prompt": f"{n} " + "x y z " * 250} for n in range(4)]
    words = [f"target={folder}", f"data.sources={jsonl(rows)}", "data.max_new_tokens=4", "stages=replies,train"]
    outcome = cli("run", "eagle3", *words, "train.max_steps=1", f"output={tmp_path / 'run'}")
    assert outcome.status == 0 and "4 kept" in outcome.out, outcome
    assert json.loads((tmp_path / "run/head/config.json").read_text())["drafthead"]["training"]["longest_sample"] > 1024


def test_a_run_that_would_drop_most_rows_stops_unless_the_user_set_the_length(run, model_folder, jsonl):
    context = ModelInfo(str(model_folder())).context
    rows = [{"prompt": f"{n} " + "x" * (2 * context if n < 5 else 1)} for n in range(9)]
    words = [f"data.sources={jsonl(rows)}", "stages=replies"]
    run(*words).refused("5 of 9 rows", f"data.max_length={context}")
    assert run(*words, f"data.max_length={context}").status == 0


def test_a_reasoning_target_gets_long_replies_and_stops_if_they_never_reach_an_answer(cli, tmp_path, monkeypatch):
    folder = save_model(tmp_path / "model", max_position_embeddings=8192)
    make_tokenizer(THINKS).save_pretrained(folder)
    words = [
        "run",
        "eagle3",
        f"target={folder}",
        f"output={tmp_path / 'run'}",
        "data.token_budget=20",
        "stages=replies",
    ]
    assert json.loads(cli(*words, "--plan", "--json").out)["max_new_tokens"] == 4096
    original = SampleBuilder._next_request

    def cut_short(self, dialogue):  # as the limit would, only sooner
        return (request := original(self, dialogue)) and replace(request, max_tokens=8)

    monkeypatch.setattr(SampleBuilder, "_next_request", cut_short)
    cli(*words).refused("inside their reasoning", "data.max_new_tokens=4096")
    assert cli(*words, "data.max_new_tokens=8").status == 0


def test_the_forecast_is_the_slope_for_each_doubling_before_the_learning_rate_falls():
    curve = {0: 1.0, 100: 2.0, 200: 2.25, 300: 2.6, 500: 3.0}
    assert gain_within_training(curve, steps=500, decay_share=0.6) == 0.25
    assert gain_within_training({500: 3.0}, steps=500, decay_share=0.6) is None
    assert gain_between_heads({1000: 2.0, 4000: 2.6}) == 0.3 and gain_between_heads({1000: 2.0, 1010: 2.1}) is None
