"""How a result was measured: what a reader needs to repeat it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from drafthead.eval.output.document import Row, Section, Table


def summary_line(report: Row) -> str:
    settings = report["settings"]
    shape = f"a chain of {settings['nodes']}" if settings["chain"] else f"trees of up to {settings['nodes']} nodes"
    choice = sampling_words(settings) + (" with the rejection rule" if settings["sampled"] else "")
    how = "by replay" if settings["replay"] else f"batch {settings['batch_size']}"
    return (
        f"Drafter {settings['drafter']['type']}, {shape}, {choice}, up to {settings['max_new_tokens']} new tokens, "
        f"{how}; {place_words(report['environment'])}."
    )


def sampling_words(settings: Row) -> str:
    return f"temperature {settings['temperature']:g}" if settings["temperature"] else "greedy"


def place_words(where: Row) -> str:
    return f"{where['backend']} backend, {where['dtype']}, on {where['hardware']}"


def method_section(result: Row) -> Section:
    rows = [[key, value] for part in ("settings", "environment") for key, value in _leaves(result[part], "")]
    return Section("Settings, versions and hashes", Table(["Key", "Value"], rows))


def _leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(inner, f"{key}.{name}" if key else name)
    elif value not in (None, []):
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
