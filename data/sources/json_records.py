"""Stream the rows of a JSON file: one to a line, in an array, or pretty-printed over several lines.

Library readers refuse a whole file for one broken row. This one drops that row, and reports its line.
"""

import re
from collections.abc import Iterable, Iterator
from json import JSONDecodeError
from typing import IO, Any

from drafthead.chat.messages import field_name, is_message, read_fields, read_role
from drafthead.data.sources import records
from drafthead.data.sources.records import JSON, TOO_DEEP, TOO_LARGE, BadRow, KnownColumns, Notify, Record, listed
from drafthead.runtime.errors import require

_CHUNK = 1 << 16  # characters read at a time
_LOOKAHEAD = 1 << 12  # characters that a pattern is sure to see
_INVALID = "it is not valid JSON"

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_NEXT_LINE = re.compile(r"(?:[ \t]*\n)*+([ \t]*)(.?)")
_ROW_END = re.compile(r"[ \t]*(?:\{|,?[^\S\n]*(?:\n|\Z))")
_ARRAY = re.compile(r'\[(?=\s*(?:[{"\]]|\[\s*\{))')
_KEY = re.compile(r'"([^"\n]{1,100})"\s*:')
_STATUS_KEYS = ("code", "message")  # the keys in which an API reports its status, beside the rows
_SCALAR_MEMBER = r'"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*,\s*'
_LIST_OF_ROWS = rf'"(?:{"|".join(records.ROW_LISTS)})"\s*:\s*\[(?=\s*\{{)'
_WRAPPED_ARRAY = re.compile(rf'\{{\s*(?:{_SCALAR_MEMBER})*(?:{_LIST_OF_ROWS}|"(?:prompts|questions)"\s*:\s*\[)')


class _Window:
    """A sliding window on the file, which holds little more than the row being read. `position` indexes `text`."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self.text, self.position = file, "", 0
        self.line, self.column = 1, 0
        self.starts_line = True  # whether only blanks and commas precede the position on its line

    def read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self.text) - self.position))
        self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if len(self.text) - self.position < _LOOKAHEAD:
            self.read_more()
        return pattern.match(self.text, self.position)

    def move_to(self, end: int) -> None:
        breaks = self.text.count("\n", self.position, end)
        passed = self.text[self.position : end].rpartition("\n")[2]
        self.column = len(passed) + (0 if breaks else self.column)
        self.starts_line = (self.starts_line or breaks > 0) and not passed.strip(" \t,\ufeff")
        self.line, self.position = self.line + breaks, end

    def skip(self, pattern: re.Pattern[str]) -> bool:
        found = self.match(pattern)
        if found:
            self.move_to(found.end())
        return bool(found and found.group())

    def skip_line(self, name: str) -> str:
        """Move to the next line, and return the start of the text that was skipped."""
        start = self.text[self.position : self.position + _LOOKAHEAD].partition("\n")[0]
        while (end := self.text.find("\n", self.position)) < 0:
            self.move_to(len(self.text))
            records.check_line_length(self.column, name, self.line)
            if not self.read_more():
                return start
        self.move_to(end + 1)
        return start

    def next_character(self) -> str:
        while self.skip(_BETWEEN_ROWS):
            pass
        return self.text[self.position : self.position + 1]

    def decode(self) -> tuple[Any, int]:
        """Return the JSON value at the position and the index of its end, without moving. Raises BadRow."""
        while True:
            try:
                value, end = JSON.raw_decode(self.text, self.position)
            except JSONDecodeError as error:
                # An error near the end of the window may only mean that the rest has not been read yet.
                if error.pos < len(self.text) - 16 and not error.msg.startswith("Unterminated"):
                    raise BadRow(_INVALID) from None
                value, end = BadRow(_INVALID), len(self.text)
            except RecursionError:
                raise BadRow(TOO_DEEP) from None
            except ValueError:
                raise BadRow("it holds a number of thousands of digits") from None
            length = end - self.position
            if length > records.MAX_ROW_CHARACTERS:
                raise BadRow(TOO_LARGE)
            if len(self.text) - end > 16 or not self.read_more():
                if isinstance(value, BadRow):
                    raise value
                return value, self.position + length


def json_records(file: IO[str], name: str, known: KnownColumns, notify: Notify) -> Iterator[Record]:
    window, has_rows = _Window(file), False
    in_array = wrapped = window.next_character() == "{" and _opens_wrapper(window, name, known)
    while character := window.next_character():
        if in_array and character == "]":
            window.move_to(window.position + 1)
            in_array = False
            if wrapped:
                window.read_more()
                rest = window.text[window.position :]
                _check_wrapper(_KEY.findall(re.split(r"[\[{]", rest, maxsplit=1)[0]), name, known)
                if "[" in rest:
                    yield Record(name, window.line, BadRow("only the first list in the file's object is read"))
                return
        elif not in_array and not has_rows and _opens_array(window, known):
            in_array = True
        else:
            record = _read_row(window, name, in_array)
            has_rows = has_rows or not (in_array or isinstance(record.value, BadRow))
            yield record
    if in_array:
        notify(f"{name} ends inside its array, so it may have been cut short.")


def _opens_array(window: _Window, known: KnownColumns) -> bool:
    """Step into an array of rows and return True. An array that is the messages of one row is left alone."""
    if not window.match(_ARRAY):
        return False
    try:
        items, _ = window.decode()
        is_row = not known.named and _is_conversation(items)
    except BadRow:  # too long or broken, so it is a row only if a later line opens another such array
        is_row = not window.text.startswith("[\n", window.position) and window.text.find("\n[", window.position) >= 0
    return not is_row and window.skip(_ARRAY)


def _is_conversation(items: list[Any]) -> bool:
    """Whether these are one conversation's messages: not if all are the user's, or their conversation ids differ."""
    if not items or not is_message(items[0]):
        return False
    messages = [read_fields(item, "a message") for item in items if isinstance(item, dict)]
    is_id = records.CONVERSATION_ID.fullmatch
    ids = {(key, str(value)) for each in messages for key, value in each.items() if is_id(key)}
    has_other_roles = len(messages) == 1 or any(read_role(each) != "user" for each in messages)
    return has_other_roles and len(ids) == len(dict(ids))


def _opens_wrapper(window: _Window, name: str, known: KnownColumns) -> bool:
    """Step into the list of `{"data": [...]}` and return True, unless that object is itself a row or one of many."""
    if not (opening := window.match(_WRAPPED_ARRAY)):
        return False
    keys = _KEY.findall(opening.group())
    list_key = keys[-1]
    try:
        value, end = window.decode()
        if "{" in window.text[end:]:
            return False
        keys = list(value)
    except BadRow:
        if re.search(r"\n\{", window.text[window.position :]):
            return False
    if any(field_name(key) in known.primary for key in keys):
        return False
    _check_wrapper((key for key in keys if key != list_key), name, known)
    return window.skip(_WRAPPED_ARRAY)


def _check_wrapper(keys: Iterable[str], name: str, known: KnownColumns) -> None:
    """Refuse a key beside the list of rows that could belong to every prompt, such as `system`."""
    shared = [key for key in keys if key not in _STATUS_KEYS and known.matters(field_name(key))]
    require(
        not shared,
        f"{name} has {listed(shared)} beside its list of rows, which may belong to every prompt. Move that into the "
        "rows, or name the rows' own column with ::prompt=COLUMN to leave it out.",
    )


def _read_row(window: _Window, name: str, in_array: bool) -> Record:
    line = window.line
    try:
        value, end = window.decode()
        if not in_array and not _ROW_END.match(window.text, end):
            raise BadRow(_INVALID)
    except BadRow as reason:
        _skip_row(window, name, in_array, reason)
        return Record(name, line, reason)
    brackets = window.text.count("[", window.position, end) + window.text.count("{", window.position, end)
    window.move_to(end)
    if brackets > records.MAX_NESTING and records.is_too_deep(value):
        value = BadRow(TOO_DEEP)
    return Record(name, line, {"prompt": value} if in_array and isinstance(value, str) else value)


def _skip_row(window: _Window, name: str, in_array: bool, reason: BadRow) -> None:
    """Skip a broken row that has a line of its own. For any other, refuse the file: its end would be a guess."""
    line, column = window.line, window.column
    has_own_line = window.starts_line or not in_array
    if has_own_line:
        start = window.skip_line(name).strip()
        indent, first = following.groups() if (following := window.match(_NEXT_LINE)) else ("", "")
        is_member = first in ('"', "{", "[") and (len(indent) > column or (start, first) == ("{", '"'))
        has_own_line = not (start.startswith(("{", "[")) and is_member)
    require(
        has_own_line,
        f"Cannot read {name} beyond the row at line {line:,}, column {column + 1:,}: {reason}. "
        "Mend it, or save the file with one row on each line.",
    )
