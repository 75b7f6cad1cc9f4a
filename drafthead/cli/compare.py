"""`drafthead compare`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from drafthead.runtime import process


def compare(
    reports: Annotated[
        list[Path],
        Argument(help="Runs, folders that eval wrote, or JSON files, with the baseline first; or one folder of runs."),
    ],
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write the comparison there.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object instead of tables.")] = False,
) -> None:
    """Compare reports or runs prompt by prompt, and rank their drafters."""
    process.start(sys.stderr if as_json else sys.stdout)
    from drafthead.eval.compare import COMPARISON_FILE, compare_reports, comparison_document, runs_in
    from drafthead.eval.output import render
    from drafthead.eval.ranking import rank_reports

    paths = runs_in(reports[0]) if len(reports) == 1 else reports
    result = compare_reports(paths) | {"ranking": rank_reports(paths)}
    if out:
        render.prepare_result_folder(out / COMPARISON_FILE)
    document = comparison_document(result)
    if as_json:
        print(json.dumps(result))
    else:
        render.show(document)
    if out:
        render.write_result(out / COMPARISON_FILE, result, document)
        render.print_location(out / COMPARISON_FILE)
