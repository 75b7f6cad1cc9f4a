import json
import sys

import pytest

from drafthead.eval.ranking import show_ranking
from drafthead.runtime.progress import show_on

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def head(tmp_path):
    def write(name, length, chain, speedup, spread=0.0, **changes):
        """A run with eight prompts, which took plain decoding a second each. `spread` varies the drafter's time."""
        seconds = [(1 + spread * (-1) ** prompt) / speedup for prompt in range(8)]
        plain = {"plain_tokens": 10 * length, "plain_seconds": 1, "plain_end_to_end_seconds": 1}
        by_prompt = {
            str(prompt): {"tokens": 10 * length, "rounds": 10, "seconds": each, "end_to_end_seconds": each, **plain}
            for prompt, each in enumerate(seconds)
        }
        row = {"acceptance_length": length, "speedup": speedup, "end_to_end_speedup": speedup, "by_prompt": by_prompt}
        row["chains"] = [{"acceptance_length": each} for each in (1, 1, chain, 9)]
        report = {"format": 1, "settings": {"data": {"chat": "hash"}}, "overall": row, "workloads": {"chat": row}}
        (tmp_path / name / "eval").mkdir(parents=True)
        (tmp_path / name / "eval" / "report.json").write_text(json.dumps(report | changes))
        return tmp_path / name

    return write


def test_runs_are_ranked_by_speed_and_by_chain_in_one_table_everywhere(cli, head, tmp_path, capsys):
    runs = [head("eagle3", 2.5, 1.9, 1.4), head("medusa", 1.8, 1.5, 1.6), head("dflash", 1.5, 1.6, 1.1)]
    ranking = json.loads(cli("compare", *runs, "--json").out)["ranking"]
    ranks = [(row["name"], row["rank_by_tree"], row["rank_by_chain"]) for row in ranking["rows"]]
    assert ranks == [("medusa", 1, 3), ("eagle3", 2, 1), ("dflash", 3, 2)]
    show_on(sys.stdout)
    show_ranking(runs)
    table = capsys.readouterr().out
    assert "medusa 1 1.80 1.60x 1.60x 3 1.50" in " ".join(table.split())
    assert " ".join(table.split()).endswith(
        "The best by tree is medusa, whose speedup with prefill in drafthead's own decoder is 1.60x; "
        "the best by chain is eagle3, with an acceptance length of 1.90."
    )
    assert cli("compare", *runs).out.endswith(table) and cli("compare", tmp_path).out.endswith(table)


def test_the_sentence_says_what_the_ranking_does_not_show(cli, head):
    def sentence(*runs):
        return " ".join(cli("compare", *runs).out.split()).partition("The best by tree is ")[2]

    first = head("first", 2.0, 1.5, 0.9)
    assert "no clear lead over first, and no clear gain" in sentence(first, head("noisy", 2.0, 1.5, 0.91, spread=0.3))
    elsewhere = head("elsewhere", 1.5, 1.2, 3.0, environment={"device": "cuda"})
    assert sentence(elsewhere, first).startswith("first, whose acceptance length is 2.00;")
    assert "different prompts" in sentence(first, head("other", 2.0, 1.5, 2.0, settings={"data": {"chat": "other"}}))


def test_a_folder_without_two_evaluated_runs_is_refused(cli, head, tmp_path):
    cli("compare", head("only", 2.0, 1.5, 1.2)).refused("two reports or runs")
    cli("compare", tmp_path).refused("two reports or runs")
