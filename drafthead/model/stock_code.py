"""Remembering what transformers' modelling code says of a model. Importing that code takes longer than PyTorch does."""

import sys
from functools import cache
from pathlib import Path

import torch
import transformers

from drafthead.runtime.hashing import digest, file_version
from drafthead.runtime.memo import Memo


def stock_memo(kind: str, subject: object, depends_on: object = None) -> Memo | None:
    """A memo that also depends on the installed code. There is none if the caller may have changed that code."""
    # Each environment has memos of its own, or two that are used in turns would keep replacing each other's.
    return Memo(kind, [subject, sys.prefix, __file__], [depends_on, code]) if (code := _code_version()) else None


@cache
def _code_version() -> str | None:
    """A caller who imported the modelling code before the first model was opened may also have patched it."""
    if "transformers.modeling_utils" in sys.modules:
        return None
    libraries = [Path(str(each.__file__)) for each in (torch, transformers)]
    if any(file.parents[1].name not in ("site-packages", "dist-packages") for file in libraries):
        return None  # a checkout is edited without a new version
    ours = sorted(Path(__file__).parent.glob("*.py"))
    return digest(torch.__version__, transformers.__version__, [file_version(file) for file in (*libraries, *ours)])
