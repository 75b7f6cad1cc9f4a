"""Retrying the requests for replies when the server fails, stalls or asks to wait, and counting those requests."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from drafthead.data.settings import DataSettings
from drafthead.runtime.errors import InputError, RunError
from drafthead.runtime.files import check_format, read_json, write_json
from drafthead.runtime.http_client import HttpClient, RequestFailed, api_root, read_key, retry_after

T = TypeVar("T")

FIRST_DELAY, LONGEST_DELAY = 0.25, 8.0  # seconds between two attempts; the delay doubles from one to the other
LONGEST_RETRY_AFTER = 900.0  # a server that asks for a longer wait has run out of quota
_ATTEMPTS_TO_CONNECT = 4  # until the server has responded once, a wrong URL is likelier than an outage
_MAX_TIMEOUT_DOUBLINGS = 3
_COUNTS_FORMAT = 1
_COUNTED = ("requests", "failed", "replies_as_ids", "replies_as_text")


class ServerBusy(RequestFailed):
    """The server has no capacity for the request at the moment."""


class RequestRefused(InputError):
    """The server will not take this request, however often it is sent."""


class RetryingClient(HttpClient):
    """Adds each attempt to `counts["requests"]`, and each one that fails to `counts["failed"]`."""

    def __init__(self, settings: DataSettings, counts: Counter[str], has_responded: bool = True) -> None:
        super().__init__(settings.endpoint or "", settings.endpoint_key_env)
        self._settings, self._counts, self._has_responded = settings, counts, has_responded
        self._paused_until = 0.0  # a rate limit applies to the client, so Retry-After holds back all of its requests
        self._successes = 0

    async def fetch(self, url: str, body: dict[str, Any] | None, parse: Callable[[Any], T]) -> T:
        """Send a request until `parse` accepts its JSON response. `parse` raises RequestFailed to have it retried."""
        attempts, timeouts, successes_before = 0, 0, self._successes
        while True:
            while (wait := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            self._counts["requests"] += 1
            # A slow server looks like a stalled one, so each timeout gives the next attempt twice the time.
            seconds = self._settings.endpoint_timeout * 2 ** min(timeouts, _MAX_TIMEOUT_DOUBLINGS)
            try:
                async with asyncio.timeout(seconds):
                    result = parse(await self._attempt(url, body))
                self._successes += 1
                return result
            except TimeoutError:
                timeouts, cause = timeouts + 1, f"no answer in {seconds:g} s"
            except RequestFailed as error:
                cause = str(error)
                if isinstance(error, ServerBusy) and self._successes > successes_before:
                    attempts = 0  # the server is working through our other requests, so this one only has to wait
            self._counts["failed"] += 1
            attempts, successes_before = attempts + 1, self._successes
            self._check_attempts(attempts, cause)
            delay = min(FIRST_DELAY * 2 ** min(attempts - 1, 16), LONGEST_DELAY)
            await asyncio.sleep(delay * random.uniform(0.5, 1))

    def _check_attempts(self, attempts: int, cause: str) -> None:
        if not self._has_responded and attempts >= min(_ATTEMPTS_TO_CONNECT, self._settings.endpoint_attempts):
            raise InputError(f"Cannot reach the server at {self.root} ({cause}). Start it, or mend data.endpoint.")
        if attempts >= self._settings.endpoint_attempts:
            raise RunError(
                f"The server at {self.root} failed one request {attempts} times ({cause}). "
                "Finished replies are kept: once it is well, run the same command to go on."
            )

    async def _attempt(self, url: str, body: dict[str, Any] | None) -> Any:
        status, text, headers = await self.request(url, body)
        self._has_responded = True
        if 200 <= status < 300:
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                raise RequestFailed("an answer that is not JSON") from None
        problem = f"status {status}: {self.excerpt(text)}"
        if status == HTTPStatus.NOT_IMPLEMENTED or (status < 500 and status not in (408, 409, 425, 429)):
            raise RequestRefused(problem)
        if (wait := retry_after(headers)) > LONGEST_RETRY_AFTER:
            raise RunError(
                f"The server at {self.root} asks to wait {wait:,.0f} s. "
                "Finished replies are kept: run the same command after that to go on."
            )
        self._paused_until = max(self._paused_until, time.monotonic() + wait)
        raise ServerBusy(problem) if status in (429, 503) else RequestFailed(problem)


def endpoint_notice(settings: DataSettings) -> str | None:
    """Tell the user where the prompts will be sent, and with which key. Returns None if there is no endpoint."""
    if not settings.endpoint:
        return None
    variable = settings.endpoint_key_env
    key = f"the key in {variable}" if read_key(variable) else "no key"
    return f"Prompts will be sent to {api_root(settings.endpoint)}, with {key}."


def write_counts(store: Path, shard: str, counts: Counter[str]) -> None:
    """Save one shard's request counts in the reply store, so that the totals survive a resume."""
    write_json(_counts_path(store, shard), {"format": _COUNTS_FORMAT, **{name: counts[name] for name in _COUNTED}})


def total_counts(store: Path, shards: Iterable[str]) -> dict[str, int] | None:
    """Sum the request counts of `shards`. Returns None if none of them came from a server."""
    total: Counter[str] = Counter()
    for path in filter(Path.exists, (_counts_path(store, shard) for shard in shards)):
        counts = read_json(path, "count of requests")
        check_format(counts.pop("format", None), _COUNTS_FORMAT, path)
        total.update(counts)
    return dict(total) or None


def describe_counts(counts: dict[str, int]) -> str:
    return (
        f"The server gave {counts['replies_as_ids']:,} replies as token ids and {counts['replies_as_text']:,} as text. "
        f"Of {counts['requests']:,} requests, {counts['failed']:,} failed and were sent again."
    )


def _counts_path(store: Path, shard: str) -> Path:
    return store / "requests" / f"{shard}.json"
