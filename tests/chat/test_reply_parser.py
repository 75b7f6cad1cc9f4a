"""Replies in the ways that models stray from their templates, cut into pieces in every way."""

import json
from functools import cache

import pytest
from helpers.reply_formats import PYTHON_CALLS, PYTHON_CALLS_RESPONSE, REPLY_TEMPLATES, tokenizer_for
from hypothesis import given
from hypothesis import strategies as st

from drafthead.chat.chat import Chat
from drafthead.chat.reply_format import reply_format
from drafthead.chat.reply_parser import TemplateParser, TransformersParser

TYPES = {"text": {"type": "string"}, "count": {"type": "integer"}, "note": {"type": ["string", "null"]}}
TOOLS = {"add": {"properties": TYPES}, "add_all": {}}
QUESTION = [{"role": "user", "content": "Hello"}]


@cache
def chat_of(name):
    tokenizer, ends = tokenizer_for(REPLY_TEMPLATES.get(name, PYTHON_CALLS))
    tokenizer.response_template = PYTHON_CALLS_RESPONSE
    return Chat(tokenizer, frozenset(ends), {})


def parsed(name, pieces, is_complete=True, is_json=False):
    """The reasoning, the content, and each call's name and arguments."""
    chat = chat_of(name)
    form, prompt = reply_format(chat), chat.render_prompt(QUESTION)
    special = [text for text, token in form.added_tokens(chat).items() if token in chat.control_tokens]
    if form.calls:
        parser = TemplateParser(form, form.start_after(prompt), TOOLS, special, is_json)
    else:
        parser = TransformersParser(chat.tokenizer, prompt, [{"function": {"name": each}} for each in TOOLS])
    texts, calls = {"reasoning_content": "", "content": ""}, []
    for kind, text in [*(each for piece in pieces for each in parser.feed(piece)), *parser.finish(is_complete)]:
        if kind == "name":
            calls.append((text, ""))
        elif kind == "arguments":
            calls[-1] = calls[-1][0], calls[-1][1] + text
        else:
            texts[kind] += text
    return *texts.values(), calls


ONE = [("add", '{"a": 1}')]
CASES = [
    ("tagged_json", "  plain text \n", ("", "  plain text \n", [])),
    ("tagged_json", "\n<think>\na\n\nb\n</think>\n\nc <think>d</think>", ("a\n\nb", "c <think>d</think>", [])),
    ("tagged_json", '<think><tool_call>{"name": "add"', ('<tool_call>{"name": "add"', "", [])),
    ("tagged_json", 'a\n<tool_call>{"name":"add","arguments":{"a": 1}}</tool_call> b', ("", "a\nb", ONE)),
    ("tagged_json", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n' * 2, ("", "", ONE * 2)),
    (
        "tagged_json",
        '<tool_call>{"name": "rm", "arguments": {}}',
        ("", '<tool_call>{"name": "rm", "arguments": {}}', []),
    ),
    ("tagged_json", "Write <tool_call> first. <tool_", ("", "Write <tool_call> first. <tool_", [])),
    ("bare_json", '{"type": "function", "name": "add", "parameters": {"a": 1}}', ("", "", ONE)),
    ("bare_json", '{"name": "Ada", "born": {"year": 1815}}', ("", '{"name": "Ada", "born": {"year": 1815}}', [])),
    ("bare_json", 'Say {"name": "add", "parameters": {}}', ("", 'Say {"name": "add", "parameters": {}}', [])),
    (
        "list_with_ids",
        '[CALLS][{"name": "add", "arguments": {"a": 1}}, {"name": "add_all", "arguments": {}, "id": "x"}]',
        ("", "", [*ONE, ("add_all", "{}")]),
    ),
    (
        "channels",
        '<|channel|>notes<|text|>a<|break|><|turn|>assistant<|channel|>work to=tools.add json<|text|>{"a": 1}',
        ("a", "", ONE),
    ),
    (
        "channels",
        '<|channel|>work<|text|>Wait.<|break|><|turn|>assistant to=tools.add<|channel|>work<|text|>{"a": 1}',
        ("", "Wait.", ONE),
    ),
    (
        "parameters_in_tags",
        "a</think><tool_call>\n<function=add>\n<parameter=text>\n 12\n\n</parameter>\n<parameter=count>\n12\n"
        "</parameter><parameter=note>12</parameter><parameter=more>\nTrue\n</parameter></function></tool_call>",
        ("a", "", [("add", json.dumps({"text": " 12\n", "count": 12, "note": "12", "more": True}))]),
    ),
    ("keys_and_values", "<tool_call>add_all</tool_call>", ("", "", [("add_all", "{}")])),
    ("python", "<think> a </think> b <|calls|>[add(a=1), add(a=1)]<|calls_end|>", ("a", "b", ONE * 2)),
    ("python", "b<|calls|>[add(1)]<|calls_end|>", ("", "b[add(1)]", [])),
]


@pytest.mark.parametrize(("name", "text", "expected"), CASES)
def test_a_reply_is_read_alike_whole_and_letter_by_letter(name, text, expected):
    assert parsed(name, [text]) == parsed(name, text) == expected


def test_a_call_that_was_cut_off_does_not_look_whole():
    text = "<tool_call>add<arg_key>text</arg_key><arg_value>rm -r /tm"
    assert parsed("keys_and_values", [text], is_complete=False)[2] == [("add", '{"text": "rm -r /tm')]


def test_nothing_inside_constrained_json_is_markup():
    text = json.dumps({"a": "<|break|> to=tools.add<|text|>{}"})
    assert parsed("channels", f"<|channel|>final<|text|>{text}", is_json=True) == ("", text, [])


@given(st.data())
def test_the_result_does_not_depend_on_the_pieces(data):
    """The texts are made of the fragments of real replies, in any order."""
    name, text, _ = data.draw(st.sampled_from(CASES))
    bounds = st.tuples(st.integers(0, len(text)), st.integers(0, len(text))).map(sorted)
    fragments = [text[start:end] for start, end in data.draw(st.lists(bounds, max_size=4))]
    pieces = [text[: data.draw(st.integers(0, len(text)))], *fragments, text]
    assert parsed(name, pieces) == parsed(name, ["".join(pieces)]) == parsed(name, "".join(pieces))
