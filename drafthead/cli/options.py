"""Options that several commands share."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Option

from drafthead.inference.drafters import BUILT_IN_DRAFTERS
from drafthead.inference.options import SamplingOptions, TreeOptions
from drafthead.runtime.errors import InputError, first_line, require

if TYPE_CHECKING:
    from drafthead.model.info import ModelInfo

DRAFTING, _SAMPLING, _RUNNING = "Drafting", "Sampling", "Running"
_MAX_BATCH_SIZE = 1024

Data = Annotated[
    list[str],
    Option(
        metavar="SOURCE...",
        help="One workload each: a file, a Hub data set, or mt_bench, humaneval, gsm8k, alpaca, cnn_dailymail or "
        "natural_questions.",
        show_default=False,
    ),
]
Out = Annotated[Path, Option(metavar="DIR", help="Where the reports go.", show_default=False)]
Limit = Annotated[int | None, Option(help="Take the first N rows of each source.")]
Turns = Annotated[int | None, Option(help="Take the first N turns of each row.")]
Replay = Annotated[
    str | None, Option(metavar="DIR", help="Record the target's replies here once, and replay them from then on.")
]
ImageHosts = Annotated[
    list[str] | None,
    Option("--allow-image-host", metavar="HOST", help="Fetch the URLs of images from this host; * is any. Repeatable."),
]


class Flags:
    """Marks a parameter of a command as a dataclass of options, whose fields become flags in one help panel.

    A keyword gives the field of that name another `Option`, or with None no flag in this command.
    """

    def __init__(self, panel: str, **overrides: Any) -> None:
        self._panel, self._overrides = panel, overrides

    def parameters(self, options_class: type) -> list[Parameter]:
        parameters = []
        for field in fields(options_class):
            flags, panel = field.metadata.get("flags", ()), field.metadata.get("panel", self._panel)
            option = self._overrides.get(field.name, Option(*flags, help=field.metadata["help"], rich_help_panel=panel))
            if option is not None:
                hint = Annotated[field.type, option]  # type: ignore[name-defined]
                parameters.append(Parameter(field.name, Parameter.KEYWORD_ONLY, default=field.default, annotation=hint))
        return parameters


def expand_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each parameter that is marked with `Flags`, and pass the command the dataclass."""
    parameters: list[Parameter] = []
    groups: dict[str, tuple[type, list[Parameter]]] = {}
    for name, parameter in signature(command).parameters.items():
        match get_args(parameter.annotation):
            case options_class, Flags() as flags:
                groups[name] = options_class, flags.parameters(options_class)
                parameters += groups[name][1]
            case _:
                parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    @wraps(command)
    def expanded(**values: Any) -> None:
        for name, (options_class, members) in groups.items():
            values[name] = options_class(**{member.name: values.pop(member.name) for member in members})
        command(**values)

    expanded.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


Sampling = Annotated[SamplingOptions, Flags(_SAMPLING)]
Tree = Annotated[TreeOptions, Flags(DRAFTING)]
_MODEL = "The model: a Hub id, a folder, FILE.gguf, OWNER/NAME:QUANT or ollama:NAME"
Target = Annotated[str, Option(help=f"{_MODEL}.", show_default=False)]
TARGET_HELP = f"{_MODEL}; by default the one that the head names."
OptionalTarget = Annotated[str | None, Option(help=TARGET_HELP, show_default=False)]
DRAFTERS_HELP = (
    f"none (the default), {', '.join(name for name in BUILT_IN_DRAFTERS if name != 'none')}, "
    "mtp (the target's own MTP module), or the folder or Hub id of a head or a draft model. "
    "Repeat it to merge drafters."
)
Drafters = Annotated[list[str] | None, Option("--drafter", help=DRAFTERS_HELP, rich_help_panel=DRAFTING)]
Tuned = Annotated[
    str | None, Option(metavar="DIR", help="Use the trees that `drafthead tune` found.", rich_help_panel=DRAFTING)
]
Workload = Annotated[
    str | None, Option(help="The tuning's workload to follow; by default all together.", rich_help_panel=DRAFTING)
]
DraftDevice = Annotated[
    str | None, Option(help="For a draft model; by default the target's.", rich_help_panel=DRAFTING)
]
MaxNewTokens = Annotated[int, Option(help="The longest reply.", rich_help_panel=_SAMPLING)]
Stop = Annotated[
    list[str] | None, Option(help="End the reply before this text. Repeatable.", rich_help_panel=_SAMPLING)
]
ResponseFormat = Annotated[
    str | None,
    Option(
        metavar="SCHEMA",
        help="Reply in JSON: json_object, or a JSON schema as a file or as text.",
        rich_help_panel=_SAMPLING,
    ),
]
Seed = Annotated[int | None, Option(help="One seed gives one output with any drafter.", rich_help_panel=_SAMPLING)]
Dtype = Annotated[str, Option(help="auto, float32, bfloat16 or float16.", rich_help_panel=_RUNNING)]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.", rich_help_panel=_RUNNING)]
Backend = Annotated[str, Option(help="auto, fused or transformers.", rich_help_panel=_RUNNING)]
TemplateArgs = Annotated[
    str | None, Option(metavar="JSON", help="For the chat template; by default the head's.", rich_help_panel=_RUNNING)
]


def open_target(target: str | None, drafters: Sequence[str] | None) -> "ModelInfo":
    """The model of --target, or without it the one that a head among --drafter names. This imports PyTorch."""
    from drafthead.inference.drafters.choice import named_target
    from drafthead.model.info import ModelInfo

    return named_target(drafters or ()) if target is None else ModelInfo(target)


def allow_image_hosts(hosts: Sequence[str] | None) -> None:
    from drafthead.data.row_images import allow_hosts

    allow_hosts(hosts or ())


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


def parse_sizes(text: str, option: str) -> list[int]:
    """Read a list of batch sizes such as "1,16", and return them in ascending order."""
    words = re.split(r"[,;\s]+", text.strip(" ,;"))
    require(
        all(re.fullmatch(r"[0-9]{1,4}", word) and 1 <= int(word) <= _MAX_BATCH_SIZE for word in words),
        f"{option} takes numbers from 1 to {_MAX_BATCH_SIZE:,} with commas between, such as 1,16, not {text!r}.",
    )
    return sorted(set(map(int, words)))
