import json

import pytest
from helpers.common import EVAL_ROWS as ROWS

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def report(tmp_path):
    def write(name, tokens_by_prompt, **changes):
        """Each prompt took ten rounds."""
        counts = {"rounds": 10, "seconds": 0, "plain_tokens": 0, "plain_seconds": 0}
        by_prompt = {prompt: {"tokens": tokens, **counts} for prompt, tokens in tokens_by_prompt.items()}
        row = {"acceptance_length": 2.0, "tokens_per_second": None, "speedup": None, "by_prompt": by_prompt or None}
        content = {"format": 1, "settings": {}, "overall": {}, "workloads": {"chat": row}} | changes
        (tmp_path / name).write_text(json.dumps(content))
        return tmp_path / name

    return write


def test_pairing_finds_a_gain_that_is_small_beside_the_spread_of_prompts(cli, report):
    first = report("first", {"a": 10, "b": 30, "c": 50, "only here": 99})
    better = report("better", {"c": 52, "a": 12, "b": 32})
    mixed = report("mixed", {"a": 16, "b": 30, "c": 47}, settings={"temperature": 1})
    gain, unclear = json.loads(cli("compare", first, better, mixed, "--json").out)["comparisons"]
    length = gain["workloads"]["chat"]["acceptance_length"]
    assert [length["baseline"], length["value"], *length["difference_interval"]] == pytest.approx([3, 3.2, 0.2, 0.2])
    assert gain["overall"]["prompts"] == 3 and gain["overall"]["speedup"]["difference"] is None
    assert unclear["overall"]["acceptance_length"]["difference_interval"] == pytest.approx([-0.3, 0.6])
    assert "1 prompts are in one report only" in gain["notes"][0] and "temperature" in unclear["notes"][0]


def test_two_evaluations_are_compared_in_every_output(cli, evaluate, jsonl, tmp_path):
    options = ["--data", jsonl(ROWS[:3], "a"), jsonl(ROWS[3:], "b"), "--turns", 1, "--longest-chain", 0]
    plain, ngram = evaluate(*options, out="plain"), evaluate(*options, "--drafter", "ngram", out="ngram")
    outcome = cli("compare", tmp_path / "plain", tmp_path / "ngram" / "report.json", "--out", tmp_path / "both")
    (comparison,) = json.loads((tmp_path / "both" / "comparison.json").read_text())["comparisons"]
    for metric in ("acceptance_length", "speedup", "tokens_per_second"):
        difference = ngram["overall"][metric] - plain["overall"][metric]
        assert comparison["overall"][metric]["difference"] == pytest.approx(difference)
        assert f"{difference:+.2f}" in outcome.out
    assert {path.suffix for path in (tmp_path / "both").iterdir()} == {".json", ".csv", ".md", ".html"}


def test_a_report_without_prompts_is_compared_unpaired(cli, report):
    assert "no interval" in cli("compare", report("published", {}), report("own", {"a": 10})).out


def test_what_cannot_be_compared_is_refused(cli, report, tmp_path):
    first = report("first", {"a": 10})
    cli("compare", first).refused("two reports")
    cli("compare", first, tmp_path / "missing").refused("does not exist")
    cli("compare", first, report("other", {"b": 10})).refused("no prompt in common")
    cli("compare", first, report("other", {"a": 10}, workloads={})).refused("no workload in common")
    cli("compare", first, report("other", {"a": "many"})).refused("damaged")
    cli("compare", first, report("other", {}, workloads=[1])).refused("not a report")
    cli("compare", first, report("other", {}, format=2)).refused("Upgrade")
