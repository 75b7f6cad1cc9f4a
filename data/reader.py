"""Read a source into conversations, for training, `eval` and `inspect` alike. A bad row costs only that row."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from drafthead.chat.messages import NOT_UTF8, field_name, read_fields
from drafthead.data.columns import AmbiguousRow, known_columns, list_in, look_up, named_paths
from drafthead.data.conversation import Conversation
from drafthead.data.row_images import copy_of, keep_copies, reader_for
from drafthead.data.rows import parse_row
from drafthead.data.sources.arrow import hub_records
from drafthead.data.sources.files import local_records
from drafthead.data.sources.records import MAX_LISTED_NAMES, BadRow, Notify, Record, listed
from drafthead.data.sources.spec import Source, SourceSpec
from drafthead.runtime.errors import InputError, nearest, require
from drafthead.runtime.files import write_text
from drafthead.runtime.progress import say, warn

_LINES_NAMED, _REASONS_NAMED = 5, 10
_HUB_ROWS_SEARCHED = 10_000  # rows searched for a named column, since a stream may be endless
_UNDECODABLE = "it has bytes that are not valid UTF-8; name the file's encoding, as in ::encoding=cp1252"
_EXAMPLE = '{"messages": [{"role": "user", "content": "..."}]} or {"prompt": "..."}'


class Row(NamedTuple):
    file: str
    line: int
    content: Conversation | BadRow


@dataclass
class Drops:
    """The number of dropped rows by file and reason, with the line numbers of the first few."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    lines: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    total: int = 0

    def add(self, file: str, line: int, reason: str) -> None:
        self.total += 1
        if (file, reason) in self.counts or len(self.counts) < _REASONS_NAMED:
            self.counts[file, reason] += 1
            if self.counts[file, reason] <= _LINES_NAMED:
                self.lines.setdefault((file, reason), []).append(line)

    def describe(self, known_file: str = "") -> list[str]:
        """One phrase for each file and reason. The name of `known_file` is left out."""
        described = []
        for (file, reason), count in self.counts.items():
            lines = self.lines[file, reason]
            more = f" and {count - len(lines):,} more" if count > len(lines) else ""
            where = "" if file == known_file else f"{file}, "
            described.append(f"{where}line{'s' * (count > 1)} {', '.join(map(str, lines))}{more}: {reason}")
        others = self.total - self.counts.total()
        return [*described, f"{others:,} more elsewhere or for other reasons"] if others else described

    def require_usable(self, source: Source, usable_rows: int) -> None:
        problem = f"has no usable row ({'; '.join(self.describe(source.path))})" if self.total else "is empty"
        require(usable_rows, f"The data source {source.path} {problem}. A row is an object such as {_EXAMPLE}.")


def read_rows(source: Source, notify: Notify = warn) -> Iterator[Row]:
    """Parse the rows one at a time, so that memory does not grow with the source."""
    return (parse_record(source, record) for record in read_records(source, notify))


def read_records(source: Source, notify: Notify) -> Iterator[Record]:
    """The source's rows up to its limit, before their columns are interpreted."""
    _check_named_columns(source)
    yield from islice(_records(source, notify), source.limit)


def parse_record(source: Source, record: Record) -> Row:
    file, line, value = record
    try:
        if isinstance(value, BadRow):
            raise value
        conversation = parse_row(value, source.columns, source.logged, partial(reader_for, source, file))
    except AmbiguousRow as doubt:
        raise InputError(f"Cannot tell how to read {file}, line {line:,}: {doubt}.") from None
    except BadRow as reason:
        return Row(file, line, BadRow(_UNDECODABLE) if str(reason) == NOT_UTF8 else reason)
    workload = conversation.columns.get("workload") or source.name
    return Row(file, line, replace(conversation, workload=workload, origin=f"{file}, line {line}"))


def read_conversations(
    spec: Source | SourceSpec | Path,
    limit: int | None = None,
    check: Callable[[Conversation], object] | None = None,
    quietly: bool = False,
    used_columns: Collection[str] = (),
    drops: Drops | None = None,
) -> list[Conversation]:
    """The first `limit` usable rows. `check` may drop a row by raising BadRow, and `drops` counts those dropped.

    Dropped rows and unused columns are reported, except for the `used_columns`, which the caller reads itself.
    """
    source, drops = Source.of(spec), drops or Drops()
    conversations: list[Conversation] = []
    for file, line, content in read_rows(source, _ignore if quietly else warn):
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
    drops.require_usable(source, len(conversations))
    if drops.total and not quietly:
        reasons = "; ".join(drops.describe(source.path))
        warn(f"Skipped {drops.total:,} of {drops.total + len(conversations):,} rows in {source.path} ({reasons}).")
    unused = dict.fromkeys(name for row in conversations for name in row.unused_columns if name not in used_columns)
    if unused and not quietly:
        say(f"Unused columns of {source.path}: {listed(list(unused))}")
    return conversations


def write_conversations(path: Path, conversations: Sequence[Conversation]) -> None:
    """Their images are copied beside the file, so that it stays usable without the sources."""
    keep_copies([image for conversation in conversations for image in conversation.images], path.parent)
    rows = (each.as_row(lambda image: str(copy_of(image.sha256, Path()))) for each in conversations)
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows), private=True)


def _ignore(notice: str) -> None:
    pass


def _check_named_columns(source: Source) -> None:
    """Refuse an option that names a column which no row has. A column that only some rows have is not misspelt."""
    missing, seen = named_paths(source.columns), dict[str, None]()
    if not missing:
        return
    for _, _, row in islice(_records(source, _ignore), _HUB_ROWS_SEARCHED if source.hub_id else None):
        if not isinstance(row, dict | list):
            continue
        row = {"messages": row} if isinstance(row, list) else row
        names, fields = set(map(field_name, row)), read_fields(row, "the row")
        missing = [
            (option, path)
            for option, path in missing
            if field_name(path) not in names and look_up(fields, path) is None
        ]
        if not missing:
            return
        seen |= dict.fromkeys(row if len(seen) < MAX_LISTED_NAMES else ())
    if seen:
        option, path = missing[0]
        guess = nearest(path, seen)
        raise InputError(
            f"No row of {source.path} has the column {path}, which ::{option}= names. Its columns are "
            f"{listed(list(seen))}. {f'Did you mean {listed([guess])}?' if guess else 'Name one of those.'}"
        )


def _records(source: Source, notify: Notify) -> Iterator[Record]:
    """The source's records. Under `::rows`, each object in that list is one, with the columns that lie beside it."""
    known, path = known_columns(source.columns), source.columns.get("rows")
    for record in hub_records(source) if source.hub_id else local_records(source, known, notify):
        row = record.value
        items = list_in(look_up(read_fields(row, "the row"), path)) if path and isinstance(row, dict) else []
        for item in items:
            yield record._replace(value=row | (item if isinstance(item, dict) else {"prompt": item}))
        if not items:
            yield record
