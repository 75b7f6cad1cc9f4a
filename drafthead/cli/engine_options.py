"""The options of the commands that start a serving engine."""

from typing import Annotated

from typer import Option

PANEL = "In your own engine"

VllmPlace = Annotated[
    str | None,
    Option(metavar="DIR", help="Where vllm or its virtual environment is, if not on PATH.", rich_help_panel=PANEL),
]
LlamaCppPlace = Annotated[
    str | None, Option(metavar="DIR", help="Where llama-server is, if not on PATH.", rich_help_panel=PANEL)
]
EngineArgs = Annotated[
    str | None,
    Option(metavar="FLAGS", help="For the engine, such as '--tensor-parallel-size 2'.", rich_help_panel=PANEL),
]
