"""Each metric against a case worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.doubles import Oracle
from helpers.tiny import random_tokens

from drafthead.eval.evaluation import accepted_spans
from drafthead.eval.metrics import bootstrap, compute_metrics, is_repetitive
from drafthead.eval.records import ConversationRecord, ReplyRecord, ReplyTiming, token_parts
from drafthead.eval.sweep import ChainDraft, count_rounds
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.sequence import Request

FIRST = ReplyRecord(
    prompt_tokens=124,
    tokens=[1, 2, 3, 4, 5, 6],
    accepted=[3, 0],
    refused=[False, True],
    parts=["reasoning", "answer"],
    chains=[(3, 3)],
    timed=ReplyTiming(5, {"draft": 0.25, "target": 0.75}, 0.1, prefill_seconds=1.0, rounds=2),
    plain=ReplyTiming(5, {"draft": 0.0, "target": 2.0}, 0.2, prefill_seconds=1.0, rounds=5),
    differs=False,
)
SECOND = ReplyRecord(
    prompt_tokens=10,
    tokens=[7] * 6,
    accepted=[1, 2],
    refused=[True, True],
    parts=["answer", "answer"],
    chains=[(4, 4)],
    timed=ReplyTiming(5, {"draft": 0.25, "target": 0.75}, 0.3, prefill_seconds=3.0, rounds=3),
    plain=ReplyTiming(5, {"draft": 0.0, "target": 3.0}, 0.6, prefill_seconds=2.0, rounds=5),
    differs=True,
)


def test_metrics_worked_out_by_hand():
    rows = [
        ConversationRecord("a", [FIRST], trained_on=True),
        ConversationRecord("b", [SECOND], skipped_turns=1, trained_on=False),
    ]
    assert compute_metrics(rows, depth=4, vocabulary={2, 3, 7}) == {
        "prompts": 2,
        "distinct_prompts": 2,
        "replies": 2,
        "skipped_turns": 1,
        "tokens": 10,
        "rounds": 4,
        "acceptance_length": 2.5,
        "acceptance_length_interval": [2.5, 2.5],
        "acceptance_rate": 6 / 9,
        "acceptance_by_position": [0.75, 0.5, 0.25, 0.0],
        "conditional_acceptance_by_position": [3 / 4, 2 / 3, 1 / 2, None],  # no round offered a fourth draft
        "rounds_by_accepted_drafts": [1, 1, 1, 1, 0],
        "by_context": [  # the first reply's second round starts after 124 + 5 tokens
            {"from": 0, "to": 127, "tokens": 9, "rounds": 3, "acceptance_length": 3.0},
            {"from": 128, "to": 255, "tokens": 1, "rounds": 1, "acceptance_length": 1.0},
        ],
        "by_part": {
            "reasoning": {"tokens": 4, "rounds": 1, "acceptance_length": 4.0},
            "answer": {"tokens": 6, "rounds": 3, "acceptance_length": 2.0},
            "tool_call": {"tokens": 0, "rounds": 0, "acceptance_length": None},
        },
        "vocabulary_coverage": 7 / 10,
        "repetitive_share": 0.5,
        "acceptance_length_not_repetitive": 2.5,
        "trained_on_prompts": 1,
        "acceptance_length_not_trained_on": 2.5,
        "tokens_per_second": 5.0,
        "plain_tokens_per_second": 2.0,
        "speedup": 2.5,
        "speedup_interval": [2.0, 3.0],  # each prompt's own, as a quarter of the draws hold it twice
        "end_to_end_speedup": (3 + 5) / (2 + 4),
        "end_to_end_speedup_interval": [5 / 4, 3 / 2],
        "prefill_share": 3 / 8,
        "timed_acceptance_length": 2.0,  # the timed decoder took five rounds, where the counted tree took four
        "first_token_seconds": 0.2,
        "plain_first_token_seconds": 0.4,
        "round_seconds": {"draft": 0.1, "target": 0.3},
        "differing_replies": 1,
        "chains": [
            {
                "length": 1,
                "rounds": 7,
                "drafted": 7,
                "acceptance_length": 10 / 7,
                "acceptance_length_interval": [5 / 4, 5 / 3],
                "predicted_speedup": None,
            }
        ],
    }


def test_a_timed_reply_of_another_length_is_compared_token_for_token():
    longer = replace(FIRST, timed=ReplyTiming(10, {"target": 2.0}, 0.1, prefill_seconds=1.0, rounds=4))
    row = compute_metrics([ConversationRecord("a", [longer])], depth=4)
    assert (row["tokens_per_second"], row["speedup"], row["end_to_end_speedup"]) == (5, 2, 3 / 2)


@pytest.mark.parametrize(
    ("ending", "tokens", "by_position"),
    [
        ({"max_new_tokens": 8}, 7, [1, 0.5, 0.5, 0.5]),
        ({"end": 7}, 7, [1, 0.5, 0.5, 0.5]),  # the second round's second draft ends the reply
        ({"end": 6}, 6, [0.5, 0.5, 0.5, 0.5]),  # its first does, and counts as the target's own token
    ],
)
def test_an_end_token_or_the_limit_inside_an_accepted_run_cuts_its_count(ending, tokens, by_position, target):
    """A perfect chain of 4: the prefill gives token 0, the first round tokens 1 to 5, the second 6 to 10."""
    prompt, sampling_params = random_tokens(9), SamplingParams(temperature=3.0, seed=5)
    text = Engine(target).run([Request(prompt, 12, sampling_params, frozenset())])[0].tokens
    assert len(set(text[:8])) == 8
    ends = frozenset({text[ending["end"]]} if "end" in ending else ())
    engine = Engine(target, Oracle(prompt + text), FixedPolicy(fixed_tree(chain=4)))
    (reply,) = engine.run([Request(prompt, ending.get("max_new_tokens", 12), sampling_params, ends)])
    row = compute_metrics(
        [ConversationRecord("a", [ReplyRecord(9, reply.tokens, reply.accepted, reply.rejected, ["answer"] * 2)])],
        depth=4,
    )
    assert (row["tokens"], row["rounds"], row["acceptance_length"]) == (tokens, 2, tokens / 2)
    assert (row["acceptance_by_position"], row["acceptance_rate"]) == (by_position, 1)


def test_replies_of_one_token_have_no_acceptance():
    row = compute_metrics([ConversationRecord(name, [ReplyRecord(5, [2], [], [], [])]) for name in "ab"], depth=0)
    assert (row["tokens"], row["acceptance_length"], row["acceptance_length_interval"]) == (0, None, None)


def test_chain_rounds_worked_out_by_hand():
    drafts = [
        ChainDraft(3, correct) for correct in (3, 2, 1, 0, 0, 2, 1)
    ]  # a reply of 8 tokens; the last is drafted too
    assert count_rounds(drafts, 1) == (4, 4)  # from tokens 0, 2, 4 and 5
    assert count_rounds(drafts, 2) == (4, 8)  # from 0, 3, 4 and 5
    assert count_rounds(drafts, 3) == (3, 9)  # from 0, 4 and 5


def test_the_interval_of_a_mean_is_the_textbook_one():
    values = np.random.default_rng(1).normal(3, 0.5, 400)
    low, high = bootstrap(np.stack([values, np.ones(400)], 1), np.divide)
    half = 1.96 * values.std() / 20
    assert (low, high) == pytest.approx((values.mean() - half, values.mean() + half), abs=half / 10)
    assert bootstrap([np.array([3.0, 1.0])], np.divide) is None


def test_repeats_of_a_prompt_do_not_narrow_the_interval():
    rows = [ConversationRecord(str(n), [ReplyRecord(5, [0] * (n + 2), [n], [True], ["answer"])]) for n in range(6)]
    assert (
        compute_metrics(rows * 5, 5)["acceptance_length_interval"]
        == compute_metrics(rows, 5)["acceptance_length_interval"]
    )


def test_a_reply_is_repetitive_when_half_its_runs_are_repeats():
    assert is_repetitive([1, 2, 3, 4, 5] * 2 + [1, 2, 3]) and not is_repetitive([1, 2, 3, 4, 5] * 2 + [1, 2])
    assert not is_repetitive([1, 1, 1])


@pytest.mark.parametrize(
    ("prompt_end", "marked"),
    [
        ("assistant\n", "r<think> rhm r</think> aYes t<tool_call> t{} t</tool_call> a."),
        ("assistant<think>\n", "rhm r</ rthink> aYes"),
        ("<think>\n\n</think>\n\n", "aYes"),
        ("what is <think>?<|end|>", "aA atag"),
        ("", "r<|channel|> ranalysis rhm t<|channel|> tcommentary t{} a<|channel|> afinal aYes"),
        ("", "aOK t[TOOL_CALLS] t[]"),
        ("", 't{"name":"f", t"parameters":{}}'),
    ],
)
def test_the_parts_of_a_reply(prompt_end, marked):
    """Each word is a token, after the first letter of its part."""
    words = marked.split()
    assert [part[0] for part in token_parts(prompt_end, [word[1:] for word in words])] == [word[0] for word in words]


def test_an_example_marks_the_accepted_drafts_and_splits_no_character(target):
    chat = target.model_info.chat()
    tokens = [token for text in "abcé!" for token in chat.tokenizer.encode(text, add_special_tokens=False)]
    assert len(tokens) == 6  # é takes two
    reply = ReplyRecord(1, tokens, [1, 2], [True, True], [])
    assert accepted_spans(reply, chat) == [("a", False), ("b", True), ("c", False), ("é", True), ("!", False)]
