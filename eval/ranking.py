"""Rank the drafters of several reports: by tree, as drafthead decodes, and by chain, as serving engines do."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from drafthead.eval.compare import compare_two, differing_reply_settings, refusing_damage, timed_alike
from drafthead.eval.output.document import Document
from drafthead.eval.output.ranking import ranking_section
from drafthead.eval.output.render import show
from drafthead.eval.report import REPORT_FILE, RUN_REPORT_FOLDER, Report, open_report
from drafthead.eval.verdict import MIN_PROMPTS
from drafthead.formats.servable import DEFAULT_CHAIN
from drafthead.runtime.errors import InputError

_FIGURES = ("end_to_end_speedup", "speedup", "acceptance_length")  # the first that all reports have decides


def show_ranking(runs: Sequence[Path]) -> None:
    """Print the ranking table of `drafthead compare`, and a sentence that names the best drafter."""
    show(Document("Ranking", [ranking_section(rank_reports(runs))], []))


def rank_reports(paths: Sequence[Path]) -> dict[str, Any]:
    """The `ranking` of comparison.json. Its rows are in their order by tree, with the best first."""
    reports = dict(zip(_short_names(paths), map(open_report, paths), strict=True))
    with refusing_damage(paths):
        first, *others = reports.values()
        figures = _FIGURES if all(timed_alike(first, each) for each in others) else _FIGURES[-1:]
        measured = (key for key in figures if all(each["overall"].get(key) for each in reports.values()))
        figure = next(measured, _FIGURES[-1])
        # Acceptance grows with a chain's length, so all drafters are ranked at the same one.
        counted = [len(chains) for each in reports.values() if (chains := each["overall"].get("chains"))]
        chain = min(*counted, DEFAULT_CHAIN) if counted else None
        rows = [_row(name, report, chain) for name, report in sorted(reports.items())]
        _add_ranks(rows, figure, "rank_by_tree")
        _add_ranks(rows, "chain_acceptance_length", "rank_by_chain")
        rows.sort(key=lambda row: row["rank_by_tree"] or len(reports))
        leaders = [reports[row["name"]] for row in rows[:2]]
        return {
            "by": figure,
            "chain": chain,
            "same_replies": all(_same_replies(first, each) for each in others),
            "clear_lead": len(leaders) == 2 and _is_clearly_ahead(leaders[0], leaders[1], figure),
            "rows": rows,
        }


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The name of each run's or report's folder, or the paths as given if some of those names are the same."""
    folders = [path.parent if path.name == REPORT_FILE else path for path in map(Path.absolute, paths)]
    names = [(folder.parent if folder.name == RUN_REPORT_FOLDER else folder).name for folder in folders]
    return names if len(set(names)) == len(names) else list(map(str, paths))


def _row(name: str, report: Report, chain: int | None) -> dict[str, Any]:
    overall = report["overall"]
    row = {"name": name, "type": (report["settings"].get("drafter") or {}).get("type")}
    counted = overall["chains"][chain - 1] if chain and overall.get("chains") else {}
    for part in ("", "_interval"):
        row |= {f"{key}{part}": overall.get(f"{key}{part}") for key in _FIGURES}
        row[f"chain_acceptance_length{part}"] = counted.get(f"acceptance_length{part}")
    return row


def _add_ranks(rows: Sequence[dict[str, Any]], figure: str, key: str) -> None:
    """Equal figures share a rank, and a row without the figure has none."""
    values = [row[figure] for row in rows if row[figure] is not None]
    for row in rows:
        row[key] = None if row[figure] is None else 1 + sum(value > row[figure] for value in values)


def _same_replies(first: Report, second: Report) -> bool:
    """A published report has no hashes of its prompts, so nothing shows that they were the same."""
    data, other = (each["settings"].get("data") for each in (first, second))
    return bool(data) and data == other and not differing_reply_settings(first, second)


def _is_clearly_ahead(best: Report, second: Report, figure: str) -> bool:
    paired: Mapping[str, Any] | None = None
    with suppress(InputError):  # they have no prompt in common
        paired = compare_two(second, best, "")["overall"]
    if not paired or paired["prompts"] < MIN_PROMPTS:
        return False
    interval = paired[figure]["difference_interval"]
    return bool(interval and interval[0] > 0)
