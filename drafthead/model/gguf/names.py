"""The two forms of a GGUF model's name that are not paths. Help texts import this, so it imports nothing slow."""

import re

OLLAMA = "ollama:"
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w./-]*)")


def hub_file(name: str) -> tuple[str, str] | None:
    """The repository, and the quantization or the file's name, if `name` has the form `OWNER/NAME:QUANT`."""
    return (parts[1], parts[2]) if (parts := _ON_HUB.fullmatch(name)) else None
