"""How a target marks the reasoning and the tool calls in its replies, read from what its chat template renders.

As in `template.py`, no model is known by name: small replies made of markers are rendered, and the text between the
markers is the format.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any, Literal

from drafthead.chat.chat import Chat
from drafthead.chat.messages import call_id
from drafthead.chat.template import MARK, Inexpressible, Template
from drafthead.runtime.sequences import common_prefix_length

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
# Texts are compared in these units, so that two different tags never seem to share their first characters.
_UNIT = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_QUESTION, _ANSWER, _THOUGHT, _NAME = (MARK + what for what in ("QUESTION", "ANSWER", "THOUGHT", "NAME"))
_KEYS, _VALUES = (f"{MARK}KEYA", f"{MARK}KEYB"), (f"{MARK}VALUEA", f"{MARK}VALUEB")
_ARGUMENTS = dict(zip(_KEYS, _VALUES, strict=True))
_AS_JSON = re.compile(r"\s*".join(map(re.escape, _UNIT.findall(json.dumps(_ARGUMENTS).replace(" ", "")))))
_NESTED_VALUE = [1, {"a": "b"}]
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "A value."} for key in _KEYS}}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}}

Start = Literal["turn", "reasoning", "answer"]  # what a prompt has opened last


@dataclass(frozen=True)
class ArgumentTags:
    """Arguments that are written one by one, as in `<parameter=key>value</parameter>`, with strings unquoted."""

    before_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True)
class CallSyntax:
    """A reply is `opening`, the calls with `between` them, and `closing`. A call is its name and its arguments."""

    opening: str
    before_arguments: str
    between: str | None  # None if a reply holds only one call
    closing: str
    tags: ArgumentTags | None = None  # None if the arguments are a JSON object

    @property
    def later_opening(self) -> str:
        """What comes before the name of any call. The first one may have more, such as the bracket of a list."""
        return _common_end(self.opening, self.between) if self.between else self.opening


@dataclass(frozen=True)
class ReplyFormat:
    reasoning_opening: str = ""  # empty if the template has no place for reasoning
    reasoning_closing: str = ""
    answer_opening: str = ""  # only a format with channels has one, such as `<|channel|>final<|message|>`
    calls: CallSyntax | None = None  # None if the template shows no tools, or writes calls in another way
    shows_tools: bool = False

    def start_after(self, prompt: str) -> Start:
        end = prompt.rstrip()
        if not self.reasoning_opening or end.endswith((self.answer_opening or self.reasoning_closing).strip()):
            return "answer"
        return "reasoning" if end.endswith(self.reasoning_opening.strip()) else "turn"

    def added_tokens(self, chat: Chat) -> dict[str, int]:
        return added_tokens_in(repr(astuple(self)), chat)


@lru_cache(maxsize=64)
def reply_format(chat: Chat) -> ReplyFormat:
    """The format does not depend on a request's tools, so pass a chat without them: it is then read only once."""
    for template in filter(None, (chat.with_options([_TOOL]).template, chat.template)):
        with suppress(Inexpressible):  # a template may fail on any tool, or without a system message
            before_answer = _written(template, content=_ANSWER).partition(_ANSWER)[0]
            calls = _call_syntax(template, before_answer) if template.shows_tools else None
            return ReplyFormat(*_reasoning_markup(template, before_answer), calls, template.shows_tools)
    return ReplyFormat()


@lru_cache(maxsize=64)
def added_tokens_in(markup: str, chat: Chat) -> dict[str, int]:
    """The tokenizer's added tokens that occur in `markup`, which may hold them escaped for a regular expression."""
    text = markup.replace("\\", "")
    added = ((each.content, token) for token, each in chat.tokenizer.added_tokens_decoder.items())
    return {content: token for content, token in added if content.strip() and content in text}


def units(text: str) -> list[str]:
    """Split text into tags, words and single characters."""
    return _UNIT.findall(text)


def _reasoning_markup(template: Template, before_answer: str) -> tuple[str, str, str]:
    """What opens the reasoning, what closes it, and what opens the answer."""
    (opening, closing), separator, prompt = template.think_tags, template.after_reasoning, _written(template)
    if closing in separator or template.knows_think_tags or prompt.rstrip().endswith((opening, closing)):
        return opening, closing, ""
    if not separator.strip():
        return "", "", ""
    before_reasoning = _written(template, content=_ANSWER, reasoning_content=_THOUGHT).partition(_THOUGHT)[0]
    turn = _common_start(prompt, before_answer, before_reasoning, _with_calls(template, [_ARGUMENTS]) or prompt)
    answer_opening = _common_end(before_answer.removeprefix(turn), separator)
    if answer_opening.strip() in ("", separator.strip()):  # the latter is the end of an empty block of reasoning
        answer_opening = ""
    if not (opening := before_reasoning.removeprefix(turn)).strip():
        return "", "", ""
    return opening, separator.removesuffix(answer_opening), answer_opening


def _call_syntax(template: Template, before_answer: str) -> CallSyntax | None:
    one = _with_calls(template, [_ARGUMENTS])
    before, _, call = one.partition(_NAME)
    opening = before.removeprefix(_common_start(before, before_answer))
    if not opening.strip() or _NAME in call:
        return None
    if found := _AS_JSON.search(call):
        before_arguments, closing, tags = call[: found.start()], call[found.end() :], None
    elif tagged := _tagged_arguments(template, call):
        before_arguments, closing, tags = tagged
    else:
        return None
    two = _with_calls(template, [_ARGUMENTS] * 2).split(_NAME)
    between = two[1][len(call) - len(closing) :] if len(two) == 3 else None
    if between and template.before_end(between) != between:  # each call is a turn of its own
        between = None
    return CallSyntax(opening, before_arguments, between, template.before_end(closing).rstrip(), tags)


def _tagged_arguments(template: Template, call: str) -> tuple[str, str, ArgumentTags] | None:
    """For the text after a call's name: what stands before and after all arguments, and the tags of each."""
    parts = re.fullmatch("(.*)".join(["", _KEYS[0], _VALUES[0], _KEYS[1], _VALUES[1], ""]), call, re.DOTALL)
    if not parts:
        return None
    to_key, before_value, to_next_key, _, to_end = parts.groups()
    after_value = _common_start(to_next_key, to_end)
    if not (tags := list(TAG.finditer(after_value))):
        return None
    after_value = after_value[: tags[-1].end()]
    before_key = to_next_key.removeprefix(after_value).lstrip()
    # Any value but a string must be JSON between the same tags.
    nested = _with_calls(template, [{**_ARGUMENTS, _KEYS[1]: _NESTED_VALUE}]).partition(_NAME)[2]
    if not before_key or "".join(nested.split()) != "".join(
        call.replace(_VALUES[1], json.dumps(_NESTED_VALUE)).split()
    ):
        return None
    argument_tags = ArgumentTags(before_key, before_value, after_value)
    return to_key.removesuffix(before_key), to_end.removeprefix(after_value), argument_tags


def _with_calls(template: Template, arguments: Sequence[Mapping[str, Any]]) -> str:
    """A reply with one call for each of `arguments`, or nothing if the template refuses it."""
    calls = [
        {"id": call_id(number), "type": "function", "function": {"name": _NAME, "arguments": each}}
        for number, each in enumerate(arguments)
    ]
    try:
        return _written(template, content="", tool_calls=calls)
    except Inexpressible:
        return ""


def _written(template: Template, **reply: Any) -> str:
    """What follows a question: the reply with these fields, or with none the prompt for one."""
    messages = [{"role": "user", "content": _QUESTION}] + [{"role": "assistant", **reply}] * bool(reply)
    return template.render(messages, add_generation_prompt=not reply).rpartition(_QUESTION)[2]


def _common_start(first: str, *others: str) -> str:
    own = units(first)
    return "".join(own[: min(common_prefix_length(own, units(other)) for other in others)])


def _common_end(first: str, second: str) -> str:
    own = units(first)
    return "".join(own[len(own) - common_prefix_length(own[::-1], units(second)[::-1]) :])
