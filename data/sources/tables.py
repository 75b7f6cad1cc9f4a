"""Read CSV, TSV and Excel sheets: find the header among the first lines, then yield each later row as text cells."""

import csv
import datetime
import re
import warnings
import zipfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from drafthead.chat.messages import field_name
from drafthead.data.sources import records
from drafthead.data.sources.records import TOO_LARGE, BadRow, KnownColumns, Notify, Record, listed, numbered_lines
from drafthead.runtime.errors import InputError, first_line, nearest, require

_HEADER_LINES = 30  # the number of lines that are searched for the header
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")
_USUAL_COLUMN = re.compile(r"(?:\w+_)?id|#|no\.?|name|title|topic|category|workload|type|label|source|date|notes?")

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is text
_MAX_REREAD = 8  # times the text so far; it keeps the time linear if every line opens a quote

_MAX_UNPACKED_BYTES = 200_000_000  # openpyxl holds all of a workbook's strings in memory
_MAX_COMPRESSION, _SMALL_BYTES = 100, 2_000_000  # real sheets shrink about tenfold, and a zip bomb a thousandfold
_MAX_SHEET_ROWS = 1 << 20  # Excel's own limit

TableRow = tuple[int, list[str] | BadRow]  # the line number, and the cells or the reason that there are none


class Line(NamedTuple):
    """One of the first lines of a table, any of which may be its header."""

    number: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        """The column names if this line is the header. A column with no name is named by its position."""
        return [field_name(cell) or f"column_{index}" for index, cell in enumerate(self.cells, start=1)]

    @property
    def filled_cells(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        return max((index for index, cell in enumerate(self.cells, start=1) if cell.strip()), default=0)


def _find_header(top: Sequence[Line], known: KnownColumns) -> Line | None:
    """The first line of `top` that names a primary column, and cannot be a row of data that holds such a word."""
    found: Line | None = None
    for index, line in enumerate(top):
        if not any(field_name(cell) in known.primary for cell in line.cells):
            continue
        if found is None and known.named:
            found = line
        elif _could_be_header(top, index, known) and (
            found is None or (found.filled_cells == 1 < line.filled_cells and _follows_blank_line(top, index))
        ):
            found = line  # an earlier match was only a title, such as "Prompt"
    return found


def _follows_blank_line(top: Sequence[Line], index: int) -> bool:
    return index > 0 and not top[index - 1].filled_cells


def _could_be_header(top: Sequence[Line], index: int, known: KnownColumns) -> bool:
    """Whether the line is no row of data, in which a word such as "Problem" is a value, and has no header above it."""
    line, above = top[index], [each for each in top[:index] if each.filled_cells]
    names, is_set_apart = line.names, _follows_blank_line(top, index)
    familiar = {name for name in names if known.matters(name) or _USUAL_COLUMN.fullmatch(name)}
    is_evident = len(familiar) > 1 or bool(familiar & {"prompt", "messages"})
    below = (each.names for each in top[index + 1 :] if each.names != names)
    recurs = any(
        name == value and name in known.primary for row in below for name, value in zip(names, row, strict=False)
    )
    is_terse = not any(" " in cell.strip() for cell in line.cells)
    has_number = any(_NUMBER.fullmatch(cell.strip()) for cell in line.cells)  # years can head columns, after a name
    if has_number and (recurs or not (is_evident or (is_terse and not above and names[0] in {*familiar, "column_1"}))):
        return False
    if line.filled_cells == 1 and above:
        rows_follow = any(each.filled_cells for each in top[index + 1 : index + 2])
        return is_set_apart and rows_follow and all(each.filled_cells == 1 for each in above)

    def is_title(caption: Line) -> bool:
        """A caption that fills half of the columns may as well be a header in which some have no name."""
        is_short = 2 * caption.filled_cells < line.filled_cells or (is_terse and len(caption.cells) < line.width)
        return (is_set_apart and caption.width != line.width) or (_is_caption(caption) and (is_evident or is_short))

    return (is_evident or not recurs) and all(map(is_title, above))


def _is_caption(line: Line) -> bool:
    """Whether the line is a title, or a label and its value such as "Exported,2024-01-05"."""
    label, *values = (cell.strip() for cell in line.cells if cell.strip())
    if len(values) != 1 or _NUMBER.fullmatch(label):
        return not values
    return label.endswith(":") or bool(_NUMBER.fullmatch(values[0]))


def _require_header(top: Sequence[Line], name: str, known: KnownColumns) -> Line:
    if header := _find_header(top, known):
        return header
    widths = Counter(line.width for line in top if line.filled_cells)
    first = next(line for line in top if line.width >= max(widths, key=widths.__getitem__))
    shown = {line.number: [cell.strip() for cell in line.cells if cell.strip()] for line in top[: first.number]}
    columns = " ".join(f"Line {number} has {listed(cells)}." for number, cells in shown.items() if cells)
    if known.named:
        guess = nearest(known.named[0], [cell for cells in shown.values() for cell in cells])
        advice = f"Did you mean {guess}?" if guess else "Name one of those."
        raise InputError(f"{name} has no column {known.named[0]}. {columns} {advice}")
    raise InputError(
        f"Cannot tell which column of {name} holds the prompts. {columns} Name the column, as in "
        f"{name}::prompt=COLUMN. A file with a prompt on each line and no header is read with ::format=lines."
    )


def _records_below(
    header: Line, top: Sequence[Line], rows: Iterable[TableRow], name: str, known: KnownColumns, notify: Notify
) -> Iterator[Record]:
    names = header.names
    twice = sorted(column for column, count in Counter(names).items() if count > 1 and known.matters(column))
    require(not twice, f"The header of {name} (line {header.number}) has {', '.join(twice)} twice. Rename one.")
    if any(line.filled_cells and line.cells[0] != "sep=" for line in top if line.number < header.number):
        notify(f"The header of {name} is on line {header.number}. The lines above it are left out.")
    for number, cells in rows:
        if isinstance(cells, BadRow):
            yield Record(name, number, cells)
        elif any(cell.strip() for cell in cells[len(names) :]):
            yield Record(name, number, BadRow("it has more cells than the header; quote those that hold a separator"))
        elif any(cell.strip() for cell in cells) and not _repeats_header(cells, header):
            # Spaces around a cell are padding, but a text of several lines may be indented on purpose.
            texts = (cell if "\n" in cell else cell.strip(" ") for cell in cells)
            yield Record(name, number, dict(zip(names, texts, strict=False)))


def _repeats_header(cells: list[str], header: Line) -> bool:
    """Concatenated files repeat their header in the middle."""
    return len(cells) == len(header.cells) > 1 and all(
        field_name(cell[:200]) == field_name(name) for cell, name in zip(cells, header.cells, strict=True)
    )


class _LineFeed(Iterator[str]):
    """Feeds lines to `csv.reader` and remembers those of the current row, so that a broken row can return them."""

    def __init__(self, lines: Iterator[tuple[int, str]], queued: list[tuple[int, str]], name: str) -> None:
        self._lines, self._queued, self._name = lines, deque(queued), name
        self.taken: list[tuple[int, str]] = []
        self._row_size = self._consumed = self._reread = 0  # in characters

    def __next__(self) -> str:
        self.taken.append(self._queued.popleft() if self._queued else next(self._lines))
        line = self.taken[-1][1]
        self._row_size += len(line)
        if self._row_size > records.MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        return line

    def start_row(self) -> None:
        self._consumed += self._row_size
        self.taken, self._row_size = [], 0

    def keep_first_only(self) -> str:
        """Return the first line of a broken row, and queue its other lines to be read again as new rows."""
        (number, first), *rest = self.taken
        self._queued.extendleft(reversed(rest))
        self._reread += self._row_size - len(first)
        self._row_size = len(first)
        require(
            self._reread <= _MAX_REREAD * self._consumed + 2 * records.MAX_ROW_CHARACTERS,
            f"Many lines of {self._name} open a quote that is never closed, such as line {number:,}. "
            f"If its quotes are text, use {self._name}::quoting=false.",
        )
        return first


def csv_records(
    file: IO[str], name: str, known: KnownColumns, notify: Notify, quoting: bool | None = None
) -> Iterator[Record]:
    """Read a table whose separator is a comma, a tab, a semicolon or a bar. Every cell stays text."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_ROW_CHARACTERS))
    numbered = numbered_lines(file, name)
    texts = list(islice(numbered, _HEADER_LINES))
    separators = [_guess_separator(text, known) for _, text in texts]
    top = [Line(number, _split_line(text, each)) for (number, text), each in zip(texts, separators, strict=True)]
    if not any(line.filled_cells for line in top):
        return
    header = _require_header(top, name, known)
    lines, separator = _LineFeed(numbered, texts[header.number :], name), separators[header.number - 1]
    rows = _csv_rows(lines, separator, texts[header.number - 1][1], name, notify, quoting)
    yield from _records_below(header, top, rows, name, known, notify)


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])


def _guess_separator(line: str, known: KnownColumns) -> str:
    """The separator that this line has if it is the header: the one that gives most known names, then most cells."""

    def score(separator: str) -> tuple[int, int]:
        cells = _split_line(line, separator)
        return sum(field_name(cell) in known.primary for cell in cells), len(cells)

    best = max(_SEPARATORS, key=score)
    return best if len(_split_line(line, best)) > 1 else _NO_SEPARATOR


def _csv_rows(
    lines: _LineFeed, separator: str, header: str, name: str, notify: Notify, quoting: bool | None
) -> Iterator[TableRow]:
    """Parse the lines below the header. A quote that is never closed costs only the line that opens it."""
    check_quotes = quoting is None and not header.startswith('"')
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
            elif separator in ("\t", _NO_SEPARATOR) and first.count('"') % 2 == 0:  # such files often do not quote
                cells = first.removesuffix("\n").split(separator)
            else:
                cells = BadRow("it has a quote that is not closed, or not doubled; ::quoting=false reads it as text")
        else:
            if check_quotes and len(lines.taken) > 1:
                check_quotes = separator != _NO_SEPARATOR  # one column gets a notice, and one notice is enough
                _check_is_one_row(lines.taken, separator, header, name, notify)
        yield lines.taken[0][0], cells


def _check_is_one_row(taken: list[tuple[int, str]], separator: str, header: str, name: str, notify: Notify) -> None:
    """Two stray quotes make one valid cell of all rows between them. Refuse a cell whose lines are all whole rows."""
    lines = [line for _, line in taken if line.strip()]
    numbered = [bool(_NUMBER.fullmatch(line.partition(separator)[0])) for line in lines]  # as rows with an id are
    if len(lines) == 1 or any('""' in line for line in lines) or (numbered[0] and not all(numbered)):
        return

    def separators(line: str) -> int:
        """Count the separators, except tabs that indent code and commas that a space follows, as in prose."""
        in_prose = separator in ",;" and f"{separator} " not in header
        return line.lstrip("\t").count(separator) - (line.count(f"{separator} ") if in_prose else 0)

    span = f"Line {taken[0][0]:,} of {name} opens a quote that closes on line {taken[-1][0]:,}"
    if separator == _NO_SEPARATOR:  # with one column, every cell of several lines looks like that
        notify(f"{span}, so those lines are one row. If the quotes are text, use ::quoting=false.")
    elif set(map(separators, lines)) == {separators(header)}:
        raise InputError(
            f"{span}, but each of those lines is also a whole row. Use {name}::quoting=false if the quotes are text, "
            "or ::quoting=true if they enclose one cell."
        )


def workbook_records(path: Path, known: KnownColumns, notify: Notify, sheet: str | None) -> Iterator[Record]:
    """Read the named sheet, or else the only visible one that has a header."""
    try:
        _check_size(path)
        # openpyxl gives either the formulas or their saved values, and it takes both to see that a value is missing.
        with _open_workbook(path, data_only=True) as values, _open_workbook(path, data_only=False) as formulas:
            tops = {
                each.title: _top_lines(each) for each in values.worksheets if sheet or each.sheet_state == "visible"
            }
            title = _choose_sheet({title: top for title, top in tops.items() if top or sheet}, sheet, str(path), known)
            if title is None or not tops[title]:
                return
            others = [other for other in values.sheetnames if other != title and tops.get(other) != []]
            if others and not sheet:
                notify(f"Only the sheet {title} of {path} is read. Passed over: {listed(others)}.")
            header = _require_header(tops[title], str(path), known)
            rows = _sheet_rows(values[title], formulas[title], header, known)
            yield from _records_below(header, tops[title], rows, str(path), known, notify)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on the errors of its zip and XML parsers
        raise InputError(
            f"Cannot read the workbook {path} ({first_line(error)}). Save it as CSV, or as .xlsx with no password."
        ) from error


def _check_size(path: Path) -> None:
    """Refuse a zip bomb. The declared sizes can be trusted, since `zipfile` never reads past them."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    limit = min(_MAX_UNPACKED_BYTES, max(_SMALL_BYTES, _MAX_COMPRESSION * path.stat().st_size))
    require(size <= limit, f"{path} unpacks to {size:,} bytes, past its limit of {limit:,}. Save its sheet as CSV.")


@contextmanager
def _open_workbook(path: Path, data_only: bool) -> Iterator[Any]:
    import openpyxl  # it is slow to import

    with path.open("rb") as file:  # given a path, openpyxl would refuse an unusual suffix
        with warnings.catch_warnings(action="ignore"):  # its warnings are about styles
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
        with closing(workbook):
            yield workbook


def _cell_rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs declare too few rows, and the rest would be lost
    rows = sheet.iter_rows()
    for _ in range(_MAX_SHEET_ROWS + 1):
        with warnings.catch_warnings(action="ignore"):
            row = next(rows, None)
        if row is None:
            return
        yield row
    raise ValueError(f"a sheet has more than {_MAX_SHEET_ROWS:,} rows")


def _top_lines(sheet: Any) -> list[Line]:
    """The lines that are searched for the header, or none if they are all empty."""
    rows = enumerate(islice(_cell_rows(sheet), _HEADER_LINES), start=1)
    top = [Line(number, [_cell_text(cell.value) for cell in row]) for number, row in rows]
    return top if any(line.filled_cells for line in top) else []


def _choose_sheet(tops: dict[str, list[Line]], wanted: str | None, name: str, known: KnownColumns) -> str | None:
    if wanted:
        found = [title for title in tops if title.strip().casefold() == wanted.casefold()]
        require(found, f"{name} has no sheet {wanted}. Its sheets are {listed(list(tops))}.")
        return found[0]
    tables = [title for title, top in tops.items() if _find_header(top, known)] or list(tops)
    if len(tables) > 1:
        raise InputError(f"{name} has the sheets {listed(tables)}. Choose one, as in {name}::sheet={tables[0]}.")
    return tables[0] if tables else None


def _sheet_rows(values: Any, formulas: Any, header: Line, known: KnownColumns) -> Iterator[TableRow]:
    needed = [(index, name) for index, name in enumerate(header.names) if known.matters(name)]
    rows = enumerate(zip(_cell_rows(values), _cell_rows(formulas), strict=True), start=1)
    for number, (row, formula) in islice(rows, header.number, None):
        cells = [_cell_text(cell.value) for cell in row]
        if failed := [name for index, name in needed if index < len(row) and _lacks_value(row[index], formula[index])]:
            yield number, BadRow(f'its "{failed[0]}" is an error, or a formula that Excel has not yet calculated')
        elif any(cell.strip() for cell in cells[len(header.cells) :]):
            yield number, BadRow("it has a cell in a column with no header; give that column a name")
        else:
            yield number, BadRow(TOO_LARGE) if sum(map(len, cells)) > records.MAX_ROW_CHARACTERS else cells


def _lacks_value(cell: Any, formula: Any) -> bool:
    """Whether a cell is an error or an uncalculated formula. One whose result is empty text has the type of text."""
    return bool(cell.data_type == "e" or (formula.data_type == "f" and cell.value is None and cell.data_type == "n"))


def _cell_text(value: Any) -> str:
    """A cell's value as text, without its number format."""
    if isinstance(value, str):
        from openpyxl.utils.escape import unescape

        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)
