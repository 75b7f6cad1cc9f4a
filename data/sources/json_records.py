"""JSON values one at a time, whether they stand one to a line, in an array, or printed over several lines."""

import re
from collections.abc import Iterator
from json import JSONDecodeError
from typing import IO, Any

from drafthead.data.sources import records
from drafthead.data.sources.records import JSON, TOO_DEEP, TOO_LARGE, BadRow, Record, check_skipped, is_too_deep
from drafthead.runtime.errors import InputError
from drafthead.runtime.progress import warn

_CHUNK = 1 << 16
_LOOKAHEAD = 1 << 12
_INVALID = "it is not valid JSON"

_GAP = re.compile(r"[\s,\ufeff]*")
_REMARK = re.compile(r"//|#|```")
_INDENT = re.compile(r"[ \t]*")
_ROW_END = re.compile(r"[ \t]*(?:\{|,?[^\S\n]*(?:\n|//|\Z))")
_ARRAY = re.compile(r'\[(?=\s*(?:[{"\]/]|\[\s*\{))')
_FIRST_IS_MESSAGE = re.compile(r'\[\s*\{[^{}]*?"(?:role|from)"\s*:\s*"(?:system|developer|user|human)"')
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
        self.starts_line = (self.starts_line or breaks > 0) and not passed.strip(" \t,")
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

    def next_character(self, name: str) -> str:
        while self.skip(_GAP) or self.match(_REMARK):
            if self.match(_REMARK):
                self.skip_line(name)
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


def json_records(file: IO[str], name: str) -> Iterator[Record]:
    cursor, has_rows = _Cursor(file), False
    in_array = wrapped = cursor.next_character(name) == "{" and _opens_wrapper(cursor)
    while character := cursor.next_character(name):
        if in_array and character == "]":
            cursor.move_to(cursor.at + 1)
            in_array = False
            if wrapped:
                if "[" in cursor.text[cursor.at :]:
                    yield Record(name, cursor.line, BadRow("only the first list in the file's object is read"))
                return
        elif not in_array and not has_rows and not cursor.match(_FIRST_IS_MESSAGE) and cursor.skip(_ARRAY):
            in_array = True
        else:
            record = _read_row(cursor, name, in_array)
            has_rows = has_rows or not (in_array or isinstance(record.value, BadRow))
            yield record
    if in_array:
        warn(f"{name} ends inside its array, so it may have been cut short.")


def _opens_wrapper(cursor: _Cursor) -> bool:
    """Step into `{"data": [`, unless that is only the first of many such rows."""
    try:
        _, end = cursor.decode()
        if "{" in cursor.text[end:]:
            return False
    except BadRow:
        if re.search(r"\n\{", cursor.text[cursor.at :]):
            return False
    return cursor.skip(_WRAPPED_ARRAY)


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
    """A broken row ends with its line or, if it is printed over several, where the indentation returns to its own."""
    line, column = cursor.line, cursor.column
    if in_array and not cursor.starts_line:
        raise InputError(
            f"Cannot read {name} beyond the row at line {line:,}, column {column + 1:,}: {reason}. "
            "Mend it, or save the file with one row on each line."
        )
    if cursor.skip_line(name).strip() not in ("{", "["):
        return
    while (indent := cursor.match(_INDENT)) and (first := cursor.text[indent.end() : indent.end() + 1]):
        depth = len(indent.group())
        if (depth == column and first in "{[") or (depth < column and first == "]"):
            return
        cursor.skip_line(name)
        if depth == column and first in "}]":
            return
