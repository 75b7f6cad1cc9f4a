"""How sources will be read: the same pass as a run's, into an index that is then thrown away."""

import sqlite3
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from drafthead.data.conversation import Dialogue
from drafthead.data.corpus import bounded
from drafthead.data.exchanges import join_exchanges
from drafthead.data.index import connect, conversations, fill_index
from drafthead.data.screening import Screen
from drafthead.data.sources.spec import Source

_STREAMED_ROWS = 1000


class Shown(NamedTuple):
    origin: str
    prompt: str  # as the template renders it, before the last reply
    pieces: list[tuple[str, bool]]  # the sample's text in runs, and whether each carries loss
    tokens: int

    def as_json(self) -> dict[str, Any]:
        supervised = [text for text, carries_loss in self.pieces if carries_loss]
        return {"origin": self.origin, "prompt": self.prompt, "supervised": supervised, "tokens": self.tokens}


@dataclass(frozen=True)
class Inspection:
    figures: dict[str, Any]
    _database: sqlite3.Connection
    _screen: Screen

    def dropped(self, by_reason: bool = False) -> Iterator[tuple[str, int, str]]:
        """File, line and reason."""
        order = "file, reason, rowid" if by_reason else "rowid"
        return self._database.execute(f"SELECT file, line, reason FROM drops ORDER BY {order}")

    def samples(self, rows: int) -> Iterator[Shown]:
        """All samples of the first `rows` rows that were kept."""
        selection = "SELECT number FROM rows WHERE NOT overlaps ORDER BY number LIMIT ?"
        for conversation in conversations(self._database, selection, rows):
            chat, exchanges = Dialogue(conversation, self._screen.chat).chat, self._screen(conversation).exchanges
            for tokens, supervised, last in join_exchanges(exchanges):
                runs = groupby(zip(tokens, supervised, strict=True), lambda pair: pair[1])
                pieces = [(chat.spell([token for token, _ in run]), carries_loss) for carries_loss, run in runs]
                prompt, _, messages, _ = exchanges[last]
                rendered = chat.render(messages) if messages and chat.has_template else chat.spell(prompt)
                yield Shown(conversation.origin, rendered, pieces, len(tokens))


@contextmanager
def inspect_sources(
    sources: Sequence[Source], screen: Screen, evaluated: Set[int] = frozenset()
) -> Iterator[Inspection]:
    sources = [bounded(source, _STREAMED_ROWS) for source in sources]
    with TemporaryDirectory() as folder, connect(Path(folder) / "index.sqlite", writing=True) as database:
        summary, useless = fill_index(database, sources, screen, 0, evaluated)
        for source, drops in useless:
            if not drops.total:  # rows that are all dropped are something to show, but an empty file is not
                drops.refuse_all(source, kept=0)
        yield Inspection(summary.figures(), database, screen)
