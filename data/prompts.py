"""The prompts of a run, as a held-out set and numbered shards: from the user's files, or self-written."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Protocol

from drafthead.data.conversation import Conversation, Dialogue, Turn
from drafthead.data.openings import draw_opening
from drafthead.data.reader import read_conversations
from drafthead.data.rows import BadRow
from drafthead.data.settings import DataSettings
from drafthead.inference.engine import Engine
from drafthead.inference.request import Request
from drafthead.inference.sampling import Sampling
from drafthead.model.chat import Chat
from drafthead.model.target import Target
from drafthead.runtime.errors import InputError
from drafthead.runtime.files import user_path, write_text
from drafthead.runtime.hashing import derive_seed, digest
from drafthead.runtime.progress import Progress, say

HELD_OUT = "held-out"
_HELD_OUT_SHARE = 10  # at most one prompt in this many
_PROMPT_TOKENS = 80
_UP_TO_LAST_STOP = re.compile(r".*(?:[.?!](?=\s)|\n)", re.DOTALL)


def shard_name(index: int) -> str:
    return f"{index:05d}"


class PromptSource(Protocol):
    def prepare(self) -> None:
        """Do the long work that is certain to be needed."""

    def held_out(self) -> list[Conversation]: ...

    def shards(self) -> Iterator[list[Conversation]]:
        """Training prompts, the same on every call. None repeats, and none is held out."""


class FilePrompts:
    def __init__(self, settings: DataSettings, chat: Chat, max_length: int, seed: int) -> None:
        def check(conversation: Conversation) -> None:
            if settings.replies == "keep" and not conversation.turns[0].reply:
                raise BadRow("it has no reply to keep")
            try:
                length = len(Dialogue(conversation, chat).prompt())
            except InputError:
                raise BadRow("the chat template refuses its messages") from None
            if length + 2 > max_length:
                raise BadRow(f"its prompt leaves no room for a reply in {max_length:,} tokens (data.max_length)")

        rows = [row for name in settings.sources for row in read_conversations(user_path(name), None, check)]
        kept = settings.replies == "keep"
        groups: dict[str, dict[str, Conversation]] = {}  # rows with the same prompts stay on one side of the split
        for row in rows:
            groups.setdefault(row.id, {})[digest([turn.reply for turn in row.turns if kept])] = row
        order = sorted(groups, key=lambda prompts: derive_seed(seed, prompts))
        held_out = min(settings.held_out_prompts, max(len(order) // _HELD_OUT_SHARE, 1), len(order) - 1)
        self._held_out = [groups[prompts][min(groups[prompts])] for prompts in order[:held_out]]
        self._training = [groups[prompts][key] for prompts in order[held_out:] for key in sorted(groups[prompts])]
        self._shard_size = settings.prompts_per_shard
        self.fingerprint = digest([(prompts, sorted(groups[prompts])) for prompts in order])
        repeats = len(rows) - sum(map(len, groups.values()))
        say(
            f"Read {len(rows):,} rows: {len(self._training):,} to train on, {held_out:,} held out, {repeats:,} repeats."
        )

    def prepare(self) -> None:
        pass

    def held_out(self) -> list[Conversation]:
        return self._held_out

    def shards(self) -> Iterator[list[Conversation]]:
        for start in range(0, len(self._training), self._shard_size):
            yield self._training[start : start + self._shard_size]


class SelfPrompts:
    """The target goes on from the first words of a user's turn. Shards are written once, as they are needed."""

    def __init__(
        self, folder: Path, settings: DataSettings, chat: Chat, load_target: Callable[[], Target], seed: int
    ) -> None:
        self._folder, self._settings, self._chat = folder, settings, chat
        self._load_target, self._seed = load_target, seed

    def prepare(self) -> None:
        settings = self._settings
        size = settings.prompts_per_shard
        sizes = {HELD_OUT: settings.held_out_prompts}
        sizes |= {shard_name(index): size for index in range(-(-settings.fewest_prompts // size))}
        missing = {name: size for name, size in sizes.items() if not self._path(name).exists()}
        if missing:
            self._load_target()  # before the clock starts
        total = sum(sizes.values())
        with Progress("Writing prompts", total, "prompts", total - sum(missing.values())) as progress:
            for name, size in missing.items():
                self._write(name, size, progress.advance)

    def held_out(self) -> list[Conversation]:
        return self._read(HELD_OUT, self._settings.held_out_prompts, set())

    def shards(self) -> Iterator[list[Conversation]]:
        seen = {conversation.id for conversation in self.held_out()}
        for index in count():
            shard = self._read(shard_name(index), self._settings.prompts_per_shard, seen)
            if not shard:  # the target has nothing new to ask
                return
            yield shard

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.jsonl"

    def _read(self, name: str, size: int, seen: set[str]) -> list[Conversation]:
        if not self._path(name).exists():
            self._write(name, size, lambda _: None)
        fresh = {row.id: row for row in read_conversations(self._path(name)) if row.id not in seen}
        seen.update(fresh)
        return list(fresh.values())

    def _write(self, name: str, size: int, advance: Callable[[int], None]) -> None:
        chat, engine = self._chat, Engine(self._load_target(), batch_size=self._settings.batch_size)
        seeds = [derive_seed(self._seed, "prompt", name, row) for row in range(size)]
        first = 0 if name == HELD_OUT else int(name) * size
        openings = [draw_opening(first + row, seed) for row, seed in enumerate(seeds)]
        room = min(self._settings.max_length, engine.target.source.context)
        generations = []
        for (_, opening), seed in zip(openings, seeds, strict=True):
            start = chat.user_opening(opening)
            length = max(min(_PROMPT_TOKENS, (room - len(start)) // 3), 1)  # the reply needs the rest
            generations.append(engine.add(Request(start, length, Sampling(1.0, 50, seed=seed), chat.control_tokens)))
        for advanced in engine.steps(generations):
            advance(sum(generation.finish_reason is not None for generation in advanced))
        conversations = []
        for (workload, opening), generation in zip(openings, generations, strict=True):
            text = _continuation(chat, generation.request.prompt, generation.tokens)
            if generation.finish_reason == "length" and (whole := _UP_TO_LAST_STOP.match(text)):
                text = whole.group()
            message = {"role": "user", "content": (opening + text).strip()}
            conversations.append(Conversation((Turn((message,)),), workload))
        write_conversations(self._path(name), conversations)


def _continuation(chat: Chat, start: Sequence[int], tokens: Sequence[int]) -> str:
    """Decoded alone, the tokens would lose their leading space under SentencePiece."""
    return chat.text([*start, *tokens])[len(chat.text(start)) :]


def write_conversations(path: Path, conversations: Sequence[Conversation]) -> None:
    write_text(path, "".join(json.dumps(conversation.as_row()) + "\n" for conversation in conversations))
