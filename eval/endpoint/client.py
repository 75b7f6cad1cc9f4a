"""Timing requests to a user's OpenAI-compatible server. Nothing is retried, since a retry would hide in the latency."""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import httpx

from drafthead.eval.endpoint.dialects import in_dialect
from drafthead.eval.endpoint.metrics import (
    Counts,
    TimedBatch,
    TimedResponse,
    counts_between,
    parse_counters,
    response_counts,
)
from drafthead.runtime.errors import InputError, RunError, require
from drafthead.runtime.http_client import KEY_VARIABLE, HttpClient, RequestFailed, check_address, served_models
from drafthead.runtime.progress import warn

_TIMEOUT = httpx.Timeout(600, connect=10)
_RESUME_ADVICE = "Finished requests are kept, and the same command goes on from there."


class TimedRequest(NamedTuple):
    origin: str  # the file and line of the prompt, for error messages
    id: str  # of its conversation
    body: Mapping[str, Any]


class TimedEndpoint(HttpClient):
    """The server at `url`. Error messages refer to it by `option`, the flag that gave the URL."""

    def __init__(self, url: str, option: str, key: str = "") -> None:
        """`key` is that of an engine which we started ourselves."""
        check_address(url, KEY_VARIABLE, option)
        super().__init__(url, KEY_VARIABLE, key)
        self._option = option
        self.model: str | None = None
        self._engine: str | None = None

    def select_model(self, model: str | None) -> None:
        """Choose which served model the requests will name: `model` if the server has it, or else its first."""
        owners: dict[str, str] = {}
        try:
            with suppress(ValueError):  # a server need not list its models
                response = self.run(self.request(f"{self.root}/models", timeout=_TIMEOUT.connect))
                owners = served_models(json.loads(response.text))
        except RequestFailed as error:
            raise InputError(
                f"Cannot reach the server at {self.root} ({error}). Start it, or mend {self._option}."
            ) from error
        require(
            model is None or model in owners or len(owners) < 2,
            f"The server at {self.root} serves {', '.join(owners)}, and not {model}. Name one as --target.",
        )
        self.model = model if model in owners or not owners else next(iter(owners))
        self._engine = owners.get(self.model or "")
        if model not in (None, self.model):
            warn(f"The server at {self.root} has one model, {self.model}, which is taken to be {model}.")

    def time_batch(self, requests: Sequence[TimedRequest], concurrency: int) -> TimedBatch:
        """Send the requests, `concurrency` at a time, and read the server's draft counters before and after."""
        before, started = self._read_counters(), time.perf_counter()
        responses = self.map(self._time_request, requests, concurrency)
        seconds, counts = time.perf_counter() - started, counts_between(before, self._read_counters())
        if "drafted" not in counts:  # /metrics has no draft counters, but the responses may have
            totals: Counter[str] = Counter()
            for response in responses:
                totals.update(response["drafts"])
            counts |= totals
        return TimedBatch(answers=responses, seconds=seconds, counts=counts)

    def _read_counters(self) -> Counts:
        with suppress(RequestFailed, InputError):  # /metrics may be switched off, or closed to our key
            status, text, _ = self.run(self.request(f"{self.origin}/metrics", timeout=_TIMEOUT, follow_redirects=True))
            return parse_counters(text) if httpx.codes.is_success(status) else {}
        return {}

    async def _time_request(self, request: TimedRequest) -> TimedResponse:
        route = "chat/completions" if "messages" in request.body else "completions"
        body = in_dialect(request.body, self._engine) | ({"model": self.model} if self.model else {})
        started = time.perf_counter()
        try:
            status, text, _ = await self.request(f"{self.root}/{route}", body, timeout=_TIMEOUT)
        except RequestFailed as error:
            raise RunError(f"The server at {self.root} gave no answer ({error}). {_RESUME_ADVICE}") from error
        seconds = time.perf_counter() - started
        if not httpx.codes.is_success(status):
            reason = self.excerpt(text)
            problem = f"{request.origin}: the server at {self.root} answered with status {status} ({reason})."
            if status == 429 or status >= 500:
                raise RunError(f"{problem} If it is overloaded, lower --concurrency. {_RESUME_ADVICE}")
            raise InputError(f"{problem} Check {self._option}, the row and the sampling options.")
        try:
            response = json.loads(text)
            choice, tokens = response["choices"][0], int(response["usage"]["completion_tokens"])
            message = choice["message"] if "messages" in body else {"content": choice["text"]}
            reply = {"role": "assistant", "content": message.get("content") or ""}
            reply |= {key: message[key] for key in ("reasoning_content", "reasoning", "tool_calls") if message.get(key)}
            drafts = response_counts(response)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise InputError(
                f"The server at {self.root} answered without a reply and its usage.completion_tokens. "
                f"{self._option} must name an OpenAI-compatible server."
            ) from error
        return TimedResponse(id=request.id, message=reply, tokens=tokens, seconds=seconds, drafts=drafts)
