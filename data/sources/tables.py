"""CSV and TSV. Every cell stays text, and a quote that is never closed costs one line."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import IO

from drafthead.chat.messages import field_name
from drafthead.data.sources import records
from drafthead.data.sources.header import HEADER_WITHIN, Line, TableRow, find_header, no_header, records_below
from drafthead.data.sources.records import TOO_LARGE, BadRow, KnownColumns, Notice, Record, numbered_lines
from drafthead.runtime.errors import InputError, require

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is text
_MOST_REREADINGS = 8  # of the text so far, which keeps the time linear where every line opens a quote


class _Lines:
    """Feeds `csv` and remembers what the current row took, so that a broken row can give lines back."""

    def __init__(self, lines: Iterator[tuple[int, str]], waiting: list[tuple[int, str]], name: str) -> None:
        self._lines, self._waiting, self._name = lines, deque(waiting), name
        self.taken: list[tuple[int, str]] = []
        self._size = self._passed = self._given_back = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.taken.append(self._waiting.popleft() if self._waiting else next(self._lines))
        line = self.taken[-1][1]
        self._size += len(line)
        if self._size > records.MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        return line

    def start_row(self) -> None:
        self._passed += self._size
        self.taken, self._size = [], 0

    def keep_first_only(self) -> str:
        (number, first), *rest = self.taken
        self._waiting.extendleft(reversed(rest))
        self._given_back += self._size - len(first)
        self._size = len(first)
        require(
            self._given_back <= _MOST_REREADINGS * self._passed + 2 * records.MAX_ROW_CHARACTERS,
            f"Many lines of {self._name} open a quote that is never closed, such as line {number:,}. "
            f"If its quotes are text, use {self._name}::quoting=false.",
        )
        return first


def table_records(
    file: IO[str], name: str, known: KnownColumns, quoting: bool | None = None
) -> Iterator[Record | Notice]:
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_ROW_CHARACTERS))
    numbered = numbered_lines(file, name)
    texts = list(islice(numbered, HEADER_WITHIN))
    separators = [_separator(text, known) for _, text in texts]
    top = [Line(number, _cells(text, each)) for (number, text), each in zip(texts, separators, strict=True)]
    if not any(line.filled for line in top):
        return
    header = find_header(top, known)
    if header is None:
        raise no_header(top, name, known)
    lines, separator = _Lines(numbered, texts[header.number :], name), separators[header.number - 1]
    rows = _rows(lines, separator, texts[header.number - 1][1], name, quoting)
    yield from records_below(header, top, rows, name, known)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])


def _separator(line: str, known: KnownColumns) -> str:
    """The one that this line has if it is the header."""

    def merit(separator: str) -> tuple[int, int]:
        cells = _cells(line, separator)
        return sum(field_name(cell) in known.leading for cell in cells), len(cells)

    best = max(_SEPARATORS, key=merit)
    return best if len(_cells(line, best)) > 1 else _NO_SEPARATOR


def _rows(lines: _Lines, separator: str, header: str, name: str, quoting: bool | None) -> Iterator[TableRow | Notice]:
    # A program that quotes the cells that need it leaves no stray quotes, so one such cell ends the doubt.
    in_doubt = quoting is None and not header.startswith('"')
    reader = csv.reader(
        lines, delimiter=separator, skipinitialspace=True, strict=True, quotechar=None if quoting is False else '"'
    )
    while True:
        lines.start_row()
        cells: list[str] | BadRow
        try:
            cells = next(reader)
        except StopIteration:
            return
        except (csv.Error, BadRow) as error:
            first = lines.keep_first_only()
            if isinstance(error, BadRow):
                cells = error
            elif separator in ("\t", _NO_SEPARATOR) and first.count('"') % 2 == 0:  # often written with no quoting
                cells = first.removesuffix("\n").split(separator)
            else:
                cells = BadRow("it has a quote that is not closed, or not doubled; ::quoting=false reads it as text")
        else:
            if in_doubt and any(separator in cell or "\n" in cell for cell in cells):
                in_doubt = False
                yield from _check_is_one_row(lines.taken, separator, header, name)
        yield lines.taken[0][0], cells


def _check_is_one_row(taken: list[tuple[int, str]], separator: str, header: str, name: str) -> Iterator[Notice]:
    """Two stray quotes make one valid cell of all the rows between them. Each of its lines is then a whole row."""
    lines = [line for _, line in taken if line.strip()]
    if len(lines) == 1 or any('""' in line for line in lines):
        return

    def separators(line: str) -> int:
        """Without those that indent code, or that are followed by a space as in prose."""
        in_prose = separator in ",;" and f"{separator} " not in header
        return line.lstrip("\t").count(separator) - (line.count(f"{separator} ") if in_prose else 0)

    span = f"Line {taken[0][0]:,} of {name} opens a quote that closes on line {taken[-1][0]:,}"
    if separator == _NO_SEPARATOR:  # with one column, every cell of several lines looks like that
        yield Notice(f"{span}, so those lines are one row. If the quotes are text, use ::quoting=false.")
    elif set(map(separators, lines)) == {separators(header)}:
        raise InputError(
            f"{span}, but each of those lines is also a whole row. Use {name}::quoting=false if the quotes are text, "
            "or ::quoting=true if they enclose one cell."
        )
