"""A report on disk. Fields are only ever added to a format, and those that an older report lacks read as None."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from drafthead.eval.metrics import figures
from drafthead.eval.output.acceptance import acceptance_document
from drafthead.eval.output.document import Document, ExampleReply
from drafthead.eval.output.endpoints import endpoints_document
from drafthead.eval.output.files import write_result
from drafthead.eval.output.text import show
from drafthead.model.identity import without_full_hash
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import check_format, read_json

REPORT_FORMAT = 1
REPORT_FILE = "report.json"
HELD_OUT_ROWS = "held-out rows of data.sources"  # a value of `prompts_from`

Report = dict[str, Any]

_PRIVATE = ("by_prompt", "groups")  # hashes of the user's prompts, and the values of a column of theirs
_LATER_SETTINGS = {"by": None, "longest_chain": 0, "replay": False}


def open_report(path: Path) -> Report:
    """From a report's folder or its JSON file."""
    path = path / REPORT_FILE if path.is_dir() else path
    report = read_json(path, "report")
    workloads = report.get("workloads")
    parts = [report.get("overall"), report.get("settings"), *(workloads.values() if type(workloads) is dict else [0])]
    require(
        "tuned_for" not in report and all(isinstance(part, dict) for part in parts),
        f"{path} is not a report. Name the folder that `drafthead eval` wrote, or its {REPORT_FILE}.",
    )
    check_format(report.get("format"), REPORT_FORMAT, path)
    unmeasured = dict.fromkeys([*figures([], depth=0), "best_chain", *_PRIVATE])
    return {"serving": None, **report} | {
        "settings": _LATER_SETTINGS | report["settings"],
        "overall": unmeasured | report["overall"],
        "workloads": {name: unmeasured | row for name, row in report["workloads"].items()},
    }


def read_report(folder: Path) -> Report | None:
    with suppress(InputError):
        return open_report(folder)
    return None


def differing_settings(first: Mapping[str, Any], second: Mapping[str, Any]) -> set[str]:
    """Of two reports. Targets are compared by the hashes that both have."""
    if not all("all_weights" in each.get("target", {}) for each in (first, second)):
        first, second = ({**each, "target": without_full_hash(each.get("target", {}))} for each in (first, second))
    return {key for key in first.keys() | second.keys() if first.get(key) != second.get(key)}


def write_report(report: Report, folder: Path, samples: Sequence[ExampleReply] = ()) -> None:
    write_result(folder / REPORT_FILE, report, _document(report, samples))


def show_report(report: Report) -> None:
    show(_document(report))


def _document(report: Report, samples: Sequence[ExampleReply] = ()) -> Document:
    return endpoints_document(report) if "concurrency" in report["settings"] else acceptance_document(report, samples)


def shareable(report: Report) -> Report:
    """Without what could tell a reader something of the prompts."""
    hidden = dict.fromkeys(_PRIVATE)
    return report | {
        "overall": report["overall"] | hidden,
        "workloads": {name: row | hidden for name, row in report["workloads"].items()},
    }


def metrics(report: Report) -> dict[str, float]:
    """For wandb: each number of the pooled row as eval/FIGURE, and of a workload as eval/WORKLOAD/FIGURE."""
    rows = {"eval": report["overall"], **{f"eval/{name}": row for name, row in report["workloads"].items()}}
    for prefix, row in list(rows.items()):
        for level in row.get("by_concurrency", ()):
            rows[f"{prefix}/concurrency_{level['concurrency']}"] = level | level["head"]
    logged: dict[str, float] = {}
    for prefix, row in rows.items():
        logged |= {f"{prefix}/{key}": value for key, value in row.items() if isinstance(value, int | float)}
        for position, share in enumerate(row["acceptance_by_position"] or (), start=1):
            logged[f"{prefix}/acceptance_at_position_{position}"] = share
    return logged
