"""The prompts of a run that has `data.sources`: read once, then served from an index that all ranks share."""

import json
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Conversation
from drafthead.data.filtering import SampleFilter
from drafthead.data.index import connect, conversations, fill_index
from drafthead.data.reader import read_conversations
from drafthead.data.settings import DataSettings
from drafthead.data.sources.files import find_files
from drafthead.data.sources.spec import Source
from drafthead.data.split import fingerprint, split_rows
from drafthead.data.summary import summary_lines
from drafthead.runtime.errors import InputError, RunError, require
from drafthead.runtime.files import atomic
from drafthead.runtime.hashing import digest, file_digest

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
    def figures(self) -> dict[str, Any]:
        return dict(self._about("figures"))

    def describe(self) -> list[str]:
        figures = self.figures
        relatives = f", and {figures['set_aside']:,} of the same conversations set aside" * bool(figures["set_aside"])
        split = f"  {figures['training']:,} to train on, {figures['held_out']:,} held out{relatives}."
        return [*summary_lines(figures), *(f"  Dropped {each}" for each in self._about("drops")), split]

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
        for index in count():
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
