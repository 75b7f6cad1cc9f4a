"""A request's JSON, read field by field. Whatever is left unread at the end was not honoured, and is refused."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from drafthead.inference.server.errors import ApiError
from drafthead.runtime.errors import first_line, nearest

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
_KINDS |= {list: "a list", dict: "an object"}
_LARGEST = 2**64
_DEEPEST = 64
_LONGEST_NAME, _LONGEST_KEY = 100, 1000
_PLAIN = {int, float, bool, type(None)}


def parse_body(raw: bytes) -> dict[str, Any]:
    try:
        body = json.loads(raw, parse_constant=_no_constant)
        _check_values(body, 0)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {first_line(error)}.") from error
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return body


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def _check_values(value: Any, depth: int) -> None:
    """What passes can be rendered, tokenised and logged."""
    if depth > _DEEPEST:
        raise ValueError(f"it is nested more than {_DEEPEST} deep")
    if isinstance(value, dict):
        if max(map(len, value), default=0) > _LONGEST_KEY:
            raise ValueError(f"a key has more than {_LONGEST_KEY} characters")
        value = [*value, *value.values()]
    if isinstance(value, str):
        value.encode()  # half of a surrogate pair does not
    elif isinstance(value, list) and not set(map(type, value)) <= _PLAIN:  # a list of token ids is passed at once
        for part in value:
            _check_values(part, depth + 1)


class Fields:
    """null always counts as left out."""

    def __init__(self, body: Mapping[str, Any], prefix: str = "") -> None:
        self._unread = {name: value for name, value in body.items() if value is not None}
        self._known: list[str] = []
        self._prefix = prefix

    def raw(self, name: str) -> Any:
        self._known.append(name)
        return self._unread.pop(name, None)

    def get(self, name: str, kind: type[T]) -> T | None:
        if (value := self.raw(name)) is None:
            return None
        if kind in (int, float) and type(value) in (int, float):
            if abs(value) > _LARGEST:
                self.refuse(name, "is out of range.")
            value = kind(value) if kind is float or value == int(value) else value  # type: ignore[call-arg]
        if type(value) is not kind:
            self.refuse(name, f"must be {_KINDS[kind]}.")
        return value

    def count(self, name: str, most: int | None = None) -> int | None:
        value = self.get(name, int)
        if value is not None and not 1 <= value <= (most or value):
            self.refuse(name, f"must be {f'from 1 to {most}' if most else '1 or more'}, not {value}.")
        return value

    def finish(self, neutral: Mapping[str, Sequence[Any]]) -> None:
        """`neutral` has the parameters that we know of but do not honour, each with the values that ask for nothing."""
        for name, value in self._unread.items():
            if name not in neutral:
                guess = nearest(name[:_LONGEST_NAME], self._known)
                self.refuse(name, f"is unknown here.{f' Did you mean {guess}?' if guess else ''}", "unknown_parameter")
            if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral[name]):
                advice = f", or give {json.dumps(neutral[name][0])}" if neutral[name] else ""
                self.refuse(name, f"is not supported. Leave it out{advice}.", "unsupported_parameter")

    def refuse(self, name: str, why: str, code: str | None = None) -> NoReturn:
        param = self._prefix + name[:_LONGEST_NAME]
        raise ApiError(400, f"{param} {why}", param, code)
