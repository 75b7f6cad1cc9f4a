"""The one reader of training, `eval` and `inspect`. A bad row costs that row only, and is reported by its line."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from drafthead.data.conversation import Conversation
from drafthead.data.rows import LEADING_COLUMNS, parse_row
from drafthead.data.sources.arrow import hub_records
from drafthead.data.sources.files import file_records, find_files
from drafthead.data.sources.records import BadRow, Record
from drafthead.data.sources.spec import Source, SourceSpec
from drafthead.model.messages import field_name
from drafthead.runtime.errors import require
from drafthead.runtime.progress import warn

_LINES_NAMED, _REASONS_NAMED = 5, 10
_EXAMPLE = '{"messages": [{"role": "user", "content": "..."}]} or {"prompt": "..."}'


class Row(NamedTuple):
    file: str
    line: int
    content: Conversation | BadRow


@dataclass
class Drops:
    """How many rows were dropped for each reason, with the lines of the first few."""

    counts: dict[tuple[str, str], int] = field(default_factory=dict)  # by file and reason
    lines: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    total: int = 0

    def add(self, file: str, line: int, reason: str) -> None:
        self.total += 1
        if (file, reason) in self.counts or len(self.counts) < _REASONS_NAMED:
            self.counts[file, reason] = self.counts.get((file, reason), 0) + 1
            if self.counts[file, reason] <= _LINES_NAMED:
                self.lines.setdefault((file, reason), []).append(line)

    def describe(self, known_file: str = "") -> list[str]:
        described = []
        for (file, reason), count in self.counts.items():
            lines = self.lines[file, reason]
            more = f" and {count - len(lines):,} more" if count > len(lines) else ""
            where = "" if file == known_file else f"{file}, "
            described.append(f"{where}line{'s' * (count > 1)} {', '.join(map(str, lines))}{more}: {reason}")
        others = self.total - sum(self.counts.values())
        return [*described, f"{others:,} more elsewhere or for other reasons"] if others else described

    def refuse_all(self, source: Source, kept: int) -> None:
        problem = f"has no usable row ({'; '.join(self.describe(source.path))})" if self.total else "is empty"
        require(kept, f"The data source {source.path} {problem}. A row is an object such as {_EXAMPLE}.")


def read_rows(source: Source) -> Iterator[Row]:
    """Every row in turn, with one in memory at a time."""
    for file, line, value in islice(_records(source), source.limit):
        try:
            if isinstance(value, BadRow):
                raise value
            conversation = parse_row(value, source.columns, source.logged)
        except BadRow as reason:
            yield Row(file, line, reason)
        else:
            workload = conversation.columns.get("workload") or source.name
            yield Row(file, line, replace(conversation, workload=workload, origin=f"{file}, line {line}"))


def read_conversations(
    spec: Source | SourceSpec | Path,
    limit: int | None = None,
    check: Callable[[Conversation], object] | None = None,
    quietly: bool = False,
) -> list[Conversation]:
    """The first `limit` usable rows. `check` may drop a row by raising BadRow."""
    source, drops = Source.of(spec), Drops()
    conversations: list[Conversation] = []
    for file, line, content in read_rows(source):
        try:
            if isinstance(content, BadRow):
                raise content
            if check:
                check(content)
            conversations.append(content)
        except BadRow as reason:
            drops.add(file, line, str(reason))
        if len(conversations) == limit:
            break
    drops.refuse_all(source, len(conversations))
    if drops.total and not quietly:
        reasons = "; ".join(drops.describe(source.path))
        warn(f"Skipped {drops.total:,} of {drops.total + len(conversations):,} rows in {source.path} ({reasons}).")
    return conversations


def _records(source: Source) -> Iterator[Record]:
    if source.hub_id:
        yield from hub_records(source)
        return
    named = [name for ours, name in source.columns.items() if ours in LEADING_COLUMNS - {"input"}]
    known = {field_name(form) for name in named for form in (name, name.partition(".")[0])} or LEADING_COLUMNS
    for path in find_files(source):
        yield from file_records(path, source, known)
