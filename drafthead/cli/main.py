"""The `drafthead` command. Exit status: 0 done, 2 the input was refused, 1 anything else."""

import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from drafthead.cli.eval import evaluate
from drafthead.cli.generate import generate
from drafthead.cli.run import run
from drafthead.runtime.errors import InputError, RunError, first_line

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command("run")(run)
app.command("generate")(generate)
app.command("eval")(evaluate)

_INTERRUPTED = 130  # what typer makes of Ctrl-C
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
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        app(_repeat_list_options(arguments), prog_name="drafthead")
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        print(f"Error: {first_line(error)}.", file=sys.stderr)
        sys.exit(1)
    except SystemExit as ending:
        if ending.code != _INTERRUPTED:
            raise
        kept = "" if arguments[0] == "generate" else " Finished work is kept, and the same command goes on from there."
        print(f"\nInterrupted.{kept}", file=sys.stderr)
        sys.exit(1)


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
