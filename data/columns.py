"""What a column's name says that it holds. Each tuple is in the order of preference."""

import ast
import io
import json
import re
import tokenize
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from string import ascii_uppercase
from typing import Any

from drafthead.chat.messages import field_name, first_of, is_missing, read_fields, read_json_value, read_text
from drafthead.data.conversation import Conversation
from drafthead.data.sources.records import JSON, KnownColumns, listed
from drafthead.runtime.errors import InputError, require

MESSAGES = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat")
QUESTIONS = ("question", "query", "problem", "user_prompt", "user_message")
INPUTS = ("input", "inputs")
PROMPTS = ("instruction", "prompt", *QUESTIONS, *INPUTS)
CONTEXTS = ("context", "contexts", "passage", "passages", "paragraph", "article")
CHOICES = ("choices", "options", "answer_choices", "answer_options")
REPLIES = ("reply", "completion", "response", "output", "answer", "solution", "assistant", "chosen", "targets")
PAIRS = (("user", "assistant"), ("request", "response"))  # each first one is a prompt only beside the second
SYSTEMS = ("system", "system_prompt", "system_message")
TEXTS = ("text", "content", "document")
REQUESTS = ("body", "request", "request_body")
GROUPS = ("workload", "category")  # the report is broken down by these

LEADING = frozenset((*MESSAGES, "turns", *PROMPTS, *TEXTS, *REQUESTS, "user"))  # a row needs one of them
LEADING_OPTIONS = ("messages", "turns", "prompt", "text")
CHOICE = re.compile(r"(?:option|choice)_?([a-j]|\d\d?)")  # a column for each choice

# These may end a longer name, as in retrieved_context or question_text, but question_id and context_length are no text.
_PROMPT_WORDS = (
    "instruction|prompt|question|query|queries|problem|input|context|passage|paragraph|article|document|doc|choice|"
    "option|history|sentence|premise|hypothesis|story|schema|evidence|background|transcript|snippet|excerpt|constraint"
)
_MAY_BE_PROMPT = re.compile(
    rf"(?!(?:has|is|n|num|use)_)(?:\w+_)?(?:{_PROMPT_WORDS})s?(?:_(?:text|body|content|title|[a-j])|_?\d+)?"
    r"|(?:source_|src_|user_)?(?:text|content|body|message|code)s?|starter_code|table|ctx|human"
    r"|endings?\d?|(?:op|answer_?)?[a-d]"
)


@lru_cache(maxsize=1024)
def may_be_prompt(name: str) -> bool:
    """Whether leaving this column out could change what a row asks."""
    return name in MESSAGES or name in SYSTEMS or (len(name) < 100 and bool(_MAY_BE_PROMPT.fullmatch(name)))


def named_paths(options: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each option with the column or dotted path that it names. `input` may name several, as in a+b."""
    return [
        (ours, path) for ours, given in options.items() for path in (given.split("+") if ours == "input" else [given])
    ]


def roots(path: str) -> set[str]:
    """The columns in which a path may start, since a column's own name may have a dot."""
    return {field_name(path), field_name(path.partition(".")[0])}


def known_columns(options: Mapping[str, str]) -> KnownColumns:
    named = tuple(options[ours] for ours in LEADING_OPTIONS if ours in options)
    leading = {root for path in named for root in roots(path)} or LEADING
    read = {*leading, *REPLIES, *(root for _, path in named_paths(options) for root in roots(path))}
    return KnownColumns(leading, named, lambda name: name in read or (not named and may_be_prompt(name)))


Fields = dict[str, Any]

_MOST_LITERAL_ITEMS = 100_000  # Python's parser takes a kilobyte of memory for each


class AmbiguousRow(Exception):
    """The row can be read in two ways. The whole source is refused, and the message names the option that decides."""


class Cells:
    def __init__(self, row: Any, options: Mapping[str, str] | None = None) -> None:
        options = options or {}
        self.given = read_fields(row, "the row")
        require(
            len(self.given) == len(row) or len(self.given) == sum(not is_missing(value) for value in row.values()),
            "two of its keys differ only in letter case or spacing",
        )
        found = [(ours, path, look_up(self.given, path)) for ours, path in named_paths(options)]
        for ours, path, value in found:
            require(ours not in LEADING_OPTIONS or value is not None, f'it has no "{path}"')
        # Once the user has named the prompt's column, no other one is taken to be part of the prompt.
        self.is_settled = any(ours in options for ours in LEADING_OPTIONS)
        self.inputs = [(field_name(path), value) for ours, path, value in found if ours == "input"]
        self.named = {ours: value for ours, _, value in found if ours != "input" and value is not None}
        self._used = {*GROUPS, *(root for _, path, _ in found for root in roots(path))}
        replaced = {field_name(path) for _, path, _ in found} | options.keys()
        for applies, names in (
            (self.is_settled, LEADING),
            ("reply" in options, REPLIES),
            ("system" in options, SYSTEMS),
        ):
            replaced.update(names if applies else ())
        self.fields = {key: value for key, value in self.given.items() if key not in replaced} | self.named

    def find(self, *names: str) -> str | None:
        """The first of these columns that holds something, so that an empty one hides no other."""
        return next((name for name in names if name in self.fields and not is_empty(self.fields[name])), None)

    def take(self, *names: str | None) -> Any:
        """The value of that column, which then counts as used."""
        name = self.find(*filter(None, names))
        if name and name not in self.named:
            self._used.add(name)
        return self.fields[name] if name else None

    def unused(self) -> list[str]:
        return [name for name, value in self.given.items() if name not in self._used and not is_empty(value)]

    def scalars(self) -> dict[str, str]:
        flat = dict(self.given)
        for key, value in self.given.items():
            if isinstance(value, dict):
                flat |= {f"{key}.{name}": item for name, item in read_fields(value, key).items()}
        texts = {key: str(value) for key, value in flat.items() if not isinstance(value, dict | list | bytes)}
        return {key: text.encode(errors="replace").decode() for key, text in texts.items()}


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return not value if isinstance(value, dict | list) else is_missing(value)


def look_up(fields: Fields, path: str) -> Any:
    """A column, or a dotted path into one."""
    if field_name(path) in fields:
        return fields[field_name(path)]
    value: Any = fields
    for step in path.split("."):
        value = structured(value)
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = read_fields(value, path).get(field_name(step)) if isinstance(value, dict) else None
    return value


def structured(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON or, if pandas wrote it, as a Python literal."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return JSON.decode(value)
    except (ValueError, RecursionError):
        if value.count(",") > _MOST_LITERAL_ITEMS:
            return value
    try:
        with warnings.catch_warnings(action="ignore"):
            literal = read_json_value(ast.literal_eval(value), "it")
        return value if _lacks_commas(value) else literal
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, tokenize.TokenError, InputError):
        return value


def _lacks_commas(literal: str) -> bool:
    """NumPy prints ['a' 'b'], which Python would read as the one text 'ab'."""
    tokens = tokenize.generate_tokens(io.StringIO(literal).readline)
    kinds = (token.type for token in tokens if token.type != tokenize.NL)
    return (tokenize.STRING, tokenize.STRING) in pairwise(kinds)


_LABELLED = re.compile(r"\(?[A-Za-z0-9][.):] ")
_SHORTEST_QUOTE = 20  # characters; a shorter input may stand in the prompt by chance
_MOST_COMPARED = 50  # columns of one row, each of which is searched for in its whole text


def joined_prompt(cells: Cells, lead: str, reply: Any) -> dict[str, str]:
    """The text of each column in the prompt, in order. `lead` is the column by which the row was recognised."""
    names = [lead] if cells.is_settled else [lead, "prompt", cells.find(*QUESTIONS), *INPUTS, *CONTEXTS]
    present = [name for name in filter(None, names) if cells.find(name) and _is_plain(name, cells.fields[name], lead)]
    parts = {name: _as_text(cells.fields[name]) for name in present}
    if lead == "instruction" and _is_whole_example(parts, "input" in cells.fields, reply):
        del parts["prompt"]
    # `prompt` is often the other columns in a template, and they are then not repeated after it.
    whole = parts.get("prompt", "")
    is_template = any(text in whole for name, text in parts.items() if name in ("instruction", *QUESTIONS))
    for name, text in list(parts.items()):
        cells.take(name)
        is_quoted = name != "prompt" and text in whole and (is_template or len(text) >= _SHORTEST_QUOTE)
        if is_quoted or name != next(first for first in parts if parts[first] == text):
            del parts[name]
    parts |= named_inputs(cells)
    if not cells.is_settled and (choices := _choices(cells)):
        is_shown = is_template and len(choices) <= _MOST_COMPARED and all(text in whole for _, text in choices)
        parts |= {} if is_shown else {"choices": _listing(choices)}
    return parts


def _is_plain(name: str, value: Any, lead: str) -> bool:
    """In a log, `context` may hold a trace's details or token ids."""
    if name not in CONTEXTS or isinstance(value, str) or lead in ("instruction", "question"):
        return True
    return isinstance(value, list) and not isinstance(value[0], int)


def _is_whole_example(parts: dict[str, str], has_input: bool, reply: Any) -> bool:
    """Copies of Alpaca often have a `prompt` that is the other columns in a template, the answer included."""
    whole, answer = parts.get("prompt", ""), reply.strip() if isinstance(reply, str) else ""
    has_answer = answer in whole if has_input else len(answer) >= _SHORTEST_QUOTE and whole.rstrip().endswith(answer)
    return bool(answer) and has_answer and all(text in whole for text in parts.values())


def named_inputs(cells: Cells) -> dict[str, str]:
    """Those of the option `input`."""
    return {
        name: _listing(choices) if name in CHOICES and (choices := _labelled(value)) else _as_text(value)
        for name, value in cells.inputs
        if not is_empty(value)
    }


def _as_text(value: Any) -> str:
    return read_text(json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else value)


def _choices(cells: Cells) -> list[tuple[str, str]]:
    """Labels and texts, from one column or from a column each."""
    if (name := cells.find(*CHOICES)) and (choices := _labelled(cells.fields[name])):
        cells.take(name)
        return choices
    labels = {name: match[1] for name in cells.fields if (match := CHOICE.fullmatch(name))}
    if not labels and cells.fields.keys() >= {"a", "b", "c"}:
        labels = {name: name for name in "abcdefghij" if name in cells.fields}
    return [(label.upper(), _as_text(cells.take(name))) for name, label in labels.items() if cells.find(name)]


def _labelled(value: Any) -> list[tuple[str, str]]:
    """Nothing if the value is not a list of choices, as the `options` of a logged request are not."""
    value = structured(value)
    if isinstance(value, str):
        return [("", read_text(value))]
    pairs: list[tuple[Any, Any]] = []
    if isinstance(value, dict):
        labels, texts = (read_fields(value, "choices").get(key) for key in ("label", "text"))
        if isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts):
            pairs = list(zip(labels, texts, strict=True))
        elif all(len(label) <= 2 for label in value):
            pairs = list(value.items())
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        pairs = [(first_of(item, "label", "key"), first_of(item, "text", "value")) for item in value]
    elif isinstance(value, list):
        has_labels = all(_LABELLED.match(str(item)) for item in value)
        order = ascii_uppercase if len(value) <= len(ascii_uppercase) else range(1, len(value) + 1)
        pairs = [("" if has_labels else label, item) for label, item in zip(order, value, strict=False)]
    if any(part is None or isinstance(part, dict | list) for pair in pairs for part in pair):
        return []
    return [(read_text(label), read_text(text)) for label, text in pairs]


def _listing(choices: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label}. {text}" if label else text for label, text in choices)


def check_nothing_left_out(cells: Cells, conversation: Conversation, option: str) -> None:
    """Refuse an unused column that may belong to the prompt. `option` names the column that was read."""
    doubtful = [name for name in cells.unused() if name in cells.fields and _is_doubtful(name, cells)]
    if cells.is_settled or not doubtful:
        return
    messages = [each for turn in conversation.turns for each in (*turn.messages, turn.reply) if each]
    text = _squeezed(" ".join(f"{each.get('reasoning_content', '')} {each['content']}" for each in messages))
    asked = next(each["content"] for each in messages if each["role"] == "user")
    opening = _squeezed(asked.strip().partition("\n\n")[0])

    def is_copy(name: str) -> bool:
        """Data sets often hold a row twice: a column repeats a message, or holds them all in a template."""
        longest = _squeezed(max(_texts(structured(cells.fields[name])), key=len, default=""))
        return longest in text or (name.endswith(("text", "prompt")) and name != "context" and opening in longest)

    if left_out := [name for at, name in enumerate(doubtful) if at >= _MOST_COMPARED or not is_copy(name)]:
        raise AmbiguousRow(
            f"it has {listed(left_out)}, which may belong to the prompt. Add ::input={'+'.join(left_out[:10])} to join "
            f"that to the prompt, or ::{option} to leave it out. A reply or a system prompt is named with ::reply= "
            "or ::system="
        )


def _is_doubtful(name: str, cells: Cells) -> bool:
    return may_be_prompt(name) or any(name == ask and answer in cells.fields for ask, answer in PAIRS)


def _texts(value: Any) -> Iterator[str]:
    """A number counts only in a list. Alone or under a key it is a count or a setting."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from () if key in ("role", "from") else _texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(str(item) if isinstance(item, int | float) else item)
    elif isinstance(value, str):
        yield value


def _squeezed(text: str) -> str:
    return " ".join(text.split())
