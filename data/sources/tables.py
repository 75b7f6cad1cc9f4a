"""CSV and TSV. Every cell stays text, and a quote that is never closed costs one line."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import IO, NamedTuple

from drafthead.data.sources import records
from drafthead.data.sources.records import CODE_FENCE, TOO_LARGE, BadRow, Record, numbered_lines
from drafthead.model.messages import field_name
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.progress import warn

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is text
_HEADER_WITHIN = 30  # lines


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


class _Lines:
    """Feeds `csv` and remembers what the current row took, so that a broken row can give lines back."""

    def __init__(self, lines: Iterator[tuple[int, str]]) -> None:
        self._lines = lines
        self.waiting: deque[tuple[int, str]] = deque()
        self.taken: list[tuple[int, str]] = []
        self.size = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.taken.append(self.waiting.popleft() if self.waiting else next(self._lines))
        line = self.taken[-1][1]
        self.size += len(line)
        if self.size > records.MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        return line


def table_records(file: IO[str], name: str, known: Collection[str]) -> Iterator[Record]:
    """The header is the first line that names one of the `known` columns."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_ROW_CHARACTERS))
    numbered = numbered_lines(file, name)
    top = list(islice(numbered, _HEADER_WITHIN))
    if not any(line.strip() for _, line in top):
        return
    header = _find_header(top, name, known)
    lines = _Lines(numbered)
    lines.waiting.extend(top[header.line :])
    for number, cells in _rows(lines, header.separator):
        if isinstance(cells, BadRow):
            yield Record(name, number, cells)
        elif any(cell.strip() for cell in cells[len(header.names) :]):
            yield Record(name, number, BadRow("it has more cells than the header; quote those that hold a separator"))
        elif any(cell.strip() for cell in cells) and not _is_furniture(cells, header):
            # Spaces around a cell are padding, but a text of several lines may be indented on purpose.
            texts = (cell if "\n" in cell else cell.strip(" ") for cell in cells)
            yield Record(name, number, dict(zip(header.names, texts, strict=False)))


def _is_furniture(cells: list[str], header: _Header) -> bool:
    """The header again, as in files that were joined, or the end of a code fence."""
    if len(cells) == 1 and CODE_FENCE.fullmatch(cells[0]):
        return True
    return len(cells) > 1 and [field_name(cell) for cell in cells] == header.names


def _rows(lines: _Lines, separator: str) -> Iterator[tuple[int, list[str] | BadRow]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        lines.taken, lines.size = [], 0
        cells: list[str] | BadRow
        try:
            cells = next(reader)
        except StopIteration:
            return
        except (csv.Error, BadRow) as error:
            (_, first), *rest = lines.taken
            lines.waiting.extendleft(reversed(rest))
            if isinstance(error, BadRow):
                cells = error
            elif separator in ("\t", _NO_SEPARATOR) and first.count('"') % 2 == 0:  # often written with no quoting
                cells = first.removesuffix("\n").split(separator)
            else:
                cells = BadRow("it has a quote that is not closed, or not doubled")
        yield lines.taken[0][0], cells


def _find_header(top: list[tuple[int, str]], name: str, known: Collection[str]) -> _Header:
    found: _Header | None = None
    for number, line in top:
        header = max(_readings(number, line), key=lambda each: (_count(each.names, known), len(each.names)))
        if not _count(header.names, known):
            continue
        # A title or a note may hold such a word too. The table below it is wider, and set off by an empty line.
        if found is None or (
            len(header.names) > len(found.names) and not top[number - 2][1].strip(f"{_SEPARATORS} \n")
        ):
            found = header
    if found is None:
        first = next(line for _, line in top if line.strip()).strip()[:200]
        raise InputError(
            f"No column of {name} is known to hold prompts; its first line is {first!r}. Name the column, as in "
            f"{name}::prompt=COLUMN, or read each line as a prompt with {name}::format=lines."
        )
    twice = sorted({column for column in found.names if column in known and found.names.count(column) > 1})
    require(not twice, f"The header of {name} (line {found.line}) has {', '.join(twice)} twice. Rename one.")
    if any(re.search(r"\w", line) and not re.match(r"sep=|```", line) for _, line in top[: found.line - 1]):
        warn(f"The header of {name} is on line {found.line}. The lines above it are left out.")
    return found


def _readings(number: int, line: str) -> Iterator[_Header]:
    for separator in _SEPARATORS:
        cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
        yield _Header(number, separator if len(cells) > 1 else _NO_SEPARATOR, [field_name(cell) for cell in cells])


def _count(names: Iterable[str], known: Collection[str]) -> int:
    return sum(name in known for name in names)
