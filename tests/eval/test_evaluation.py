import json
import sys

import pytest
from helpers.common import EVAL_ROWS as ROWS

from drafthead.eval.evaluation import Evaluator
from drafthead.eval.output.plots import acceptance_png
from drafthead.eval.report import report_if_readable, show_report, wandb_metrics, without_prompt_fields
from drafthead.eval.timing import timed_run
from drafthead.inference.adaptive import AdaptivePolicy
from drafthead.model.fused import FusedTarget
from drafthead.publishing.privacy import shared_report
from drafthead.runtime.progress import show_on

pytestmark = pytest.mark.usefixtures("no_plots")

FILE_TYPES = ("json", "csv", "md", "html")
_TIMED = ("tokens_per_second", "first_token_seconds", "round_seconds", "timed_acceptance_length")


def counts(row):
    return {key: value for key, value in row.items() if key not in (*_TIMED, "groups", "by_prompt")}


def test_the_report_follows_the_contract(evaluate, jsonl, finished_run, tmp_path):
    data = [jsonl(ROWS, "a"), jsonl(ROWS[3:], "b")]
    report = evaluate("--data", *data, "--limit", 3, "--drafter", finished_run / "head", "--temperature", 2)
    a, b, overall = *report["workloads"].values(), report["overall"]
    assert report["format"] == 1 and list(report["workloads"]) == ["a", "b"]
    assert (a["prompts"], a["replies"], b["prompts"], overall["rounds"]) == (3, 6, 2, a["rounds"] + b["rounds"])
    assert overall["acceptance_length"] == overall["tokens"] / overall["rounds"] > 1
    assert overall["acceptance_length"] == pytest.approx(1 + sum(overall["acceptance_by_position"]))
    assert overall["speedup"] > 0 and overall["differing_replies"] == 0
    assert overall["acceptance_length_interval"][0] < overall["acceptance_length"]
    assert 0 < overall["vocabulary_coverage"] < 1 and overall["trained_on_prompts"] == 0
    assert sum(overall["round_seconds"].values()) * overall["tokens_per_second"] == pytest.approx(
        overall["timed_acceptance_length"]
    )
    assert overall["end_to_end_speedup"] > 0 and 0 < overall["prefill_share"] < 1
    assert {name: row["prompts"] for name, row in a["groups"].items()} == {"a": 2, "b": 1}
    assert sum(row["tokens"] for row in a["groups"].values()) == a["tokens"]
    assert f'"num_speculative_tokens": {overall["best_chain"]}' in report["serving"]["vLLM"]
    assert wandb_metrics(report)["eval/b/acceptance_length"] == b["acceptance_length"]
    written = (tmp_path / "out" / "report.json").read_text()
    assert not any(private in written for private in ("the cat", str(tmp_path), str(finished_run)))
    assert not any(prompt in json.dumps(without_prompt_fields(report)) for prompt in a["by_prompt"])


def test_plain_decoding_scores_exactly_one_and_the_unmeasured_is_null(evaluate, jsonl):
    overall = evaluate("--data", jsonl(ROWS), "--turns", 1, "--no-timing")["overall"]
    assert (overall["acceptance_length"], overall["replies"], overall["tokens"]) == (1, 5, overall["rounds"])
    unmeasured = ("speedup", "acceptance_rate", "differing_replies", "chains", "vocabulary_coverage")
    assert {overall[key] for key in (*unmeasured, "trained_on_prompts")} == {None}


def test_replies_of_one_token_still_make_a_report(evaluate, jsonl):
    overall = evaluate("--data", jsonl(ROWS), "--drafter", "ngram", "--max-new-tokens", 1)["overall"]
    assert (overall["rounds"], overall["acceptance_length"], overall["speedup"]) == (0, None, None)


def test_counts_depend_on_neither_the_batch_size_nor_the_order_of_rows(evaluate, jsonl):
    options = ["--drafter", "ngram", "--temperature", 0.3, "--seed", 4, "--no-timing"]
    one = evaluate("--data", jsonl(ROWS), *options)["overall"]
    three = evaluate("--data", jsonl(ROWS[::-1]), *options, "--batch-size", 3)["overall"]
    assert counts(one) == counts(three)


def test_replay_and_the_chain_metrics_equal_live_runs(evaluate, jsonl, finished_run, target, tmp_path, monkeypatch):
    options = ["--data", jsonl(ROWS[:2]), "--drafter", finished_run / "head", "--temperature", 2, "--no-timing"]
    live, chain = evaluate(*options)["overall"], evaluate(*options, "--chain", 2)["overall"]
    assert live["chains"][1]["acceptance_length"] == chain["acceptance_length"] > live["chains"][0]["acceptance_length"]
    evaluate(*options, "--replay", tmp_path / "recordings", "--nodes", 1)
    monkeypatch.setattr("drafthead.model.loading.load_target", lambda *_: target)  # loading probes it with a pass
    for way_in in ("extend", "features"):
        monkeypatch.setattr(FusedTarget, way_in, None)
    replayed = evaluate(*options, "--replay", tmp_path / "recordings")["overall"]
    assert counts(replayed) == counts(live) and replayed["tokens_per_second"] is None


def test_prompts_that_the_head_was_trained_on_are_flagged(cli, tiny_options, jsonl, finished_run, tmp_path):
    seen = (finished_run / "prompts" / "00000.jsonl").read_text().splitlines()[0]
    options = ["--data", jsonl([seen, *ROWS[:2]]), "--drafter", finished_run / "head", "--no-timing", "--turns", 1]
    assert "trained on 1 of the 3 prompts of rows" in cli("eval", *tiny_options, *options, "--out", tmp_path).out


def test_a_breakdown_by_any_column(evaluate, tmp_path):
    data = tmp_path / "rows.csv"
    data.write_text("prompt,Team Name\nthe cat,007\nthe dog,\nthe mat,007\n")
    groups = evaluate("--data", data, "--by", "team name", "--no-timing")["workloads"]["rows"]["groups"]
    assert {name: row["prompts"] for name, row in groups.items()} == {"007": 2, "(none)": 1}


def test_a_reply_that_differs_from_plain_decoding_is_counted(evaluate, jsonl, monkeypatch):
    def faulty(engine, requests):
        replies, timings = timed_run(engine, requests)
        replies[0].tokens[-1] += isinstance(engine.policy, AdaptivePolicy)
        return replies, timings

    monkeypatch.setattr("drafthead.eval.evaluation.timed_run", faulty)
    assert evaluate("--data", jsonl(ROWS), "--turns", 1, "--drafter", "ngram")["overall"]["differing_replies"] == 5


@pytest.fixture
def timed(monkeypatch):
    """The policy and the request of each timed reply."""
    seen = []

    def spy(engine, requests):
        seen.extend((engine.policy, request) for request in requests)
        return timed_run(engine, requests)

    monkeypatch.setattr("drafthead.eval.evaluation.timed_run", spy)
    return seen


@pytest.mark.parametrize("drafter", ["head", "suffix", "lookahead"])
def test_the_adaptive_decoder_is_timed_and_the_fixed_tree_is_counted(drafter, evaluate, jsonl, finished_run, timed):
    options = ["--data", jsonl(ROWS[:1], "a"), jsonl(ROWS[1:2], "b"), "--temperature", 2 * (drafter == "head")]
    options += ["--drafter", finished_run if drafter == "head" else drafter, "--longest-chain", 0]
    default = evaluate(*options)
    adaptive = [policy for policy, _ in timed if isinstance(policy, AdaptivePolicy)]
    assert len(adaptive) == len(timed) / 2 and len(set(adaptive)) == 1  # it keeps what it learnt in the warm-up
    timed.clear()
    fixed = evaluate(*options, "--nodes", 16)
    assert not any(isinstance(policy, AdaptivePolicy) for policy, _ in timed)
    assert (default["adaptive"], fixed["adaptive"], default["settings"]) == (True, False, fixed["settings"])
    for key in ("tokens", "rounds_by_accepted_drafts", "acceptance_rate", "by_context"):
        assert default["overall"][key] == fixed["overall"][key]
    assert fixed["overall"]["timed_acceptance_length"] == fixed["overall"]["acceptance_length"]
    assert "default trees:" in default["verdict"] and "--nodes 16 --depth 16:" in fixed["verdict"]


def test_a_long_prompt_is_prefilled_once_by_each_engine_and_once_to_time_chains(evaluate, jsonl, monkeypatch):
    lengths, original = [], FusedTarget.extend

    def extend(self, batch, *arguments):
        lengths.append(batch.visible.shape[1])
        return original(self, batch, *arguments)

    monkeypatch.setattr("drafthead.eval.timing._WARM_UP_PROMPT_TOKENS", 8)
    monkeypatch.setattr(FusedTarget, "extend", extend)
    evaluate("--data", jsonl([{"prompt": letter * 100} for letter in "xz"]), "--drafter", "ngram")
    assert sum(length > 100 for length in lengths) == 2 * 2 + 1


def test_a_logged_request_has_its_own_temperature_and_limit_unless_an_option_is_given(evaluate, jsonl, timed):
    def logged(text, **asked):
        return {"request": {"messages": [{"role": "user", "content": text}], **asked}}

    data = jsonl([logged("a", temperature=0.5, max_tokens=3), logged("b", temperature=0, max_tokens=5), logged("c")])

    def asked(*options):
        timed.clear()
        report = evaluate("--data", data, "--no-timing", *options)
        return report["settings"], [(each.sampling_params.temperature, each.max_new_tokens) for _, each in timed]

    settings, requests = asked()  # the fixture gives --max-new-tokens 16
    assert requests == [(0.5, 16), (0, 16), (0, 16)] and settings["logged"]["temperature"] == [0, 0.5]
    settings, requests = asked("--temperature", 0)
    assert requests == [(0, 16)] * 3 and "logged" not in settings


def test_logged_limits_apply_to_the_report(cli, model_folder, jsonl, tmp_path):
    rows = [{"request": {"prompt": "a" * limit, "temperature": 2, "max_tokens": limit}} for limit in (3, 5)]
    outcome = cli("eval", "--target", model_folder(), "--device", "cpu", "--data", jsonl(rows), "--out", tmp_path)
    assert "temperature 2, limits of 3 to 5 new tokens as logged" in " ".join(outcome.out.split())
    assert report_if_readable(tmp_path)["overall"]["tokens"] == 2 + 4


def test_rows_that_cannot_be_used_are_skipped_and_counted(evaluate, jsonl):
    rows = [{"prompt": "x" * 300}, "not JSON", {"turns": ["a", "x" * 300]}, {"prompt": "b"}, {"prompt": "c"}]
    report = evaluate("--data", jsonl(rows), "--limit", 2, "--drafter", "ngram", "--no-timing")
    for row in (report["overall"], report["workloads"]["rows"]):
        assert [row[key] for key in ("prompts", "replies", "skipped_rows", "skipped_turns")] == [2, 2, 2, 1]
    assert "2 prompts that were left after skipping 2" in report["verdict"]


def test_an_interrupted_evaluation_keeps_its_finished_prompts(evaluate, jsonl, tmp_path, monkeypatch):
    options = ["--data", jsonl(ROWS), "--drafter", "ngram", "--no-timing", "--turns", 1]
    whole, original, measured = evaluate(*options, out="whole"), Evaluator.measure, []

    def interrupted(self, batch):
        measured.append(batch)
        if len(measured) == 4:
            raise KeyboardInterrupt
        return original(self, batch)

    monkeypatch.setattr(Evaluator, "measure", interrupted)
    with pytest.raises(AssertionError, match="Interrupted"):
        evaluate(*options)
    (journal,) = (tmp_path / "out").iterdir()
    journal.write_bytes(journal.read_bytes()[:-9])  # as a kill in the middle of the third would leave it
    assert counts(evaluate(*options)["overall"]) == counts(whole["overall"]) and len(measured) == 7
    assert {path.name for path in (tmp_path / "out").iterdir()} == {f"report.{kind}" for kind in FILE_TYPES}


def test_fail_under_fails_on_any_workload_and_still_writes_the_reports(cli, tiny_options, jsonl, tmp_path):
    options = [*tiny_options, "--data", jsonl(ROWS[:1]), "--out", tmp_path, "--no-timing", "--fail-under"]
    failed = cli("eval", *options, 1.01)
    assert failed.status == 1 and "acceptance_length of 'rows' is 1.0000, under 1.01" in failed.err
    assert cli("eval", *options, 1).status == 0
    assert {path.name for path in tmp_path.glob("report.1.*")} == {f"report.1.{kind}" for kind in FILE_TYPES}
    assert "not measured" in cli("eval", *options, "acceptance_rate=0").err


def test_a_published_report_still_opens_and_compares(cli, finished_run, tmp_path, capsys):
    report = report_if_readable(finished_run / "eval")
    (tmp_path / "report.json").write_text(json.dumps(shared_report(report, "someone/model")))
    show_on(sys.stdout)
    show_report(report_if_readable(tmp_path))
    assert f"{report['overall']['acceptance_length']:.2f}" in capsys.readouterr().out
    assert acceptance_png(report_if_readable(tmp_path)).startswith(b"\x89PNG")
    assert "no interval" in cli("compare", tmp_path, finished_run / "eval").out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--data", "{data}"], ["Rename"]),
        (["--data", "gsm8"], ["Did you mean gsm8k"]),
        (["--by", "topic"], ["topic", "category"]),
        (["--fail-under", "nan"], ["fail-under", "2.0"]),
        (["--fail-under", "speedup=1", "--no-timing"], ["speedup", "timing"]),
        (["--fail-under", "end-to-end-speedup=1", "--no-timing"], ["speedup", "timing"]),
        (["--temperature", "-1"], ["temperature"]),
        (["--replay", "{data}.kept", "--drafter", "lookahead"], ["lookahead", "--replay"]),
        (["--replay", "{data}.kept", "--rule", "rejection"], ["rejection", "replay"]),
        (["--longest-chain", "1000"], ["longest-chain"]),
        (["--concurrency", "4"], ["--endpoint"]),
    ],
)
def test_bad_options_are_refused(options, words, cli, jsonl, tiny_options, tmp_path):
    options = [option.format(data=jsonl(ROWS)) for option in ["--data", "{data}", *options]]
    cli("eval", *tiny_options, "--out", tmp_path, *options).refused(*words)
