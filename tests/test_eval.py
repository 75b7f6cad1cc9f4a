import json

import pytest

from drafthead.eval.measure import Bench
from drafthead.eval.tally import Tally
from drafthead.inference.engine import Engine

ROWS = [{"turns": [f"the cat sat on the mat {number} " * 3, "And the dog?"]} for number in range(5)]


def test_figures_worked_out_by_hand():
    first = Tally(1, 1, accepted=[3, 0], refusals=1, seconds=1.0, plain_tokens=5, plain_seconds=2.0)
    second = Tally(1, 1, accepted=[1, 2], refusals=2, seconds=1.0, plain_tokens=5, plain_seconds=3.0)
    assert Tally.pooled([first, second]).figures(depth=4, compared=True) == {
        "prompts": 2,
        "replies": 2,
        "skipped_turns": 0,
        "tokens": 10,
        "rounds": 4,
        "acceptance_length": 2.5,
        "acceptance_rate": 6 / 9,
        "acceptance_by_position": [0.75, 0.5, 0.25, 0.0],
        "tokens_per_second": 5.0,
        "plain_tokens_per_second": 2.0,
        "speedup": 2.5,
        "differing_replies": 0,
    }


@pytest.fixture
def evaluate(cli, model_folder, tmp_path):
    def call(*arguments):
        options = ["--target", model_folder(), "--out", tmp_path / "out", "--max-new-tokens", 30, "--device", "cpu"]
        outcome = cli("eval", *arguments, *options)
        assert outcome.status == 0, outcome
        return json.loads((tmp_path / "out" / "report.json").read_text())

    return call


def test_the_report_follows_the_contract(evaluate, jsonl, finished_run):
    report = evaluate(
        "--data", jsonl(ROWS, "a"), jsonl(ROWS[3:], "b"), "--limit", 3, "--drafter", finished_run / "head"
    )
    a, b, overall = *report["workloads"].values(), report["overall"]
    assert report["format"] == 1 and list(report["workloads"]) == ["a", "b"]
    assert (a["prompts"], a["replies"], b["prompts"], overall["rounds"]) == (3, 6, 2, a["rounds"] + b["rounds"])
    assert overall["acceptance_length"] == overall["tokens"] / overall["rounds"] > 1
    assert overall["acceptance_length"] == pytest.approx(1 + sum(overall["acceptance_by_position"]))
    assert overall["speedup"] > 0 and overall["differing_replies"] == 0


def test_plain_decoding_scores_exactly_one_and_the_unmeasured_is_null(evaluate, jsonl):
    overall = evaluate("--data", jsonl(ROWS), "--turns", 1, "--no-timing")["overall"]
    assert (overall["acceptance_length"], overall["replies"], overall["tokens"]) == (1, 5, overall["rounds"])
    assert overall["speedup"] is overall["acceptance_rate"] is overall["differing_replies"] is None


def test_counts_depend_on_neither_the_batch_size_nor_the_order_of_rows(evaluate, jsonl):
    options = ["--drafter", "ngram", "--temperature", 0.3, "--seed", 4, "--no-timing"]
    one = evaluate("--data", jsonl(ROWS), *options)["overall"]
    three = evaluate("--data", jsonl(ROWS[::-1]), *options, "--batch-size", 3)["overall"]
    assert one | {"tokens_per_second": 0} == three | {"tokens_per_second": 0}


def test_a_reply_that_differs_from_plain_decoding_is_counted(evaluate, jsonl, monkeypatch):
    original = Engine.run

    def faulty(self, requests):
        replies = original(self, requests)
        replies[0].tokens[-1] += type(self.drafter).__name__ == "NgramDrafter"
        return replies

    monkeypatch.setattr(Engine, "run", faulty)
    assert evaluate("--data", jsonl(ROWS), "--turns", 1, "--drafter", "ngram")["overall"]["differing_replies"] == 5


def test_an_interrupted_evaluation_keeps_its_finished_prompts(evaluate, jsonl, tmp_path, monkeypatch):
    original, measured = Bench.measure, []

    def interrupted(self, batch):
        measured.append(batch)
        if len(measured) == 4:
            raise KeyboardInterrupt
        return original(self, batch)

    monkeypatch.setattr(Bench, "measure", interrupted)
    with pytest.raises(AssertionError, match="Interrupted"):
        evaluate("--data", jsonl(ROWS))
    assert evaluate("--data", jsonl(ROWS))["overall"]["prompts"] == 5 and len(measured) == 6
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.json", "report.md"]


def test_a_workloads_name_stays_text(evaluate, jsonl, tmp_path):
    evaluate("--data", jsonl(ROWS[:1], "<b>|[red]x"))
    assert r"| \<b\>\|\[red\]x |" in (tmp_path / "out" / "report.md").read_text()


def test_two_files_of_one_name_are_refused(cli, jsonl, model_folder, tmp_path):
    cli("eval", "--target", model_folder(), "--data", jsonl(ROWS), jsonl(ROWS), "--out", tmp_path).refused("Rename")
