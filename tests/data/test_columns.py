"""No column that belongs to a prompt is lost, in any file format."""

import csv
import json
import re

import openpyxl
import pytest
from helpers.dataset_hub import parquet
from helpers.templates import assistant, system, user

from drafthead.data.conversation import Turn
from drafthead.data.reader import read_conversations
from drafthead.data.rows import parse_row
from drafthead.runtime.errors import InputError

NAN = float("nan")


@pytest.fixture(params=["jsonl", "json", "csv", "xlsx", "parquet"])
def save(request, tmp_path):
    def write(*rows):
        path = tmp_path / f"rows.{request.param}"
        cells = [[json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row.values()] for row in rows]
        if request.param == "csv":
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([rows[0], *cells])
        elif request.param == "xlsx":
            workbook = openpyxl.Workbook()
            for line in (list(rows[0]), *cells):
                workbook.active.append(line)
            workbook.save(path)
        elif request.param == "parquet":
            path.write_bytes(parquet(list(rows)))
        else:
            path.write_text(json.dumps(rows) if request.param == "json" else "\n".join(map(json.dumps, rows)))
        return path

    return write


def asked(spec):
    return [row.turns[0].messages[-1]["content"] for row in read_conversations(spec)]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"problem": "2 + 2?", "instruction": "Show your work."}, "Show your work.\n\n2 + 2?"),
        ({"prompt": "Name its colour.", "input": "a"}, "Name its colour.\n\na"),
        ({"passage": "Ann left.", "query": "Who?", "input": "Be exact."}, "Who?\n\nBe exact.\n\nAnn left."),
        ({"question": "Largest?", "options": ["ant", "elk"], "model": "m"}, "Largest?\n\nA. ant\nB. elk"),
        ({"question": "Which?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}}, "Which?\n\n1. x\n2. y"),
        ({"question": "Which?", "A": "x", "B": "y", "C": "z"}, "Which?\n\nA. x\nB. y\nC. z"),
        ({"question": "Which?", "option_a": "x", "option_b": "y"}, "Which?\n\nA. x\nB. y"),
        ({"question": "Which?", "opa": 1, "opb": 2}, "Which?\n\nA. 1\nB. 2"),
        ({"messages": [user("Which? (A) x (B) y")], "A": "x", "B": "y"}, "Which? (A) x (B) y"),
        ({"question": "Why?", "answer": "So", "text": "<|user|>Why?<|end|>### Response: So"}, "Why?"),
        ({"prompt": "Why?", "options": {"seed": 1}, "promptTokens": 3, "system_fingerprint": "f"}, "Why?"),
        ({"prompt": "Why?", "hasInput": "no", "question_id": "q1", "type": "function", "score": 0.5}, "Why?"),
        ({"prompt": '[{"role": "admin"}] as YAML'}, '[{"role": "admin"}] as YAML'),
        ({"instruction": "", "question": "Why?"}, "Why?"),
        ({"prompt": "Q: Why? (Ann left.)", "question": "Why?", "context": "Ann left."}, "Q: Why? (Ann left.)"),
        ({"instruction": "Add.", "input": "1 2", "output": "3", "prompt": "# Add.\n# 1 2\n# 3"}, "Add.\n\n1 2"),
        ({"instruction": "Find it", "prompt": "Find it in: a cat sat", "output": "a cat"}, "Find it in: a cat sat"),
        ({"instruction": "Why?", "question": "Why?"}, "Why?"),
        ({"question": "Which?", "choices": "['x' 'y']"}, "Which?\n\n['x' 'y']"),
        ({"prompt": [user("Is it late?")]}, "Is it late?"),
        ({"text": json.dumps([user("Is it late?")])}, "Is it late?"),
        ({"prompt": '[{"from": "Bob", "subject": "Hi"}]'}, '[{"from": "Bob", "subject": "Hi"}]'),
        ({"messages": [user("Why?")], "prompt": "Why?", "prompt_id": "x"}, "Why?"),
    ],
)
def test_what_plainly_belongs_to_the_prompt_is_in_it_once(save, row, prompt):
    assert asked(save(row)) == [prompt]


@pytest.mark.parametrize(
    ("row", "column", "settled"),
    [
        ({"instruction": "Fix it.", "code": "x = ("}, "code", "prompt=instruction"),
        ({"prompt": "Fix it.", "text": "x = ("}, "text", "prompt=prompt"),
        ({"question": "Fix it.", "query": "x = ("}, "query", "prompt=question"),
        ({"question": "Fix it.", "retrieved_context": "x = ("}, "retrieved_context", "prompt=question"),
        ({"question": "Fix it.", "retrievedContext": "x = ("}, "retrievedcontext", "prompt=question"),
        ({"question": "Fix it.", "history": "x = ("}, "history", "prompt=question"),
        ({"instruction": "Fix it.", "user": "x = (", "assistant": "Done"}, "user", "prompt=instruction"),
        ({"messages": [user("Fix it.")], "context": "x = ("}, "context", "messages=messages"),
        ({"turns": ["Fix it."], "document": "x = ("}, "document", "turns=turns"),
    ],
)
def test_what_may_belong_to_it_is_refused_with_the_options_that_decide(save, row, column, settled):
    path = save(row)
    with pytest.raises(InputError, match=f"::input={column} .*::{settled} "):
        asked(path)
    assert asked(f"{path}::input={column}") == ["Fix it.\n\nx = ("]
    (alone,) = read_conversations(f"{path}::{settled}")
    assert (alone.turns[0].messages, alone.unused_columns) == ((user("Fix it."),), (column,))


@pytest.mark.parametrize(
    "columns",
    [
        {"answer_a": 1, "answer_b": 2},
        {"options": {"first": 1, "second": 2}},
        {"A": "tea", "B": "milk"},
        {"source_text": "Ann asked: Is it tea or milk? It was neither."},
    ],
)
def test_numbers_and_texts_that_overlap_the_question_are_not_taken_for_copies(save, columns):
    with pytest.raises(InputError, match=re.escape(f"::input={'+'.join(columns).lower()} ")):
        asked(save({"question": "Is it tea or milk?", **columns}))


def test_a_system_prompt_may_be_spelt_in_camel_case(save):
    (row,) = read_conversations(save({"systemPrompt": "Be brief.", "prompt": "Q"}))
    assert row.turns == (Turn((system(), user("Q"))),)


def test_a_reply_that_is_a_chat_in_json_is_text_unless_it_carries_on_the_prompt(save):
    chat = json.dumps([user("Hi"), assistant("Yo")])
    for prompt, reply in (("Write a chat", chat), ([user("Write a chat")], chat), ("Hi", "Yo")):
        assert read_conversations(save({"prompt": prompt, "response": chat}))[0].turns[0].reply == assistant(reply)


def test_columns_can_be_named_for_any_part(save):
    path = save({"instruction": "Be brief.", "question": "Q", "p": "one", "h": "two", "text": "A"})
    (row,) = read_conversations(f"{path}::system=instruction::input=p+h::reply=text")
    assert row.turns == (Turn((system(), user("Q\n\none\n\ntwo")), assistant("A")),) and not row.unused_columns


@pytest.mark.parametrize("option", ["prompt", "system", "reply", "input", "tools", "messages"])
def test_a_misspelt_column_is_refused(save, option):
    with pytest.raises(InputError, match="Did you mean persona"):
        read_conversations(f"{save({'prompt': 'Q', 'persona': 'P'})}::{option}=persna", limit=1)


def test_a_named_column_that_only_a_late_row_has_is_not_misspelt(jsonl):
    path = jsonl([*[{"prompt": "Q"}] * 50, {"prompt": "Q", "persona": "Be brief."}])
    assert read_conversations(f"{path}::system=persona")[-1].turns[0].messages[0] == system()
    assert len(read_conversations(f"{path}::system=persona::limit=1")) == 1


def test_an_empty_column_hides_no_other(save):
    row = {"messages": [], "system": "", "system_prompt": "Be brief.", "prompt": "Q", "completion": "", "response": "A"}
    assert read_conversations(save(row))[0].turns == (Turn((system(), user("Q")), assistant("A")),)


@pytest.mark.parametrize("context", [[128006, 882], {"trace": "a1"}])
def test_the_context_of_a_log_is_not_taken_for_text(jsonl, context):
    with pytest.raises(InputError, match="::prompt=prompt"):
        asked(jsonl([{"prompt": "Q", "context": context}]))


def test_nan_is_no_value(jsonl):
    path = jsonl([{"system": NAN, "instruction": "Q", "input": NAN, "output": NAN, "category": NAN}])
    (row,) = read_conversations(path)
    assert row.turns == (Turn((user("Q"),)),) and "category" not in row.columns


def test_a_system_column_is_kept_beside_a_system_message():
    for column, expected in (("Use French.", "Use French.\n\nBe brief."), ("Be brief.", "Be brief.")):
        row = parse_row({"system": column, "messages": [system(), user("Q")]})
        assert [message["content"] for message in row.turns[0].messages] == [expected, "Q"]


@pytest.mark.parametrize(("speaker", "content"), [("role", "text"), ("type", "content"), ("role", "prompt")])
def test_a_message_per_row_is_refused_by_that_name(save, speaker, content):
    said = [(1, "human", "Hi"), (1, "ai", "Hello"), (2, "human", "Bye")]
    path = save(*({"chat_id": chat, speaker: role, content: text} for chat, role, text in said))
    with pytest.raises(InputError, match=f"one message per row.*::prompt={content}"):
        asked(path)
    assert asked(f"{path}::prompt={content}") == ["Hi", "Hello", "Bye"]


def test_rows_that_say_who_they_are_from_are_still_rows(save):
    assert asked(save({"role": "user", "question": "a"}, {"role": "user", "question": "b"})) == ["a", "b"]
