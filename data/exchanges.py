"""A conversation as tokens: each reply after exactly the prompt that the target would have read."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from drafthead.data.conversation import Conversation, Dialogue, Turn
from drafthead.model.chat import Chat, Message
from drafthead.runtime.errors import InputError

_SHORTEST_REPLY = 2


class Exchange(NamedTuple):
    prompt: list[int]
    reply: list[int]
    messages: tuple[Message, ...] = ()  # those of the prompt
    was_cut: bool = False  # to fit the length limit

    def begins(self, prompt: list[int]) -> bool:
        """Whether the template left this exchange's ids as they were in a later prompt."""
        return prompt[: len(self.prompt) + len(self.reply)] == self.prompt + self.reply


class Masked(NamedTuple):
    tokens: list[int]
    supervised: list[bool]
    last: int  # the number of its last exchange


def prompt_within(dialogue: Dialogue, max_length: int) -> list[int] | None:
    """The prompt of the current turn, if it leaves room for a reply. A base model goes on from a document's opening."""
    prompt = dialogue.prompt(max_length)
    if dialogue.conversation.kind == "text" and not dialogue.chat.has_template:
        return prompt[: max_length // 2]
    return prompt if len(prompt) + _SHORTEST_REPLY <= max_length else None


def askable(conversation: Conversation, chat: Chat, max_length: int) -> Conversation:
    """What an evaluation can ask of a usable row: a document's opening, or the turns that the template expresses."""
    dialogue = Dialogue(conversation, chat)
    if conversation.kind == "text" and not (chat.has_template and prompt_within(dialogue, max_length)):
        opening = chat.text(chat.document(dialogue.messages[0]["content"], max_length)[: max_length // 2])
        return replace(conversation, turns=(Turn(({"role": "user", "content": opening},)),))
    with suppress(InputError):
        while not dialogue.finished:
            dialogue.prompt(max_length)
            dialogue.answer([])
    return replace(conversation, turns=conversation.turns[: max(dialogue.turn, 1)])


def kept_exchanges(conversation: Conversation, chat: Chat, max_length: int) -> Iterator[Exchange]:
    """With the data's own replies, up to the first turn that has none or no room for it."""
    dialogue = Dialogue(conversation, chat)
    if conversation.kind == "text":
        tokens = chat.document(dialogue.messages[0]["content"], max_length)
        yield Exchange(tokens[:1], tokens[1:max_length], (), len(tokens) > max_length)
        return
    for turn in conversation.turns:
        if not turn.reply or not (prompt := prompt_within(dialogue, max_length)):
            return
        room = max_length - len(prompt)
        reply = dialogue.chat.reply(dialogue.messages, turn.reply, not turn.cut_off, max_length)
        if not reply:
            return
        yield Exchange(prompt, reply[:room], tuple(dialogue.messages), len(reply) > room)
        dialogue.go_on(turn.reply)


def join_exchanges(exchanges: Sequence[Exchange]) -> list[Masked]:
    """Turns share a sample where they can, so that the target reads their history once."""
    samples: list[Masked] = []
    for number, (prompt, reply, *_) in enumerate(exchanges):
        earlier = samples.pop().supervised if number and exchanges[number - 1].begins(prompt) else []
        supervised = earlier + [False] * (len(prompt) - len(earlier)) + [True] * len(reply)
        samples.append(Masked(prompt + reply, supervised, number))
    return samples
