"""A report as JSON, as Markdown and as a table for the terminal."""

import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from drafthead.runtime.errors import InputError
from drafthead.runtime.files import read_json, write_json, write_text
from drafthead.runtime.progress import say

REPORT_FORMAT = 1
REPORT_FILE = "report.json"

Report = dict[str, Any]

_COLUMNS = {
    "Prompts": ("prompts", "{:,}"),
    "Acceptance length": ("acceptance_length", "{:.2f}"),
    "Acceptance rate": ("acceptance_rate", "{:.1%}"),
    "Tokens/s": ("tokens_per_second", "{:,.1f}"),
    "Speedup": ("speedup", "{:.2f}x"),
}


def read_report(folder: Path) -> Report | None:
    with suppress(InputError):
        report = read_json(folder / REPORT_FILE, "report")
        return report if report.get("format") == REPORT_FORMAT else None
    return None


def write_report(report: Report, folder: Path) -> None:
    """An earlier report in the folder is kept under a number."""
    path = folder / REPORT_FILE
    if path.exists():
        kept = next(old for number in count(1) if not (old := folder / f"report.{number}.json").exists())
        path.rename(kept)
        if path.with_suffix(".md").exists():
            path.with_suffix(".md").rename(kept.with_suffix(".md"))
        say(f"The earlier report is now {kept}.")
    write_text(path.with_suffix(".md"), markdown(report))
    write_json(path, report)


def show_report(report: Report) -> None:
    table = Table("Workload", box=box.SIMPLE_HEAD)
    for title in _COLUMNS:
        table.add_column(title, justify="right")
    for name, cells in _rows(report):
        table.add_row(Text(name), *cells)
    say(table)
    for note in _notes(report):
        say(note)


def markdown(report: Report) -> str:
    overall = report["overall"]["acceptance_by_position"] or []
    lines = [
        f"# Acceptance on {escape_markdown(report['settings']['target']['name'])}",
        "",
        f"| Workload | {' | '.join(_COLUMNS)} |",
        "|---|" + "--:|" * len(_COLUMNS),
        *(f"| {escape_markdown(name)} | {' | '.join(cells)} |" for name, cells in _rows(report)),
        "",
        *(f"- {note}" for note in _notes(report)),
    ]
    if overall:
        lines += ["", "| Draft position | Rounds that accept it |", "|--:|--:|"]
        lines += [f"| {position} | {share:.1%} |" for position, share in enumerate(overall, start=1)]
    return "\n".join(lines) + "\n"


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&!#~$@:])", r"\\\1", _printable(text))


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _rows(report: Report) -> list[tuple[str, list[str]]]:
    return [
        (_printable(name), ["-" if row[key] is None else form.format(row[key]) for key, form in _COLUMNS.values()])
        for name, row in [*report["workloads"].items(), ("overall", report["overall"])]
    ]


def _notes(report: Report) -> list[str]:
    settings, where, overall = report["settings"], report["environment"], report["overall"]
    shape = f"a chain of {settings['nodes']}" if settings["chain"] else f"trees of up to {settings['nodes']} nodes"
    choice = f"temperature {settings['temperature']:g}" if settings["temperature"] else "greedy"
    choice += " with the rejection rule" if settings["sampled"] else ""
    notes = [
        f"Drafter {settings['drafter']['type']}, {shape}, {choice}, up to {settings['max_new_tokens']} new tokens, "
        f"batch {settings['batch_size']}; {where['backend']} backend, {where['dtype']}, on {where['hardware']}.",
        "Acceptance length is tokens per target pass; plain decoding scores 1. Speedup is over plain decoding.",
    ]
    if report["prompts_from"] != "files":
        notes.append(f"Measured on {report['prompts_from']}. To measure on your own traffic, set eval.data.")
    if overall["differing_replies"]:
        notes.append(
            f"{overall['differing_replies']:,} of {overall['replies']:,} replies differ from plain decoding. "
            + _WHY_THEY_DIFFER[where["dtype"] == "float32"]
        )
    return notes


_WHY_THEY_DIFFER = {
    False: "In 16 bits, rounding depends on how many tokens share a pass and flips near-ties; float32 is exact.",
    True: "In float32 that takes two logits within about 1e-4 of each other, so it should be very rare.",
}
