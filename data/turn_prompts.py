"""The prompts of all turns of a conversation, in time that is linear in its length.

Rendering and tokenising the whole history for each turn is quadratic. But a template changes only the end of its text
when a turn is added, so we find that change on a window of recent messages, and tokenise only the text around it.
A template is a program and may do otherwise. The last prompt is therefore rendered from all messages, and if the
changes do not add up to the same text, so is every other one.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from drafthead.chat.chat import Chat, Message
from drafthead.runtime.errors import InputError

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
