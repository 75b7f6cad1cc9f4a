"""The content of a report, independent of its format. All strings are plain text, which each renderer escapes."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from drafthead.eval.metrics import Interval

Row = Mapping[str, Any]  # an object of a result's JSON, such as one workload's metrics
Rows = list[tuple[str, Row]]  # each with its name
Cell = Callable[[Row], str]  # formats one column of a table
NOT_MEASURED = "-"


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]  # the first cell names the row

    @classmethod
    def of(cls, first: str, rows: Iterable[tuple[str, Row]], cells: Mapping[str, Cell]) -> "Table":
        """`first` is the title of the column of names. Columns in which nothing was measured are left out."""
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

    @classmethod
    def of(cls, axis: str, rows: Rows, key: str, reference: float) -> "Bars":
        """One bar for the metric `key` of each row, with its interval."""
        values, intervals = ([row[each] for _, row in rows] for each in (key, f"{key}_interval"))
        return cls(axis, [name for name, _ in rows], values, intervals, reference)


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
    """It holds the user's text, so it appears only in the HTML page, which is private."""

    title: str
    prompt: str
    spans: Sequence[tuple[str, bool]]  # text, and whether it was drafted and accepted


@dataclass(frozen=True)
class Section:
    title: str
    table: Table | None = None
    notes: Sequence[str] = ()
    plots: Sequence[Bars | Lines] = ()
    commands: Mapping[str, str] = field(default_factory=dict)
    examples: Sequence[ExampleReply] = ()
    in_terminal: bool = False


@dataclass(frozen=True)
class Document:
    title: str
    sections: Sequence[Section]
    records: Sequence[Row]  # for CSV: flat, and with numbers unrounded
    opening: str = ""  # a sentence that comes before all sections


def workload_rows(result: Row) -> Rows:
    """A result's workloads, followed by `overall` if there are several."""
    rows = list(result["workloads"].items())
    return [*rows, ("overall", result["overall"])] if len(rows) > 1 and result["overall"] else rows


def format_value(value: Any, template: str, interval: Interval = None) -> str:
    if value is None:
        return NOT_MEASURED
    bare = template.removesuffix("x")
    return template.format(value) + (f" ({bare.format(interval[0])} to {bare.format(interval[1])})" if interval else "")


def cell(key: str, template: str = "{:.2f}") -> Cell:
    """A column that shows the metric `key`, with its interval if it has one."""
    return lambda row: format_value(row.get(key), template, row.get(f"{key}_interval"))


def csv_fields(row: Row, keys: Iterable[str]) -> dict[str, Any]:
    """The metrics `keys` of a row, with the ends of their intervals as KEY_low and KEY_high."""
    record = {}
    for key in keys:
        record[key] = row.get(key)
        if f"{key}_interval" in row:
            record[f"{key}_low"], record[f"{key}_high"] = row[f"{key}_interval"] or (None, None)
    return record


def printable(text: str, keeping: str = "") -> str:
    """Replace control characters by spaces, since they could move a terminal's cursor or end a table's row."""
    return "".join(character if character.isprintable() or character in keeping else " " for character in text)


def describe_replies(settings: Row) -> str:
    """The temperature and the length limit, or their ranges if logged requests differ in them."""
    logged = settings.get("logged") or {}
    choice = f"temperature {settings['temperature']:g}" if settings["temperature"] else "greedy"
    length = f"up to {settings['max_new_tokens']:,} new tokens"
    if "temperature" in logged:
        choice = "temperatures of {:g} to {:g} as logged".format(*logged["temperature"])
    if "max_new_tokens" in logged:
        length = "limits of {:,} to {:,} new tokens as logged".format(*logged["max_new_tokens"])
    return f"{choice}, {length}"


def describe_tree(settings: Row) -> str:
    shape = f"a chain of {settings['nodes']}" if settings["chain"] else f"trees of up to {settings['nodes']} nodes"
    return shape + (" with the rejection rule" if settings["sampled"] else "")


def tree_flags(tree: Row) -> str:
    """The flags of `generate` and `serve` that give this fixed tree."""
    if tree["chain"]:
        return f"{'--rule rejection ' if tree.get('sampled') else ''}--chain {tree['depth']}"
    return f"--nodes {tree['nodes']} --depth {tree['depth']}"


def skipped_notes(report: Row) -> list[str]:
    return [
        f"Rows of {name} that could not be used, and were skipped: {row['skipped_rows']:,}."
        for name, row in report["workloads"].items()
        if row.get("skipped_rows")
    ]


def describe_environment(where: Row) -> str:
    return f"{where['backend']} backend, {where['dtype']}, on {where['hardware']}"


def settings_section(result: Row) -> Section:
    rows = [[key, value] for part in ("settings", "environment") for key, value in _leaves(result[part], "")]
    return Section("Settings, versions and hashes", Table(["Key", "Value"], rows))


def _leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Flatten nested mappings into dotted keys and their values, leaving out those that are not set."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(inner, f"{key}.{name}" if key else name)
    elif value not in (None, []):
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
