"""How sources will be read: the same pass as a run's, into an index that is then thrown away."""

import sqlite3
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Dialogue
from drafthead.data.exchanges import join_exchanges, rendered_prompt
from drafthead.data.filtering import SampleFilter
from drafthead.data.index import bounded, connect, conversations, fill_index
from drafthead.data.sources.spec import Source

_STREAMED_ROWS = 1000


class Shown(NamedTuple):
    origin: str
    prompt: str  # as the template renders it, before the last reply
    tokens: int
    runs: list[tuple[list[int], bool]]  # the sample's tokens in runs, and whether each carries loss
    chat: Chat

    @property
    def pieces(self) -> list[tuple[str, bool]]:
        return [(self.chat.decode(run), carries_loss) for run, carries_loss in self.runs]

    def as_json(self) -> dict[str, Any]:
        supervised = [self.chat.decode(run) for run, carries_loss in self.runs if carries_loss]
        return {"origin": self.origin, "prompt": self.prompt, "supervised": supervised, "tokens": self.tokens}


@dataclass(frozen=True)
class Inspection:
    figures: dict[str, Any]
    _database: sqlite3.Connection
    _screen: SampleFilter

    def dropped(self, by_reason: bool = False) -> Iterator[tuple[str, int, str]]:
        """File, line and reason."""
        order = "file, reason, rowid" if by_reason else "rowid"
        return self._database.execute(f"SELECT file, line, reason FROM drops ORDER BY {order}")

    def samples(self, rows: int) -> Iterator[Shown]:
        """All samples of the first `rows` rows that were kept."""
        selection = "SELECT number FROM rows WHERE NOT overlaps ORDER BY number LIMIT ?"
        for conversation in conversations(self._database, selection, rows):
            dialogue, exchanges = Dialogue(conversation, self._screen.chat), self._screen(conversation).exchanges
            chat = dialogue.chat
            for tokens, supervised, last in join_exchanges(exchanges):
                exchange = exchanges[last]
                prompt = (
                    rendered_prompt(exchanges[: last + 1]) if exchange.reply else chat.render_prompt(dialogue.messages)
                )
                if not (prompt and chat.has_template):
                    prompt = chat.decode(tokens[: exchange.prompt_length])
                yield Shown(conversation.origin, prompt, len(tokens), list(_runs(tokens, supervised)), chat)


def _runs(tokens: list[int], supervised: list[bool]) -> Iterator[tuple[list[int], bool]]:
    flags, start = bytes(supervised), 0
    while start < len(tokens):
        change = flags.find(not supervised[start], start)
        end = len(tokens) if change < 0 else change
        yield tokens[start:end], supervised[start]
        start = end


@contextmanager
def inspect_sources(
    sources: Sequence[Source], screen: SampleFilter, evaluated: Set[int] = frozenset()
) -> Iterator[Inspection]:
    sources = [bounded(source, _STREAMED_ROWS) for source in sources]
    with TemporaryDirectory() as folder, connect(Path(folder) / "index.sqlite", writing=True) as database:
        summary, useless = fill_index(database, sources, screen, 0, evaluated)
        for source, drops in useless:
            if not drops.total:  # rows that are all dropped are something to show, but an empty file is not
                drops.refuse_all(source, kept=0)
        yield Inspection(summary.figures(), database, screen)
