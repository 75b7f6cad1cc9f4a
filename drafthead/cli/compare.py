"""`drafthead compare`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from drafthead.runtime import process


def compare(
    reports: Annotated[
        list[Path], Argument(help="Folders that eval wrote, or their JSON files. The first is the baseline.")
    ],
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write the comparison there.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object instead of tables.")] = False,
) -> None:
    """Compare reports prompt by prompt, with an interval on each difference."""
    process.start(sys.stderr if as_json else sys.stdout)
    from drafthead.eval.compare import COMPARISON_FILE, compare_reports, comparison_document
    from drafthead.eval.output import render

    result = compare_reports(reports)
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
