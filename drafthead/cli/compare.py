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
    from drafthead.eval import compare as comparing
    from drafthead.eval.output import comparison, files, text

    result = comparing.compare(reports)
    if out:
        files.prepare_result(out / comparing.COMPARISON_FILE)
    document = comparison.comparison_document(result)
    if as_json:
        print(json.dumps(result))
    else:
        text.show(document)
    if out:
        files.write_result(out / comparing.COMPARISON_FILE, result, document)
        files.say_where(out / comparing.COMPARISON_FILE)
