"""`drafthead run`: train a head from a recipe, or print the plan for doing so."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from drafthead.cli.options import ImageHosts, allow_image_hosts
from drafthead.runtime import process
from drafthead.runtime.errors import require
from drafthead.runtime.progress import say

if TYPE_CHECKING:
    from drafthead.eval.report import Report
    from drafthead.pipeline.run import Run


def run(
    recipe: Annotated[str, Argument(help="A YAML file, or a bundled name such as eagle3.", show_default=False)],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as target=... or train.epochs=3.")
    ] = None,
    plan: Annotated[bool, Option("--plan", help="Only print the sizes, memory, disk and hours.")] = False,
    as_json: Annotated[bool, Option("--json", help="With --plan: print it as JSON.")] = False,
    image_hosts: ImageHosts = None,
) -> None:
    """Train a head and measure it. The same command again goes on where it stopped."""
    require(plan or not as_json, "--json goes with --plan. A run's figures are in its eval/report.json.")
    # Under `accelerate launch`, standard error is a pipe, so progress goes to standard output.
    process.start(sys.stderr if as_json else sys.stdout, shares_work=True)
    from drafthead.eval.ranking import show_ranking
    from drafthead.pipeline.plan import show_plan
    from drafthead.pipeline.recipe import load_recipe
    from drafthead.pipeline.run import start_runs

    allow_image_hosts(image_hosts)
    settings = load_recipe(recipe, overrides or ())
    if plan:
        show_plan(settings, as_json)
        return
    measured, first, against_module = [], None, []
    with start_runs(settings) as runs:
        for job in runs:
            report, first = job.execute(), first or job
            if job.has_head:
                _show_result(job, report, is_one_of_several=bool(settings.other_heads))
            if report:
                measured.append(job.output)
            if report and settings.other_heads and report.get("own_module"):
                against_module.append(f"{job.recipe.head.type}: {report['verdict']}")
    if first and settings.other_heads and "train" in settings.stages:
        say("\n".join(first.outlook()))
    if len(measured) > 1:
        show_ranking(measured)
    for line in against_module:  # the best of these heads may still be worse than what the target ships with
        say(line)


def _show_result(job: "Run", report: "Report | None", is_one_of_several: bool) -> None:
    """The verdict, or the way to get one, comes last, since that is what stays on the screen."""
    from drafthead.eval.report import show_report, verdict

    if report and not is_one_of_several:
        show_report(report)
    if report:
        say(f"\nReport: {job.evaluation.folder / 'report.html'}")
    if not job.training.has_saved_head:
        return
    say(f"Head: {job.training.head_folder}\n")
    options = shlex.join(["--drafter", str(job.training.head_folder)])
    measuring = f"{options} --data YOUR_PROMPTS.jsonl --out {shlex.quote(str(job.output / 'mine'))}"
    data, closing = (
        job.recipe.data,
        [] if is_one_of_several else [*job.outlook(), *([verdict(report)] if report else [])],
    )
    has_module = report and (report.get("own_module") or {}).get("overall")
    if has_module and not (job.training.tunes_own_module or is_one_of_several):
        tuning = shlex.join([f"target={job.recipe.target}", f"head.init={job.recipe.target}"])
        closing.insert(0, f"The target's own MTP module can be fine-tuned instead: {_command()} run mtp {tuning}")
    if job.needs_engine_for_speed:
        given = {"--vllm": data.engine_path, "--engine-args": job.engine_arguments()}
        engine = shlex.join(["--engine", "vllm", *(f"{flag}={value}" for flag, value in given.items() if value)])
        closing.append("This measures its speedup in vLLM, and gives the command to deploy it:")
        closing.append(f"  {_command()} eval {engine} {measuring}")
    elif not is_one_of_several:
        say(f'Try next:\n  {_command()} generate {options} --prompt "Why is the sky blue?"')
        if job.training.tunes_own_module:
            exporting = [str(job.training.head_folder), "--format", "vllm", "--out", str(job.output / "vllm")]
            say(f"  {_command()} export {shlex.join(exporting)}")
        say(f"  {_command()} eval {measuring}\n")
    for line in closing:
        say(line)


def _command() -> str:
    """The command's name as the user must type it. `scripts/run` does not put its environment on their PATH."""
    in_checkout = Path(sys.prefix).resolve() == Path(".venv").resolve() and Path("scripts/run").exists()
    return "scripts/run drafthead" if in_checkout else "drafthead"
