"""One HTTP request for completions while the engine works on it, and its response, whole or streamed."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator

from pydantic_core import to_json

from drafthead.inference.sequence import Request, SequenceState
from drafthead.inference.server.choices import Choice, Delta, Echo, TextChoice
from drafthead.inference.server.protocol import ApiError, BaseRequest, ChatCompletionRequest, Json


class Completion:
    """The engine's thread produces its `events`, and the event loop consumes them.

    Each choice is one of `engine_requests`: all `n` for the first prompt, then those for the next. A request that is
    not streamed gets one delta for each.
    """

    def __init__(self, request: BaseRequest, model: str | None, cached_unit: int) -> None:
        self.request, self._cached_unit = request, cached_unit
        self.is_chat = isinstance(request, ChatCompletionRequest)
        self.received_at, self.cancelled = time.perf_counter(), False
        self.events: asyncio.Queue[Delta | ApiError] = asyncio.Queue()  # unbounded: the engine never waits for a client
        self.engine_requests: list[Request] = []
        self.logged_prompts: list[Json] = []
        self.kept_tokens = frozenset[int]()  # the special tokens that the choices' parsers must see
        self.logs_calls_as_text = False  # training could not render them with this target's template
        self.sequences: list[SequenceState] = []  # only the engine's thread may change them
        self._choices: list[Choice] = []
        self._echoes: dict[int, str] = {}  # by choice, until its first delta
        self._reply_tokens = 0
        prefix = "chatcmpl" if self.is_chat else "cmpl"
        self._header = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def add(self, engine_request: Request, choice: Choice, logged_prompt: Json, echo: str | None = None) -> None:
        if echo is not None:
            self._echoes[len(self._choices)] = echo
        self.engine_requests.append(engine_request)
        self._choices.append(choice)
        self.logged_prompts.append(logged_prompt)

    async def response(self) -> bytes:
        """Wait for every choice, and return the body of a response that is not streamed."""
        deltas = sorted([delta async for batch in self._deltas() for delta in batch])
        # Spelling out the log-probabilities of long texts must not hold up other clients' streams.
        is_slow = self.request.num_top_logprobs is not None
        return await asyncio.to_thread(self._whole, deltas) if is_slow else self._whole(deltas)

    async def stream(self) -> AsyncIterator[bytes]:
        """Yield server-sent events as the engine produces them. All that are ready leave in one write."""
        options, kind = self.request.stream_options, "chat.completion.chunk" if self.is_chat else "text_completion"
        header = {**self._header, "object": kind}
        async for batch in self._deltas():
            events = []
            for delta in batch:
                for entry in self._read(delta):
                    usage = {"usage": self._token_counts()} if options.continuous_usage_stats else {}
                    events.append(event({**header, "choices": [entry], **usage}))
            if events:
                yield b"".join(events)
        if options.include_usage:
            yield event({**header, "choices": [], "usage": self._usage()})

    def log_rows(self, url: str) -> list[Json]:
        """The request log's rows for a finished request: one for each choice that has a reply."""
        return [
            {**self._header, "url": url, "request": prompt, "response": {"choices": [self._logged(choice)]}}
            for prompt, choice, sequence in zip(self.logged_prompts, self._choices, self.sequences, strict=True)
            if sequence.tokens and not self._only_scores
        ]

    @property
    def _only_scores(self) -> bool:
        """Whether the request is there for its prompt's log-probabilities, as an evaluation's is."""
        first = self.engine_requests[0]
        return first.prompt_logprobs is not None and first.max_new_tokens <= 1

    def _logged(self, choice: Choice) -> Json:
        return choice.with_calls_as_text() if self.logs_calls_as_text else choice.whole()

    async def _deltas(self) -> AsyncIterator[list[Delta]]:
        unfinished = len(self._choices)
        while unfinished:
            events = [await self.events.get(), *(self.events.get_nowait() for _ in range(self.events.qsize()))]
            deltas = [each for each in events if isinstance(each, Delta)]
            unfinished -= sum(delta.finish_reason is not None for delta in deltas)
            yield deltas
            if unfinished and len(deltas) < len(events):
                raise next(each for each in events if isinstance(each, ApiError))

    def _read(self, delta: Delta) -> list[Json]:
        choice = self._choices[delta.choice]
        if delta.choice in self._echoes and isinstance(choice, TextChoice):
            sequence = self.sequences[delta.choice]
            choice.echo = Echo(self._echoes.pop(delta.choice), sequence.request.prompt, sequence.prompt_logprobs)
        self._reply_tokens += len(delta.token_ids)
        return choice.add(delta)

    def _whole(self, deltas: list[Delta]) -> bytes:
        choices = []
        for delta, choice in zip(deltas, self._choices, strict=True):
            streamed = self._read(delta)[0]  # it has the log-probabilities, the token ids and an echo
            choices.append(
                choice.whole() | {key: streamed[key] for key in streamed.keys() - {"delta", "finish_reason"}}
            )
        kind = "chat.completion" if self.is_chat else "text_completion"
        return to_json({**self._header, "object": kind, "choices": choices, "usage": self._usage()})

    def _token_counts(self) -> Json:
        prompt_tokens = sum(len(request.prompt) for request in self.engine_requests[:: self.request.n])
        total = prompt_tokens + self._reply_tokens
        return {"prompt_tokens": prompt_tokens, "completion_tokens": self._reply_tokens, "total_tokens": total}

    def _usage(self) -> Json:
        sequences, n, unit = self.sequences, self.request.n, self._cached_unit
        accepted = sum(sum(sequence.accepted) for sequence in sequences)
        rejected = sum(sequence.drafted for sequence in sequences) - accepted
        # All but one of a prompt's choices find it in the cache, where that one has put it.
        cached = (
            min(each.cached_tokens for each in sequences[start : start + n]) for start in range(0, len(sequences), n)
        )
        return self._token_counts() | {
            "prompt_tokens_details": {"cached_tokens": sum(count - count % unit for count in cached)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }


def event(data: Json) -> bytes:
    """A server-sent event. Its JSON is ASCII, since some clients split lines at U+2028 and its kin."""
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"
