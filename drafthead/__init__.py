"""Decode a Hugging Face model faster, with the same output.

    decoder = drafthead.load("runs/eagle3/head")
    print(decoder.generate("Why is the sky blue?").text)

The names are imported on first use, so that importing this package does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from drafthead.cli.main import launch
    from drafthead.inference.decoder import Decoder, Reply, Stream
    from drafthead.inference.loading import load
    from drafthead.runtime.errors import InputError, RunError

__all__ = ["Decoder", "InputError", "Reply", "RunError", "Stream", "launch", "load"]

_MODULES = {
    "launch": "cli.main",
    "load": "inference.loading",
    "InputError": "runtime.errors",
    "RunError": "runtime.errors",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'drafthead' has no attribute {name!r}")
    return getattr(import_module(f"drafthead.{_MODULES.get(name, 'inference.decoder')}"), name)
