"""Render a chat template, and find out what it does with system messages, reasoning and tool calls.

No model is known by name. Each property renders a tiny conversation whose texts are unique markers (`MARK`), and looks
at where the markers end up.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from drafthead.chat.messages import Message, call_id, content_parts, images_of
from drafthead.chat.processor import Processor
from drafthead.runtime.errors import InputError, first_line

MARK, _OTHER_MARK = "DRAFTHEADMARK", "DRAFTHEADOTHER"
THINK, END_THINK = "<think>", "</think>"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": MARK}
_REASONED: Message = {**_ANSWER, "reasoning_content": _OTHER_MARK}
_LAST_THINK_TAG = re.compile(r"[<\[][\w:]*(think|thought|reason)\w*[>\]]$", re.IGNORECASE)
_LAST_TAG = re.compile(r"[<\[]?[^\s<\[]*$")
_LONGEST_TAG = 64

Outline = tuple[tuple[str, int], ...]  # each message's role and number of tool calls


class Inexpressible(InputError):
    """The template has no way to write something that the conversation holds."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The target's chat template cannot express {what}.")
        self.reason = f"the chat template cannot express {what}"


class Template:
    def __init__(
        self, tokenizer: Any, arguments: Mapping[str, Any], end_texts: Sequence[str], processor: Processor | None = None
    ) -> None:
        self._tokenizer, self._arguments, self._end_texts = tokenizer, arguments, end_texts
        self._processor = processor
        self._left_out = lru_cache(maxsize=256)(self._find_left_out)

    def render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        """Render the messages, in the nearest form that the template accepts if it refuses them as they are."""
        if images_of(messages) and self._for_images:
            return self._for_images.render(messages, add_generation_prompt)
        if messages and messages[0]["role"] == "system" and not self._has_system_role:
            messages = _alternating(messages)
        try:
            return self._apply(messages, add_generation_prompt)
        except Inexpressible:
            if self._with_described_tools:
                return self._with_described_tools.render(messages, add_generation_prompt)
            if (nearest := _with_short_ids(_alternating(messages, keep_first=True))) == list(messages):
                raise
            return self._apply(nearest, add_generation_prompt)

    def check(self, messages: Sequence[Message]) -> None:
        """Raise Inexpressible if the template would leave out part of the messages, as many do without an error."""
        outline = tuple((message["role"], len(message.get("tool_calls", ()))) for message in messages)
        if missing := self._left_out(outline):
            raise Inexpressible(missing)

    @cached_property
    def shows_tools(self) -> bool:
        tools = self._arguments.get("tools")
        without = Template(self._tokenizer, {**self._arguments, "tools": None}, self._end_texts)
        return bool(tools) and self.render([_QUESTION], True) != without.render([_QUESTION], True)

    @cached_property
    def ending(self) -> tuple[str, str]:
        """What follows the last reply's text: the part that the target writes, and the part after it has stopped."""
        exchange = [_QUESTION, _ANSWER]
        last = self.render(exchange, False).partition(MARK)[2]
        earlier = self.render([*exchange, _QUESTION], True).partition(MARK)[2]
        if not last.strip():  # the turn ends with the token that opens the next
            return self._leading_end(earlier), last
        stop = len(last) - len(last.lstrip()) + len(last.split()[0])
        if ends := [last.index(text) + len(text) for text in self._end_texts if text in last]:
            # A later end token that only the last turn has closes the whole text, and the target never writes it.
            stop = min(ends) if min(ends) <= stop or earlier.startswith(last[: min(ends)]) else stop
        return last[:stop], last[stop:]

    @cached_property
    def result_opener(self) -> str:
        """For a template whose tool calls have no end token: the end token that opens the result, with its space."""
        call = {"id": call_id(0), "type": "function", "function": {"name": MARK, "arguments": {}}}
        exchange = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
        result = {"role": "tool", "content": _OTHER_MARK, "tool_call_id": call_id(0)}
        try:
            last = self.render(exchange, False).partition(MARK)[2].rstrip()
            earlier = self.render([*exchange, result], True).partition(MARK)[2]
        except Inexpressible:
            return ""
        if not earlier.startswith(last) or any(text in last for text in self._end_texts):
            return ""
        return self._leading_end(earlier[len(last) :])

    @cached_property
    def after_reasoning(self) -> str:
        """What stands between a reply's reasoning and its answer; empty if the template has no place for reasoning."""
        return self.render([_QUESTION, _REASONED], False).partition(_OTHER_MARK)[2].rpartition(MARK)[0]

    @cached_property
    def think_tags(self) -> tuple[str, str]:
        """The tags around reasoning: <think> and </think>, unless the prompt opens the reasoning with another tag."""
        prompt, separator = self.render([_QUESTION], True), self.after_reasoning.strip()
        end = prompt.rstrip()[-_LONGEST_TAG:]
        if tag := _LAST_THINK_TAG.search(end):
            closing = f"{tag[0][0]}/{tag[0][1:]}"
            return tag[0], separator if separator and closing not in separator else closing
        # A tag of any name opens the reasoning if reasoning follows the prompt directly, but a plain answer does not.
        before_reasoning = self.render([_QUESTION, _REASONED], False).partition(_OTHER_MARK)[0]
        before_answer = self.render([_QUESTION, _ANSWER], False).partition(MARK)[0]
        opens = before_reasoning.rstrip() == prompt.rstrip() != before_answer.rstrip()
        if separator and opens and (other_tag := _LAST_TAG.search(end)):
            return other_tag[0], separator
        return THINK, END_THINK

    @cached_property
    def after_no_reasoning(self) -> str:
        """What closes the reasoning that a prompt has opened, when the reply has none."""
        closing = self.think_tags[1]
        _, found, space = self.render([_QUESTION, _ANSWER], False).partition(MARK)[0].rpartition(closing)
        return closing + space if found and not space.strip() else self.after_reasoning or f"\n{closing}\n\n"

    @cached_property
    def strips_think_tags(self) -> bool:
        """Whether the template strips tagged reasoning even from the last reply, although the target writes it."""
        return self._strips_think_tags([])

    @cached_property
    def knows_think_tags(self) -> bool:
        """Whether the template strips tagged reasoning from earlier replies, and so expects the target to write it."""
        return self._strips_think_tags([_QUESTION, _ANSWER])

    def _strips_think_tags(self, later: Sequence[Message]) -> bool:
        opening, closing = self.think_tags
        reply = {"role": "assistant", "content": f"{opening}{_OTHER_MARK}{closing}{MARK}"}
        return _OTHER_MARK not in self.render([_QUESTION, reply, *later], False)

    def before_end(self, text: str) -> str:
        """The start of `text` up to its first end token, at which the target would have stopped."""
        return text[: min((text.index(end) for end in self._end_texts if end in text), default=None)]

    def _leading_end(self, text: str) -> str:
        """The start of `text` up to and with an end token, if only space comes before that token."""
        end = next((end for end in self._end_texts if text.lstrip().startswith(end)), None)
        return text[: text.index(end) + len(end)] if end else ""

    @cached_property
    def _for_images(self) -> "Template | None":
        """The processor's template, which transformers uses for images. The tokenizer's may know only text."""
        if not (self._processor and (text := self._processor.chat_template)):
            return None
        return Template(self._tokenizer, {"chat_template": text, **self._arguments}, self._end_texts)

    @cached_property
    def _with_described_tools(self) -> "Template | None":
        """A copy whose tools all have a description, if this template fails on one without. OpenAI's API needs none."""
        tools: Any = self._arguments.get("tools")
        with suppress(Inexpressible):
            self._apply([_QUESTION], True)
            return None
        try:
            functions = [
                tool["function"] | {"description": tool["function"].get("description") or ""} for tool in tools
            ]
        except (TypeError, KeyError, AttributeError):  # there are no tools, or they are not in OpenAI's form
            return None
        if (described := [tool | {"function": each} for tool, each in zip(tools, functions, strict=True)]) == tools:
            return None
        return Template(self._tokenizer, {**self._arguments, "tools": described}, self._end_texts, self._processor)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of vision models read only lists of parts, and leave out a text without an error."""

        def shows(content: Any) -> bool:
            with suppress(Inexpressible):
                return MARK in self._run([{"role": "user", "content": content}], True)
            return False

        return not shows(MARK) and shows([{"type": "text", "text": MARK}])

    @cached_property
    def _has_system_role(self) -> bool:
        try:
            return MARK in self._apply([{"role": "system", "content": MARK}, _QUESTION], True)
        except Inexpressible:
            return False

    def _find_left_out(self, outline: Outline) -> str | None:
        """Render a marker for each part of the outline, and describe the first part that is missing, if any."""
        marks: dict[str, str] = {}

        def mark(what: str) -> str:
            marks[text := f"{MARK}{len(marks)}X"] = what
            return text

        messages: list[Message] = []
        for index, (role, calls) in enumerate(outline):
            if calls:
                names = [mark("several tool calls in one reply" if n else "tool calls") for n in range(calls)]
                made = [
                    {"id": call_id(index), "type": "function", "function": {"name": n, "arguments": {}}} for n in names
                ]
                messages.append({"role": role, "content": "", "tool_calls": made})
            elif role == "tool":
                messages.append({"role": role, "content": mark("tool results"), "tool_call_id": call_id(index)})
            elif role == "system" and index == 0:  # where it goes, and when, is the template's own choice
                messages.append({"role": role, "content": "Hello"})
            else:
                what = "a second system message" if role == "system" else f"{role} messages in this order"
                messages.append({"role": role, "content": mark(what)})
        try:
            rendered = self.render(messages, add_generation_prompt=outline[-1][0] != "assistant")
        except Inexpressible as error:
            most = max(calls for _, calls in outline)
            if not most and all(role != "tool" for role, _ in outline):
                return None  # rendering the real messages will say why
            what = "these tool calls and results" if most < 2 else "these tool calls, several in one reply"
            return f"{what} ({first_line(error.__cause__ or error)})"
        shown = set(re.findall(rf"{MARK}\d+X", rendered))
        return next((what for text, what in marks.items() if text not in shown), None)

    def _apply(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        # Templates know reasoning by three names, and only recent releases of transformers fill in any of the others.
        named = [
            {**m, **dict.fromkeys(("thinking", "reasoning"), m["reasoning_content"])} if "reasoning_content" in m else m
            for m in messages
        ]
        for index, message in enumerate(named):
            if "images" in message or self._needs_parts:
                others = {key: value for key, value in message.items() if key != "images"}
                named[index] = others | {"content": content_parts(message, lambda _: {"type": "image"})}
        return self._run(named, add_generation_prompt)

    def _run(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=add_generation_prompt, **self._arguments
                )
            )
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail as any program does
            what = "these messages or tools" if self._arguments.get("tools") else "these messages"
            raise Inexpressible(f"{what} ({first_line(error)})") from error


def _alternating(messages: Sequence[Message], keep_first: bool = False) -> list[Message]:
    """Make system messages user messages, except leading ones with `keep_first`, and join consecutive ones."""
    first = (
        next((index for index, m in enumerate(messages) if m["role"] != "system"), len(messages)) if keep_first else 0
    )
    renamed = [
        {**m, "role": "user"} if m["role"] == "system" and index >= first else m for index, m in enumerate(messages)
    ]
    joined: list[Message] = []
    for role, group in groupby(renamed, lambda message: message["role"]):
        run = list(group)
        if role in ("system", "user"):
            images = {"images": found} if (found := images_of(run)) else {}
            run = [{**run[-1], "content": "\n\n".join(message["content"] for message in run), **images}]
        joined += run
    return joined


def _with_short_ids(messages: Sequence[Message]) -> Sequence[Message]:
    """Replace the ids of tool calls with nine-character ones, which some templates insist on."""
    ids: dict[str, str] = {}

    def short(given: str) -> str:
        return given if len(given) == len(call_id(0)) else ids.setdefault(given, call_id(len(ids) + 1))

    renamed = [dict(message) for message in messages]
    for message in renamed:
        if "tool_calls" in message:
            message["tool_calls"] = [{**call, "id": short(call.get("id", ""))} for call in message["tool_calls"]]
        if "tool_call_id" in message:
            message["tool_call_id"] = short(message["tool_call_id"])
    return renamed
