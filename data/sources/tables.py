"""CSV and TSV. Every cell stays text, and a quote that is never closed costs one line."""

import csv
import datetime
import re
import warnings
import zipfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from drafthead.chat.messages import field_name
from drafthead.data.sources import records
from drafthead.data.sources.records import TOO_LARGE, BadRow, KnownColumns, Notice, Record, listed, numbered_lines
from drafthead.runtime.errors import InputError, first_line, nearest, require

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


_MAX_UNPACKED_BYTES = 200_000_000  # openpyxl holds all of a workbook's strings in memory
_MAX_COMPRESSION, _SMALL_BYTES = 100, 2_000_000  # real sheets shrink about tenfold, and a zip bomb a thousandfold
_MAX_SHEET_ROWS = 1 << 20  # Excel's own limit


def workbook_records(path: Path, sheet: str | None, known: KnownColumns) -> Iterator[Record | Notice]:
    try:
        with ExitStack() as stack:
            _check_size(path)
            # openpyxl gives either the formulas or their saved values, and it takes both to see that one is missing.
            values, formulas = (_load(path, stack, data_only) for data_only in (True, False))
            tops = {each.title: _top(each) for each in values.worksheets if sheet or each.sheet_state == "visible"}
            title = _choose_sheet({title: top for title, top in tops.items() if top or sheet}, sheet, str(path), known)
            if title is None or not tops[title]:
                return
            others = [other for other in values.sheetnames if other != title and tops.get(other) != []]
            if others and not sheet:
                yield Notice(f"Only the sheet {title} of {path} is read. Passed over: {listed(others)}.")
            header = find_header(tops[title], known)
            if header is None:
                raise no_header(tops[title], str(path), known)
            rows = _sheet_rows(values[title], formulas[title], header, known)
            yield from records_below(header, tops[title], rows, str(path), known)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on the errors of its zip and XML parsers
        raise InputError(
            f"Cannot read the workbook {path} ({first_line(error)}). Save it as CSV, or as .xlsx with no password."
        ) from error


def _check_size(path: Path) -> None:
    """`zipfile` never gives more of a member than its declared size."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    limit = min(_MAX_UNPACKED_BYTES, max(_SMALL_BYTES, _MAX_COMPRESSION * path.stat().st_size))
    require(size <= limit, f"{path} unpacks to {size:,} bytes, past its limit of {limit:,}. Save its sheet as CSV.")


def _load(path: Path, stack: ExitStack, data_only: bool) -> Any:
    import openpyxl

    file = stack.enter_context(path.open("rb"))  # given a path, openpyxl would go by its suffix
    with warnings.catch_warnings(action="ignore"):  # they are about styles
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
    return stack.enter_context(closing(workbook))


def _cell_rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs declare too few, and the rest would be cut off
    rows = sheet.iter_rows()
    for _ in range(_MAX_SHEET_ROWS + 1):
        with warnings.catch_warnings(action="ignore"):
            row = next(rows, None)
        if row is None:
            return
        yield row
    raise ValueError(f"a sheet has more than {_MAX_SHEET_ROWS:,} rows")


def _top(sheet: Any) -> list[Line]:
    """Empty if there is nothing in those rows."""
    rows = enumerate(islice(_cell_rows(sheet), HEADER_WITHIN), start=1)
    top = [Line(number, [_text(cell.value) for cell in row]) for number, row in rows]
    return top if any(line.filled for line in top) else []


def _choose_sheet(tops: dict[str, list[Line]], wanted: str | None, name: str, known: KnownColumns) -> str | None:
    if wanted:
        found = [title for title in tops if title.strip().casefold() == wanted.casefold()]
        require(found, f"{name} has no sheet {wanted}. Its sheets are {listed(list(tops))}.")
        return found[0]
    tables = [title for title, top in tops.items() if find_header(top, known)] or list(tops)
    if len(tables) > 1:
        raise InputError(f"{name} has the sheets {listed(tables)}. Choose one, as in {name}::sheet={tables[0]}.")
    return tables[0] if tables else None


def _sheet_rows(values: Any, formulas: Any, header: Line, known: KnownColumns) -> Iterator[TableRow]:
    needed = [(at, name) for at, name in enumerate(header.names) if known.matters(name)]
    rows = enumerate(zip(_cell_rows(values), _cell_rows(formulas), strict=True), start=1)
    for number, (row, typed) in islice(rows, header.number, None):
        cells = [_text(cell.value) for cell in row]
        if failed := [name for at, name in needed if at < len(row) and _lacks_value(row[at], typed[at])]:
            yield number, BadRow(f'its "{failed[0]}" is an error, or a formula that Excel has not yet calculated')
        elif any(cell.strip() for cell in cells[len(header.cells) :]):
            yield number, BadRow("it has a cell in a column with no header; give that column a name")
        else:
            yield number, BadRow(TOO_LARGE) if sum(map(len, cells)) > records.MAX_ROW_CHARACTERS else cells


def _lacks_value(cell: Any, typed: Any) -> bool:
    """A formula whose result is the empty text has no value either, but it has a type."""
    return bool(cell.data_type == "e" or (typed.data_type == "f" and cell.value is None and cell.data_type == "n"))


def _text(value: Any) -> str:
    if isinstance(value, str):
        from openpyxl.utils.escape import unescape

        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)
