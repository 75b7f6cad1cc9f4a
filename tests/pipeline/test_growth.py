"""A run grows in its folder: it writes only the missing replies, and trains on."""

import json
import shutil

import pytest
from helpers.common import weights

from drafthead.data.replies import SampleBuilder
from drafthead.training.trainer import Trainer

SHORT = ["stages=replies,train", "train.replay_prompts=2"]


def training(folder, head="head"):
    return json.loads((folder / head / "config.json").read_text())["drafthead"]["training"]


def questions(numbers, topic="sum"):
    return [{"prompt": f"what is the {topic} of {number}?"} for number in numbers]


@pytest.fixture
def answered(monkeypatch):
    """The ids of all conversations that the target is asked to answer, in order."""
    original, ids = SampleBuilder.generate, []

    def generate(self, shard, *arguments):
        ids.extend(row.id for row in shard)
        return original(self, shard, *arguments)

    monkeypatch.setattr(SampleBuilder, "generate", generate)
    return ids


@pytest.fixture
def finished(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def interrupt_at(monkeypatch, step):
    original = Trainer._step

    def failing(self, batch, number, rate):
        if number == step:
            raise KeyboardInterrupt
        return original(self, batch, number, rate)

    monkeypatch.setattr(Trainer, "_step", failing)
    return lambda: monkeypatch.setattr(Trainer, "_step", original)


def test_a_larger_budget_gives_the_replies_of_a_fresh_run_and_keeps_the_earlier_head(run, answered, tmp_path):
    out = tmp_path / "run"
    assert run(*SHORT, "data.token_budget=300").status == 0
    first, before = weights(out), training(out)
    outcome = run(*SHORT, "data.token_budget=600")
    assert outcome.status == 0 and len(set(answered)) == len(answered), outcome
    after = training(out)
    assert (out / "head.1/model.safetensors").read_bytes() == first != weights(out)
    assert after["reply_tokens"] >= 600 > before["reply_tokens"] and after["first_step"] == before["steps"]
    steps = [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert steps == sorted(steps) and steps[-1] == after["steps"]
    assert run("stages=replies", f"output={tmp_path / 'fresh'}").status == 0
    for shard in (tmp_path / "fresh/replies").glob("0*.safetensors"):
        assert shard.read_bytes() == (out / "replies" / shard.name).read_bytes()
    assert run(*SHORT).status == 0 and not (out / "head.2").exists()


def test_a_grown_head_is_compared_with_the_earlier_one_as_it_was_saved(run, tmp_path):
    out, words = tmp_path / "run", ["stages=replies,train", "head.draft_vocab_size=40", "train.learning_rate=0.3"]
    assert run(*words, "data.token_budget=100").status == run(*words, "data.token_budget=400").status == 0
    earlier, grown = training(out, "head.1")["held_out_acceptance"], training(out)
    assert grown["initial_acceptance"] == pytest.approx(earlier, abs=0.03)
    assert grown["held_out_acceptance"] >= grown["initial_acceptance"]


def test_one_more_epoch_is_one_more_pass_and_outdates_the_report(run, cli, finished, finished_run, answered):
    before = training(finished)["steps"]
    assert run("stages=replies,train", "train.epochs=3").status == 0 and not answered
    assert training(finished)["steps"] - before == pytest.approx(before / 2, abs=1)
    cli("compare", finished_run, finished).refused("earlier head")


def test_a_growth_that_is_interrupted_ends_in_the_same_head(run, finished, tmp_path, monkeypatch):
    grow, other = [*SHORT[:1], "data.token_budget=1200", "train.checkpoint_every=2"], tmp_path / "other"
    shutil.copytree(finished, other)
    earlier, restore = weights(finished), interrupt_at(monkeypatch, training(finished)["steps"] + 6)
    assert run(*grow).status == 1 and weights(finished) == earlier
    restore()
    assert "Resuming" in run(*grow).out and run(*grow, f"output={other}").status == 0
    assert weights(finished) == weights(other) != earlier


@pytest.mark.parametrize("how", ["appended", "another source", "appended to a store that has no record of its rows"])
def test_added_rows_are_answered_once_and_none_changes_sides(how, run, jsonl, answered, tmp_path):
    out, sources = tmp_path / "run", [jsonl(questions(range(21)))]
    words = [*SHORT, "data.token_budget=100000", "data.max_new_tokens=6", "train.max_steps=2"]
    assert run(*words, f"data.sources={sources[0]}").status == 0
    held_out = set((out / "replies/held-out.jsonl").read_text().splitlines())
    if "no record" in how:
        shutil.rmtree(out / "replies/rows")
    if how == "another source":
        sources.append(jsonl(questions(range(19), "square"), "more"))
    else:
        jsonl(questions(range(40)))
    outcome = run(*words, f"data.sources=[{','.join(map(str, sources))}]")
    assert outcome.status == 0 and len(answered) == len(set(answered)) == 40, outcome
    assert held_out < set((out / "replies/held-out.jsonl").read_text().splitlines())
    assert training(out)["reply_tokens"] > training(out, "head.1")["reply_tokens"]


def test_added_rows_raise_an_open_budget_but_not_the_users(cli, model_folder, jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr("drafthead.pipeline.sizing.usual_budget", lambda *_: 200)

    def tokens(rows, name, *words):
        common = [f"target={model_folder()}", "data.max_new_tokens=24", "data.shard_size=2", "stages=replies"]
        outcome = cli(
            "run",
            "eagle3",
            *common,
            f"data.sources={jsonl(questions(range(rows)))}",
            f"output={tmp_path / name}",
            *words,
        )
        return json.loads((tmp_path / name / "replies/store.json").read_text())["reply_tokens"], outcome.out

    assert 1.7 * tokens(50, "open")[0] < tokens(100, "open")[0]
    before, (after, printed) = (
        tokens(50, "set", "data.token_budget=200")[0],
        tokens(100, "set", "data.token_budget=200"),
    )
    assert after == before and "the budget is met" in printed


def test_rows_that_arrive_during_training_wait_until_it_is_finished(run, jsonl, tmp_path, monkeypatch):
    words = [*SHORT, f"data.sources={jsonl(questions(range(12)))}", "train.checkpoint_every=1"]
    restore = interrupt_at(monkeypatch, 3)
    assert run(*words).status == 1
    restore()
    jsonl(questions(range(16)))
    printed = run(*words).out
    assert "Resuming training after step 2" in printed and "Repeat the command" in printed.splitlines()[-1]
    assert run(*words).status == 0
    assert training(tmp_path / "run")["reply_tokens"] > training(tmp_path / "run", "head.1")["reply_tokens"]


def test_several_runs_lend_their_replies_and_may_grow(run, finished_run, tmp_path):
    lender, out = tmp_path / "lender", tmp_path / "run"

    def lent(folder):
        return json.loads((folder / "replies/store.json").read_text())["reply_tokens"]

    for budget in (100, 400):
        assert run("stages=replies", "seed=1", f"data.token_budget={budget}", f"output={lender}").status == 0
        outcome = run(f"data.replies=[{finished_run},{lender}]", "stages=train", "train.max_steps=2")
        assert outcome.status == 0 and training(out)["reply_tokens"] == lent(finished_run) + lent(lender), outcome
    run(f"data.replies={lender}", "stages=train", "train.max_steps=2").refused("data.replies")


def test_several_families_share_one_set_of_replies_and_are_ranked(run, cli, finished_run, answered, tmp_path):
    out = tmp_path / "run"
    outcome = run("head.type=[eagle3,medusa]", "head.mlp_share=0.67", "eval.limit=1")
    assert outcome.status == 0 and len(answered) == len(set(answered)), outcome
    assert weights(out / "eagle3") == weights(finished_run) and not (out / "head").exists()
    assert training(out / "medusa")["reply_tokens"] == training(finished_run)["reply_tokens"]
    last_line = outcome.out.strip().splitlines()[-1]
    assert last_line in cli("compare", out / "eagle3", out / "medusa").out and "medusa: T" in outcome.out
    run("head.type=[eagle3,medusa]", "data.max_new_tokens=9").refused("replies", "eagle3/head", "medusa/head")


def test_several_families_reuse_the_replies_of_a_finished_run_and_leave_its_head(run, finished, answered):
    before = weights(finished)
    outcome = run("head.type=eagle3,mtp", "stages=replies,train", "train.max_steps=1")
    assert outcome.status == 0 and not answered and weights(finished / "mtp") != before, outcome
    assert "Training is done" in run("stages=train").out and weights(finished) == before
