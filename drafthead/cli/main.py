"""The `drafthead` command. Exit status: 0 done, 2 the input was refused, 1 anything else."""

import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from drafthead.cli.check import check
from drafthead.cli.compare import compare
from drafthead.cli.eval import evaluate
from drafthead.cli.export import export
from drafthead.cli.generate import generate
from drafthead.cli.inspect import inspect
from drafthead.cli.publish import publish
from drafthead.cli.run import run
from drafthead.cli.serve import serve
from drafthead.cli.tune import tune
from drafthead.runtime.errors import exit_status_and_message

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (run, inspect, generate, evaluate, tune, compare, serve, export, check, publish):
    app.command("eval" if _command is evaluate else None)(_command)

_INTERRUPTED = 130  # the exit status that typer gives Ctrl-C
_RESUMING = ("run", "eval")  # the commands that keep their finished work when they are interrupted
_LIST_OPTIONS = ("--data",)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"drafthead {version('drafthead')}")
        raise typer.Exit


@app.callback()
def _drafthead(
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    """Train a draft head for a Hugging Face model and decode faster, with the same output."""


def main(arguments: Sequence[str] | None = None) -> None:
    given = sys.argv[1:] if arguments is None else arguments
    arguments = [word for word in given if not word.startswith("--local_rank=")]  # DeepSpeed's launcher adds it
    try:
        app(_repeat_list_options(arguments), prog_name="drafthead")
    except (Exception, SystemExit) as error:
        interrupted = isinstance(error, SystemExit) and error.code == _INTERRUPTED
        if not (expected := exit_status_and_message(KeyboardInterrupt() if interrupted else error)):
            raise
        status, message = expected
        if interrupted:
            message = "\n" + (message if arguments[0] in _RESUMING else "Interrupted.")
        print(message, file=sys.stderr)
        sys.exit(status)


def launch(recipe: str) -> None:
    """The last line of a recipe calls this when `accelerate launch` runs the recipe as Python."""
    main(["run", recipe, *sys.argv[1:]])


def _repeat_list_options(arguments: Sequence[str]) -> list[str]:
    """`--data a b` becomes `--data a --data b`, the only form that the parser knows."""
    repeated: list[str] = []
    option = ""
    for argument in arguments:
        if argument.startswith("-"):
            option = argument.partition("=")[0]
        elif option in _LIST_OPTIONS and repeated[-1] != option:
            repeated.append(option)
        repeated.append(argument)
    return repeated
