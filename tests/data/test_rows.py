"""Each shape of row, to the turns that it means."""

import json
from dataclasses import replace

import pytest
from helpers.templates import assistant, call, result, system, user
from hypothesis import given, settings
from hypothesis import strategies as st

from drafthead.data.columns import AmbiguousRow
from drafthead.data.conversation import Turn
from drafthead.data.rows import parse_row
from drafthead.data.sources.records import BadRow

EXCHANGE = [system(), user("Q"), assistant("A")]
PARSED_CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1.5}}}
TOOL = {"name": "add", "parameters": {"type": "object", "minimum": 0.5}}


def response(message, finish_reason="stop"):
    return {"choices": [{"message": message, "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": EXCHANGE},
        EXCHANGE,
        {"Messages": json.dumps(EXCHANGE)},
        {"messages": repr(EXCHANGE)},
        {"messages": [{"role": "Developer", "content": [{"type": "text", "text": "Be brief."}]}, *EXCHANGE[1:]]},
        {"system": "Be brief.", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"system": "Be brief.", "instruction": "Q", "input": "", "output": "A", "text": "### Q A"},
        {"system_prompt": "Be brief.", "question": "Q", "answer": ["A", "B"], "prompt": None},
        {"system": "Be brief.", "prompt": "Q", "completion": "A"},
        {"system": "Be brief.", "user": "Q", "assistant": "A"},
        {"system": "Be brief.", "request": "Q", "response": "A", "body": {"id": 1}},
        {"request": {"url": "/", "body": {"messages": EXCHANGE[:2]}}, "response": response(assistant("A"))},
        {"prompt": EXCHANGE[:2], "completion": EXCHANGE[2:]},
        {"chosen": EXCHANGE, "rejected": []},
        {"system": "Be brief.", "prompt": "Q", "chosen": [{"from": "gpt", "value": "A"}]},
        {"request": {"messages": EXCHANGE[:2]}, "response": response(assistant("A"))},
        {"request": json.dumps({"messages": EXCHANGE[:2]}), "response": json.dumps(response(assistant("A")))},
        {"body": {"messages": EXCHANGE[:2]}, "response": {"status_code": 200, "body": response(assistant("A"))}},
        {"model": "m", "messages": EXCHANGE[:2], **response(assistant("A", tool_calls=None))},
        {"messages": EXCHANGE[:2], "response": "A"},
        {"system_prompt": "Be brief.", "messages": [user("Q")], "response": "A", "status": 200},
        {"prompt": [{"Role": each["role"], "Content": each["content"]} for each in EXCHANGE[:2]], "completion": "A"},
        {
            "request": {"instructions": "Be brief.", "input": "Q"},
            "response": {"output": [assistant([{"type": "output_text", "text": "A"}])]},
        },
    ],
)
def test_every_shape_of_one_exchange_reads_alike(row):
    assert parse_row(row).turns == (Turn((system(), user("Q")), assistant("A")),)


@pytest.mark.parametrize(
    "prompt", [{"conversations": [{"from": "human", "value": "Q"}]}, {"messages": ["Q"]}, {"turns": ["Q"]}]
)
def test_a_named_reply_column_answers_any_list_of_messages(prompt):
    assert parse_row(prompt | {"gold": "A"}, {"reply": "gold"}).turns == (Turn((user("Q"),), assistant("A")),)


def test_a_reply_in_several_messages_is_cut_off_if_its_last_one_is():
    (turn,) = parse_row([user("Q"), assistant("A"), assistant("B", finish_reason="length")]).turns
    assert turn.cut_off


def test_turns_inputs_and_histories():
    assert parse_row({"turns": ["a", "b"]}).turns == (Turn((user("a"),)), Turn((user("b"),)))
    assert parse_row({"instruction": "Add.", "input": "1, 2", "history": [["a", "b"]]}).turns == (
        Turn((user("a"),), assistant("b")),
        Turn((user("Add.\n\n1, 2"),)),
    )
    assert parse_row({"instruction": "Add.", "input": [1, 2]}).turns == (Turn((user("Add.\n\n[1, 2]"),)),)
    mapped = parse_row(
        {"Task": "Add.", "x": "1, 2", "y": "3", "answer": "no"}, {"prompt": "task", "input": "x", "reply": "y"}
    )
    assert mapped.turns == (Turn((user("Add.\n\n1, 2"),), assistant("3")),)


@pytest.mark.parametrize(
    ("calling", "tools"),
    [
        (
            [assistant(None, reasoning_content="hm", tool_calls=[call(identifier=None)])],
            [{"type": "function", "function": TOOL}],
        ),
        ([assistant(None, reasoning="hm", function_call=call()["function"])], [TOOL]),
        (
            [assistant("", thinking="hm"), {"from": "function_call", "value": json.dumps(call()["function"])}],
            json.dumps([TOOL]),
        ),
        (
            [
                assistant(
                    [
                        {"type": "reasoning", "value": "hm"},
                        {"type": "tool_call", "value": json.dumps(call()["function"])},
                    ]
                )
            ],
            [TOOL],
        ),
    ],
)
def test_calls_results_and_reasoning_take_one_form(calling, tools):
    row = parse_row({"messages": [user("Q"), *calling, {"from": "observation", "value": "2.5"}], "tools": tools})
    assert row.tools == ({"type": "function", "function": TOOL},)
    assert row.turns == (
        Turn((user("Q"),), assistant("", reasoning_content="hm", tool_calls=[{**PARSED_CALL, "id": "call00001"}])),
        Turn(({**result(), "tool_call_id": "call00001"},)),
    )


def test_a_logged_request_is_one_turn_with_its_history_as_logged():
    history = [user("a"), assistant("b"), user("c")]
    request = {"messages": history, "chat_template_kwargs": {"enable_thinking": False}}
    row = parse_row({"request": request, "response": response(assistant("d"), "length")})
    assert row.turns == (Turn(tuple(history), assistant("d"), cut_off=True),)
    assert row.template_args == {"enable_thinking": False}
    assert parse_row({"messages": [*history, assistant("d")]}, logged=True).turns == (
        Turn(tuple(history), assistant("d")),
    )
    assert parse_row({"dialog": list("abcd")}, logged=True).turns == (Turn(tuple(history), assistant("d")),)
    incomplete = {"status": "incomplete", "output": [assistant("d")]}
    assert parse_row({"request": request, "response": incomplete}).turns == row.turns
    raw = parse_row({"request": {"prompt": "Once"}, "response": {"choices": [{"text": " upon"}]}})
    assert (raw.kind, raw.turns) == ("completion", (Turn((user("Once"),), assistant(" upon")),))


@pytest.mark.parametrize(
    "failure",
    [
        {"response": {"error": {"message": "overloaded"}}},
        {"response": response(assistant("A"), "content_filter")},
        {"response": {"object": "error", "message": "too long", "code": 400}},
        {"response": {"status_code": 429, "body": {"message": "slow down"}}},
        {"response": "Bad Gateway", "status": "502"},
    ],
)
def test_what_a_failed_request_says_is_no_reply(failure):
    assert parse_row({"request": {"messages": [user("Q")]}, **failure}).turns == (Turn((user("Q"),)),)


@pytest.mark.parametrize("reply", [{"role": "Assistant", "content": "A"}, {"from": "gpt", "value": "A"}])
def test_a_data_set_that_names_its_model_is_no_log_however_it_spells_the_role(reply):
    assert (
        parse_row({"model": "m", "messages": [user("Q"), reply] * 2}).turns == (Turn((user("Q"),), assistant("A")),) * 2
    )


def test_a_row_at_the_limit_of_messages_survives_being_stored():
    row = parse_row({"messages": [system(), *[user("Q"), assistant("A")] * 999, user("Q")]})
    assert parse_row(row.as_row()) == row


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [system(), assistant("A")]}, "no user turn"),
        ({"messages": [user(" ")]}, "no text from the user"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "role"),
        ({"messages": [user([{"type": "input_audio", "input_audio": {"data": "x"}}])]}, "neither text nor"),
        ({"messages": "Q"}, "not a list"),
        ({"messages": [user("Q")], "turns": ["Q"]}, "both"),
        ({"messages": [user("Q")] * 2001}, "2,000"),
        ({"messages": [user("Q")], "tools": "[{"}, "tools"),
        ({"prompt": ""}, "empty"),
        ({"custom_id": "1", "response": {"body": response(assistant("A"))}}, "without its request"),
        ({"url": "/v1/embeddings", "body": {"input": "Q"}}, "embedding"),
    ],
)
def test_an_unusable_row_says_why(row, reason):
    with pytest.raises(BadRow, match=reason):
        parse_row(row)


KEYS = "messages turns role content text prompt input request body response choices message tools tool_calls type"
KEYS += " function name arguments output history weight chat_template_kwargs model finish_reason"
KEYS += " instruction question context options label system a b c"
WORDS = st.sampled_from([*KEYS.split(), "user", "assistant", "system", "tool", "length", "", "[", "{}"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
ROLES = st.sampled_from(["user", "user", "assistant", "assistant", "system", "tool"])
MESSAGE = st.fixed_dictionaries(
    {"role": ROLES, "content": WORDS | JSON}, optional={"tool_calls": st.just([call()]), "weight": st.integers(0, 1)}
)
MESSAGES = st.fixed_dictionaries({"messages": st.lists(MESSAGE, min_size=1, max_size=5)})
LOGS = st.fixed_dictionaries({"request": MESSAGES | st.just({"prompt": "a"}), "response": JSON})


@settings(max_examples=300)
@given(JSON | MESSAGES | LOGS)
def test_any_json_is_a_bad_row_or_a_conversation_that_survives_being_stored(row):
    try:
        conversation = parse_row(row)
    except (BadRow, AmbiguousRow):
        return
    assert all(isinstance(message["content"], str) for turn in conversation.turns for message in turn.messages)
    assert parse_row(json.loads(json.dumps(conversation.as_row()))) == conversation


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"request": {"messages": [user("Q")], "temperature": 0, "max_completion_tokens": 9}}, (0, 9)),
        ({"body": {"prompt": "Q", "temperature": 0.7, "max_tokens": 9}}, (0.7, 9)),
        ({"request": {"input": "Q", "max_output_tokens": 9}}, (None, 9)),
        ({"model": "m", "messages": [user("Q")], "options": {"temperature": 1, "num_predict": -1}}, (1, None)),
        ({"messages": [user("Q")], "temperature": "0.5", "max_tokens": "9"}, (0.5, 9)),
        ({"messages": [user("Q")], "temperature": "warm", "max_tokens": True}, (None, None)),
        ({"question": "Is it warm?", "temperature": 1.5}, (None, None)),
    ],
)
def test_a_request_keeps_its_temperature_and_limit_which_are_no_part_of_its_id(row, asked):
    conversation = parse_row(row)
    assert (conversation.temperature, conversation.max_new_tokens) == asked
    assert parse_row(json.loads(json.dumps(conversation.as_row()))) == conversation
    assert conversation.id == replace(conversation, temperature=None, max_new_tokens=None).id
