"""The comparison behind `drafthead check`, with our own engine standing in for llama.cpp."""

import pytest
from helpers.doubles import random_head, saved_head
from helpers.tiny import random_tokens

from drafthead.engine_check.agreement import EXACT, ROUNDED, Agreement, Difference, Transcript, compare_drafts
from drafthead.engine_check.llamacpp import read_drafts
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.engine import Engine
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.sequence import Request


def transcript(head, target, chain):
    drafter, drafts, prompt = head_drafter(head, target), [], random_tokens(12)
    propose = drafter.propose

    def recording(draft_requests):
        tree = propose(draft_requests)
        drafts.append([node.token for node in tree.nodes[0][1:]])
        return tree

    drafter.propose = recording
    engine = Engine(target, drafter, FixedPolicy(fixed_tree(chain=chain)))
    (sequence,) = engine.run([Request(prompt, 20, end_tokens=frozenset())])
    return Transcript(prompt, sequence.tokens, drafts)


@pytest.mark.parametrize("name", ["eagle3", "dflash with markov"])
def test_equal_drafts_agree_and_a_shifted_tap_does_not(name, target):
    def agreement(taps):
        return compare_drafts(
            random_head(target, name), target, 3, [transcript(random_head(target, name, taps=taps), target, 3)]
        )

    same, shifted = agreement((1, 2, 3)), agreement((1, 2, 2))
    assert same.holds and same.rounds > 10 and not same.drafts
    assert not shifted.holds and not shifted.replies and max(each.gap for each in shifted.drafts) > 0.1


def test_another_reply_is_told_apart_from_other_drafts(target):
    theirs = transcript(random_head(target), target, 3)
    theirs.tokens[-1] ^= 1
    agreement = compare_drafts(random_head(target), target, 3, [theirs])
    assert not agreement.holds and [each.where for each in agreement.replies] == ["token 20"]


def test_missing_drafts_are_no_agreement(target):
    whole = transcript(random_head(target), target, 3)
    for drafts in ([each[:2] for each in whole.drafts], whole.drafts[:5]):
        assert not compare_drafts(
            random_head(target), target, 3, [Transcript(whole.prompt, whole.tokens, drafts)]
        ).holds


def test_only_16_bits_excuse_a_wide_tie_or_a_rare_outlier():
    def holds(tolerance, *gaps):
        return Agreement(20, tolerance, 500, 1000, drafts=[Difference(1, "", 3, 4, gap) for gap in gaps]).holds

    assert holds(EXACT, 0.001) and not holds(EXACT, 0.125)
    assert holds(ROUNDED, *[0.125] * 20, 3.0) and not holds(ROUNDED, *[3.0] * 10)


def test_a_short_chain_of_dflash_is_drafted_from_a_short_block_as_engines_do(target):
    long, short = (transcript(random_head(target, "dflash", steps=steps), target, 2).drafts for steps in (6, 2))
    assert (
        long == short != [drafts[:2] for drafts in transcript(random_head(target, "dflash", steps=6), target, 6).drafts]
    )


def test_drafts_are_read_from_the_log_by_request_and_round():
    def drafted(*pairs):
        return "".join(
            f"D spec draft:  - seq_id 0, draft candidate {c:3}, pos {p:3}: {10 * p + c:6} (   0.5) 'x'\n"
            for c, p in pairs
        )

    start = "I slot launch_slot_: id  0 | task 0 | processing task, is_child = 0\n"
    log = start + drafted((0, 0), (1, 0), (0, 1), (0, 0)) + start + start + drafted((0, 1), (0, 2))
    assert read_drafts(log) == [[[0, 10], [0]], [], [[10, 20]]]


def test_a_missing_or_failing_server_is_explained(cli, target, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # where the log is kept
    start = (
        "check",
        saved_head(target, tmp_path / "head"),
        "--target",
        target.model_info.folder,
        "--llama-cpp",
        tmp_path,
    )
    cli(*start).refused("no llama-server")
    cli(*start, "--engine", "sglang").refused("cannot start SGLang")
    (tmp_path / "llama-server").write_text("#!/bin/sh\necho 'error: invalid argument: --spec-type'\nexit 1\n")
    (tmp_path / "llama-server").chmod(0o755)
    outcome = cli(*start)
    assert outcome.status == 1 and "did not start" in outcome.err and "invalid argument" in outcome.err
