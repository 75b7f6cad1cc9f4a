"""Incremental detokenization, in pieces of text that never split a character and that end before any stop string."""

from collections.abc import Sequence
from functools import partial

from drafthead.chat.chat import Chat

_INCOMPLETE = "\ufffd"  # a tokenizer decodes a character to this until all of its bytes have arrived
_CHARACTER_BYTES = 4  # the longest UTF-8 character, and so the most tokens that one character can span
_MAX_PENDING = 32  # tokens


class Detokenizer:
    """This replaces tokenizers' DecodeStream, which raises on sampled bytes that never complete a character."""

    def __init__(
        self, chat: Chat, stop: Sequence[str] = (), after: Sequence[int] = (), keep: frozenset[int] = frozenset()
    ) -> None:
        """`after` is the last few tokens of a text that the new ones continue. `keep` has special tokens to show."""
        self._decode, self._stop = partial(chat.decode_text, keep=keep), stop
        self._prefix = list(after)  # the previous piece's tokens, which decide the spacing of the next
        self._prefix_text = self._decode(self._prefix)
        self._pending: list[int] = []  # tokens that do not yet end on a whole character
        self._held = ""  # text that may turn out to be the beginning of a stop string
        self.stopped = False

    def add(self, token: int) -> str:
        """Returns the text that this token makes final, which may be empty."""
        self._pending.append(token)
        piece = self._text_after_prefix(self._pending)
        has_stop = any(stop in self._held + piece.rstrip(_INCOMPLETE) for stop in self._stop)
        if piece and (has_stop or not piece.endswith(_INCOMPLETE)):
            self._prefix, self._pending = self._pending, []
            self._prefix_text = self._decode(self._prefix)
            return self._cut_at_stop(piece)
        # Every pending token is decoded again with the next one, so their number must stay bounded.
        # A token with no text is dropped. It is decoded twice over because a decoder may strip a lone space.
        if not self._decode([token, token]):
            self._pending.pop()
        elif len(self._pending) > _MAX_PENDING:
            return self._cut_at_stop(self._shorten_pending(piece))
        return ""

    def flush(self) -> str:
        """Returns all text that was held back, once the reply has ended."""
        piece = self._cut_at_stop(self._text_after_prefix(self._pending)) + self._held
        self._pending, self._held = [], ""
        return piece

    def _cut_at_stop(self, piece: str) -> str:
        """Return the text that certainly comes before any stop string, and hold back what might begin one."""
        if not self._stop:
            return piece
        text = self._held + piece
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stop))
        end = next(starts, len(text))
        self._held = text[end:]
        return text[:end]

    def _shorten_pending(self, piece: str) -> str:
        """Return the start of a long pending text, which no later byte can change, and keep the last few tokens."""
        pending = self._pending
        # A byte fallback decoder replaces a whole run of bytes if it ends inside a character, so the cut that gives
        # the shortest text is one between two characters.
        cuts = range(len(pending) - 2 * _CHARACTER_BYTES, len(pending) - _CHARACTER_BYTES)
        length, cut = min((len(self._text_after_prefix(pending[:cut])), cut) for cut in cuts)
        self._prefix, self._pending = pending[:cut], pending[cut:]
        # If every token ends inside a character, the character at the cut is complete only with the tokens after it.
        self._prefix_text = self._decode(pending)[: len(self._decode(self._prefix))]
        return piece[:length]

    def _text_after_prefix(self, tokens: list[int]) -> str:
        both = self._decode(self._prefix + tokens)
        return both[len(self._prefix_text) :] if both.startswith(self._prefix_text) else self._decode(tokens)
