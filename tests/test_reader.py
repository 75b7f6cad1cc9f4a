import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafthead.data import reader
from drafthead.data.conversation import Turn
from drafthead.data.reader import read_conversations
from drafthead.data.rows import BadRow, parse_row
from drafthead.runtime.errors import InputError


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


SYSTEM = {"role": "system", "content": "Be brief."}
ROWS = [{"turns": ["Ça va?", "And 007?"]}, {"messages": [SYSTEM, user("a\u2028b"), assistant("NA"), user("c")]}]
TURNS = [
    (Turn((user("Ça va?"),)), Turn((user("And 007?"),))),
    (Turn((SYSTEM, user("a\u2028b")), "NA"), Turn((user("c"),))),
]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\n \n\ufeff").encode(),
        TEXT.rstrip().encode(),
        TEXT.replace("\n", ",\n").encode(),
        TEXT.replace('"turns"', '"Turns"').replace('"user"', '"USER"').encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(content)
    assert [row.turns for row in read_conversations(tmp_path / "rows.jsonl")] == TURNS


def test_a_bad_line_costs_that_line_and_is_named(jsonl):
    path = jsonl([ROWS[0], '{"turns": ["cut', {"prompt": "x"}, "[" * 100_000, {"messages": [SYSTEM]}, ROWS[1]])
    path.write_bytes(path.read_bytes() + '{"turns": ["café"]}\n'.encode("latin-1"))
    reasons = "5 of 7.*line 2: .*JSON.*line 3: .*neither.*line 4: .*nested.*line 5: .*no user.*line 7: .*UTF-8"
    with pytest.warns(UserWarning, match=reasons):
        assert [row.turns for row in read_conversations(path)] == TURNS


def test_parts_nulls_and_numbers_become_the_text_that_was_meant(jsonl):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    path = jsonl([{"messages": [{"role": "developer", "content": None}, user(parts)]}, '{"turns": [1.50]}'])
    first, second = read_conversations(path)
    assert first.turns == (Turn(({"role": "system", "content": ""}, user("one\ntwo"))),)
    assert second.turns == (Turn((user("1.50"),)),)


def test_an_endless_line_is_refused(jsonl, monkeypatch):
    monkeypatch.setattr(reader, "MAX_LINE_CHARACTERS", 100)
    with pytest.raises(InputError, match=r"Line 2 .* longer than 100"):
        read_conversations(jsonl([ROWS[0], {"turns": ["x" * 200]}]))


WORDS = st.sampled_from(["messages", "turns", "role", "content", "text", "user", "assistant", "system", ""])
JSON = st.recursive(st.none() | st.booleans() | WORDS, lambda v: st.lists(v, max_size=3) | st.dictionaries(WORDS, v))
MESSAGES = st.lists(st.fixed_dictionaries({"role": WORDS, "content": JSON}), max_size=4)


@given(JSON | st.fixed_dictionaries({"messages": MESSAGES}))
def test_any_json_is_either_turns_of_text_or_a_bad_row(row):
    try:
        turns = parse_row(row)
    except BadRow:
        return
    assert turns and all(isinstance(message["content"], str) for turn in turns for message in turn.messages)
