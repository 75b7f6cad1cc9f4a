"""The usable rows of all sources in one SQLite file, so that removing repeats and shuffling need no memory."""

import hashlib
import itertools
import json
import sqlite3
from collections.abc import Iterator, Sequence, Set
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Conversation
from drafthead.data.filtering import SampleFilter, Summary, TooLong, check_usable, summary_lines
from drafthead.data.overlap import asked_keys, history_keys
from drafthead.data.reader import Drops, read_conversations, read_rows
from drafthead.data.rows import parse_row
from drafthead.data.settings import DataSettings
from drafthead.data.sources.files import find_files
from drafthead.data.sources.records import BadRow
from drafthead.data.sources.spec import Source
from drafthead.runtime.errors import InputError, RunError, first_line, require
from drafthead.runtime.files import atomic
from drafthead.runtime.hashing import derive_seed, digest, file_digest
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


_HELD_OUT_SHARE = 10  # at most one conversation in this many

# A row's family is the shortest request in the data that it extends, or else its own.
_FAMILIES = """
CREATE INDEX openings ON rows (opening);
CREATE TEMP TABLE members AS
SELECT number, source, id, replies, rank, COALESCE(
    (SELECT opening FROM extends WHERE extends.number = own.number
        AND EXISTS (SELECT 1 FROM rows WHERE rows.opening = extends.opening) ORDER BY depth LIMIT 1),
    own.opening) AS family
FROM rows AS own WHERE NOT overlaps;
CREATE TEMP TABLE held_families (family INTEGER PRIMARY KEY);
CREATE TEMP TABLE weights (source INTEGER PRIMARY KEY, weight REAL);
CREATE TABLE held_out (place INTEGER PRIMARY KEY, number INTEGER);
CREATE TABLE training (place INTEGER PRIMARY KEY, number INTEGER);
"""
# A family that makes up much of the data, such as all rows that open with "Hi", is the last to be held out.
_CHOOSE = """
INSERT INTO held_families SELECT family FROM members GROUP BY family ORDER BY COUNT(DISTINCT id) > ?, MIN(rank) LIMIT ?
"""
_HOLD_OUT = """
INSERT INTO held_out (number) SELECT number FROM (
    SELECT number, rank, ROW_NUMBER() OVER (PARTITION BY family ORDER BY rank, replies) AS nth
    FROM members WHERE family IN held_families
) WHERE nth = 1 ORDER BY rank
"""
_SHUFFLE = (
    "INSERT INTO training (number) SELECT number FROM members WHERE family NOT IN held_families ORDER BY rank, replies"
)
# A source's k-th row is due at k / weight, so that every stretch of the order has the weights' proportions.
_MIX = """
INSERT INTO training (number) SELECT number FROM (
    SELECT number, rank, (ROW_NUMBER() OVER (PARTITION BY source ORDER BY rank, replies) - 0.5) / weight AS due
    FROM members JOIN weights USING (source) WHERE family NOT IN held_families
) ORDER BY due, rank
"""


def split_rows(database: sqlite3.Connection, sources: Sequence[Source], most_held_out: int) -> dict[str, int]:
    """Fills the tables `held_out` and `training`, and returns their sizes."""
    database.executescript(_FAMILIES)
    rows, families = database.execute("SELECT COUNT(*), COUNT(DISTINCT family) FROM members").fetchone()
    held_out = max(min(most_held_out, max(families // _HELD_OUT_SHARE, 1), families - 1), 0)
    database.execute(_CHOOSE, (max(rows // _HELD_OUT_SHARE, 1), held_out))
    database.execute(_HOLD_OUT)
    database.executemany("INSERT INTO weights VALUES (?, ?)", enumerate(source.weight or 1 for source in sources))
    training = database.execute(_MIX if _is_mixed(sources) else _SHUFFLE).rowcount
    return {"training": training, "held_out": held_out, "set_aside": rows - training - held_out}


def fingerprint(database: sqlite3.Connection, sources: Sequence[Source]) -> str:
    """Of what the sources hold, whatever the order of their rows and the names of their files.

    It is `digest` of the list of (prompts, [replies]) in shuffled order, taken without holding that list.
    """
    state = hashlib.sha256(b"[[")
    rows = database.execute("SELECT id, replies FROM rows ORDER BY rank, id, replies")
    for count, (prompts, group) in enumerate(groupby(rows, lambda row: row[0])):
        state.update(b", " * bool(count) + json.dumps([prompts, [replies for _, replies in group]]).encode())
    state.update(b"]]")
    content = state.hexdigest()[:16]
    if not _is_mixed(sources):
        return content
    members = database.execute("SELECT source, COUNT(*), SUM(rank % 1000003) FROM rows GROUP BY source").fetchall()
    return digest(content, sorted((sources[source].weight or 1.0, *sums) for source, *sums in members))


def _is_mixed(sources: Sequence[Source]) -> bool:
    return len(sources) > 1 and any(source.weight for source in sources)


INDEX_FORMAT = 2  # raise it whenever the same source is read into other rows, so that older indexes are built again
_STREAMED_PER_NEEDED, _FEWEST_STREAMED = 10, 1000


class PromptIndex:
    def __init__(self, path: Path, settings: DataSettings, chat: Chat, max_length: int, seed: int) -> None:
        """Refuses a file that is not there or has no usable row, but reads no further yet."""
        self._path, self._settings, self._seed = path, settings, seed
        self._screen = SampleFilter(
            chat, max_length, "keep" if settings.replies == "keep" else "generate", settings.overlong
        )
        enough = max(_STREAMED_PER_NEEDED * settings.fewest_prompts, _FEWEST_STREAMED)
        self._sources = [bounded(Source.of(spec), enough) for spec in settings.sources]
        found = [find_files(source) for source in self._sources if not source.hub_id]
        self._files = [file for each in found for file in each.files]
        self._passed_over = [name for each in found for name in each.passed_over]
        for source in self._sources:
            if not source.hub_id:
                read_conversations(source, 1, self._screen, quietly=True)

    def build(self, evaluated: Set[int], vocabulary: str = "") -> None:
        """Unless it was built from the same. `vocabulary` is a hash of the tokenizer's.

        A Hub data set counts as the same while its options are, so a run keeps the rows that it first fetched.
        """
        screen, chat, held_out = self._screen, self._screen.chat, self._settings.held_out_prompts
        made_from = digest(
            [[asdict(source) for source in self._sources], [(str(file), _content(file)) for file in self._files]],
            self._passed_over,
            [vocabulary, chat.tokenizer.chat_template, chat.template_args, sorted(chat.end_tokens)],
            [screen.max_length, screen.replies, screen.overlong],
            [self._seed, held_out, sorted(evaluated)],
        )
        with suppress(RunError):  # damaged, or not there
            if (self._about("format"), self._about("made_from")) == (INDEX_FORMAT, made_from):
                return
        with atomic(self._path, private=True) as scratch, connect(scratch, writing=True) as database:
            summary, useless = fill_index(database, self._sources, screen, self._seed, evaluated)
            for source, drops in useless:
                drops.refuse_all(source, kept=0)
            require(summary.kept, "Every usable row of data.sources is in eval.data too. Evaluate on other prompts.")
            about = {
                "format": INDEX_FORMAT,
                "made_from": made_from,
                "figures": summary.figures() | split_rows(database, self._sources, held_out),
                "drops": summary.drops.describe(),
                "fingerprint": fingerprint(database, self._sources),
            }
            database.executemany("INSERT INTO about VALUES (?, ?)", [(k, json.dumps(v)) for k, v in about.items()])

    @property
    def fingerprint(self) -> str:
        return str(self._about("fingerprint"))

    @property
    def summary(self) -> dict[str, Any]:
        return dict(self._about("figures"))

    def describe(self) -> list[str]:
        figures = self.summary
        relatives = f", and {figures['set_aside']:,} of the same conversations set aside" * bool(figures["set_aside"])
        split = f"  {figures['training']:,} to train on, {figures['held_out']:,} held out{relatives}."
        return [*summary_lines(figures), *(f"  Dropped {each}" for each in self._about("drops")), split]

    def check_usable(self) -> None:
        check_usable(self.summary, self._settings.max_unusable)

    def prepare(self) -> None:
        """`build` has done the long work."""

    def held_out(self) -> list[Conversation]:
        with connect(self._path) as database:
            return conversations(database, "SELECT number FROM held_out ORDER BY place")

    def _shard(self, index: int) -> list[Conversation]:
        """Empty past the last one."""
        size = self._settings.prompts_per_shard
        with connect(self._path) as database:
            selection = "SELECT number FROM training WHERE place > ? ORDER BY place LIMIT ?"
            return conversations(database, selection, index * size, size)

    def shards(self) -> Iterator[list[Conversation]]:
        for index in itertools.count():
            if not (shard := self._shard(index)):
                return
            yield shard

    def _about(self, name: str) -> Any:
        with connect(self._path) as database:
            found = database.execute("SELECT value FROM about WHERE name = ?", (name,)).fetchone()
        return json.loads(found[0]) if found else None


def bounded(source: Source, rows: int) -> Source:
    """A stream may have no end within reach."""
    return replace(source, limit=rows) if source.streaming and not source.limit else source


def _content(file: Path) -> str:
    try:
        return file_digest(file)
    except OSError as error:
        raise InputError(f"Cannot read the data file {file}: {error.strerror}.") from error
