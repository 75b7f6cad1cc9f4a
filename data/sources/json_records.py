"""JSON values one at a time, whether they stand one to a line, in an array, or printed over several lines."""

import re
from collections.abc import Iterable, Iterator
from json import JSONDecodeError
from typing import IO, Any

from drafthead.chat.messages import field_name, is_message, read_fields, read_role
from drafthead.data.sources import records
from drafthead.data.sources.records import (
    JSON,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    KnownColumns,
    Notice,
    Record,
    check_skipped,
    is_too_deep,
    listed,
)
from drafthead.runtime.errors import require

_CHUNK = 1 << 16
_LOOKAHEAD = 1 << 12
_INVALID = "it is not valid JSON"

_GAP = re.compile(r"[\s,\ufeff]*")
_NEXT_LINE = re.compile(r"(?:[ \t]*\n)*+([ \t]*)(.?)")
_ROW_END = re.compile(r"[ \t]*(?:\{|,?[^\S\n]*(?:\n|\Z))")
_ARRAY = re.compile(r'\[(?=\s*(?:[{"\]]|\[\s*\{))')
_KEY = re.compile(r'"([^"\n]{1,100})"\s*:')
_ENVELOPE = ("code", "message")  # an API's status around its rows
_CONVERSATION_ID = re.compile(r"(?:conversation|conv|chat|thread|session|dialog(?:ue)?|message_tree)(?:_?id)?")
_SCALAR_MEMBER = r'"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*,\s*'
_OF_OBJECTS = r'"(?:data|rows|records|items|examples|instances|requests)"\s*:\s*\[(?=\s*\{)'
_WRAPPED_ARRAY = re.compile(rf'\{{\s*(?:{_SCALAR_MEMBER})*(?:{_OF_OBJECTS}|"(?:prompts|questions)"\s*:\s*\[)')


class _Cursor:
    """A window on the text that holds little more than the row being read."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self.text, self.at = file, "", 0
        self.line, self.column, self.starts_line = 1, 0, True

    def extend(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self.text) - self.at))
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if len(self.text) - self.at < _LOOKAHEAD:
            self.extend()
        return pattern.match(self.text, self.at)

    def move_to(self, end: int) -> None:
        breaks = self.text.count("\n", self.at, end)
        passed = self.text[self.at : end].rpartition("\n")[2]
        self.column = len(passed) + (0 if breaks else self.column)
        self.starts_line = (self.starts_line or breaks > 0) and not passed.strip(" \t,\ufeff")
        self.line, self.at = self.line + breaks, end

    def skip(self, pattern: re.Pattern[str]) -> bool:
        found = self.match(pattern)
        if found:
            self.move_to(found.end())
        return bool(found and found.group())

    def skip_line(self, name: str) -> str:
        """Returns the start of what was skipped."""
        start = self.text[self.at : self.at + _LOOKAHEAD].partition("\n")[0]
        while (end := self.text.find("\n", self.at)) < 0:
            self.move_to(len(self.text))
            check_skipped(self.column, name, self.line)
            if not self.extend():
                return start
        self.move_to(end + 1)
        return start

    def next_character(self) -> str:
        while self.skip(_GAP):
            pass
        return self.text[self.at : self.at + 1]

    def decode(self) -> tuple[Any, int]:
        """The value that starts here, and where it ends."""
        while True:
            try:
                value, end = JSON.raw_decode(self.text, self.at)
            except JSONDecodeError as error:
                if error.pos < len(self.text) - 16 and not error.msg.startswith("Unterminated"):
                    raise BadRow(_INVALID) from None
                value, end = BadRow(_INVALID), len(self.text)  # or the window ends inside it
            except RecursionError:
                raise BadRow(TOO_DEEP) from None
            except ValueError:
                raise BadRow("it holds a number of thousands of digits") from None
            length = end - self.at
            if length > records.MAX_ROW_CHARACTERS:
                raise BadRow(TOO_LARGE)
            if len(self.text) - end > 16 or not self.extend():
                if isinstance(value, BadRow):
                    raise value
                return value, self.at + length


def json_records(file: IO[str], name: str, known: KnownColumns) -> Iterator[Record | Notice]:
    cursor, has_rows = _Cursor(file), False
    in_array = wrapped = cursor.next_character() == "{" and _opens_wrapper(cursor, name, known)
    while character := cursor.next_character():
        if in_array and character == "]":
            cursor.move_to(cursor.at + 1)
            in_array = False
            if wrapped:
                cursor.extend()
                rest = cursor.text[cursor.at :]
                _check_wrapper(_KEY.findall(re.split(r"[\[{]", rest, maxsplit=1)[0]), name, known)
                if "[" in rest:
                    yield Record(name, cursor.line, BadRow("only the first list in the file's object is read"))
                return
        elif not in_array and not has_rows and _opens_array(cursor, known):
            in_array = True
        else:
            record = _read_row(cursor, name, in_array)
            has_rows = has_rows or not (in_array or isinstance(record.value, BadRow))
            yield record
    if in_array:
        yield Notice(f"{name} ends inside its array, so it may have been cut short.")


def _opens_array(cursor: _Cursor, known: KnownColumns) -> bool:
    """Step into an array of rows, but not into a row that is a list of messages."""
    if not cursor.match(_ARRAY):
        return False
    try:
        items, _ = cursor.decode()
        is_row = not known.named and _is_conversation(items)
    except BadRow:
        is_row = not cursor.text.startswith("[\n", cursor.at) and cursor.text.find("\n[", cursor.at) >= 0
    return not is_row and cursor.skip(_ARRAY)


def _is_conversation(items: list[Any]) -> bool:
    """Not if the messages are all a user's, or say that they are from several conversations."""
    if not items or not is_message(items[0]):
        return False
    messages = [read_fields(item, "a message") for item in items if isinstance(item, dict)]
    ids = {(key, str(value)) for each in messages for key, value in each.items() if _CONVERSATION_ID.fullmatch(key)}
    has_other_roles = len(messages) == 1 or any(read_role(each) != "user" for each in messages)
    return has_other_roles and len(ids) == len(dict(ids))


def _opens_wrapper(cursor: _Cursor, name: str, known: KnownColumns) -> bool:
    """Step into `{"data": [`, unless that object is a row itself, or the first of many."""
    if not (opening := cursor.match(_WRAPPED_ARRAY)):
        return False
    keys = _KEY.findall(opening.group())
    list_key = keys[-1]
    try:
        value, end = cursor.decode()
        if "{" in cursor.text[end:]:
            return False
        keys = list(value)
    except BadRow:
        if re.search(r"\n\{", cursor.text[cursor.at :]):
            return False
    if any(field_name(key) in known.leading for key in keys):
        return False
    _check_wrapper((key for key in keys if key != list_key), name, known)
    return cursor.skip(_WRAPPED_ARRAY)


def _check_wrapper(keys: Iterable[str], name: str, known: KnownColumns) -> None:
    shared = [key for key in keys if key not in _ENVELOPE and known.matters(field_name(key))]
    require(
        not shared,
        f"{name} has {listed(shared)} beside its list of rows, which may belong to every prompt. Move that into the "
        "rows, or name the rows' own column with ::prompt=COLUMN to leave it out.",
    )


def _read_row(cursor: _Cursor, name: str, in_array: bool) -> Record:
    line = cursor.line
    try:
        value, end = cursor.decode()
        if not in_array and not _ROW_END.match(cursor.text, end):
            raise BadRow(_INVALID)
    except BadRow as reason:
        _skip_row(cursor, name, in_array, reason)
        return Record(name, line, reason)
    could_be_deep = cursor.text.count("[", cursor.at, end) + cursor.text.count("{", cursor.at, end)
    cursor.move_to(end)
    if could_be_deep > records.MAX_NESTING and is_too_deep(value):
        value = BadRow(TOO_DEEP)
    return Record(name, line, {"prompt": value} if in_array and isinstance(value, str) else value)


def _skip_row(cursor: _Cursor, name: str, in_array: bool, reason: BadRow) -> None:
    """A broken row on a line of its own ends with that line. Where any other ends could only be guessed."""
    line, column = cursor.line, cursor.column
    has_own_line = cursor.starts_line or not in_array
    if has_own_line:
        start = cursor.skip_line(name).strip()
        indent, first = following.groups() if (following := cursor.match(_NEXT_LINE)) else ("", "")
        is_member = first in ('"', "{", "[") and (len(indent) > column or (start, first) == ("{", '"'))
        has_own_line = not (start.startswith(("{", "[")) and is_member)
    require(
        has_own_line,
        f"Cannot read {name} beyond the row at line {line:,}, column {column + 1:,}: {reason}. "
        "Mend it, or save the file with one row on each line.",
    )
