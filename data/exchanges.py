"""Tokenise a conversation into exchanges, each a reply after exactly the prompt that the target would have read.

Rendering and tokenising the whole history for each turn is quadratic. But a template changes only the end of its text
when a turn is added, so we find that change on a window of recent messages, and tokenise only the text around it. A
template is a program and may do otherwise. The last prompt is therefore rendered from all messages, and if the changes
do not add up to the same text, so is every other one.
"""

import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from drafthead.chat.chat import Chat, Message
from drafthead.data.conversation import Conversation, Dialogue, Turn
from drafthead.runtime.errors import InputError
from drafthead.runtime.sequences import common_prefix_length

_SHORTEST_REPLY = 2  # tokens
_SHORT_CONVERSATION = 32  # messages; up to here every prompt is rendered from all of them
_WINDOWS = (4, 32)  # the messages of context in a window; very short messages need the wider one
_OVERLAP = 64  # characters before a change that must agree with the previous prompt


class Exchange(NamedTuple):
    """A prompt and its reply. To save memory, the prefix that it shares with the previous prompt may be left out."""

    prompt: list[int]
    reply: list[int]
    text: str = ""  # the prompt as the template renders it
    shared_tokens: int = 0  # the length of the prefix that is left out of `prompt`
    shared_characters: int = 0  # the length of the prefix that is left out of `text`
    messages: Sequence[Message] = ()  # those of the prompt, or a window on them that is enough to render the reply
    was_cut: bool = False  # whether the reply was truncated to fit the length limit

    @property
    def prompt_length(self) -> int:
        return self.shared_tokens + len(self.prompt)

    def is_prefix_of(self, prompt: list[int]) -> bool:
        """Whether a later prompt starts with this exchange's tokens. Neither prompt may have its prefix left out."""
        return prompt[: len(self.prompt) + len(self.reply)] == self.prompt + self.reply


class MaskedTokens(NamedTuple):
    tokens: list[int]
    supervised: list[bool]  # the loss mask
    last_exchange: int  # the index of the last exchange in these tokens


def prompt_within(dialogue: Dialogue, max_length: int) -> list[int] | None:
    """The current turn's prompt, if it leaves room for a reply. A base model gets a document's opening."""
    prompt = dialogue.prompt(max_length)
    if dialogue.conversation.kind == "text" and not dialogue.chat.has_template:
        return prompt[: max_length // 2]
    return prompt if len(prompt) + _SHORTEST_REPLY <= max_length else None


def for_evaluation(conversation: Conversation, chat: Chat, max_length: int) -> Conversation:
    """Reduce a row to what an evaluation can ask: a document's opening, or the turns that the template expresses."""
    dialogue = Dialogue(conversation, chat)
    if conversation.kind == "text" and not (chat.has_template and prompt_within(dialogue, max_length)):
        opening = chat.decode_text(chat.encode_document(dialogue.messages[0]["content"], max_length)[: max_length // 2])
        return replace(conversation, turns=(Turn(({"role": "user", "content": opening},)),))
    turns = 0
    with suppress(InputError):
        empty_replies = [dialogue.chat.parse_reply([])] * len(conversation.turns)
        for _ in _turn_prompts(dialogue, empty_replies, limit=sys.maxsize):
            turns += 1
    return replace(conversation, turns=conversation.turns[: max(turns, 1)])


def kept_exchanges(conversation: Conversation, chat: Chat, max_length: int) -> Iterator[Exchange]:
    """The exchanges with the data's own replies, up to the first turn that has no reply or no room for it."""
    dialogue = Dialogue(conversation, chat)
    if conversation.kind == "text":
        tokens = chat.encode_document(dialogue.messages[0]["content"], max_length)
        yield Exchange(tokens[:1], tokens[1:max_length], was_cut=len(tokens) > max_length)
        return
    replies = list(takewhile(bool, (turn.reply or {} for turn in conversation.turns)))
    prompts = _turn_prompts(dialogue, replies, max_length - _SHORTEST_REPLY)
    for turn, message, exchange in zip(conversation.turns, replies, prompts, strict=False):
        room = max_length - exchange.prompt_length
        if not exchange.prompt_length or room < _SHORTEST_REPLY:
            return
        if not (reply := dialogue.chat.encode_reply(exchange.messages, message, not turn.cut_off, max_length)):
            return
        yield exchange._replace(reply=reply[:room], was_cut=len(reply) > room)


def join_exchanges(exchanges: Sequence[Exchange]) -> Iterator[MaskedTokens]:
    """Join consecutive exchanges into one sample for as long as each prompt starts with the tokens before it."""
    tokens: list[int] = []
    supervised: list[bool] = []
    for number, exchange in enumerate(exchanges):
        shared = exchange.shared_tokens
        if tokens[shared:] != exchange.prompt[: len(tokens) - shared]:
            yield MaskedTokens(tokens, supervised, number - 1)
            tokens, supervised = tokens[:shared], []
        tokens[shared:] = exchange.prompt + exchange.reply
        supervised += [False] * (exchange.prompt_length - len(supervised)) + [True] * len(exchange.reply)
    if exchanges:
        yield MaskedTokens(tokens, supervised, len(exchanges) - 1)


def rendered_prompt(exchanges: Sequence[Exchange]) -> str:
    """The whole text of the last exchange's prompt."""
    end = exchanges[-1].shared_characters
    pieces = [exchanges[-1].text]
    for exchange in reversed(exchanges):
        if exchange.shared_characters < end:
            pieces.append(exchange.text[: end - exchange.shared_characters])
            end = exchange.shared_characters
    return "".join(reversed(pieces))


class _NotLocal(Exception):
    """The template's text depends on messages outside the window."""


def _turn_prompts(dialogue: Dialogue, replies: Sequence[Message], limit: int) -> Iterator[Exchange]:
    """The prompt before each of `replies`, as an exchange with no reply, up to the first of more than `limit` tokens.

    Raises InputError on reaching a turn that the template cannot express.
    """
    ends = []  # the number of messages in each turn's prompt
    for reply in replies:
        ends.append(len(dialogue.messages))
        dialogue.add_reply(reply)
    prompts: list[Exchange] = []  # held back until the last one has confirmed the windows
    try:
        for prompt in _PromptBuilder(dialogue, limit).prompts(ends, use_windows=True):
            prompts.append(prompt)
    except _NotLocal:
        yield from _PromptBuilder(dialogue, limit).prompts(ends, use_windows=False)
    except InputError:
        yield from prompts
        raise
    else:
        yield from prompts


class _PromptBuilder:
    """Builds each turn's prompt as a change to the previous turn's."""

    def __init__(self, dialogue: Dialogue, limit: int) -> None:
        self._chat, self._messages, self._limit = dialogue.chat, dialogue.messages, limit
        self._user_indices = [index for index, message in enumerate(self._messages) if message["role"] == "user"]
        self._question_counts = Counter(self._messages[index]["content"] for index in self._user_indices)
        # The previous turn's prompt, and the number of messages in it.
        self._text, self._end = "", 0
        self._tokens: list[int] = []
        self._is_verified = True  # false while `_text` rests on windows alone

    def prompts(self, ends: Sequence[int], use_windows: bool) -> Iterator[Exchange]:
        for end in ends:
            exchange = None
            if use_windows and self._end > _SHORT_CONVERSATION and end != ends[-1] and not self._moves_tools(end):
                with suppress(InputError):  # the whole conversation decides what the template can express
                    exchange = self._from_window(end)
            if exchange and exchange.prompt_length <= self._limit:
                self._is_verified = False
            else:
                exchange = self._from_all(end)
            self._text, self._end = self._text[: exchange.shared_characters] + exchange.text, end
            self._tokens[exchange.shared_tokens :] = exchange.prompt
            yield exchange
            if len(self._tokens) > self._limit:
                return

    def _moves_tools(self, end: int) -> bool:
        """Some templates list the tools before every message that equals the last question, however far back it is."""
        questions = {self._messages[self._last_user(index)]["content"] for index in (self._end, end)}
        return self._chat.shows_tools and any(self._question_counts[question] > 1 for question in questions)

    def _from_all(self, end: int) -> Exchange:
        """Render the prompt from all messages, after checking that the windows gave the right previous prompt."""
        if not self._is_verified:
            with suppress(InputError):
                self._is_verified = self._render(self._messages[: self._end]) == self._text
            if not self._is_verified:
                raise _NotLocal
        text = self._render(self._messages[:end])
        return self._tokenise(text, common_prefix_length(self._text, text), self._messages[:end])

    def _from_window(self, end: int) -> Exchange | None:
        """Render the change on a window of messages. None if no window's text ends as the previous prompt does."""
        for width in _WINDOWS:
            history = self._history(end, width)
            window = [*history, *self._messages[self._end : end]]
            before, after = self._chat.render_prompt(history), self._render(window)
            common = common_prefix_length(before, after)
            if self._text.endswith(before[max(common - _OVERLAP, 0) :]):
                shared = len(self._text) - (len(before) - common)
                return self._tokenise(self._text[:shared] + after[common:], shared, window)
        return None

    def _history(self, end: int, width: int) -> list[Message]:
        """The last messages of the previous prompt, with the system and user message that make them valid."""
        messages = self._messages
        # A new question can strip the reasoning from all replies to the previous one.
        has_question = self._last_user(end) >= self._end
        start = max((self._last_user(self._end) if has_question else self._end) - width, 0)
        while start > 0 and messages[start]["role"] not in ("user", "assistant"):
            start -= 1
        first = {0} if messages[0]["role"] == "system" else set()
        return [messages[index] for index in sorted({*first, self._last_user(start + 1), *range(start, self._end)})]

    def _last_user(self, end: int) -> int:
        """The index of the last user message in `messages[:end]`, or 0 if there is none."""
        count = bisect_left(self._user_indices, end)
        return self._user_indices[count - 1] if count else 0

    def _render(self, messages: Sequence[Message]) -> str:
        self._chat.check(messages)
        return self._chat.render_prompt(messages)

    def _tokenise(self, text: str, shared: int, messages: Sequence[Message]) -> Exchange:
        """Tokenise from before the change, and from further back until those tokens line up with the previous ones."""
        overlap = _OVERLAP
        while overlap < shared:
            before = self._chat.encode_rendered(self._text[shared - overlap :])
            after = self._chat.encode_rendered(text[shared - overlap :], self._limit)
            common = common_prefix_length(before, after)
            # The first tokens may be wrong, since the text was cut at an arbitrary character.
            trusted = before[common // 2 :]
            if common > 1 and self._tokens[-len(trusted) :] == trusted:
                shared_tokens = len(self._tokens) - (len(before) - common)
                return Exchange(after[common:], [], text[shared:], shared_tokens, shared, messages)
            overlap *= 2
        return Exchange(self._chat.encode_rendered(text, self._limit), [], text[shared:], 0, shared, messages)
