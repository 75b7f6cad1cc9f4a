"""`drafthead inspect`."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Literal

from rich.text import Text
from typer import Argument, Option

from drafthead.cli import options
from drafthead.runtime import process
from drafthead.runtime.progress import say

if TYPE_CHECKING:
    from drafthead.data.inspection import Inspection

_ROWS_IN_JSON, _ROWS_SHOWN = 20, 3
_LONGEST_PIECE = 1200  # characters of a prompt or a reply on the terminal
_SUPERVISED = "bold green"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inspect(
    sources: Annotated[
        list[str], Argument(metavar="FILE...", help="As in data.sources: files, folders, patterns or Hub data sets.")
    ],
    target: options.Target,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    replies: Annotated[
        Literal["given", "keep", "generate"],
        Option(help="keep or generate, as in a run. given shows the data's replies where it has any."),
    ] = "given",
    max_length: Annotated[int | None, Option(min=8, help="Tokens per sample; by default the target's context.")] = None,
    overlong: Annotated[Literal["cut", "drop"], Option(help="What to do with a sample past that length.")] = "cut",
    limit: Annotated[int | None, Option(min=1, help="Read the first N rows of each source.")] = None,
    samples: Annotated[
        int | None, Option(min=0, help=f"Rows to show: {_ROWS_SHOWN} by default, {_ROWS_IN_JSON} with --json.")
    ] = None,
    eval_data: Annotated[list[str] | None, Option(help="Remove the prompts of this set too. Repeatable.")] = None,
    template_args: Annotated[str | None, Option(metavar="JSON", help="For the chat template.")] = None,
    chat_template: Annotated[str | None, Option(metavar="FILE", help="In place of the target's own.")] = None,
) -> None:
    """Show how data will be read, and which tokens will carry loss."""
    process.start(sys.stderr if as_json else sys.stdout)
    from drafthead.data.filtering import SampleFilter
    from drafthead.data.inspection import inspect_sources
    from drafthead.data.overlap import prompt_key
    from drafthead.data.reader import read_conversations
    from drafthead.data.settings import DataSettings
    from drafthead.data.sources.spec import Source
    from drafthead.model.info import ModelInfo

    named = [replace(source, limit=limit or source.limit) for source in map(Source.of, sources)]
    settings = DataSettings(template_args=options.parse_template_args(template_args) or {}, chat_template=chat_template)
    model = ModelInfo(target)
    chat = model.chat(settings.chat_arguments())
    chat.render_prompt([{"role": "user", "content": "Hello"}])  # a template that cannot be used is no fault of the rows
    screen = SampleFilter(chat, min(max_length or model.context, model.context), replies, overlong)
    evaluated = {prompt_key(row) for name in eval_data or () for row in read_conversations(name)}
    with inspect_sources(named, screen, evaluated) as found:
        if as_json:
            _print_json(found, _ROWS_IN_JSON if samples is None else samples)
            return
        _show(found, _ROWS_SHOWN if samples is None else samples)
        longest = sum(spread["max"] for spread in found.figures["lengths"].values() if spread)
        if max_length is None and longest > settings.max_length:
            say(f"\nA run has data.max_length={settings.max_length} by default: see its effect with --max-length.")


def _print_json(found: "Inspection", rows: int) -> None:
    """The dropped rows are streamed, since there may be millions."""
    whole = json.dumps({**found.figures, "samples": [sample.as_json() for sample in found.samples(rows)]})
    print(whole.removesuffix("}"), '"dropped": [', sep=", ", end="")
    for count, (file, line, reason) in enumerate(found.dropped()):
        print(", " * bool(count), json.dumps({"file": file, "line": line, "reason": reason}), sep="", end="")
    print("]}")


def _show(found: "Inspection", rows: int) -> None:
    from drafthead.data.filtering import summary_lines

    for line in summary_lines(found.figures):
        say(_printable(line))
    for (file, reason), drops in groupby(found.dropped(by_reason=True), lambda drop: (drop[0], drop[2])):
        lines = ", ".join(_ranges(line for _, line, _ in drops))
        say(_printable(f"  Dropped {file}, line{'s' * (not lines.isdigit())} {lines}: {reason}"))
    for count, sample in enumerate(found.samples(rows)):
        if not count:
            say(Text.assemble("\nThe tokens that carry loss are ", ("[[marked like this]]", _SUPERVISED), "."))
        say(Text(_printable(f"\n{sample.origin}: {sample.tokens:,} tokens"), "bold underline"))
        text = Text()
        for piece, carries_loss in sample.pieces:
            shown = _printable(_shortened(piece))
            text.append(*((f"[[{shown}]]", _SUPERVISED) if carries_loss else (shown, "dim")))
        if not any(carries_loss for _, carries_loss in sample.runs):
            text.append("[[the reply that the target will write]]", f"{_SUPERVISED} italic")
        say(text)


def _ranges(lines: Iterable[int]) -> Iterator[str]:
    for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0]):
        numbers = (line for _, line in run)
        first = next(numbers)
        last = max(numbers, default=first)
        yield str(first) if first == last else f"{first}-{last}"


def _shortened(text: str) -> str:
    half = _LONGEST_PIECE // 2
    return (
        text if len(text) <= _LONGEST_PIECE else f"{text[:half]} [... {len(text) - 2 * half:,} more ...] {text[-half:]}"
    )


def _printable(text: str) -> str:
    """Escape codes in the data must not reach the terminal."""
    return _CONTROL.sub(lambda found: repr(found.group())[1:-1], text)
