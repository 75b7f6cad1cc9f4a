"""A conversation, and the walk through its turns that replies and evaluation share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from drafthead.chat.chat import Chat, Message
from drafthead.runtime.hashing import digest

# A completion's prompt is continued with no template. Text is a prompt to a chat model, and else a document.
Kind = Literal["chat", "completion", "text"]

_NO_REPLY: Message = {"role": "assistant", "content": None}


@dataclass(frozen=True)
class Turn:
    messages: tuple[Message, ...]  # what was said since the last reply; for a logged request, its whole history
    reply: Message | None = None  # the data's own, if it has one
    cut_off: bool = False  # that reply met a length limit


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    workload: str = ""
    origin: str = field(default="", compare=False)  # file and line, for messages
    tools: Sequence[Mapping[str, Any]] = ()
    template_args: Mapping[str, Any] = field(default_factory=dict)
    kind: Kind = "chat"
    shape: str = field(default="", compare=False)  # how its row was read
    columns: Mapping[str, str] = field(default_factory=dict, compare=False)
    unused_columns: tuple[str, ...] = field(default=(), compare=False)

    @cached_property
    def id(self) -> str:
        """From the prompts alone, so that seeds and splits survive reordering and renaming."""
        prompts = [turn.messages for turn in self.turns]
        options = (list(self.tools), dict(self.template_args), self.kind == "completion")
        return digest(prompts, *options) if any(options) else digest(prompts)

    @property
    def replies_id(self) -> str:
        replies = [turn.reply for turn in self.turns]
        return digest(
            [reply["content"] if reply and reply.keys() == {"role", "content"} else reply for reply in replies]
        )

    def as_row(self) -> dict[str, Any]:
        """A row that reads back as this conversation."""
        first = self.turns[0]
        row: dict[str, Any] = {"workload": self.workload}
        if self.kind == "text":
            return row | {"text": first.messages[0]["content"]}
        if self.kind == "completion":
            choice = {"text": first.reply["content"], **_ending(first)} if first.reply else {}
            return row | {"request": {"prompt": first.messages[0]["content"]}, "response": {"choices": [choice]}}
        messages: list[Message] = []
        for turn in self.turns:
            messages += [{**each, "weight": 0} if each["role"] == "assistant" else each for each in turn.messages]
            messages.append({**_NO_REPLY, **(turn.reply or {}), **_ending(turn)})
        if messages[-1] == _NO_REPLY and messages[-2]["role"] != "assistant":
            messages.pop()  # it says nothing, and could take the row past the limit on messages
        options = {"tools": list(self.tools), "chat_template_kwargs": dict(self.template_args)}
        return row | {"messages": messages} | {key: value for key, value in options.items() if value}


def _ending(turn: Turn) -> dict[str, str]:
    return {"finish_reason": "length"} if turn.cut_off else {}


class Dialogue:
    """Each turn's prompt holds the replies that were really given before it."""

    def __init__(self, conversation: Conversation, chat: Chat) -> None:
        self.conversation = conversation
        is_raw = conversation.kind == "completion"
        self.chat = (
            chat.without_template() if is_raw else chat.with_options(conversation.tools, conversation.template_args)
        )
        self.turn = 0
        self.messages: list[Message] = list(conversation.turns[0].messages)

    @property
    def finished(self) -> bool:
        return self.turn == len(self.conversation.turns)

    def prompt(self, limit: int | None = None) -> list[int]:
        self.chat.check(self.messages)
        return self.chat.encode_prompt(self.messages, limit)

    def answer(self, reply: Sequence[int]) -> None:
        """With the target's reply. Tool results answer the data's calls, so before them the data's reply stays."""
        turns = self.conversation.turns
        given, later = turns[self.turn].reply, turns[self.turn + 1 : self.turn + 2]
        results_follow = any(message["role"] == "tool" for turn in later for message in turn.messages)
        self.go_on(given if given and results_follow else self.chat.parse_reply(reply))

    def go_on(self, reply: Message) -> None:
        self.messages.append(reply)
        self.turn += 1
        if not self.finished:
            self.messages += self.conversation.turns[self.turn].messages
