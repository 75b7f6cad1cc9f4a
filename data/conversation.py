"""A conversation, and the walk through its turns that replies and evaluation share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from drafthead.model.chat import Chat, Message
from drafthead.runtime.hashing import digest


@dataclass(frozen=True)
class Turn:
    messages: tuple[Message, ...]  # what was said since the last reply
    reply: str | None = None  # the data's own, if it has one


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    workload: str
    origin: str = field(default="", compare=False)  # file and line, for messages

    @cached_property
    def id(self) -> str:
        """From the prompts alone, so that seeds and splits survive reordering and renaming."""
        return digest([turn.messages for turn in self.turns])

    def as_row(self) -> dict[str, object]:
        messages: list[Message] = []
        for turn in self.turns:
            messages += [*turn.messages, {"role": "assistant", "content": turn.reply}]
        return {"workload": self.workload, "messages": messages}


class Dialogue:
    """Each turn's prompt holds the replies that were really given before it."""

    def __init__(self, conversation: Conversation, chat: Chat) -> None:
        self.conversation, self._chat = conversation, chat
        self.turn = 0
        self.messages: list[Message] = list(conversation.turns[0].messages)

    @property
    def finished(self) -> bool:
        return self.turn == len(self.conversation.turns)

    def prompt(self) -> list[int]:
        return self._chat.prompt(self.messages)

    def answer(self, reply: Sequence[int]) -> None:
        self.messages.append({"role": "assistant", "content": self._chat.text(reply)})
        self.turn += 1
        if not self.finished:
            self.messages += self.conversation.turns[self.turn].messages
