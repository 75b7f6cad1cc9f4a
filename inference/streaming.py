"""Tokens to text as they come, in pieces that never split a character and end before any stop string."""

from collections.abc import Sequence

from drafthead.model.chat import Chat

_INCOMPLETE = "\ufffd"  # what a tokenizer makes of a character whose bytes have not all come


class TextStream:
    """tokenizers' DecodeStream raises on bytes that never become a character, which sampling can produce."""

    def __init__(self, chat: Chat, stop: Sequence[str] = (), after: Sequence[int] = ()) -> None:
        """`after` is the end of a text that these tokens continue."""
        self._chat, self._stop = chat, stop
        self._shown = list(after)  # the last piece's tokens: spacing depends on what came before
        self._pending: list[int] = []
        self._held = ""  # text that may turn out to begin a stop string
        self.stopped = False

    def add(self, token: int) -> str:
        self._pending.append(token)
        piece = self._pending_text()
        stops = any(stop in self._held + piece.rstrip(_INCOMPLETE) for stop in self._stop)
        if not piece or (piece.endswith(_INCOMPLETE) and not stops):
            return ""
        self._shown, self._pending = self._pending, []
        return self._release(piece)

    def flush(self) -> str:
        piece = self._release(self._pending_text()) + self._held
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

    def _pending_text(self) -> str:
        before, both = self._chat.text(self._shown), self._chat.text(self._shown + self._pending)
        return both[len(before) :] if both.startswith(before) else self._chat.text(self._pending)
