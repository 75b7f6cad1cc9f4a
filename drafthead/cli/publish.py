"""`drafthead publish`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from drafthead.cli.export import Head, Target
from drafthead.runtime import process


def publish(
    head: Head,
    repo_id: Annotated[str, Argument(help="OWNER/NAME on the Hugging Face Hub.", show_default=False)],
    engine: Annotated[str | None, Option("--format", help="As for export; by default drafthead's own.")] = None,
    public: Annotated[bool, Option("--public", help="Make a new repository public, or allow one that is.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show all that would go up, and send nothing.")] = False,
    licence: Annotated[str | None, Option("--license", help="Such as apache-2.0; by default the target's.")] = None,
    report: Annotated[
        Path | None, Option(metavar="DIR", help="From `drafthead eval`; by default that of the head's run.")
    ] = None,
    target: Target = None,
) -> None:
    """Upload a head to the Hugging Face Hub, with its recipe, its report and a model card."""
    process.start(sys.stdout)
    from drafthead.publishing.publish import PublishSettings

    settings = PublishSettings(repo_id, engine, public, licence)
    from drafthead.publishing import publish as publishing

    publishing.publish(head, settings, target, report, dry_run)
