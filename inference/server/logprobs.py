"""Log-probabilities in the two shapes of OpenAI's API, in which tokens are spelled out."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from drafthead.chat.chat import Chat
from drafthead.inference.logprobs import TokenLogprobs
from drafthead.inference.server.protocol import Json

_IMPOSSIBLE = -9999.0  # OpenAI's value for minus infinity, which JSON cannot hold
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Spelling(NamedTuple):
    text: str  # for a part of a character, such as `bytes:\xe6\x97`
    data: bytes

    @property
    def characters(self) -> int:
        """How many characters begin in it."""
        return sum(byte & 0xC0 != 0x80 for byte in self.data)


class LogprobsWriter:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        # A decoder may strip the space from the start of a text, so each token is decoded after this one.
        self._anchor = chat.tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(chat.decode(self._anchor))
        self._spell = lru_cache(maxsize=2**15)(self._find_spelling)

    def for_chat(self, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text, data = self._spell(token)
            return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

        content = [
            entry(token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top]}
            for token, each in zip(tokens, logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def for_text(self, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs | None], offsets: list[int]) -> Json:
        """A prompt's first token has no log-probability. Each other token is listed among its own alternatives."""

        def alternatives(token: int, each: TokenLogprobs) -> Json:
            listed: Json = {}
            for other, logprob in (*each.top, (token, each.logprob)):  # of two that read alike, the likelier stays
                listed.setdefault(self._spell(other).text, max(logprob, _IMPOSSIBLE))
            return listed

        return {
            "tokens": [self._spell(token).text for token in tokens],
            "token_logprobs": [each and max(each.logprob, _IMPOSSIBLE) for each in logprobs],
            "top_logprobs": [each and alternatives(token, each) for token, each in zip(tokens, logprobs, strict=True)],
            "text_offset": offsets,
        }

    def reply_offsets(self, tokens: Sequence[int], start: int) -> list[int]:
        """Where each token begins in the text, and where the last one ends."""
        hidden = self._chat.control_tokens
        return list(
            accumulate((0 if each in hidden else self._spell(each).characters for each in tokens), initial=start)
        )

    def prompt_offsets(self, tokens: Sequence[int], text: str) -> list[int]:
        """They are counted from the end, since the tokenizer may have put a token or a space before the text."""
        lengths = accumulate(self._spell(token).characters for token in reversed(tokens))
        return [max(len(text) - length, 0) for length in lengths][::-1]

    def _find_spelling(self, token: int) -> Spelling:
        text = self._chat.decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" not in text:
            return Spelling(text, text.encode())
        piece = self._chat.tokenizer.convert_ids_to_tokens(token)
        if fallback := _FALLBACK_BYTE.fullmatch(piece):
            data = bytes.fromhex(fallback[1])
        elif set(piece) <= _BYTE_OF.keys():
            data = bytes(_BYTE_OF[character] for character in piece)
        else:
            data = text.encode()
        return Spelling(text if data == text.encode() else "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data)
