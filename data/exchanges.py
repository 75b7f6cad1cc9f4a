"""A conversation as tokens: each reply after exactly the prompt that the target would have read."""

import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from drafthead.chat.chat import Chat, Message
from drafthead.data.conversation import Conversation, Dialogue, Turn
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


def for_evaluation(conversation: Conversation, chat: Chat, max_length: int) -> Conversation:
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


_SHORT_CONVERSATION = 32  # messages; up to here every prompt is rendered from all of them
_WINDOWS = (4, 32)  # messages before those that a turn can change; very short messages need the wider window
_OVERLAP = 64  # characters before a change that must agree with the previous prompt


class TurnPrompt(NamedTuple):
    """A prompt without the prefix that it shares with the previous turn's."""

    shared_characters: int
    text: str
    shared_tokens: int
    tokens: list[int]
    messages: Sequence[Message]  # those of the prompt, or a window on them that is enough to render the reply


class _NotLocal(Exception):
    """The template's text depends on messages outside the window."""


def turn_prompts(chat: Chat, messages: Sequence[Message], ends: Sequence[int], limit: int) -> Iterator[TurnPrompt]:
    """The prompt for `messages[:end]` at each of the rising `ends`, up to the first of more than `limit` tokens.

    Raises InputError on reaching a turn that the template cannot express.
    """
    prompts: list[TurnPrompt] = []
    try:
        for prompt in _PromptBuilder(chat, messages, limit).prompts(ends, use_windows=True):
            prompts.append(prompt)
    except _NotLocal:
        yield from _PromptBuilder(chat, messages, limit).prompts(ends, use_windows=False)
    except InputError:
        yield from prompts
        raise
    else:
        yield from prompts


class _PromptBuilder:
    def __init__(self, chat: Chat, messages: Sequence[Message], limit: int) -> None:
        self._chat, self._messages, self._limit = chat, messages, limit
        self._users = [at for at, message in enumerate(messages) if message["role"] == "user"]
        self._asked = Counter(messages[at]["content"] for at in self._users)
        # The previous turn's prompt, and the number of messages in it.
        self._text, self._end = "", 0
        self._tokens: list[int] = []
        self._is_verified = True

    def prompts(self, ends: Sequence[int], use_windows: bool) -> Iterator[TurnPrompt]:
        for end in ends:
            prompt = None
            if use_windows and self._end > _SHORT_CONVERSATION and end != ends[-1] and not self._moves_tools(end):
                with suppress(InputError):  # the whole conversation decides what the template can express
                    prompt = self._from_window(end)
            if prompt and prompt.shared_tokens + len(prompt.tokens) <= self._limit:
                self._is_verified = False
            else:
                prompt = self._from_all(end)
            self._text, self._end = self._text[: prompt.shared_characters] + prompt.text, end
            self._tokens[prompt.shared_tokens :] = prompt.tokens
            yield prompt
            if len(self._tokens) > self._limit:
                return

    def _moves_tools(self, end: int) -> bool:
        """Some templates list the tools before every message that equals the last question, however far back it is."""
        questions = {self._messages[self._last_user(at)]["content"] for at in (self._end, end)}
        return self._chat.shows_tools and any(self._asked[question] > 1 for question in questions)

    def _from_all(self, end: int) -> TurnPrompt:
        if not self._is_verified:
            with suppress(InputError):
                self._is_verified = self._render(self._messages[: self._end]) == self._text
            if not self._is_verified:
                raise _NotLocal
        text = self._render(self._messages[:end])
        return self._tokenised(text, _common_prefix(self._text, text), self._messages[:end])

    def _from_window(self, end: int) -> TurnPrompt | None:
        """None if no window's text ends as the previous prompt does."""
        for width in _WINDOWS:
            history = self._history(end, width)
            window = [*history, *self._messages[self._end : end]]
            before, after = self._chat.render_prompt(history), self._render(window)
            common = _common_prefix(before, after)
            if self._text.endswith(before[max(common - _OVERLAP, 0) :]):
                shared = len(self._text) - (len(before) - common)
                return self._tokenised(self._text[:shared] + after[common:], shared, window)
        return None

    def _history(self, end: int, width: int) -> list[Message]:
        """The last messages of the previous prompt, made a valid conversation by the system's and a user's message."""
        messages = self._messages
        # A new question can strip the reasoning from all replies to the previous one.
        has_question = self._last_user(end) >= self._end
        start = max((self._last_user(self._end) if has_question else self._end) - width, 0)
        while start > 0 and messages[start]["role"] not in ("user", "assistant"):
            start -= 1
        first = {0} if messages[0]["role"] == "system" else set()
        return [messages[at] for at in sorted({*first, self._last_user(start + 1), *range(start, self._end)})]

    def _last_user(self, end: int) -> int:
        """The index of the last user message in `messages[:end]`, or 0 if there is none."""
        count = bisect_left(self._users, end)
        return self._users[count - 1] if count else 0

    def _render(self, messages: Sequence[Message]) -> str:
        self._chat.check(messages)
        return self._chat.render_prompt(messages)

    def _tokenised(self, text: str, shared: int, messages: Sequence[Message]) -> TurnPrompt:
        """Tokenise from before the change, and from further back until those tokens line up with the previous ones."""
        overlap = _OVERLAP
        while overlap < shared:
            before = self._chat.encode_rendered(self._text[shared - overlap :])
            after = self._chat.encode_rendered(text[shared - overlap :], self._limit)
            common = _common_prefix(before, after)
            # The first tokens may be wrong, since the text was cut at an arbitrary character.
            trusted = before[common // 2 :]
            if common > 1 and self._tokens[-len(trusted) :] == trusted:
                shared_tokens = len(self._tokens) - (len(before) - common)
                return TurnPrompt(shared, text[shared:], shared_tokens, after[common:], messages)
            overlap *= 2
        return TurnPrompt(shared, text[shared:], 0, self._chat.encode_rendered(text, self._limit), messages)


def _common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Its length, by bisection, since comparing slices is far faster than a loop over their items."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda at: first[: at + 1] != second[: at + 1])
