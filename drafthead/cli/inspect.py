"""`drafthead inspect`: show how data sources will be read, without loading any weights."""

import sys
from dataclasses import replace
from typing import Annotated, Literal

from typer import Argument, Option

from drafthead.cli import options
from drafthead.runtime import process
from drafthead.runtime.progress import say

_ROWS_IN_JSON, _ROWS_SHOWN = 20, 3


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
    image_hosts: options.ImageHosts = None,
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

    options.allow_image_hosts(image_hosts)
    limited = [replace(source, limit=limit or source.limit) for source in map(Source.of, sources)]
    settings = DataSettings(template_args=options.parse_template_args(template_args) or {}, chat_template=chat_template)
    model = ModelInfo(target)
    chat = model.chat(settings.chat_arguments())
    chat.render_prompt([{"role": "user", "content": "Hello"}])  # fail here, and not once for each row
    sample_filter = SampleFilter(chat, min(max_length or model.context, model.context), replies, overlong)
    evaluated = (Source.of(name).for_target(chat.takes_images) for name in eval_data or ())
    eval_keys = {prompt_key(row) for source in evaluated for row in read_conversations(source)}
    default_rows = _ROWS_IN_JSON if as_json else _ROWS_SHOWN
    summary = inspect_sources(limited, sample_filter, eval_keys, default_rows if samples is None else samples, as_json)
    longest = sum(lengths["max"] for lengths in summary["lengths"].values() if lengths)
    if not as_json and max_length is None and longest > settings.max_length:
        say(f"\nA run has data.max_length={settings.max_length} by default: see its effect with --max-length.")
