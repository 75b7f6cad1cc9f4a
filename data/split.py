"""The held-out conversations and the order of the others, worked out inside the index."""

import hashlib
import json
import sqlite3
from collections.abc import Sequence
from itertools import groupby

from drafthead.data.sources.spec import Source
from drafthead.runtime.hashing import digest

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
