"""`drafthead compare`: each report against the first, and the document that shows the differences.

Pairing by prompt takes the spread between prompts out of each difference.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from drafthead.eval.metrics import (
    ALL_COUNTS,
    COUNTS,
    END_TO_END_COUNTS,
    Array,
    bootstrap,
    end_to_end_speedup,
    speedup,
    sum_by_prompt,
)
from drafthead.eval.output.document import Bars, Document, Row, Rows, Section, Table, cell, csv_fields, workload_rows
from drafthead.eval.output.ranking import ranking_section
from drafthead.eval.report import REPORT_FILE, RUN_REPORT_FOLDER, Report, differing_settings, open_report
from drafthead.inference.options import SAMPLING_OPTIONS
from drafthead.runtime.errors import InputError, first_line, require

COMPARISON_FORMAT = 1
COMPARISON_FILE = "comparison.json"

_METRICS: dict[str, Callable[..., Any]] = {  # each takes ALL_COUNTS
    "acceptance_length": lambda tokens, rounds, *_: tokens / rounds,
    "tokens_per_second": lambda tokens, _, seconds, *__: tokens / seconds,
    "speedup": speedup,
    "end_to_end_speedup": end_to_end_speedup,
}
# Reports that differ in any of these settings measured different replies.
_REPLY_SETTINGS = ("target", *SAMPLING_OPTIONS, "max_new_tokens", "logged", "stop", "template_args", "models")
_TITLES = {"acceptance_length": "Acceptance length", "speedup": "Speedup", "tokens_per_second": "Tokens/s"}
_TITLES |= {"end_to_end_speedup": "Speedup with prefill"}

Pairs = dict[str, Array]  # by prompt: the baseline's counts, followed by the other report's


def runs_in(folder: Path) -> list[Path]:
    """The evaluated runs inside a folder, such as those of a run with several values of `head.type`."""
    return sorted(path.parents[1] for path in folder.glob(f"*/{RUN_REPORT_FOLDER}/{REPORT_FILE}"))


@contextmanager
def refusing_damage(paths: Sequence[Path]) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{' or '.join(map(str, paths))} is damaged ({first_line(error)}). Evaluate again.") from error


def compare_reports(paths: Sequence[Path]) -> dict[str, Any]:
    require(len(paths) >= 2, "Name two reports or runs or more, or a folder that holds several evaluated runs.")
    (baseline_path, baseline), *others = [(path, open_report(path)) for path in paths]
    comparisons = []
    for path, report in others:
        with refusing_damage([baseline_path, path]):
            comparisons.append({"report": str(path), **compare_two(baseline, report, f"{baseline_path} and {path}")})
    return {"format": COMPARISON_FORMAT, "baseline": str(baseline_path), "comparisons": comparisons}


def compare_two(baseline: Report, report: Report, both: str) -> dict[str, Any]:
    names = [name for name in baseline["workloads"] if name in report["workloads"]]
    require(names, f"{both} have no workload in common. Evaluate both on the same files.")
    workloads, notes = {}, _caveats(baseline, report)
    pooled: list[tuple[str, Any]] = []
    for name in names:
        first, second = baseline["workloads"][name], report["workloads"][name]
        if first["by_prompt"] is None or second["by_prompt"] is None:
            notes.append(f"{name}: a report has no counts by prompt, so the difference is unpaired, with no interval.")
            workloads[name] = _unpaired_differences(first, second)
        elif pairs := _pairs(first["by_prompt"], second["by_prompt"]):
            if unpaired := len(first["by_prompt"].keys() ^ second["by_prompt"].keys()):
                notes.append(f"{name}: {unpaired:,} prompts are in one report only, and are left out.")
            workloads[name] = _paired_differences(pairs)
            if "by_concurrency" in first or "by_concurrency" in second:  # servers count no rounds by prompt
                workloads[name]["acceptance_length"] = _unpaired_differences(first, second)["acceptance_length"]
            pooled += pairs.items()
        else:
            notes.append(f"{name}: the reports have no prompt in common.")
    require(workloads, f"{both} have no prompt in common. Evaluate both on the same rows, with the same --turns.")
    overall = _paired_differences(sum_by_prompt(pooled)) if pooled else None
    return {"overall": overall, "workloads": workloads, "notes": notes}


def _caveats(baseline: Report, report: Report) -> list[str]:
    notes = []
    if alone := sorted(baseline["workloads"].keys() ^ report["workloads"].keys()):
        notes.append(f"In one report only, and left out: {', '.join(alone)}.")
    if changed := differing_reply_settings(baseline, report):
        notes.append(f"The reports differ in {', '.join(changed)}, so they measured different replies.")
    if not timed_alike(baseline, report):
        notes.append("The reports differ in device, type, versions or load, which changes their speed.")
    if bool(baseline.get("adaptive")) != bool(report.get("adaptive")):
        notes.append("One report timed a fixed tree, and the other trees that were sized at run time.")
    return notes


def differing_reply_settings(baseline: Report, report: Report) -> list[str]:
    first, second = baseline["settings"], report["settings"]
    is_sampled = first.get("temperature") or "temperature" in (first.get("logged") or {})
    relevant = (*_REPLY_SETTINGS, "seed", "sampled") if is_sampled else _REPLY_SETTINGS
    return [key for key in relevant if key in differing_settings(first, second)]


def timed_alike(baseline: Report, report: Report) -> bool:
    settings = baseline["settings"], report["settings"]
    first, second = (each.get("batch_size") or each.get("concurrency", [1])[0] for each in settings)
    return bool(baseline.get("environment") == report.get("environment") and first == second)


def _pairs(first: Mapping[str, Mapping[str, float]], second: Mapping[str, Mapping[str, float]]) -> Pairs:
    def counts(prompt: Mapping[str, float]) -> list[float]:
        """Servers' reports and those of earlier versions do not time prefill on its own."""
        return [*(prompt[name] for name in COUNTS), *(prompt.get(name, 0) for name in END_TO_END_COUNTS)]

    return sum_by_prompt((key, [*counts(first[key]), *counts(second[key])]) for key in first.keys() & second.keys())


def _paired_differences(pairs: Pairs) -> dict[str, Any]:
    sums, half = np.sum(list(pairs.values()), axis=0), len(ALL_COUNTS)
    row: dict[str, Any] = {"prompts": len(pairs)}
    for name, metric in _METRICS.items():
        with np.errstate(divide="ignore", invalid="ignore"):
            values = [float(metric(*counts)) for counts in (sums[:half], sums[half:])]
        row[name] = _difference(*(value if math.isfinite(value) else None for value in values))
        if row[name]["difference"] is not None:
            row[name]["difference_interval"] = bootstrap(
                pairs.values(), lambda *sums, metric=metric: metric(*sums[half:]) - metric(*sums[:half])
            )
    return row


def _unpaired_differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    return {"prompts": None, **{name: _difference(first.get(name), second.get(name)) for name in _METRICS}}


def _difference(baseline: float | None, value: float | None) -> dict[str, Any]:
    difference = None if baseline is None or value is None else value - baseline
    return {"baseline": baseline, "value": value, "difference": difference, "difference_interval": None}


def comparison_document(result: Row) -> Document:
    sections, records = [], []
    for comparison in result["comparisons"]:
        rows = workload_rows(comparison)
        sections.append(_section(comparison, rows, result["baseline"]))
        records += [
            {"report": comparison["report"], "workload": name, "prompts": row["prompts"], "figure": metric}
            | csv_fields(row[metric], ["baseline", "value", "difference"])
            for name, row in rows
            for metric in _TITLES
        ]
    sections.append(ranking_section(result["ranking"]))
    return Document(f"Comparison with {result['baseline']}", sections, records)


def _section(comparison: Row, rows: Rows, baseline: str) -> Section:
    differences = [
        (name, {"figure": title, "prompts": row["prompts"], **row[metric]})
        for metric, title in _TITLES.items()
        for name, row in rows
        if row[metric]["difference"] is not None
    ]
    cells = {
        "Prompts": cell("prompts", "{:,}"),
        "Figure": cell("figure", "{}"),
        "Baseline": cell("baseline"),
        "This": cell("value"),
        "Difference": cell("difference", "{:+.2f}"),
        "Verdict": _verdict,
    }
    notes = [f"This is {comparison['report']}, and the baseline {baseline}. In brackets: paired 95% intervals."]
    measured = [(name, row["acceptance_length"]) for name, row in rows if row["acceptance_length"]["difference"]]
    bars = Bars.of("Difference in acceptance length", measured, "difference", reference=0)
    table, plots = Table.of("Workload", differences, cells), [bars] if measured else []
    return Section(comparison["report"], table, [*notes, *comparison["notes"]], plots, in_terminal=True)


def _verdict(row: Row) -> str:
    if not row["difference_interval"]:
        return "-"
    low, high = row["difference_interval"]
    return "higher" if low > 0 else "lower" if high < 0 else "same" if low == high else "unclear"
