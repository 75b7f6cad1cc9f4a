"""Tokens to text as they come, in pieces that never split a character."""

from drafthead.model.chat import Chat

_INCOMPLETE = "\ufffd"  # what a tokenizer makes of a character whose bytes have not all come


class TextStream:
    """tokenizers' DecodeStream raises on bytes that never become a character, which sampling can produce."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._shown: list[int] = []  # the last piece's tokens: spacing depends on what came before
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        piece = self._pending_text()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._shown, self._pending = self._pending, []
        return piece

    def flush(self) -> str:
        piece, self._pending = self._pending_text(), []
        return piece

    def _pending_text(self) -> str:
        before, both = self._chat.text(self._shown), self._chat.text(self._shown + self._pending)
        return both[len(before) :] if both.startswith(before) else self._chat.text(self._pending)
