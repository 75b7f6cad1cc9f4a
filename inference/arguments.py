"""Checks of the Python API's arguments. The commands need none of them, because typer has parsed their flags."""

import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, get_args

from drafthead.runtime.errors import InputError, nearest, require

# For each type: the values that count as it, which include NumPy's, and what a message calls them.
_KINDS: dict[type, tuple[type, str]] = {
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    str: (str, "a string"),
}
# What to do instead, for the keywords that people know from transformers and from OpenAI's API.
_INSTEAD = {
    **dict.fromkeys(("max_tokens", "max_length", "max_completion_tokens"), "Use max_new_tokens."),
    **dict.fromkeys(("input_ids", "attention_mask"), "Pass the tokenizer's whole result as the prompt."),
    **dict.fromkeys(("assistant_model", "head"), "Name it as the drafter of load."),
    **dict.fromkeys(("schema", "json_schema", "guided_json"), "Give the schema as response_format."),
    "do_sample": "A temperature above 0 samples, and 0 is greedy.",
    "messages": "Pass them as the prompt.",
    **dict.fromkeys(("image", "images", "pixel_values"), "Give images to generate, or in a prompt's messages."),
    "model": "Pass it as the target of load.",
    "device_map": "Use device.",
}
_FLAGS = "top-p|top-k|min-p|repetition-penalty|max-new-tokens|draft-device|template-args|--target|--drafter"
_FLAG = re.compile(rf"(?<![\w/-])({_FLAGS})(?![\w/-])")


def wrong_type(name: str, expected: str, value: object) -> InputError:
    shown = reprlib.repr(value) if type(value).__module__ == "builtins" else f"a {type(value).__name__}"
    return InputError(f"{name} must be {expected}, not {shown}.")


def checked(name: str, value: Any, hint: Any) -> Any:
    """Return `value` as the type of `hint`, which is int, float or str, or one of them or None."""
    kind, *optional = get_args(hint) or (hint,)
    if value is None and optional:
        return None
    accepted, expected = _KINDS[kind]
    if isinstance(value, bool) or not isinstance(value, accepted):
        raise wrong_type(name, expected, value)
    return kind(value)


def checked_path(name: str, value: object, expected: str = "a string or a path") -> str:
    if not isinstance(value, str | os.PathLike):
        raise wrong_type(name, expected, value)
    require("\0" not in (path := os.fsdecode(value)), f"{name} holds a null character. Check the path.")
    return path


def field_types(options_class: type) -> dict[str, Any]:
    return {option.name: option.type for option in fields(options_class)}


def refuse_unknown(function: str, given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            guess = nearest(name, known)
            fix = _INSTEAD.get(name) or (f"Did you mean {guess}?" if guess else f"It takes {', '.join(known)}.")
            raise InputError(f"{function} has no argument {name}. {fix}")


def checked_options(given: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the `given` keywords that `types` lists, each checked against its type."""
    return {name: checked(name, value, types[name]) for name, value in given.items() if name in types}


@contextmanager
def naming_keywords() -> Iterator[None]:
    """The checks that the commands share with the API name an option by its flag. This spells it as the keyword."""
    try:
        yield
    except InputError as error:
        error.args = (_FLAG.sub(lambda flag: flag[0].lstrip("-").replace("-", "_"), str(error)),)
        raise
