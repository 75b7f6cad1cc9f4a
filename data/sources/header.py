"""Which line of a table or a sheet is its header, and the records below it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from drafthead.chat.messages import field_name
from drafthead.data.sources.records import BadRow, KnownColumns, Notice, Record, listed
from drafthead.runtime.errors import InputError, nearest, require

HEADER_WITHIN = 30  # lines
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")

TableRow = tuple[int, list[str] | BadRow]


class Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        """As a header, in which a column with no name is called by its position."""
        return [field_name(cell) or f"column_{at}" for at, cell in enumerate(self.cells, start=1)]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        return max((at for at, cell in enumerate(self.cells, start=1) if cell.strip()), default=0)


def find_header(top: Sequence[Line], known: KnownColumns) -> Line | None:
    """A line that names a leading column, and cannot be a row of data that happens to hold such a word."""
    found: Line | None = None
    for at, line in enumerate(top):
        if not _has_leading(line, known):
            continue
        if found is None and known.named:
            found = line
        elif _could_be_header(top, at) and (
            found is None or (found.filled == 1 < line.filled and _is_set_off(top, at))
        ):
            found = line  # if there was one already, it was a title such as "Prompt"
    return found


def _has_leading(line: Line, known: KnownColumns) -> bool:
    return any(field_name(cell) in known.leading for cell in line.cells)


def _is_set_off(top: Sequence[Line], at: int) -> bool:
    return at > 0 and not top[at - 1].filled


def _could_be_header(top: Sequence[Line], at: int) -> bool:
    """It holds no number, and nothing above it has the form of the table's own header."""
    line, above = top[at], [each for each in top[:at] if each.filled]
    if any(_NUMBER.fullmatch(cell.strip()) for cell in line.cells):
        return False
    if line.filled == 1 and above:
        rows_follow = any(each.filled for each in top[at + 1 : at + 2])
        return _is_set_off(top, at) and rows_follow and all(each.filled == 1 for each in above)
    return all(_is_caption(each) or (_is_set_off(top, at) and each.width != line.width) for each in above)


def _is_caption(line: Line) -> bool:
    """A title, or a label and its value, such as "Exported,2024-01-05"."""
    label, *values = (cell.strip() for cell in line.cells if cell.strip())
    if len(values) != 1 or _NUMBER.fullmatch(label):
        return not values
    return label.endswith(":") or bool(_NUMBER.fullmatch(values[0]))


def no_header(top: Sequence[Line], name: str, known: KnownColumns) -> InputError:
    widths = Counter(line.width for line in top if line.filled)
    first = next(line for line in top if line.width >= max(widths, key=widths.__getitem__))
    cells = [cell.strip() for cell in first.cells if cell.strip()]
    columns = f"Line {first.number} has {listed(cells)}."
    if known.named:
        guess = nearest(known.named[0], cells)
        advice = f"Did you mean {guess}?" if guess else "Name one of those."
        return InputError(f"{name} has no column {known.named[0]}. {columns} {advice}")
    return InputError(
        f"Cannot tell which column of {name} holds the prompts. {columns} Name the column, as in "
        f"{name}::prompt=COLUMN. A file with a prompt on each line and no header is read with ::format=lines."
    )


def records_below(
    header: Line, top: Sequence[Line], rows: Iterable[TableRow | Notice], name: str, known: KnownColumns
) -> Iterator[Record | Notice]:
    names = header.names
    twice = sorted(column for column, count in Counter(names).items() if count > 1 and known.matters(column))
    require(not twice, f"The header of {name} (line {header.number}) has {', '.join(twice)} twice. Rename one.")
    if any(line.filled and line.cells[0] != "sep=" for line in top if line.number < header.number):
        yield Notice(f"The header of {name} is on line {header.number}. The lines above it are left out.")
    for row in rows:
        if isinstance(row, Notice):
            yield row
            continue
        number, cells = row
        if isinstance(cells, BadRow):
            yield Record(name, number, cells)
        elif any(cell.strip() for cell in cells[len(names) :]):
            yield Record(name, number, BadRow("it has more cells than the header; quote those that hold a separator"))
        elif any(cell.strip() for cell in cells) and not _repeats_header(cells, header):
            # Spaces around a cell are padding, but a text of several lines may be indented on purpose.
            texts = (cell if "\n" in cell else cell.strip(" ") for cell in cells)
            yield Record(name, number, dict(zip(names, texts, strict=False)))


def _repeats_header(cells: list[str], header: Line) -> bool:
    """Files that were joined have their headers inside."""
    return len(cells) == len(header.cells) > 1 and all(
        field_name(cell[:200]) == field_name(name) for cell, name in zip(cells, header.cells, strict=True)
    )
