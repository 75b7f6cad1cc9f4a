"""One sheet of an Excel workbook, through openpyxl, which is slow to import and so imported late."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

from drafthead.data.sources import records
from drafthead.data.sources.header import HEADER_WITHIN, Line, TableRow, find_header, no_header, records_below
from drafthead.data.sources.records import TOO_LARGE, BadRow, KnownColumns, Notice, Record, listed
from drafthead.runtime.errors import InputError, first_line, require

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
            rows = _rows(values[title], formulas[title], header, known)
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


def _rows(values: Any, formulas: Any, header: Line, known: KnownColumns) -> Iterator[TableRow]:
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
