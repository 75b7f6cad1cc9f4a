"""A conversation as tokens: each reply after exactly the prompt that the target would have read."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Conversation, Dialogue, Turn
from drafthead.data.turn_prompts import turn_prompts
from drafthead.runtime.errors import InputError

_SHORTEST_REPLY = 2


class Exchange(NamedTuple):
    """A prompt and its reply. To keep a long conversation small, a prefix of the previous prompt may be left out."""

    prompt: list[int]
    reply: list[int]
    text: str = ""  # the prompt as the template renders it
    was_cut: bool = False  # to fit the length limit
    shared_tokens: int = 0  # left out of `prompt`
    shared_characters: int = 0  # left out of `text`

    @property
    def prompt_length(self) -> int:
        return self.shared_tokens + len(self.prompt)

    def begins(self, prompt: list[int]) -> bool:
        """Whether the template left this exchange's ids as they were in a later prompt. Both must be whole."""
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
        opening = chat.decode_text(chat.encode_document(dialogue.messages[0]["content"], max_length)[: max_length // 2])
        return replace(conversation, turns=(Turn(({"role": "user", "content": opening},)),))
    turns = 0
    with suppress(InputError):
        ends = _walk(dialogue, len(conversation.turns), lambda: dialogue.add_reply_tokens([]))
        for _ in turn_prompts(dialogue.chat, dialogue.messages, ends, limit=sys.maxsize):
            turns += 1
    return replace(conversation, turns=conversation.turns[: max(turns, 1)])


def kept_exchanges(conversation: Conversation, chat: Chat, max_length: int) -> Iterator[Exchange]:
    """With the data's own replies, up to the first turn that has none or no room for it."""
    dialogue = Dialogue(conversation, chat)
    if conversation.kind == "text":
        tokens = chat.encode_document(dialogue.messages[0]["content"], max_length)
        yield Exchange(tokens[:1], tokens[1:max_length], was_cut=len(tokens) > max_length)
        return
    replies = list(takewhile(bool, (turn.reply or {} for turn in conversation.turns)))
    ends = _walk(dialogue, len(replies), lambda: dialogue.add_reply(replies[dialogue.turn]))
    prompts = turn_prompts(dialogue.chat, dialogue.messages, ends, max_length - _SHORTEST_REPLY)
    for turn, given, prompt in zip(conversation.turns, replies, prompts, strict=False):
        room = max_length - prompt.shared_tokens - len(prompt.tokens)
        if room == max_length or room < _SHORTEST_REPLY:  # the prompt is empty, or too long
            return
        if not (reply := dialogue.chat.encode_reply(prompt.messages, given, not turn.cut_off, max_length)):
            return
        was_cut = len(reply) > room
        yield Exchange(
            prompt.tokens, reply[:room], prompt.text, was_cut, prompt.shared_tokens, prompt.shared_characters
        )


def _walk(dialogue: Dialogue, turns: int, answer: Callable[[], None]) -> list[int]:
    """Answer the first `turns` turns, and return the number of messages in the prompt of each."""
    ends = []
    for _ in range(turns):
        ends.append(len(dialogue.messages))
        answer()
    return ends


def join_exchanges(exchanges: Sequence[Exchange]) -> Iterator[Masked]:
    """Turns share a sample where they can, so that the target reads their history once."""
    tokens: list[int] = []
    supervised: list[bool] = []
    for number, exchange in enumerate(exchanges):
        shared = exchange.shared_tokens
        if tokens[shared:] != exchange.prompt[: len(tokens) - shared]:
            yield Masked(tokens, supervised, number - 1)
            tokens, supervised = tokens[:shared], []
        tokens[shared:] = exchange.prompt + exchange.reply
        supervised += [False] * (exchange.prompt_length - len(supervised)) + [True] * len(exchange.reply)
    if exchanges:
        yield Masked(tokens, supervised, len(exchanges) - 1)


def rendered_prompt(exchanges: Sequence[Exchange]) -> str:
    """The whole text of the last exchange's prompt."""
    end = exchanges[-1].shared_characters
    pieces = [exchanges[-1].text]
    for exchange in reversed(exchanges):
        if exchange.shared_characters < end:
            pieces.append(exchange.text[: end - exchange.shared_characters])
            end = exchange.shared_characters
    return "".join(reversed(pieces))
