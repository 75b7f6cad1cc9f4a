"""Tokens to text as they come, in pieces that never split a character and end before any stop string."""

from collections.abc import Sequence

from drafthead.chat.chat import Chat

_INCOMPLETE = "\ufffd"  # what a tokenizer makes of a character whose bytes have not all come
_CHARACTER_BYTES = 4  # the most that a character has in UTF-8, and so the most tokens that it can span
_MOST_PENDING = 32  # tokens


class Detokenizer:
    """tokenizers' DecodeStream raises on bytes that never become a character, which sampling can produce."""

    def __init__(self, chat: Chat, stop: Sequence[str] = (), after: Sequence[int] = ()) -> None:
        """`after` is the end of a text that these tokens continue."""
        self._chat, self._stop = chat, stop
        self._shown = list(after)  # the last piece's tokens: spacing depends on what came before
        self._shown_text = chat.decode_text(self._shown)
        self._pending: list[int] = []
        self._held = ""  # text that may turn out to begin a stop string
        self.stopped = False

    def add(self, token: int) -> str:
        self._pending.append(token)
        piece = self._text_of(self._pending)
        stops = any(stop in self._held + piece.rstrip(_INCOMPLETE) for stop in self._stop)
        if piece and (stops or not piece.endswith(_INCOMPLETE)):
            self._shown, self._pending = self._pending, []
            self._shown_text = self._chat.decode_text(self._shown)
            return self._release(piece)
        # Every pending token is decoded again with the next one, so their number must stay bounded.
        if not self._chat.decode_text([token, token]):  # twice, because a decoder may strip a lone space
            self._pending.pop()
        elif len(self._pending) > _MOST_PENDING:
            return self._release(self._settle(piece))
        return ""

    def flush(self) -> str:
        piece = self._release(self._text_of(self._pending)) + self._held
        self._pending, self._held = [], ""
        return piece

    def _release(self, piece: str) -> str:
        """All that is certain to come before any stop string."""
        text = self._held + piece
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        begun = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
        certain = next(begun, len(text))
        self._held = text[certain:]
        return text[:certain]

    def _settle(self, piece: str) -> str:
        """Take the start of a long pending text, which no later byte can change, and leave the last few tokens."""
        pending = self._pending
        # A byte fallback decoder spoils a whole run of bytes if it ends inside a character, so the cut with the
        # shortest text is the one between two characters.
        cuts = range(len(pending) - 2 * _CHARACTER_BYTES, len(pending) - _CHARACTER_BYTES)
        length, cut = min((len(self._text_of(pending[:cut])), cut) for cut in cuts)
        self._shown, self._pending = pending[:cut], pending[cut:]
        # If every token ends inside a character, the one at the cut is complete only with the tokens after it.
        self._shown_text = self._chat.decode_text(pending)[: len(self._chat.decode_text(self._shown))]
        return piece[:length]

    def _text_of(self, tokens: list[int]) -> str:
        """The text that `tokens` add to what has been shown."""
        both = self._chat.decode_text(self._shown + tokens)
        return both[len(self._shown_text) :] if both.startswith(self._shown_text) else self._chat.decode_text(tokens)
