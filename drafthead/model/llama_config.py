"""transformers' `LlamaConfig`, without the half second that importing it takes.

Its validators import the table of activation functions, which only one of them reads. That table brings in the weight
loader, accelerate, DTensor and sympy. So while the validators are imported, they are handed a table that imports the
real one on first use. Import this before opening any configuration.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

import transformers

_ACTIVATIONS = "transformers.activations"


class _Table(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return import_module(_ACTIVATIONS).ACT2FN[name]

    def __iter__(self) -> Iterator[str]:
        yield from import_module(_ACTIVATIONS).ACT2FN

    def __len__(self) -> int:
        return len(import_module(_ACTIVATIONS).ACT2FN)


def _import_validators() -> None:
    placeholder: Any = ModuleType(_ACTIVATIONS)
    placeholder.ACT2FN, sys.modules[_ACTIVATIONS] = _Table(), placeholder
    try:
        with suppress(ImportError):  # another release wants more of that module, and gets it in the usual way
            import_module("transformers.utils.type_validators")
    finally:
        del sys.modules[_ACTIVATIONS]


if _ACTIVATIONS not in sys.modules:
    _import_validators()
LlamaConfig = transformers.LlamaConfig
