"""Read conversations from JSONL. A bad line costs that line only, and is reported by its number."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from drafthead.data.conversation import Conversation
from drafthead.data.rows import BadRow, parse_row
from drafthead.runtime.errors import require
from drafthead.runtime.files import open_text
from drafthead.runtime.progress import warn

MAX_LINE_CHARACTERS = 4_000_000
_LINES_NAMED = 5
_EXAMPLE = '{"messages": [{"role": "user", "content": "..."}]} or {"turns": ["..."]}'


def read_conversations(
    path: Path, limit: int | None = None, check: Callable[[Conversation], None] | None = None
) -> list[Conversation]:
    """The first `limit` usable rows. `check` may drop a row by raising BadRow."""
    conversations: list[Conversation] = []
    dropped: dict[str, list[int]] = {}
    with open_text(path, "data file") as file:
        for number, line in _lines(file, path):
            try:
                row = _decode(line)
                turns = parse_row(row)
                workload = row.get("workload") if isinstance(row.get("workload"), str) else path.stem
                conversation = Conversation(turns, workload, f"{path}, line {number}")
                if check:
                    check(conversation)
                conversations.append(conversation)
            except BadRow as reason:
                dropped.setdefault(str(reason), []).append(number)
            if len(conversations) == limit:
                break
    reasons = "; ".join(f"{_name_lines(numbers)}: {reason}" for reason, numbers in dropped.items())
    require(
        conversations,
        f"The data file {path} {f'has no usable row ({reasons})' if dropped else 'is empty'}. "
        f"Each line must be one JSON object, such as {_EXAMPLE}.",
    )
    if dropped:
        count = sum(map(len, dropped.values()))
        warn(f"Skipped {count:,} of {count + len(conversations):,} rows in {path} ({reasons}).")
    return conversations


def _lines(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        number += 1
        require(
            len(line) <= MAX_LINE_CHARACTERS,
            f"Line {number} of {path} is longer than {MAX_LINE_CHARACTERS:,} characters. "
            "Put each conversation on a line of its own.",
        )
        if line := line.strip().lstrip("\ufeff"):  # joining files leaves their BOMs inside
            yield number, line


def _decode(line: str) -> Any:
    try:
        # A number where text belongs stays the text that was typed.
        return json.loads(line.removesuffix(","), parse_int=str, parse_float=str, strict=False)
    except ValueError:
        raise BadRow("it is not valid JSON") from None
    except RecursionError:
        raise BadRow("it is nested too deeply") from None


def _name_lines(numbers: list[int]) -> str:
    more = f" and {len(numbers) - _LINES_NAMED:,} more" if len(numbers) > _LINES_NAMED else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_LINES_NAMED]))}{more}"
