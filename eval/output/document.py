"""What a report says, apart from how it is shown. All strings are plain text: each renderer escapes them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from drafthead.eval.intervals import Interval

Row = Mapping[str, Any]
Cell = Callable[[Row], str]
NOT_MEASURED = "-"


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]  # the first cell names the row

    @classmethod
    def of(cls, first: str, rows: Iterable[tuple[str, Row]], cells: Mapping[str, Cell]) -> "Table":
        """Columns in which nothing was measured are left out."""
        named = [(name, {title: cell(row) for title, cell in cells.items()}) for name, row in rows]
        titles = [title for title in cells if any(row[title] != NOT_MEASURED for _, row in named)]
        return cls([first, *titles], [[name, *(row[title] for title in titles)] for name, row in named])


@dataclass(frozen=True)
class Bars:
    axis: str
    labels: Sequence[str]
    values: Sequence[float | None]
    intervals: Sequence[Interval] = ()
    reference: float | None = None  # marked by a line


@dataclass(frozen=True)
class Lines:
    x_axis: str
    y_axis: str
    x: Sequence[str]
    series: Sequence[tuple[str, Sequence[float | None]]]
    percent: bool = False
    reference: float | None = None


@dataclass(frozen=True)
class ExampleReply:
    """Holds the user's text, so it goes into the page alone."""

    title: str
    prompt: str
    pieces: Sequence[tuple[str, bool]]  # text, and whether it was drafted and accepted


@dataclass(frozen=True)
class Section:
    title: str
    table: Table | None = None
    notes: Sequence[str] = ()
    plots: Sequence[Bars | Lines] = ()
    commands: Mapping[str, str] = field(default_factory=dict)
    samples: Sequence[ExampleReply] = ()
    in_terminal: bool = False


@dataclass(frozen=True)
class Document:
    title: str
    sections: Sequence[Section]
    records: Sequence[Row]  # for CSV: flat, and with numbers unrounded


def shown(value: Any, form: str, interval: Interval = None) -> str:
    if value is None:
        return NOT_MEASURED
    bare = form.removesuffix("x")
    return form.format(value) + (f" ({bare.format(interval[0])} to {bare.format(interval[1])})" if interval else "")


def cell(key: str, form: str = "{:.2f}") -> Cell:
    """A figure, with its interval if it has one."""
    return lambda row: shown(row.get(key), form, row.get(f"{key}_interval"))


def flat(row: Row, keys: Iterable[str]) -> dict[str, Any]:
    """Some figures of a row, with the ends of their intervals as figures of their own."""
    record = {}
    for key in keys:
        record[key] = row[key]
        if f"{key}_interval" in row:
            record[f"{key}_low"], record[f"{key}_high"] = row[f"{key}_interval"] or (None, None)
    return record


def printable(text: str, keeping: str = "") -> str:
    """Control characters could move a terminal's cursor or end a table's row."""
    return "".join(character if character.isprintable() or character in keeping else " " for character in text)
