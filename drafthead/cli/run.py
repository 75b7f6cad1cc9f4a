"""`drafthead run`: train a head from a recipe, or print the plan for doing so."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from drafthead.runtime import process
from drafthead.runtime.progress import say


def run(
    recipe: Annotated[str, Argument(help="A YAML file, or a bundled name such as eagle3.", show_default=False)],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as target=... or train.epochs=3.")
    ] = None,
    plan: Annotated[bool, Option("--plan", help="Only print the parameters, memory, disk and steps.")] = False,
) -> None:
    """Train a head and measure it. The same command again goes on where it stopped."""
    process.start(sys.stdout, shares_work=True)  # under `accelerate launch`, standard error is a pipe
    from drafthead.eval.report import show_report
    from drafthead.pipeline.plan import show_plan
    from drafthead.pipeline.recipe import load_recipe
    from drafthead.pipeline.run import start_run

    settings = load_recipe(recipe, overrides or ())
    if plan:
        show_plan(settings)
        return
    with start_run(settings) as job:
        report = job.execute()
    if report:
        show_report(report)
        say(f"\nReport: {job.evaluation.folder / 'report.html'}")
    if job.training.has_saved_head:
        options = shlex.join(["--target", settings.target, "--drafter", str(job.training.head_folder)])
        say(f"Head: {job.training.head_folder}\n\nTry next:")
        say(f'  {_command()} generate {options} --prompt "Why is the sky blue?"')
        say(f"  {_command()} eval {options} --data YOUR_PROMPTS.jsonl --out {shlex.quote(str(job.output / 'mine'))}")


def _command() -> str:
    """The command's name as the user must type it. `scripts/run` does not put its environment on their PATH."""
    in_checkout = Path(sys.prefix).resolve() == Path(".venv").resolve() and Path("scripts/run").exists()
    return "scripts/run drafthead" if in_checkout else "drafthead"
