"""The index: duplicates, overlap with the evaluation, the split, the weights, and when a run stops."""

import json
import random
import sys
from collections import Counter
from itertools import count

import pytest
from helpers.templates import PLAIN, THINKS_LAST, assistant, call, chat_with, result, user

from drafthead.data.index import PromptIndex, connect
from drafthead.data.overlap import prompt_key, trained_prompts
from drafthead.data.reader import parse_record
from drafthead.data.rows import parse_row
from drafthead.data.settings import DataSettings
from drafthead.inference.decoder import DecoderPlan
from drafthead.runtime.hashing import derive_seed, digest

QUICK = ["train.max_steps=1", "train.replay_prompts=0", "eval.timing=false", "eval.longest_chain=0"]


def questions(label, number):
    return [{"prompt": f"{label} {each}"} for each in range(number)]


def first_text(conversation):
    return conversation.turns[0].messages[0]["content"]


@pytest.fixture
def index(tmp_path):
    """Builds an index, and returns its fingerprint, its held-out rows and its training rows."""
    numbers = count()

    def build(*sources, **options):
        settings = DataSettings(sources=tuple(map(str, sources)), shard_size=7, **options)
        built = PromptIndex(tmp_path / f"{next(numbers)}.sqlite", settings, chat_with(PLAIN), 200, seed=0)
        built.build(set())
        return built.fingerprint, built.held_out(), [row for shard in built.shards() for row in shard]

    return build


def test_the_split_ignores_the_order_of_rows_and_their_repeats(index, jsonl):
    rows = questions("question", 50)
    fingerprint, held_out, training = index(jsonl(rows))
    assert index(jsonl(random.Random(0).sample(rows * 2, 100))) == (fingerprint, held_out, training)
    assert (len(held_out), len({row.id for row in held_out + training})) == (5, 50)
    assert index(jsonl(rows[1:]))[0] != fingerprint


@pytest.mark.parametrize("replies", ["generate", "keep"])
def test_the_order_and_the_fingerprint_are_those_that_stored_runs_record(index, jsonl, replies):
    ids = {digest([[user(f"q{n}")]]): f"a{n}" for n in range(20)}
    order = sorted(ids, key=lambda each: derive_seed(0, each))
    path = jsonl([{"messages": [user(f"q{n}"), assistant(f"a{n}")]} for n in range(20)])
    fingerprint, held_out, training = index(path, replies=replies)
    assert [row.id for row in held_out + training] == order
    assert fingerprint == digest([(each, [digest([ids[each]] if replies == "keep" else [])]) for each in order])


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
@pytest.mark.parametrize("replies", ["generate", "keep"])
def test_several_processes_build_the_index_that_one_builds(replies, jsonl, tmp_path, three_workers, monkeypatch):
    def rows(n):
        return [
            {"messages": [user(f"q{n % 9}"), assistant(f"a{n}"), user("And?"), assistant("No.")], f"extra{n}": 1},
            {"body": {"messages": [user(f"q{n}"), assistant("Yes."), user("Why?")]}, "response": "So."},
            f'{{"prompt": {n}.50, "response": "A\\u00a0number."}}',
            {"prompt": "long " * 300, "response": "No."},
            {"prompt": "Again", "response": "Yes."},
            "broken",
        ]

    sources = tuple(str(jsonl([row for n in range(size) for row in rows(n)], f"of{size}")) for size in (20, 30))

    def dump(name):
        settings = DataSettings(sources=sources, replies=replies)
        built = PromptIndex(tmp_path / name, settings, chat_with(PLAIN), 200, seed=0)
        built.build({prompt_key(parse_row({"prompt": "q3"}))})
        assert all(built.summary["removed"].values())
        with connect(tmp_path / name) as database:
            return list(database.iterdump())

    parsed_here = []
    monkeypatch.setattr(
        "drafthead.data.index.parse_record", lambda *given: parsed_here.append(1) or parse_record(*given)
    )
    by_several = dump("several.sqlite")
    assert len(parsed_here) == len(sources)
    monkeypatch.setattr("drafthead.runtime.parallel.worker_count", lambda: 1)
    assert by_several == dump("one.sqlite")


def test_an_index_that_an_older_reader_built_is_not_reused(jsonl, tmp_path):
    settings = DataSettings(sources=(str(jsonl([{"query": "Who?", "context": "Ann did."}])),))
    built = PromptIndex(tmp_path / "index.sqlite", settings, chat_with(PLAIN), 200, seed=0)
    built.build(set())
    with connect(tmp_path / "index.sqlite", writing=True) as database:
        database.execute("UPDATE about SET value = '1' WHERE name = 'format'")
        database.execute("UPDATE contents SET row = ?", (json.dumps({"workload": "rows", "prompt": "Who?"}),))
    built.build(set())
    assert [first_text(row) for row in next(built.shards())] == ["Who?\n\nAnn did."]


def test_requests_that_extend_one_another_stay_on_one_side(index, jsonl):
    shots = [user("An example"), assistant("Its answer")]  # common to all, but never a request itself
    rows = []
    for chat in range(30):
        history = list(shots)
        for turn in range(3):
            history.append(user(f"{chat}: turn {turn}"))
            rows.append({"body": {"messages": list(history)}})
            history.append(assistant(f"reply {turn}"))
    _, held_out, training = index(jsonl(rows))
    held, trained = ({row.turns[0].messages[2]["content"] for row in side} for side in (held_out, training))
    assert (len(held), len(trained), len(training)) == (3, 27, 81) and not held & trained


def test_every_stretch_of_the_order_has_the_proportions_of_the_weights(index, jsonl):
    a, b = jsonl(questions("a", 60), "a"), jsonl(questions("b", 200), "b")
    fingerprint, _, training = index(f"{a}::weight=3", b, held_out=1)
    labels = [first_text(row)[0] for row in training]
    assert Counter(labels[:20]) == Counter(labels[20:40]) == {"a": 15, "b": 5} and len(labels) == 259
    assert len({fingerprint, index(a, f"{b}::weight=3")[0], index(a, b)[0]}) == 3


def test_evaluation_prompts_are_kept_out_and_those_trained_on_are_known(run, jsonl, tmp_path):
    rows = [*questions("sum", 12), {"turns": ["Hello", "What is the answer?"]}]
    evaluated = jsonl([{"turns": ["other"]}, {"turns": ["SUM  3"]}, {"turns": ["what is the answer?"]}], "bench")
    settings = [f"data.sources={jsonl(rows)}", "stages=[replies]", "data.max_new_tokens=2"]
    assert "11 kept, 2 in the evaluation sets" in run(*settings, f"eval.data={evaluated}").out
    trained = trained_prompts(tmp_path / "run" / "head")
    (held_out,) = (tmp_path / "run" / "replies" / "held-out.jsonl").read_text().splitlines()
    unseen = {first_text(parse_row(row)) for row in rows if parse_row(row) not in trained}
    assert unseen == {"sum 3", "Hello", first_text(parse_row(json.loads(held_out)))}
    # Another evaluation changes nothing that has been written.
    outcome = run(*settings, f"eval.data={jsonl(rows[:2], 'later')}")
    assert "2 in the evaluation sets" in outcome.out and "Replies are done" in outcome.out


def test_a_run_stops_when_too_many_rows_are_unusable(run, jsonl):
    settings = [f"data.sources={jsonl([*questions('q', 4), 'broken', '{}'])}", "stages=[fetch]"]
    outcome = run(*settings)
    outcome.refused("2 of 6 rows", "data.max_unusable")
    assert "line 5: it is not valid JSON" in outcome.out
    assert run(*settings, "data.max_unusable=0.5").status == 0


def test_no_turn_or_reply_is_lost_without_a_word(run, jsonl):
    rows = [{"messages": [user(f"q{n % 3}"), assistant(f"a{n % 9}"), user("x" * 300)]} for n in range(10)]
    out = run(f"data.sources={jsonl(rows)}", "data.replies=keep", "stages=replies").out
    assert "10 rows: 9 kept, 1 repeated" in out and "6 to train on, 1 held out, and 2" in out
    assert "7 conversations lost" in out


def test_held_out_turns_that_the_template_cannot_express_do_not_stop_the_evaluation(run, jsonl, tmp_path):
    rows = [{"messages": [user(f"q{n}"), assistant(None, tool_calls=[call()]), result()]} for n in range(4)]
    assert run(f"data.sources={jsonl(rows)}", *QUICK).status == 0
    assert json.loads((tmp_path / "run" / "eval" / "report.json").read_text())["overall"]["prompts"] == 1


@pytest.mark.parametrize(("model", "replies"), [("gpt2", "generate"), ("llama", "keep")])
def test_a_held_out_document_past_the_context_is_evaluated_on_its_opening(
    model, replies, run, jsonl, model_folder, tmp_path
):
    path = jsonl([{"text": f"{n} " + "the cat sat. " * 200} for n in range(3)])
    settings = [f"target={model_folder(model)}", f"data.sources={path}", f"data.replies={replies}"]
    assert run(*settings, *QUICK).status == 0
    assert json.loads((tmp_path / "run" / "eval" / "report.json").read_text())["overall"]["tokens"] > 0


def test_a_template_override_and_its_arguments_are_stored_with_the_head(run, target, tmp_path):
    (template := tmp_path / "mine.jinja").write_text(THINKS_LAST)
    settings = [f"data.chat_template={template}", "data.template_args.enable_thinking=false", "data.token_budget=24"]
    settings += ["train.max_steps=1", "stages=[prompts,replies,train]"]
    assert run(*settings).status == 0
    template.write_text(PLAIN)
    run(*settings).refused("data.chat_template")
    chat = DecoderPlan(target.model_info, [str(tmp_path / "run" / "head")]).chat
    assert chat.render_prompt([user("a")]).endswith("assistant\n<think></think>")
