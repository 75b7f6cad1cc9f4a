"""The prompts of a run, as a held-out set and numbered shards."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from drafthead.data.conversation import Conversation
from drafthead.runtime.files import write_text

HELD_OUT = "held-out"


def shard_name(index: int) -> str:
    return f"{index:05d}"


class PromptSource(Protocol):
    def prepare(self) -> None:
        """Do the long work that is certain to be needed."""

    def held_out(self) -> list[Conversation]: ...

    def shards(self) -> Iterator[list[Conversation]]:
        """Training prompts, the same on every call. None repeats, and none is held out."""


def write_conversations(path: Path, conversations: Sequence[Conversation]) -> None:
    write_text(path, "".join(json.dumps(conversation.as_row()) + "\n" for conversation in conversations), private=True)
