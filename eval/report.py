"""report.json: writing it, reading it back, and the parts of it that are logged or published."""

import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from drafthead.eval.output.acceptance import acceptance_document
from drafthead.eval.output.document import Document, ExampleReply
from drafthead.eval.output.endpoints import endpoints_document
from drafthead.eval.output.render import show, write_result
from drafthead.eval.verdict import verdict as verdict
from drafthead.formats.stored import Stored, open_stored
from drafthead.kernels.library import kernels_run_in
from drafthead.model.device import dtype_name
from drafthead.model.identity import without_full_hash
from drafthead.model.target import Target
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import check_format, read_json
from drafthead.runtime.version import VERSION

REPORT_FORMAT = 1
REPORT_FILE = "report.json"
RUN_REPORT_FOLDER = "eval"  # in a run's output
HELD_OUT_ROWS = "held-out rows of data.sources"  # a value of `prompts_from`

Report = dict[str, Any]

_PRIVATE_FIELDS = ("by_prompt", "groups")  # hashes of the user's prompts, and the values of one of their columns


def open_report(path: Path) -> Report:
    """Read a report from its JSON file, its folder, or the folder of the run that made it."""
    if path.is_dir() and not (path / REPORT_FILE).exists() and (path / RUN_REPORT_FOLDER).is_dir():
        report = open_report(file := path / RUN_REPORT_FOLDER / REPORT_FILE)
        require(
            not (path / "head").is_dir() or is_report_of(report, open_stored(str(path / "head"))),
            f"{file} is of an earlier head than the one in {path}. Repeat that run's command with the stage eval, "
            "or name the report itself.",
        )
        return report
    path = path / REPORT_FILE if path.is_dir() else path
    report = read_json(path, "report")
    workloads = report.get("workloads")
    rows = workloads.values() if isinstance(workloads, dict) else ()
    is_tuning = "tuned_for" in report  # tuning.json has the other keys too
    require(
        not is_tuning
        and all(isinstance(part, dict) for part in (report.get("overall"), report.get("settings"), workloads, *rows)),
        f"{path} is not a report. Name the folder that `drafthead eval` wrote, or its {REPORT_FILE}.",
    )
    check_format(report.get("format"), REPORT_FORMAT, path)
    return report


def report_if_readable(folder: Path) -> Report | None:
    """The report in `folder`, or None if there is no readable one."""
    with suppress(InputError):
        return open_report(folder)
    return None


def run_report_folder(stored: Stored) -> Path:
    """Where the run that trained this drafter has its report, if the drafter is still in that run's folder."""
    return stored.folder.resolve().parent / RUN_REPORT_FOLDER


def is_report_of(report: Report, stored: Stored) -> bool:
    """Whether the report measured exactly these weights, and no other drafter with them."""
    drafter = report["settings"].get("drafter") or {}
    return (drafter.get("type"), drafter.get("weights")) == (stored.head_type, stored.fingerprint())


def differing_settings(first: Mapping[str, Any], second: Mapping[str, Any]) -> set[str]:
    """The keys in which two reports' settings differ. The hash of all weights counts only if both have it."""
    if not all("all_weights" in each.get("target", {}) for each in (first, second)):
        first, second = ({**each, "target": without_full_hash(each.get("target", {}))} for each in (first, second))
    return {key for key in first.keys() | second.keys() if first.get(key) != second.get(key)}


def finish_report(report: Report, skipped_rows: Mapping[str, int]) -> Report:
    """Add the number of rows that each workload had to skip, and open the report with its verdict."""
    report = report | {
        "overall": report["overall"] | {"skipped_rows": sum(skipped_rows.values())},
        "workloads": {
            name: row | {"skipped_rows": skipped_rows.get(name, 0)} for name, row in report["workloads"].items()
        },
    }
    return {"verdict": verdict(report), **report}


def write_report(report: Report, folder: Path, examples: Sequence[ExampleReply] = ()) -> None:
    write_result(folder / REPORT_FILE, report, _document(report, examples))


def show_report(report: Report) -> None:
    show(_document(report))


def _document(report: Report, examples: Sequence[ExampleReply] = ()) -> Document:
    is_of_endpoints = "concurrency" in report["settings"]
    document = endpoints_document(report) if is_of_endpoints else acceptance_document(report, examples)
    return replace(document, opening=verdict(report))


def without_prompt_fields(report: Report) -> Report:
    """The report without its rows for single prompts and for groups. `publishing` removes the remaining text."""
    hidden = dict.fromkeys(_PRIVATE_FIELDS)
    return report | {
        "overall": report["overall"] | hidden,
        "workloads": {name: row | hidden for name, row in report["workloads"].items()},
    }


def wandb_metrics(report: Report) -> dict[str, float]:
    """The report's scalar metrics: as eval/METRIC for `overall`, and as eval/WORKLOAD/METRIC for a workload."""
    rows = {"eval": report["overall"], **{f"eval/{name}": row for name, row in report["workloads"].items()}}
    for prefix, row in list(rows.items()):
        for level in row.get("by_concurrency", ()):
            rows[f"{prefix}/concurrency_{level['concurrency']}"] = level | level["head"]
    logged: dict[str, float] = {}
    for prefix, row in rows.items():
        logged |= {f"{prefix}/{key}": value for key, value in row.items() if isinstance(value, int | float)}
        for position, rate in enumerate(row["acceptance_by_position"] or (), start=1):
            logged[f"{prefix}/acceptance_at_position_{position}"] = rate
    return logged


def environment(target: Target) -> dict[str, Any]:
    """A report's `environment`: the hardware and software that it was measured on."""
    on_gpu = target.device.type == "cuda"
    return {
        "backend": target.backend,
        "dtype": dtype_name(target.dtype),
        "device": target.device.type,
        "hardware": torch.cuda.get_device_name(target.device) if on_gpu else _processor(),
        "cpu_kernels": target.device.type == "cpu" and kernels_run_in(target.dtype),
        "threads": torch.get_num_threads(),
        "versions": {"drafthead": VERSION, "torch": str(torch.__version__), "transformers": transformers.__version__},
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
