"""The opening sentence, on reports with made-up figures, and its place in every output."""

import json
import shutil
import sys
from html import unescape

import pytest

from drafthead.eval.output.render import escape_markdown
from drafthead.eval.report import open_report, show_report, verdict
from drafthead.eval.settings import check_thresholds
from drafthead.formats.stored import open_stored
from drafthead.publishing.local_card import update_local_card
from drafthead.publishing.privacy import shared_report
from drafthead.runtime.errors import RunError
from drafthead.runtime.progress import show_on


def speeds(decoding, whole, prefill_share=0.1, prompts=16):
    """Each speedup has an interval of 0.1 to either side, unless it is given with its own."""
    row = {"prefill_share": prefill_share, "distinct_prompts": prompts}
    for key, given in (("speedup", decoding), ("end_to_end_speedup", whole)):
        row[key], *row[f"{key}_interval"] = given if isinstance(given, tuple) else (given, given - 0.1, given + 0.1)
    return row


@pytest.fixture
def report(finished_run):
    def changed(overall, **workloads):
        real = open_report(finished_run)
        rows = {name: real["overall"] | row for name, row in (workloads or {"chat": overall}).items()}
        return real | {"overall": real["overall"] | overall, "workloads": rows}

    return changed


def test_the_whole_sentence(report):
    assert verdict(report(speeds(1.5, 1.4))) == (
        "Deploy it in drafthead generate or serve with default trees: on 16 prompts (greedy, up to 12 new tokens, "
        "batch 1, on a CPU) it decodes at 1.50x (1.40 to 1.60) the speed of plain decoding, or 1.40x (1.30 to 1.50) "
        "with prefill."
    )


@pytest.mark.parametrize(
    ("figures", "opening", "words"),
    [
        (speeds(1.5, 1.05, prefill_share=0.8), "Do not deploy it yet", "prefill takes 80%"),
        (speeds(1.5, 1.2, prefill_share=0.5), "Deploy it", "whole requests run at 1.20x"),
        (speeds(1.5, (1.2, 1.004, 1.3)), "Do not deploy it yet", "(1.00 to 1.30)"),
        (speeds(1.5, (1.02, 1.01, 1.03)), "It gains too little", "1.02x"),
        (speeds(0.8, 0.8), "Do not deploy it in", "0.80x"),
        (speeds(2, 2, prompts=5), "Measure 6 or more", "on 5 prompts"),
        (speeds(2, 2) | {"trained_on_prompts": 3}, "Deploy it", "trained on 3 of these"),
        (speeds(2, 2) | {"by_part": {"reasoning": {"tokens": 10**6}}}, "Deploy it", "says little about answers"),
        ({"speedup": None, "end_to_end_speedup": None}, "There is no verdict", "acceptance length is"),
    ],
)
def test_only_a_clear_gain_with_prefill_is_praised(figures, opening, words, report):
    sentence = verdict(report(figures))
    assert sentence.startswith(opening) and words in sentence and ". " not in sentence


def test_a_workload_that_goes_the_other_way_is_named_but_not_published(report):
    mixed = report(speeds(1.3, 1.3), code=speeds(1.8, 1.8), secret=speeds(0.7, 0.7))
    assert verdict(mixed).endswith("; but it is slower on secret.")
    assert "but it does pay on code" in verdict(mixed | {"overall": mixed["overall"] | speeds(1, 1)})
    shared = shared_report(mixed | {"prompts_from": "held-out rows of data.sources"}, "TARGET")
    assert shared["verdict"].endswith("slower on held-out 2.") and "secret" not in json.dumps(shared)


def test_a_report_of_a_fixed_tree_without_prefill_says_so(report):
    old = report(speeds(0.8, 0.8) | {"end_to_end_speedup": None})
    del old["adaptive"]
    assert all(words in verdict(old) for words in ("--nodes 16", "not counting prefill", "were not timed"))


def test_fail_under_takes_the_speedup_with_prefill():
    check_thresholds({"chat": speeds(1.5, 1.1)}, ["speedup=1.2", "end_to_end_speedup=1.1"])
    with pytest.raises(RunError, match=r"end_to_end_speedup of 'chat' is 1\.1000"):
        check_thresholds({"chat": speeds(1.5, 1.1)}, ["end_to_end_speedup=1.2"])


def test_every_output_opens_with_it(finished_run, capsys):
    report = open_report(finished_run)
    sentence = report["verdict"]
    show_on(sys.stdout)
    show_report(report)
    assert " ".join(capsys.readouterr().out.split()).startswith(sentence) and next(iter(report)) == "verdict"
    for name in ("eval/report.md", "head/README.md"):
        assert (finished_run / name).read_text().partition("# ")[2].split("\n\n")[1] == escape_markdown(sentence)
    assert f'</h1>\n<p class="opening">{sentence}</p>' in unescape((finished_run / "eval/report.html").read_text())


def test_export_and_the_card_name_the_reports_chain_length(cli, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    report, fingerprint = open_report(run), open_stored(str(run)).fingerprint()
    report["overall"]["best_chain"] = 5
    (run / "eval/report.json").write_text(json.dumps(report))
    update_local_card(run / "head", report)
    card = (run / "head/README.md").read_text()
    assert all(words in card for words in ("With a chain of 5", 'tokens": 5', "--spec-draft-n-max 5", "--chain 5"))
    assert open_stored(str(run)).fingerprint() == fingerprint

    def exported(*options):
        return cli("export", run, "--format", "vllm", "--out", tmp_path / "out", *options).out

    assert 'tokens": 5' in exported() and 'tokens": 2' in exported("--chain", 2)
    report["settings"]["drafter"]["weights"] = "another head's"
    (run / "eval/report.json").write_text(json.dumps(report))
    assert 'tokens": 3' in exported()


@pytest.mark.parametrize("edit", [lambda text: text + "Mine.", lambda text: text.replace("draft head", "head")])
def test_an_edited_card_is_left_alone(edit, finished_run, tmp_path):
    card = shutil.copytree(finished_run / "head", tmp_path / "head") / "README.md"
    card.write_text(edited := edit(card.read_text()))
    update_local_card(card.parent, open_report(finished_run))
    assert card.read_text() == edited


def beside_module(speed_gain, acceptance_gain=(0.1, 0.3), same_cost=False):
    """A report's `own_module`, with the intervals of what the drafter gains over the module."""
    gains = {"end_to_end_speedup": speed_gain, "acceptance_length": acceptance_gain}
    return {
        "overall": {"acceptance_length": 2.5, "speedup": 1.3},
        "difference": {name: {"difference_interval": interval} for name, interval in gains.items()},
        "same_cost": same_cost,
    }


@pytest.mark.parametrize(
    ("module", "opening", "words"),
    [
        (
            beside_module((0.1, 0.3)),
            "Deploy it",
            "against 2.50 for the target's own MTP module, which decodes at 1.30x",
        ),
        (beside_module((0.1, 0.3)), "Deploy it", "may well be the faster one in another engine"),
        (beside_module((-0.1, 0.3)), "Keep the target's own MTP module", "not clearly better"),
        (beside_module((-0.3, -0.1)), "Keep the target's own MTP module", "is worse"),
        (beside_module((-0.1, 0.3), same_cost=True), "Deploy it", "against 2.50"),
        (beside_module((0.1, 0.3), (0.0, 0.0), same_cost=True), "Keep the", "not clearly better"),
        ({"overall": None}, "Compare it with the target's own MTP module", "cannot compute"),
    ],
)
def test_a_drafter_is_deployed_only_if_it_beats_the_targets_own_module(module, opening, words, report):
    sentence = verdict(report(speeds(1.5, 1.4)) | {"own_module": module})
    assert sentence.startswith(opening) and words in sentence
