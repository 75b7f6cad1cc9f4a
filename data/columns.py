"""The columns of a row: what their names mean, which of them were used, and how they are joined into a prompt.

Columns that plainly belong to the prompt are joined. If an unused column only might, the source is refused.
"""

import ast
import io
import json
import re
import tokenize
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from string import ascii_uppercase
from typing import Any

from drafthead.chat.messages import field_name, first_of, is_missing, read_fields, read_json_value, read_text
from drafthead.data.conversation import Conversation
from drafthead.data.sources.records import JSON, ROW_LISTS, KnownColumns, listed
from drafthead.data.sources.spec import NO_COLUMN
from drafthead.runtime.errors import InputError, require

# Column names by what they hold, each tuple in the order of preference.
MESSAGES = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat")
QUESTIONS = ("question", "query", "problem", "user_prompt", "user_message", "userprompt", "usermessage")
INPUTS = ("input", "inputs")
PROMPTS = ("instruction", "prompt", *QUESTIONS, *INPUTS)
CONTEXTS = ("context", "contexts", "passage", "passages", "paragraph", "article")
CHOICES = ("choices", "options", "answer_choices", "answer_options")
REPLIES = ("reply", "completion", "response", "output", "answer", "solution", "assistant", "chosen", "targets")
PAIRS = (("user", "assistant"), ("request", "response"))  # the first is a prompt only if the row has the second
SYSTEMS = ("system", "system_prompt", "system_message", "systemprompt", "systemmessage")
TEXTS = ("text", "content", "document")
REQUESTS = ("body", "request", "request_body")
TEMPERATURES = ("temperature", "options.temperature")  # Ollama nests its settings
REPLY_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict", "options.num_predict")
RESPONSE_FORMATS = ("response_format", "text.format")  # the second is that of the responses API
GROUPS = ("workload", "category")  # the evaluation report is broken down by these

PRIMARY = frozenset((*MESSAGES, "turns", *PROMPTS, *TEXTS, *REQUESTS, "user"))  # every usable row has one of these
PRIMARY_OPTIONS = ("messages", "turns", "prompt", "text")
_HIDDEN_BY_OPTION = {**dict.fromkeys(PRIMARY_OPTIONS, tuple(PRIMARY)), "reply": REPLIES, "system": SYSTEMS}
_CHOICE_COLUMN = re.compile(r"(?:option|choice|op(?=[a-e]))_?([a-j]|\d\d?)")  # a column that holds a single choice
_MAY_BE_CHOICE = re.compile(r"(?:op|answer_?)?([a-d])")
_SAMPLING_OPTIONS = {"temperature", "top_p", "top_k", "seed", "stop", "max_tokens", "num_predict", "num_ctx", "stream"}

# Names that may be part of a prompt. They match retrieved_context and questionText, but not question_id or has_input.
_PROMPT_WORDS = (
    "instruction|prompt|question|query|queries|problem|input|context|passage|paragraph|article|document|doc|choice|"
    "option|history|sentence|premise|hypothesis|story|schema|evidence|background|transcript|snippet|excerpt|constraint"
)
_MAY_BE_PROMPT = re.compile(
    rf"(?!(?:has|is|n|num|use)(?:_|{_PROMPT_WORDS}))\w*(?:{_PROMPT_WORDS})s?_?(?:text|body|content|title|[a-j]|\d+)?"
    r"|(?:source|src|user)?_?(?:text|content|body|message|code)s?|starter_?code|table|ctx|human"
    rf"|endings?\d?|{_MAY_BE_CHOICE.pattern}"
)
# What a template adds to a row's own texts: special tokens, the labels of turns, and Alpaca's preamble.
_TEMPLATE_MARKUP = re.compile(
    r"<[^<>\s]{1,40}>|below is an instruction that.{1,200}?the request"
    r"|\b(?:system|user|human|assistant|model|inst|instruction|input|context|question|q|response|output|answer|a)\b"
)

_CHOICE_LABEL = re.compile(r"\(?[A-Za-z0-9][.):] ")
_MIN_QUOTE_LENGTH = 20  # characters; a shorter text may occur in another column by coincidence
_MAX_COMPARED = 50  # bounds the substring searches in one row, to keep the time linear
_MAX_LITERAL_ITEMS = 100_000  # Python's parser takes a kilobyte of memory for each item of a literal

Fields = dict[str, Any]


@lru_cache(maxsize=1024)
def may_be_prompt(name: str) -> bool:
    """Whether leaving this column out could change what a row asks."""
    return name in MESSAGES or name in SYSTEMS or (len(name) < 100 and bool(_MAY_BE_PROMPT.fullmatch(name)))


def named_paths(options: Mapping[str, str]) -> list[tuple[str, str]]:
    """Pair each column option with the column or dotted path that it names. `input` may name several, as in a+b."""
    return [
        (option, path)
        for option, value in options.items()
        for path in (value.split("+") if option == "input" else [value])
        if (option, value) != ("image", NO_COLUMN)
    ]


def roots(path: str) -> set[str]:
    """The columns in which a dotted path may start: its first part, or all of it, since a name may have a dot."""
    return {field_name(path), field_name(path.partition(".")[0])}


def known_columns(options: Mapping[str, str]) -> KnownColumns:
    named = tuple(options[option] for option in PRIMARY_OPTIONS if option in options)
    primary = {root for path in named for root in roots(path)} or set(PRIMARY)
    primary |= roots(options["rows"]) if "rows" in options else set()
    read = {*primary, *REPLIES, *(root for _, path in named_paths(options) for root in roots(path))}
    return KnownColumns(primary, named, lambda name: name in read or (not named and may_be_prompt(name)))


class AmbiguousRow(Exception):
    """The row can be read in two ways. The whole source is refused, and the message names the option that decides."""


class Cells:
    """A row's values by column name, with the source's column options applied. It tracks which columns are used."""

    def __init__(self, row: Any, options: Mapping[str, str] | None = None) -> None:
        options = options or {}
        self.original = read_fields(row, "the row")
        values = sum(not is_missing(value) for value in row.values())
        require(len(self.original) == values, "two of its keys differ only in letter case or spacing")
        found = [(option, path, look_up(self.original, path)) for option, path in named_paths(options)]
        for option, path, value in found:
            require(option not in PRIMARY_OPTIONS or value is not None, f'it has no "{path}"')
        # Once the user has named the prompt's column, no other one is taken to be part of the prompt.
        self.prompt_is_named = any(option in options for option in PRIMARY_OPTIONS)
        self.image_is_named = "image" in options
        self.inputs = [(field_name(path), value) for option, path, value in found if option == "input"]
        self.named = {option: value for option, _, value in found if option != "input" and value is not None}
        self._used = {*GROUPS, *(root for _, path, _ in found for root in roots(path))}
        # An option moves its column to the option's own name, and hides the columns that would compete with it.
        hidden = {field_name(path) for _, path, _ in found} | options.keys()
        hidden.update(name for option in options for name in _HIDDEN_BY_OPTION.get(option, ()))
        self.fields = {key: value for key, value in self.original.items() if key not in hidden} | self.named

    def find(self, *names: str) -> str | None:
        """The first of these columns that is not empty."""
        return next((name for name in names if name in self.fields and not is_empty(self.fields[name])), None)

    def find_or_empty(self, *names: str) -> str | None:
        """Like `find`, but fall back to an empty column, so that a message can name it."""
        return self.find(*names) or next((name for name in names if name in self.fields), None)

    def take(self, *names: str | None) -> Any:
        """The value of the first of these columns that is not empty, which then counts as used."""
        name = self.find(*filter(None, names))
        if name and name not in self.named:
            self._used.add(name)
        return self.fields[name] if name else None

    def take_number(self, paths: tuple[str, ...], least: float, most: float) -> float | None:
        """The first number in this range at any of the dotted `paths`. Other values stay unused, and cost no row."""
        for path in paths:
            value = look_up(self.fields, path)
            with suppress(TypeError, ValueError, OverflowError):  # a table may hold the number as text
                if not isinstance(value, bool) and least <= float(value) <= most:
                    self._used.add(path)
                    return float(value)
        return None

    def unused(self) -> list[str]:
        return [name for name, value in self.original.items() if name not in self._used and not is_empty(value)]

    def scalars(self) -> dict[str, str]:
        """The single values, also those one level down as `key.name`, as the text by which a report can group rows."""
        flat = dict(self.original)
        for key, value in self.original.items():
            if isinstance(value, dict):
                flat |= {f"{key}.{name}": item for name, item in read_fields(value, key).items()}
        texts = {key: str(value) for key, value in flat.items() if not isinstance(value, dict | list | bytes)}
        return {key: text.encode(errors="replace").decode() for key, text in texts.items()}


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return not value if isinstance(value, dict | list) else is_missing(value)


def look_up(fields: Fields, path: str) -> Any:
    """The value of a column, or at a dotted path such as `payload.items.0.text`. None if the row has no such value."""
    if field_name(path) in fields:
        return fields[field_name(path)]
    value: Any = fields
    for step in path.split("."):
        value = parse_nested(value)
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = read_fields(value, path).get(field_name(step)) if isinstance(value, dict) else None
    return value


def parse_nested(value: Any) -> Any:
    """Parse a cell that holds a list or an object as JSON or as pandas' Python literal. Other values pass through."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return JSON.decode(value)
    except (ValueError, RecursionError):
        if value.count(",") > _MAX_LITERAL_ITEMS:
            return value
    try:
        with warnings.catch_warnings(action="ignore"):
            literal = read_json_value(ast.literal_eval(value), "it")
        return value if _lacks_commas(value) else literal
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, tokenize.TokenError, InputError):
        return value


def list_in(value: Any) -> list[Any]:
    return items if isinstance(items := parse_nested(value), list) else []


def _lacks_commas(literal: str) -> bool:
    """NumPy prints ['a' 'b'], which Python would read as the one text 'ab'."""
    tokens = tokenize.generate_tokens(io.StringIO(literal).readline)
    kinds = (token.type for token in tokens if token.type != tokenize.NL)
    return (tokenize.STRING, tokenize.STRING) in pairwise(kinds)


def prompt_parts(cells: Cells, primary: str, reply: Any) -> dict[str, str]:
    """The parts of the prompt by column, in order. `primary` is the column by which the row was recognised."""
    names = [primary] if cells.prompt_is_named else [primary, "prompt", cells.find(*QUESTIONS), *INPUTS, *CONTEXTS]
    present = [
        name for name in filter(None, names) if cells.find(name) and _is_prompt_text(name, cells.fields[name], primary)
    ]
    parts = {name: _as_text(cells.fields[name]) for name in present}
    if primary == "instruction" and _is_whole_example(parts, "input" in cells.fields, reply):
        del parts["prompt"]
    # `prompt` often holds the other columns filled into a template. They are then not repeated after it.
    whole = parts.get("prompt", "")
    is_template = any(text in whole for name, text in parts.items() if name in ("instruction", *QUESTIONS))
    for name, text in list(parts.items()):
        cells.take(name)
        is_quoted = name != "prompt" and text in whole and (is_template or len(text) >= _MIN_QUOTE_LENGTH)
        if is_quoted or name != next(first for first in parts if parts[first] == text):
            del parts[name]
    parts |= named_inputs(cells)
    if not cells.prompt_is_named and (choices := _take_choices(cells)):
        is_shown = is_template and len(choices) <= _MAX_COMPARED and all(text in whole for _, text in choices)
        parts |= {} if is_shown else {"choices": _format_choices(choices)}
    return parts


def _is_prompt_text(name: str, value: Any, primary: str) -> bool:
    """Whether the column is prompt text. In a log, `context` may hold the details of a trace, or token ids."""
    if name not in CONTEXTS or isinstance(value, str) or primary in ("instruction", "question"):
        return True
    return isinstance(value, list) and not isinstance(value[0], int)


def _is_whole_example(parts: dict[str, str], has_input: bool, reply: Any) -> bool:
    """Whether `prompt` is the other columns in a template, answer included, as in many copies of Alpaca."""
    whole, answer = parts.get("prompt", ""), reply.strip() if isinstance(reply, str) else ""
    has_answer = answer in whole if has_input else len(answer) >= _MIN_QUOTE_LENGTH and whole.rstrip().endswith(answer)
    return bool(answer) and has_answer and all(text in whole for text in parts.values())


def named_inputs(cells: Cells) -> dict[str, str]:
    """The text of each column that the `::input` option names."""
    return {
        name: _format_choices(choices) if name in CHOICES and (choices := _parse_choices(value)) else _as_text(value)
        for name, value in cells.inputs
        if not is_empty(value)
    }


def _as_text(value: Any) -> str:
    return read_text(json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else value)


def _take_choices(cells: Cells) -> list[tuple[str, str]]:
    """The label and text of each answer to a multiple-choice question, from one column or from a column each."""
    if (name := cells.find(*CHOICES)) and (choices := _parse_choices(cells.fields[name])):
        cells.take(name)
        return choices
    labels = {name: match[1] for name in cells.fields if (match := _CHOICE_COLUMN.fullmatch(name))}
    if not labels and cells.fields.keys() >= {"a", "b", "c"}:
        labels = {name: name for name in "abcdefghij" if name in cells.fields}
    return [(label.upper(), _as_text(cells.take(name))) for name, label in labels.items() if cells.find(name)]


def _parse_choices(value: Any) -> list[tuple[str, str]]:
    """Labels and texts of a list of choices. Empty for any other value, such as the `options` of a logged request."""
    value = parse_nested(value)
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
        has_labels = all(_CHOICE_LABEL.match(str(item)) for item in value)
        order = ascii_uppercase if len(value) <= len(ascii_uppercase) else range(1, len(value) + 1)
        pairs = [("" if has_labels else label, item) for label, item in zip(order, value, strict=False)]
    if any(part is None or isinstance(part, dict | list) for pair in pairs for part in pair):
        return []
    return [(read_text(label), read_text(text)) for label, text in pairs]


def _format_choices(choices: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label}. {text}" if label else text for label, text in choices)


def check_nothing_left_out(cells: Cells, conversation: Conversation, suggestion: str) -> None:
    """Refuse an unused column that may belong to the prompt. `suggestion` is the option that would leave it out."""
    unused = [] if cells.prompt_is_named else [name for name in cells.unused() if name in cells.fields]
    if name := next((name for name in unused if _holds_rows(cells, name)), None):
        raise AmbiguousRow(
            f"its {listed([name])} may be a list of rows. Add ::rows={name} to read each as a row with the columns "
            f"beside the list, ::input={name} to join the list to one prompt, or ::{suggestion} to leave it out"
        )
    paired = {ask for ask, answer in PAIRS if answer in cells.fields}
    if not (doubtful := [name for name in unused if may_be_prompt(name) or name in paired]):
        return
    messages = [each for turn in conversation.turns for each in (*turn.messages, turn.reply) if each]
    text = _collapse_spaces(" ".join(f"{each.get('reasoning_content', '')} {each['content']}" for each in messages))

    def is_copy(name: str) -> bool:
        """Data sets often hold a row twice: a column repeats a message, or holds nothing but them in a template."""
        value = parse_nested(cells.fields[name])
        if choice := _MAY_BE_CHOICE.fullmatch(name):  # a question may mention a choice without listing it
            return bool(re.search(rf"(?i)\b{choice[1]}\W+{re.escape(_collapse_spaces(str(value))[:200])}", text))
        if name in CHOICES and isinstance(value, dict) and not _parse_choices(value):
            return bool(value.keys() & _SAMPLING_OPTIONS)
        longest = _collapse_spaces(max(_texts(value), key=len, default=""))
        is_template = name.endswith(("text", "prompt")) and name != "context"
        return longest in text or (is_template and _words(longest) <= _words(text))

    if left_out := [name for index, name in enumerate(doubtful) if index >= _MAX_COMPARED or not is_copy(name)]:
        raise AmbiguousRow(
            f"it has {listed(left_out)}, which may belong to the prompt. Add ::input={'+'.join(left_out[:10])} to join "
            f"that to the prompt, or ::{suggestion} to leave it out. A reply or a system prompt is named with ::reply= "
            "or ::system="
        )


def _holds_rows(cells: Cells, name: str) -> bool:
    """Whether the column is a list of objects that have prompts. The `examples` of a `prompt` only illustrate it."""
    keys = {field_name(key) for item in list_in(cells.fields[name]) if isinstance(item, dict) for key in item}
    prompts = PRIMARY if name in ROW_LISTS else {"instruction", "prompt", *QUESTIONS, *MESSAGES}
    return bool(keys & prompts) and not (name == "examples" and cells.find("prompt"))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", _TEMPLATE_MARKUP.sub(" ", text.lower())))


def _texts(value: Any) -> Iterator[str]:
    """All texts inside a value. A number counts only in a list: alone or under a key, it is a count or a setting."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from () if key in ("role", "from") else _texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(str(item) if isinstance(item, int | float) else item)
    elif isinstance(value, str):
        yield value


def _collapse_spaces(text: str) -> str:
    return " ".join(text.split())
