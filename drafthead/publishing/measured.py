"""The chain length in a serving command, which follows the drafter's report so that the two never disagree."""

from dataclasses import replace

from drafthead.eval.report import Report, is_report_of, report_if_readable, run_report_folder
from drafthead.formats.export import Export


def with_chain_of(report: Report | None, export: Export) -> Export:
    """A chain length that the user gave stays. Without a timed report, the export keeps its default."""
    best = report["overall"].get("best_chain") if report else None
    return replace(export, chain=min(best, export.longest_chain)) if best and not export.chain else export


def with_run_chain(export: Export) -> Export:
    """Take the chain length from the report of the run that trained these weights, if there is one."""
    report = report_if_readable(run_report_folder(export.stored))
    return with_chain_of(report if report and is_report_of(report, export.stored) else None, export)
