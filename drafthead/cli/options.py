"""Options that several commands share."""

import json
from typing import Annotated, Any

from typer import Option

from drafthead.runtime.errors import InputError, first_line

DRAFTING, _SAMPLING, _RUNNING = "Drafting", "Sampling", "Running"

Target = Annotated[str, Option(help="The model: a Hub id or a folder.", show_default=False)]
DRAFTERS_HELP = (
    "none (the default), ngram, suffix, lookahead, or the folder or Hub id of a head or a draft model. "
    "Repeat it to merge drafters."
)
Drafters = Annotated[list[str] | None, Option("--drafter", help=DRAFTERS_HELP, rich_help_panel=DRAFTING)]
Nodes = Annotated[int | None, Option(help="Candidate tokens per tree; 16 by default.", rich_help_panel=DRAFTING)]
FixedNodes = Annotated[
    int | None,
    Option(help="Candidate tokens per tree; by default each round takes as many as pay.", rich_help_panel=DRAFTING),
]
Tuned = Annotated[
    str | None, Option(metavar="DIR", help="Use the trees that `drafthead tune` found.", rich_help_panel=DRAFTING)
]
Workload = Annotated[
    str | None, Option(help="The tuning's workload to follow; by default all together.", rich_help_panel=DRAFTING)
]
Depth = Annotated[int | None, Option(help="The deepest a tree may go; 16 by default.", rich_help_panel=DRAFTING)]
Chain = Annotated[
    int | None, Option(help="Draft a chain of this many tokens, as serving engines do.", rich_help_panel=DRAFTING)
]
Rule = Annotated[str, Option(help="keyed, or rejection: min(1, p/q) on sampled chains.", rich_help_panel=DRAFTING)]
DraftDevice = Annotated[
    str | None, Option(help="For a draft model; by default the target's.", rich_help_panel=DRAFTING)
]
MaxNewTokens = Annotated[int, Option(help="The longest reply.", rich_help_panel=_SAMPLING)]
Temperature = Annotated[float, Option(help="0 is greedy.", rich_help_panel=_SAMPLING)]
TopP = Annotated[float, Option(help="Sample from the likeliest tokens with this mass.", rich_help_panel=_SAMPLING)]
TopK = Annotated[int, Option(help="Sample from this many tokens; 0 is all.", rich_help_panel=_SAMPLING)]
MinP = Annotated[float, Option(help="Drop tokens this much less likely than the best.", rich_help_panel=_SAMPLING)]
RepetitionPenalty = Annotated[
    float | None, Option(help="1 is off; by default the target's own.", rich_help_panel=_SAMPLING)
]
Stop = Annotated[
    list[str] | None, Option(help="End the reply before this text. Repeatable.", rich_help_panel=_SAMPLING)
]
Seed = Annotated[int | None, Option(help="One seed gives one output with any drafter.", rich_help_panel=_SAMPLING)]
Dtype = Annotated[str, Option(help="auto, float32, bfloat16 or float16.", rich_help_panel=_RUNNING)]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.", rich_help_panel=_RUNNING)]
Backend = Annotated[str, Option(help="auto, fused or transformers.", rich_help_panel=_RUNNING)]
TemplateArgs = Annotated[
    str | None, Option(metavar="JSON", help="For the chat template; by default the head's.", rich_help_panel=_RUNNING)
]


def parse_template_args(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    advice = """Give a JSON object, such as '{"enable_thinking": false}'."""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--template-args is not valid JSON ({first_line(error)}). {advice}") from error
    if not isinstance(arguments, dict):
        raise InputError(f"--template-args is not an object. {advice}")
    return arguments
