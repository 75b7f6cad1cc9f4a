"""The usable rows of all sources in one SQLite file, so that removing repeats and shuffling need no memory."""

import json
import sqlite3
from collections.abc import Iterator, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from drafthead.data.conversation import Conversation
from drafthead.data.filtering import SampleFilter, TooLong
from drafthead.data.overlap import asked_keys, history_keys
from drafthead.data.reader import Drops, read_rows
from drafthead.data.rows import parse_row
from drafthead.data.sources.records import BadRow
from drafthead.data.sources.spec import Source
from drafthead.data.summary import Summary
from drafthead.runtime.errors import RunError, first_line
from drafthead.runtime.hashing import derive_seed, digest
from drafthead.runtime.progress import say

_SAY_EVERY = 100_000  # rows
_NO_REPLIES = digest([])

# `rank` is a row's place in the shuffle. `opening` stands for its first request, and `extends` lists the shorter ones.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE rows (
    number INTEGER PRIMARY KEY, source INTEGER, id TEXT, replies TEXT, rank INTEGER, opening INTEGER, overlaps INTEGER,
    UNIQUE (rank, id, replies)
);
CREATE TABLE contents (number INTEGER PRIMARY KEY, origin TEXT, row TEXT);
CREATE TABLE extends (number INTEGER, depth INTEGER, opening INTEGER, PRIMARY KEY (number, depth)) WITHOUT ROWID;
CREATE TABLE drops (file TEXT, line INTEGER, reason TEXT);
CREATE TABLE about (name TEXT PRIMARY KEY, value TEXT);
"""


@contextmanager
def connect(path: Path, writing: bool = False) -> Iterator[sqlite3.Connection]:
    """With no locks, which network filesystems often lack: one process writes the file, and then nobody does."""
    options = "nolock=1" if writing else "immutable=1&mode=ro"
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{options}", uri=True)) as database, database:
            yield database
    except sqlite3.DatabaseError as error:
        advice = "Make room there and in TMPDIR" if writing else "Delete it"
        raise RunError(f"Cannot use {path}: {first_line(error)}. {advice}, then run the same command.") from error


def fill_index(
    database: sqlite3.Connection, sources: Sequence[Source], screen: SampleFilter, seed: int, evaluated: Set[int]
) -> tuple[Summary, list[tuple[Source, Drops]]]:
    """Also returns the sources of which no row was usable. `evaluated` holds the keys of prompts to keep out."""
    database.executescript(_SCHEMA)
    summary, useless = Summary(), []

    def drop(file: str, line: int, cause: str, reason: str) -> None:
        summary.removed[cause] += 1
        database.execute("INSERT INTO drops VALUES (?, ?, ?)", (_storable(file), line, _storable(reason)))

    for number, source in enumerate(sources):
        drops, usable = Drops(), 0
        for count, (file, line, content) in enumerate(read_rows(source, summary.warnings.append), start=1):
            if count % _SAY_EVERY == 0:
                say(f"Reading {source.path}: {count:,} rows")
            try:
                if isinstance(content, BadRow):
                    raise content
                screened = screen(content)
            except BadRow as reason:
                drop(file, line, "too_long" if isinstance(reason, TooLong) else "unusable", str(reason))
                drops.add(file, line, str(reason))
                summary.drops.add(file, line, str(reason))
                continue
            usable += 1
            overlaps = bool(evaluated) and not evaluated.isdisjoint(asked_keys(content))
            if not _insert(database, number, content, screen.replies != "generate", seed, overlaps):
                drop(file, line, "duplicates", "it is a duplicate of an earlier row")
            elif overlaps:
                drop(file, line, "overlap", "its prompt is in the evaluation sets")
            else:
                summary.keep(source.name, content, screened)
        if not usable:
            useless.append((source, drops))
    return summary, useless


def conversations(database: sqlite3.Connection, selection: str, *values: int) -> list[Conversation]:
    """`selection` is a query that gives the rows' numbers."""
    found = []
    for (number,) in database.execute(selection, values).fetchall():
        origin, text = database.execute("SELECT origin, row FROM contents WHERE number = ?", (number,)).fetchone()
        row = json.loads(text)
        found.append(replace(parse_row(row), workload=row["workload"], origin=origin))
    return found


def _insert(
    database: sqlite3.Connection, source: int, conversation: Conversation, with_replies: bool, seed: int, overlaps: bool
) -> bool:
    *shorter, opening = history_keys(conversation)
    replies = conversation.replies_id if with_replies else _NO_REPLIES
    values = (source, conversation.id, replies, derive_seed(seed, conversation.id), opening, overlaps)
    added = database.execute("INSERT OR IGNORE INTO rows VALUES (NULL, ?, ?, ?, ?, ?, ?)", values)
    if not added.rowcount:
        return False
    content = (added.lastrowid, _storable(conversation.origin), json.dumps(conversation.as_row()))
    database.execute("INSERT INTO contents VALUES (?, ?, ?)", content)
    if shorter:
        database.executemany(
            "INSERT INTO extends VALUES (?, ?, ?)", ((added.lastrowid, *each) for each in enumerate(shorter))
        )
    return True


def _storable(text: str) -> str:
    """A file's name need not be valid UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
