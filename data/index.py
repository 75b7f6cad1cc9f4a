"""The usable rows of all sources in one SQLite file, with their held-out split and their shuffled order.

SQLite removes the duplicates and sorts, so memory does not grow with the data. All cores parse and tokenise the rows,
and one process writes them in their order. All ranks read the same file.
"""

import hashlib
import json
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import count, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from drafthead.chat.chat import Chat
from drafthead.chat.images import ImageReader
from drafthead.data.conversation import Conversation
from drafthead.data.filtering import RowStatistics, SampleFilter, Summary, TooLong, summary_lines
from drafthead.data.overlap import all_prompt_keys, history_keys
from drafthead.data.reader import Drops, parse_record, read_conversations, read_records
from drafthead.data.row_images import allowed_hosts
from drafthead.data.rows import parse_row
from drafthead.data.settings import DataSettings
from drafthead.data.shard_rows import ShardRows
from drafthead.data.sources.files import find_files
from drafthead.data.sources.records import BadRow, Record
from drafthead.data.sources.spec import Source
from drafthead.data.store import HELD_OUT, shard_name
from drafthead.runtime.errors import InputError, RunError, first_line, require
from drafthead.runtime.files import atomic
from drafthead.runtime.hashing import derive_seed, digest, file_digest, file_version
from drafthead.runtime.parallel import parallel_map
from drafthead.runtime.progress import say

INDEX_FORMAT = 3  # raise it whenever the same source is read into other rows, so that older indexes are built again
_SAY_EVERY, _SAY_EVERY_WITH_IMAGES = 100_000, 200  # rows
_NO_REPLIES = digest([])
_HELD_OUT_SHARE = 10  # at most one conversation in this many is held out
_STREAMED_PER_NEEDED, _FEWEST_STREAMED = 10, 1000  # rows taken from a stream: per prompt needed, and at least

# `rank` is a row's sort key in the shuffle. `opening` is a hash of its first request, and `extends` has the hashes of
# the shorter requests in that request's history. `overlaps` marks a row that has an evaluation prompt.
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
CREATE TABLE image_files (path TEXT PRIMARY KEY, version TEXT);
CREATE TABLE about (name TEXT PRIMARY KEY, value TEXT);
"""
# A family is the rows of one conversation, which stay on one side of the split. It is named by the shortest request
# in the data that a row extends, or else by the row's own.
_FAMILIES = """
CREATE INDEX openings ON rows (opening);
CREATE TEMP TABLE members AS
SELECT number, source, id, replies, rank, COALESCE(
    (SELECT opening FROM extends WHERE extends.number = own.number
        AND EXISTS (SELECT 1 FROM rows WHERE rows.opening = extends.opening) ORDER BY depth LIMIT 1),
    own.opening) AS family
FROM rows AS own WHERE NOT overlaps;
CREATE TEMP TABLE answered (key TEXT PRIMARY KEY, is_held_out INTEGER);
CREATE TEMP TABLE held_families (family INTEGER PRIMARY KEY);
CREATE TEMP TABLE weights (source INTEGER PRIMARY KEY, weight REAL);
CREATE TABLE held_out (place INTEGER PRIMARY KEY, number INTEGER);
CREATE TABLE training (place INTEGER PRIMARY KEY, number INTEGER);
"""
# A family that makes up much of the data, such as all rows that open with "Hi", is the last to be held out. In a run
# that has replies, the families that were trained on are never held out, and those that were held out stay so.
_CHOOSE = """
INSERT INTO held_families SELECT family FROM members LEFT JOIN answered ON key = id || replies
GROUP BY family HAVING COALESCE(MIN(is_held_out), 1) ORDER BY COUNT(DISTINCT id) > ?, MIN(rank) LIMIT ?
"""
_KEEP_HELD_OUT = """
INSERT OR IGNORE INTO held_families SELECT family FROM members JOIN answered ON key = id || replies WHERE is_held_out
"""
_HOLD_OUT = """
INSERT INTO held_out (number) SELECT number FROM (
    SELECT number, rank, ROW_NUMBER() OVER (PARTITION BY family ORDER BY is_held_out IS NOT 1, rank, replies) AS nth
    FROM members LEFT JOIN answered ON key = id || replies WHERE family IN held_families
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


@contextmanager
def connect(path: Path, writing: bool = False) -> Iterator[sqlite3.Connection]:
    """Open the index without locks, which network filesystems often lack. It is written once, by one process."""
    options = "nolock=1" if writing else "immutable=1&mode=ro"
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{options}", uri=True)) as database, database:
            yield database
    except sqlite3.DatabaseError as error:
        advice = "Make room there and in TMPDIR" if writing else "Delete it"
        raise RunError(f"Cannot use {path}: {first_line(error)}. {advice}, then run the same command.") from error


def fill_index(
    database: sqlite3.Connection,
    sources: Sequence[Source],
    sample_filter: SampleFilter,
    seed: int,
    eval_keys: Set[int],
    allow_all_dropped: bool = False,
) -> Summary:
    """Read and filter all rows into an empty database. `eval_keys` are the `prompt_key`s of the prompts to keep out."""
    database.executescript(_SCHEMA)
    summary = Summary()

    def drop(file: str, line: int, cause: str, reason: str) -> None:
        summary.removed[cause] += 1
        database.execute("INSERT INTO drops VALUES (?, ?, ?)", (_storable(file), line, _storable(reason)))

    for number, source in enumerate(sources):
        drops, usable = Drops(), 0
        source = source.for_target(sample_filter.chat.takes_images)
        records = read_records(source, summary.warnings.append)
        with closing(parallel_map(partial(_make_entry, source, sample_filter, seed, eval_keys), records)) as entries:
            for rows_read, (file, line, entry) in enumerate(entries, start=1):
                if rows_read % (_SAY_EVERY_WITH_IMAGES if summary.images else _SAY_EVERY) == 0:
                    say(f"Reading {source.path}: {rows_read:,} rows")
                if isinstance(entry, BadRow):
                    drop(file, line, "too_long" if isinstance(entry, TooLong) else "unusable", str(entry))
                    drops.add(file, line, str(entry))
                    summary.drops.add(file, line, str(entry))
                    continue
                usable += 1
                if not _insert(database, number, entry):
                    drop(file, line, "duplicates", "it is a duplicate of an earlier row")
                elif entry.overlaps:
                    drop(file, line, "overlap", "its prompt is in the evaluation sets")
                else:
                    summary.keep(source.name, entry.statistics)
        if not (allow_all_dropped and drops.total):
            drops.require_usable(source, usable)
    return summary


class _Entry(NamedTuple):
    """What the index stores of a usable row. The fields are named after the columns of `_SCHEMA`."""

    id: str
    replies: str
    rank: int
    opening: int
    overlaps: bool
    origin: str
    row: str
    extends: list[int]
    image_files: list[str]
    statistics: RowStatistics


def _make_entry(
    source: Source, sample_filter: SampleFilter, seed: int, eval_keys: Set[int], record: Record
) -> tuple[str, int, _Entry | BadRow]:
    """All the work on a row that does not depend on other rows, so that any core can do it."""
    file, line, conversation = parse_record(source, record)
    if isinstance(conversation, BadRow):
        return file, line, conversation
    try:
        result = sample_filter(conversation)
    except BadRow as reason:
        return file, line, reason
    *shorter, opening = history_keys(conversation)
    entry = _Entry(
        id=conversation.id,
        replies=_NO_REPLIES if sample_filter.replies == "generate" else conversation.replies_id,
        rank=derive_seed(seed, conversation.id),
        opening=opening,
        overlaps=bool(eval_keys) and not eval_keys.isdisjoint(all_prompt_keys(conversation)),
        origin=_storable(conversation.origin),
        row=json.dumps(conversation.as_row()),
        extends=shorter,
        image_files=[image.location() for image in conversation.images if isinstance(image.source, Path)],
        statistics=RowStatistics.of(conversation, result),
    )
    return file, line, entry


def _insert(database: sqlite3.Connection, source: int, entry: _Entry) -> bool:
    """Add a row and return True, unless it is a duplicate."""
    values = (source, entry.id, entry.replies, entry.rank, entry.opening, entry.overlaps)
    added = database.execute("INSERT OR IGNORE INTO rows VALUES (NULL, ?, ?, ?, ?, ?, ?)", values)
    if not added.rowcount:
        return False
    number = added.lastrowid
    database.execute("INSERT INTO contents VALUES (?, ?, ?)", (number, entry.origin, entry.row))
    database.executemany("INSERT INTO extends VALUES (?, ?, ?)", ((number, *each) for each in enumerate(entry.extends)))
    versions = ((json.dumps(path), _version(path)) for path in entry.image_files)
    database.executemany("INSERT OR IGNORE INTO image_files VALUES (?, ?)", versions)
    return True


def _version(path: str) -> str:
    """Hashing all images at every start would take as long as building the index again."""
    try:
        return digest(file_version(Path(path)))
    except OSError:
        return ""


def _storable(text: str) -> str:
    """SQLite takes only valid UTF-8, which a file's name need not be."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def select_conversations(database: sqlite3.Connection, query: str, *values: int | str) -> list[Conversation]:
    """The conversations whose row numbers `query` selects, in that order."""
    found = []
    for (number,) in database.execute(query, values).fetchall():
        origin, text = database.execute("SELECT origin, row FROM contents WHERE number = ?", (number,)).fetchone()
        row = json.loads(text)
        try:
            conversation = parse_row(row, image_reader=lambda _: ImageReader(Path()))
        except BadRow as reason:
            raise InputError(f"{origin} can no longer be read: {reason}. Restore it, and run again.") from None
        found.append(replace(conversation, workload=row["workload"], origin=origin))
    return found


def _split(
    database: sqlite3.Connection, sources: Sequence[Source], max_held_out: int, answered: Mapping[str, Sequence[str]]
) -> dict[str, int]:
    """Fill the tables `held_out` and `training`. The other rows of the held-out families are `set_aside`."""
    database.executescript(_FAMILIES)
    keys = ((key, shard.startswith(HELD_OUT)) for shard, keys in answered.items() for key in keys)
    database.executemany("INSERT OR IGNORE INTO answered VALUES (?, ?)", keys)
    rows, families = database.execute("SELECT COUNT(*), COUNT(DISTINCT family) FROM members").fetchone()
    held_out = max(min(max_held_out, max(families // _HELD_OUT_SHARE, 1), families - 1), 0)
    database.execute(_CHOOSE, (max(rows // _HELD_OUT_SHARE, 1), held_out))
    database.execute(_KEEP_HELD_OUT)
    held_out = database.execute(_HOLD_OUT).rowcount
    database.executemany("INSERT INTO weights VALUES (?, ?)", enumerate(source.weight or 1 for source in sources))
    training = database.execute(_MIX if _is_weighted(sources) else _SHUFFLE).rowcount
    return {"training": training, "held_out": held_out, "set_aside": rows - training - held_out}


def _fingerprint(database: sqlite3.Connection, sources: Sequence[Source]) -> str:
    """A hash of what the sources hold, whatever the order of their rows and the names of their files.

    Runs store it. It equals `digest` of the shuffled list of (id, [replies ids]), computed without holding that list.
    """
    state = hashlib.sha256(b"[[")
    rows = database.execute("SELECT id, replies FROM rows ORDER BY rank, id, replies")
    for number, (prompts, group) in enumerate(groupby(rows, lambda row: row[0])):
        state.update(b", " * bool(number) + json.dumps([prompts, [replies for _, replies in group]]).encode())
    state.update(b"]]")
    content = state.hexdigest()[:16]
    if not _is_weighted(sources):
        return content
    members = database.execute("SELECT source, COUNT(*), SUM(rank % 1000003) FROM rows GROUP BY source").fetchall()
    return digest(content, sorted((sources[source].weight or 1.0, *sums) for source, *sums in members))


def _is_weighted(sources: Sequence[Source]) -> bool:
    return len(sources) > 1 and any(source.weight for source in sources)


class PromptIndex:
    """The prompts of a run that has `data.sources`, as a held-out set and numbered shards."""

    def __init__(
        self, path: Path, settings: DataSettings, chat: Chat, max_length: int, seed: int, rows: ShardRows | None = None
    ) -> None:
        """Refuse a file that is missing or has no usable row. Nothing more is read until `build`."""
        self._path, self._settings, self._seed = path, settings, seed
        self._rows = rows or ShardRows(path.with_suffix(".rows"), may_write=False)
        self.shard_size = settings.prompts_per_shard
        self._filter = SampleFilter(
            chat, max_length, "keep" if settings.replies == "keep" else "generate", settings.overlong
        )
        stream_limit = max(_STREAMED_PER_NEEDED * settings.fewest_prompts, _FEWEST_STREAMED)
        self._sources = [limit_stream(Source.of(spec), stream_limit) for spec in settings.sources]
        found = [find_files(source) for source in self._sources if not source.hub_id]
        self._files = [file for files, _ in found for file in files]
        self._skipped = [name for _, skipped in found for name in skipped]
        for source in self._sources:
            if not source.hub_id:
                read_conversations(source.for_target(chat.takes_images), 1, self._filter, quietly=True)

    def build(self, eval_keys: Set[int], tokenizer_hash: str = "") -> None:
        """Build the index, unless one was built from the same files and settings.

        A Hub data set counts as unchanged while its options are, so a run keeps the rows that it first fetched.
        """
        sample_filter, chat, held_out = self._filter, self._filter.chat, self._settings.held_out_prompts
        made_from = digest(
            [[asdict(source) for source in self._sources], [(str(file), _content_hash(file)) for file in self._files]],
            self._skipped,
            [tokenizer_hash, chat.tokenizer.chat_template, chat.template_args, sorted(chat.end_tokens)],
            [sample_filter.max_length, sample_filter.replies, sample_filter.overlong],
            [self._seed, held_out, sorted(eval_keys), allowed_hosts()],
        )
        with suppress(RunError):  # the index is damaged or missing
            if (self._metadata("format"), self._metadata("made_from")) == (
                INDEX_FORMAT,
                made_from,
            ) and self._has_same_images():
                return
        with atomic(self._path, private=True) as scratch, connect(scratch, writing=True) as database:
            summary = fill_index(database, self._sources, sample_filter, self._seed, eval_keys)
            require(summary.kept, "Every usable row of data.sources is in eval.data too. Evaluate on other prompts.")
            metadata = {
                "format": INDEX_FORMAT,
                "made_from": made_from,
                "figures": summary.as_json() | _split(database, self._sources, held_out, self._rows.read()),
                "drops": summary.drops.describe(),
                "fingerprint": _fingerprint(database, self._sources),
            }
            database.executemany("INSERT INTO about VALUES (?, ?)", [(k, json.dumps(v)) for k, v in metadata.items()])

    def _has_same_images(self) -> bool:
        """A row that was dropped for its image is read again, since the file may be there now."""
        with connect(self._path) as database:
            if database.execute("SELECT 1 FROM drops WHERE reason LIKE 'the image %' LIMIT 1").fetchone():
                return False
            files = database.execute("SELECT path, version FROM image_files")
            return all(_version(json.loads(path)) == version for path, version in files)

    @property
    def fingerprint(self) -> str:
        return str(self._metadata("fingerprint"))

    @property
    def summary(self) -> dict[str, Any]:
        return dict(self._metadata("figures"))

    def describe(self) -> list[str]:
        summary = self.summary
        relatives = f", and {summary['set_aside']:,} of the same conversations set aside" * bool(summary["set_aside"])
        split = f"  {summary['training']:,} to train on, {summary['held_out']:,} held out{relatives}."
        return [*summary_lines(summary), *(f"  Dropped {each}" for each in self._metadata("drops")), split]

    def check_usable(self) -> None:
        unusable, read, allowed = self.summary["removed"]["unusable"], self.summary["read"], self._settings.max_unusable
        require(
            unusable <= allowed * read,
            f"{unusable:,} of {read:,} rows ({unusable / max(read, 1):.0%}) are unusable, more than the {allowed:.0%} "
            "that data.max_unusable allows. `drafthead inspect` lists them all: mend them, or raise data.max_unusable.",
        )

    def check_most_rows_fit(self) -> None:
        too_long, read, limit = self.summary["removed"]["too_long"], self.summary["read"], self._filter.max_length
        require(
            2 * too_long <= read,
            f"{too_long:,} of {read:,} rows leave no room for a reply in the target's context of {limit:,} tokens. "
            f"Shorten them, or add data.max_length={limit} to train on the other rows alone.",
        )

    def sample(self, size: int) -> list[Conversation]:
        """Rows at random from all sources, the same on every call."""
        with connect(self._path) as database:
            query = "SELECT number FROM rows WHERE NOT overlaps ORDER BY rank, id, replies LIMIT ?"
            return select_conversations(database, query, size)

    def holds_answered_rows(self) -> bool:
        """Whether every row that a shard answers is still in the sources, so that they have only gained rows."""
        missing = {key for keys in self._rows.read().values() for key in keys}
        with connect(self._path) as database:
            missing.difference_update(key for (key,) in database.execute("SELECT id || replies FROM rows"))
        return not missing

    def has_unanswered_rows(self) -> bool:
        answered = {key for keys in self._rows.read().values() for key in keys}
        return any(key not in answered for key in self._ordered("training"))

    def record_rows_by_position(self, shards: Collection[str], size: int, fingerprint: str) -> None:
        """Record the rows of a store that has no such record. Its shards took `size` rows each, in the index's order.

        That holds only for an index of the sources that the store was written from, which had this `fingerprint`.
        """
        with suppress(RunError):  # the index is damaged or missing
            if self.fingerprint == fingerprint:
                training = self._ordered("training")
                for number, keys in enumerate(iter(lambda: list(islice(training, size)), [])):
                    if shard_name(number) in shards:
                        self._rows.write(shard_name(number), keys)
                self._rows.write(HELD_OUT, list(self._ordered("held_out")))

    def prepare(self) -> None:
        """Unlike self-written prompts, these need no work after `build`."""

    def held_out(self) -> list[Conversation]:
        return [row for shard in self.held_out_shards().values() for row in shard]

    def held_out_shards(self) -> dict[str, list[Conversation]]:
        """The held-out rows by shard, with the newest first. Rows that were added to the sources get a new one."""
        shards = {name: keys for name, keys in self._rows.read().items() if name.startswith(HELD_OUT)}
        answered = {key for keys in shards.values() for key in keys}
        if (new := [key for key in self._ordered("held_out") if key not in answered]) or HELD_OUT not in shards:
            name = next(name for n in count() if (name := f"{HELD_OUT}-{n}" if n else HELD_OUT) not in shards)
            self._rows.write(name, new)
            shards[name] = new
        newest_first = sorted(shards, key=lambda name: (len(name), name), reverse=True)
        return {name: self._rows_with(shards[name]) for name in newest_first}

    def shards(self) -> Iterator[list[Conversation]]:
        """The training prompts, the same on every call. None repeats, and none is held out."""
        recorded = self._rows.read()
        answered = {key for keys in recorded.values() for key in keys}
        unanswered = (key for key in self._ordered("training") if key not in answered)
        for name in map(shard_name, count()):
            if name not in recorded:
                if not (keys := list(islice(unanswered, self.shard_size))):
                    return
                self._rows.write(name, keys)
            yield self._rows_with(recorded.get(name) or keys)

    def _ordered(self, table: str) -> Iterator[str]:
        """The key of each row of `held_out` or `training`, in order. A key is the hashes of its prompts and replies."""
        with connect(self._path) as database:
            query = f"SELECT id || replies FROM {table} JOIN rows USING (number) ORDER BY place"
            yield from (key for (key,) in database.execute(query))

    def _rows_with(self, keys: Sequence[str]) -> list[Conversation]:
        query = "SELECT number FROM rows WHERE rank = ? AND id || replies = ?"
        with connect(self._path) as database:
            ranks = (derive_seed(self._seed, key[: -len(_NO_REPLIES)]) for key in keys)
            return [
                row for pair in zip(ranks, keys, strict=True) for row in select_conversations(database, query, *pair)
            ]

    def _metadata(self, name: str) -> Any:
        with connect(self._path) as database:
            found = database.execute("SELECT value FROM about WHERE name = ?", (name,)).fetchone()
        return json.loads(found[0]) if found else None


def limit_stream(source: Source, rows: int) -> Source:
    """Give a streamed source a limit if it has none, since a stream may be endless."""
    return replace(source, limit=rows) if source.streaming and not source.limit else source


def _content_hash(file: Path) -> str:
    try:
        return file_digest(file)
    except OSError as error:
        raise InputError(f"Cannot read the data file {file}: {error.strerror}.") from error
