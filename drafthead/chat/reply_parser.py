"""Sort a reply into reasoning, content and tool calls while it is being written.

The result does not depend on how the text is cut into pieces, so a streamed message equals a whole one.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import regex

from drafthead.chat.reply_format import TAG, CallSyntax, ReplyFormat, Start, units

TOOL_NAME = r"[\w./-]{1,128}"
_NAME = rf"(?P<name>{TOOL_NAME}+)"
_LONGEST_GAP = 100  # characters between a call's name and its arguments, where models stray from their template
_JSON_PUNCTUATION = re.compile(r'[{}"\\]')
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # some templates print values as Python does


class Piece(NamedTuple):
    """A piece of a message. A `name` begins a new tool call, and `arguments` continue the latest one."""

    kind: Literal["reasoning_content", "content", "name", "arguments"]
    text: str


class ReplyParser:
    """This base class passes all text on as content. It also deals with the space around markup for the others."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        self._begun: set[str] = set()  # the kinds that have had more than space
        self._space = {"reasoning_content": "", "content": ""}  # held back, since markup may follow
        self._after_markup = False

    @property
    def is_in_arguments(self) -> bool:
        """Whether a call would be unfinished if the reply were cut off here."""
        return False

    def feed(self, text: str) -> list[Piece]:
        """Returns the pieces that this text makes certain."""
        return [Piece("content", text)] if text else []

    def finish(self, is_complete: bool) -> list[Piece]:
        """Returns what was held back. A reply that was cut off is not complete."""
        if self._space["content"] and not self._after_markup:
            self._pieces.append(Piece("content", self._space["content"]))
        return self._take()

    def _say(self, kind: Literal["reasoning_content", "content"], text: str) -> None:
        """Add text, without the space that only sets it off from markup."""
        if self._after_markup:
            if not (text := text.lstrip()):
                return
            self._after_markup = False
            if kind not in self._begun:
                self._space[kind] = ""
        if words := text.rstrip():
            self._pieces.append(Piece(kind, self._space[kind] + words))
            self._begun.add(kind)
            self._space[kind] = ""
        self._space[kind] += text[len(words) :]

    def _take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces


_Action = Callable[[Any], None]  # it gets the match of a pattern


class TemplateParser(ReplyParser):
    """Reads a `ReplyFormat`. What looks like a call of anything but one of `tools` stays text."""

    def __init__(
        self, form: ReplyFormat, start: Start, tools: Mapping[str, Any], special: Sequence[str], is_json: bool = False
    ) -> None:
        """`tools` has the schema of each one's parameters, and `special` the special tokens that the text may hold.

        With `is_json`, a grammar has made the content a JSON value, and nothing inside it is markup.
        """
        super().__init__()
        self._form, self._tools, self._is_json = form, tools, is_json
        self._patterns = _patterns(form, tuple(special))
        self._state = "reasoning" if start == "reasoning" else "content"
        self._may_reason, self._after_markup = start == "turn", start == "reasoning"
        self._unread = ""
        self._depth, self._in_string, self._escaped = 0, False, False  # inside JSON arguments
        self._properties: Mapping[str, Any] = {}  # this and the next two are for tagged arguments
        self._key, self._keys = "", 0
        self._value: list[str] | None = None  # the pieces of a value so far, or None if it is a string

    @property
    def is_in_arguments(self) -> bool:
        return self._state in ("json", "value")

    def feed(self, text: str) -> list[Piece]:
        self._unread += text
        self._read(final=False)
        return self._take()

    def finish(self, is_complete: bool) -> list[Piece]:
        self._read(final=True)
        if is_complete and self._state == "value":
            self._end_value(None)
        if is_complete:  # the arguments of a call that was cut off must not look whole
            self._end_call(None)
        return super().finish(is_complete)

    def _read(self, final: bool) -> None:
        while self._unread:
            if self._state == "json":
                self._read_json()
                continue
            text, watched = self._unread, self._watched()
            matches = [(found, action) for name, action in watched if (found := self._find(name, final))]
            # Of the patterns that begin at one place, the first in the list wins.
            found, action = min(matches, key=lambda pair: pair[0].start(), default=(None, None))
            if not found or not action:
                self._consume(len(text))
            elif found.start():
                self._consume(found.start())  # what may follow can depend on this text, so look again
            elif found.partial:
                return
            elif found.groupdict().get("name") not in (None, *self._tools):
                self._consume(1)
            else:
                self._unread = text[found.end() :]
                action(found)

    def _find(self, name: str, final: bool) -> Any:
        pattern = self._patterns.get(name)
        return pattern and pattern.search(self._unread, partial=not final)

    def _watched(self) -> list[tuple[str, _Action]]:
        """The patterns that end the present state, by name."""
        if self._state == "reasoning":
            return [("reasoning_closing", self._end_reasoning)]
        if self._state == "value":
            return [("after_value", self._end_value)]
        if self._state == "call":
            return [("key", self._begin_value), ("later_call", self._begin_call), ("call_closing", self._end_call)]
        watched: list[tuple[str, _Action]] = []
        is_open = "content" not in self._begun or self._state == "header"
        if self._is_json and not is_open:
            return watched
        if is_open and (self._may_reason or self._form.answer_opening):
            watched.append(("reasoning_opening", self._begin_reasoning))
        # Without a tag, a call counts only at the start. Later, the same words are more likely an example.
        if self._tools and self._form.calls and (is_open or TAG.search(self._form.calls.opening)):
            watched.append(("call", self._begin_call))
        if self._state == "header":
            watched.append(("answer_opening", self._begin_content))
        return [*watched, ("special", self._skip_special)]

    def _consume(self, length: int) -> None:
        """Pass on text that is no markup. In a channel's header and around a call's arguments, it means nothing."""
        text, self._unread = self._unread[:length], self._unread[length:]
        if self._state == "reasoning":
            self._say("reasoning_content", text)
        elif self._state == "content":
            self._say("content", text)
        elif self._state == "value" and self._value is None:
            self._pieces.append(Piece("arguments", _json(text)[1:-1]))
        elif self._state == "value" and self._value is not None:
            self._value.append(text)

    def _enter(self, state: str) -> None:
        self._state, self._after_markup, self._may_reason = state, True, False

    def _begin_reasoning(self, _: Any) -> None:
        self._enter("reasoning")

    def _end_reasoning(self, _: Any) -> None:
        self._enter("header" if self._form.answer_opening else "content")

    def _begin_content(self, _: Any) -> None:
        self._enter("content")

    def _skip_special(self, _: Any) -> None:
        if self._form.answer_opening:
            self._enter("header")

    def _begin_call(self, found: Any) -> None:
        assert self._form.calls
        self._end_call(None)
        self._pieces.append(Piece("name", found["name"]))
        if self._form.calls.tags:
            properties = self._tools[found["name"]].get("properties")
            self._properties, self._keys = properties if isinstance(properties, dict) else {}, 0
            self._pieces.append(Piece("arguments", "{"))
        self._enter("call" if self._form.calls.tags else "json")

    def _end_call(self, _: Any) -> None:
        if self._state == "call":
            if self._form.calls and self._form.calls.tags:
                self._pieces.append(Piece("arguments", "}"))
            self._enter("content")

    def _read_json(self) -> None:
        """Pass the arguments on as they are written, up to the brace that closes them."""
        text, position = self._unread, int(self._escaped)
        while found := _JSON_PUNCTUATION.search(text, position):
            position = found.end() + (found[0] == "\\")
            if found[0] == '"':
                self._in_string = not self._in_string
            elif found[0] != "\\" and not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    self._enter("call")
                    break
        self._escaped, end = position > len(text), len(text) if self._state == "json" else position
        self._pieces.append(Piece("arguments", text[:end]))
        self._unread = text[end:]

    def _begin_value(self, found: Any) -> None:
        """Only the tool's schema tells the string `12` from the number."""
        is_string = _types(self._properties.get(found["key"])) == {"string"}
        opening = ", " * bool(self._keys) + _json(found["key"]) + ": " + '"' * is_string
        self._pieces.append(Piece("arguments", opening))
        self._key, self._keys, self._value = found["key"], self._keys + 1, None if is_string else []
        self._enter("value")

    def _end_value(self, _: Any) -> None:
        types = _types(self._properties.get(self._key))
        self._pieces.append(Piece("arguments", '"' if self._value is None else _typed("".join(self._value), types)))
        self._enter("call")


class TransformersParser(ReplyParser):
    """Reads a reply by the `response_template` that its tokenizer comes with, through transformers' own parser."""

    def __init__(self, tokenizer: Any, prompt: str, tools: Sequence[Mapping[str, Any]]) -> None:
        super().__init__()
        self._parser = tokenizer.get_response_parser(prefix=prompt, tools=list(tools))
        self._names = {tool["function"]["name"] for tool in tools}
        self._call = ""  # the text of the call that is being written
        self._has_failed = False

    def feed(self, text: str) -> list[Piece]:
        # A call that it cannot read makes the parser raise, and lose all else that came in the same piece of text.
        for character in text:
            if self._has_failed:
                self._say("content", character)
            else:
                self._handle(lambda: self._parser.feed(character))  # noqa: B023 (it is called at once)
        return self._take()

    def finish(self, is_complete: bool) -> list[Piece]:
        if not self._has_failed:
            self._handle(lambda: self._parser.finalize()[1])
        return super().finish(is_complete)

    def _handle(self, parse: Callable[[], list[dict[str, Any]]]) -> None:
        try:
            events = parse()
        except (ValueError, KeyError, RecursionError):
            self._has_failed = True
            return self._say("content", self._call)
        for event in events:
            field, text = event["field"], event.get("text", "")
            if event["type"] == "region_open" and field != "content":
                self._after_markup = True
            if field == "tool_calls":
                self._call += text
                if event["type"] == "region_close":
                    self._add_calls(event["value"] if isinstance(event["value"], list) else [event["value"]])
            elif field == "content":
                self._say("content", text)
            elif field in ("thinking", "reasoning", "reasoning_content"):
                self._say("reasoning_content", text)
                self._after_markup |= event["type"] == "region_close"
        return None

    def _add_calls(self, calls: Sequence[Any]) -> None:
        functions = [call.get("function", call) if isinstance(call, dict) else None for call in calls]
        if all(isinstance(each, dict) and str(each.get("name")) in self._names for each in functions):
            for each in filter(None, functions):
                self._pieces += [Piece("name", each["name"]), Piece("arguments", _json(each.get("arguments", {})))]
        else:
            self._say("content", self._call)
        self._call = ""


@lru_cache(maxsize=64)
def _patterns(form: ReplyFormat, special: tuple[str, ...]) -> dict[str, Any]:
    """None of them ends in something that more text could lengthen, so a whole match is final."""
    sources = {"special": "|".join(map(regex.escape, special))}
    sources |= {
        "reasoning_opening": _loose(form.reasoning_opening),
        "reasoning_closing": _loose(form.reasoning_closing),
    }
    if form.answer_opening:  # a header may name other channels than the template does, so only its ends count
        sources["reasoning_closing"] = _loose(units(form.reasoning_closing.strip())[0])
        sources["answer_opening"] = _loose(units(form.answer_opening.strip())[-1])
    if form.calls:
        sources |= _call_patterns(form.calls)
    return {name: regex.compile(source) for name, source in sources.items() if source}


def _call_patterns(calls: CallSyntax) -> dict[str, str]:
    sources = {"call_closing": _loose("".join(TAG.findall(calls.closing)[-1:]))}
    if tags := calls.tags:
        to_arguments = r"(?=[^\w./-])"
        # One line break beside a tag belongs to the format, and any further space to the value.
        own_break = r"(?:\n|(?=[^\n]))" * tags.before_value.endswith("\n")
        sources["key"] = rf'{_loose(tags.before_key)}(?P<key>[^<>"\n]{{1,256}}){_loose(tags.before_value)}{own_break}'
        sources["after_value"] = r"\n?" * tags.after_value.startswith("\n") + _loose(tags.after_value)
    else:
        last = "".join(units(calls.before_arguments.strip())[-1:])
        to_arguments = rf"[^{{}}]{{0,{_LONGEST_GAP}}}?{regex.escape(last)}" * bool(last) + r"\s{0,16}(?=\{)"
    for name, opening in (("call", calls.opening), ("later_call", calls.later_opening)):
        if opening.strip():
            sources[name] = rf"{_loose(opening)}\s{{0,16}}{_NAME}{to_arguments}"
    return sources


def _loose(markup: str) -> str:
    """A pattern for markup with other space between its parts, other ids, and further keys such as "type" in JSON."""

    def pattern(unit: str) -> str:
        if unit == "{":
            return r'\{(?:\s{0,16}"\w{1,32}":\s?"\w{0,32}",){0,3}?'
        return r"\w{1,64}" if unit.isalnum() and unit[-1].isdigit() else str(regex.escape(unit))

    return r"\s{0,16}".join(pattern(unit) for unit in units(markup) if unit.strip())


def _types(schema: Any) -> set[str]:
    """The JSON types that a schema names. It is empty if the schema leaves them open."""
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type", [])
    options = [each for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for each in schema[key]]
    return set(map(str, named if isinstance(named, list) else [named])).union(*map(_types, options))


def _typed(text: str, types: set[str]) -> str:
    """The JSON for an unquoted value. It is a string unless it reads as something else that `types` allows."""
    with suppress(ValueError, RecursionError):
        value = _PYTHON_CONSTANTS[text.strip()] if text.strip() in _PYTHON_CONSTANTS else json.loads(text)
        found = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
        if "string" not in types or found.get(type(value)) in types or (type(value) is int and "number" in types):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return _json(text)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
