"""The prompts of a run, as a held-out set and numbered shards, and those from the user's files."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from drafthead.data.conversation import Conversation, Dialogue
from drafthead.data.reader import read_conversations
from drafthead.data.rows import BadRow
from drafthead.data.settings import DataSettings
from drafthead.model.chat import Chat
from drafthead.runtime.errors import InputError
from drafthead.runtime.files import user_path, write_text
from drafthead.runtime.hashing import derive_seed, digest
from drafthead.runtime.progress import say

HELD_OUT = "held-out"
_HELD_OUT_SHARE = 10  # at most one prompt in this many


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


def write_conversations(path: Path, conversations: Sequence[Conversation]) -> None:
    write_text(path, "".join(json.dumps(conversation.as_row()) + "\n" for conversation in conversations))
