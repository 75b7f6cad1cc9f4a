"""Which chat-template arguments may leave a run's folder. Text, such as a system prompt, is the user's own."""

from collections.abc import Mapping
from typing import Any

_LEVELS = {"low", "medium", "high", "minimal", "none", "auto", "on", "off"}


def holds_no_text(value: Any) -> bool:
    return all(map(holds_no_text, value)) if isinstance(value, list | tuple) else not isinstance(value, str | Mapping)


def public_template_args(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in arguments.items()
        if holds_no_text(value) or (type(value) is str and value in _LEVELS)
    }
