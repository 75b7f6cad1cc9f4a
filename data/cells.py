"""A row's values by column, with the source's column options applied and a record of which ones were used."""

import ast
import io
import tokenize
import warnings
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from drafthead.chat.messages import field_name, is_missing, read_fields, read_json_value
from drafthead.data.columns import GROUPS, LEADING, LEADING_OPTIONS, REPLIES, SYSTEMS, named_paths, roots
from drafthead.data.sources.records import JSON
from drafthead.runtime.errors import InputError, require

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
