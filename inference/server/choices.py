"""One choice of a response, built from what the engine writes. A whole response is the sum of the same steps."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from drafthead.chat.plain_tools import plain_call
from drafthead.chat.reply_parser import Piece, ReplyParser
from drafthead.inference.logprobs import TokenLogprobs
from drafthead.inference.server.logprobs import LogprobsWriter
from drafthead.inference.server.protocol import Json


class Delta(NamedTuple):
    """What the choice with this index has gained since its last delta."""

    choice: int
    text: str
    token_ids: list[int]
    logprobs: Sequence[TokenLogprobs]
    finish_reason: str | None
    at_stop_string: bool  # one of the request's has ended the reply


class Choice:
    """`writer` is None unless the request asks for log-probabilities."""

    def __init__(self, index: int, writer: LogprobsWriter | None, with_ids: bool) -> None:
        self._index, self._writer, self._with_ids = index, writer, with_ids
        self._texts: list[str] = []
        self.finish_reason: str | None = None

    def add(self, delta: Delta) -> list[Json]:
        """Returns the choices of the chunks that stream this delta."""
        raise NotImplementedError

    def whole(self) -> Json:
        """The finished choice, without log-probabilities and token ids."""
        raise NotImplementedError

    def with_calls_as_text(self) -> Json:
        return self.whole()

    def _entry(self, content: Json, finish_reason: str | None = None) -> Json:
        return {"index": self._index, "logprobs": None, **content, "finish_reason": finish_reason}

    def _ids(self, delta: Delta) -> Json:
        return {"token_ids": delta.token_ids} if self._with_ids else {}


class Echo(NamedTuple):
    text: str
    tokens: Sequence[int]
    logprobs: Sequence[TokenLogprobs]  # the engine fills it before the first delta


class TextChoice(Choice):
    echo: Echo | None = None  # the prompt, until it has been sent
    _offset = 0

    def add(self, delta: Delta) -> list[Json]:
        self._texts.append(delta.text)
        self.finish_reason, echo, self.echo = delta.finish_reason, self.echo, None
        content = {"text": echo.text + delta.text if echo else delta.text, **self._ids(delta)}
        if writer := self._writer:
            *offsets, self._offset = writer.reply_offsets(delta.token_ids, len(echo.text) if echo else self._offset)
            if echo:
                offsets = writer.prompt_offsets(echo.tokens, echo.text) + offsets
            tokens = [*echo.tokens, *delta.token_ids] if echo else delta.token_ids
            logprobs = [None, *echo.logprobs, *delta.logprobs] if echo else delta.logprobs
            content["logprobs"] = writer.for_text(tokens, logprobs, offsets)
        is_empty = content == {"text": ""} and not delta.finish_reason
        return [] if is_empty else [self._entry(content, delta.finish_reason)]

    def whole(self) -> Json:
        return self._entry({"text": "".join(self._texts)}, self.finish_reason)


class ChatChoice(Choice):
    def __init__(
        self, index: int, writer: LogprobsWriter | None, with_ids: bool, parser: ReplyParser, parallel_calls: bool
    ) -> None:
        super().__init__(index, writer, with_ids)
        self._parser, self._parallel_calls = parser, parallel_calls
        self._parts: dict[str, list[str]] = {}  # of the reasoning and of the content
        self._calls: list[tuple[Json, list[str]]] = []  # each one's first delta, and the parts of its arguments
        self._has_enough_calls = False

    def add(self, delta: Delta) -> list[Json]:
        # The role waits for the first token, because benchmarks time the first chunk.
        message: Json = {} if self._texts else {"role": "assistant"}
        self._texts.append(delta.text)
        pieces = self._parser.feed(delta.text)
        is_complete = delta.finish_reason == "stop" and not (delta.at_stop_string and self._parser.is_in_arguments)
        if delta.finish_reason:
            pieces += self._parser.finish(is_complete)
        for piece in pieces:
            self._add_piece(piece, message)
        if delta.finish_reason and not self._calls and "content" not in self._parts:
            self._add_piece(Piece("content", ""), message)
        details = self._ids(delta)
        if self._writer:
            details["logprobs"] = self._writer.for_chat(delta.token_ids, delta.logprobs)
        entries = [self._entry({"delta": message, **details})] if message or details else []
        if delta.finish_reason:  # clients expect the last chunk of a chat reply to hold no text
            self.finish_reason = "tool_calls" if self._calls and is_complete else delta.finish_reason
            entries.append(self._entry({"delta": {}}, self.finish_reason))
        return entries

    def _add_piece(self, piece: Piece, message: Json) -> None:
        """Add it to the whole message, and to `message`, which is a chunk's."""
        if piece.kind in ("reasoning_content", "content"):
            self._parts.setdefault(piece.kind, []).append(piece.text)
            message[piece.kind] = message.get(piece.kind, "") + piece.text
            return
        self._has_enough_calls |= piece.kind == "name" and bool(self._calls) and not self._parallel_calls
        if self._has_enough_calls:
            return
        calls = message.setdefault("tool_calls", [])
        if piece.kind == "name":
            function = {"name": piece.text, "arguments": ""}
            self._calls.append(({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}, []))
            calls.append({"index": len(self._calls) - 1, **self._calls[-1][0], "function": dict(function)})
            return
        if not calls:
            calls.append({"index": len(self._calls) - 1, "function": {"arguments": ""}})
        calls[-1]["function"]["arguments"] += piece.text
        self._calls[-1][1].append(piece.text)

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": None} | {
            key: "".join(each) for key, each in self._parts.items()
        }
        if self._calls:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": "".join(parts)}} for call, parts in self._calls
            ]
        return self._entry({"message": message}, self.finish_reason)

    def with_calls_as_text(self) -> Json:
        choice = self.whole()
        if calls := choice["message"].pop("tool_calls", None):
            choice["message"]["content"] = "\n".join(plain_call(**call["function"]) for call in calls)
        return choice | {"finish_reason": "stop"} if self.finish_reason == "tool_calls" else choice
