"""Requests that are bounded in number and in time, and tried again when the server fails, stalls or asks to wait."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Self, TypeVar

import httpx

from drafthead.data.endpoint.address import api_root, is_local, key_advice, read_key
from drafthead.data.settings import DataSettings
from drafthead.runtime.errors import InputError, RunError, first_line

T = TypeVar("T")

FIRST_DELAY, LONGEST_DELAY = 0.25, 8.0  # seconds
LONGEST_WAIT = 900.0  # a server that asks for more has run out of quota
MAX_ANSWER_BYTES = 32 << 20
_ATTEMPTS_TO_CONNECT = 4  # before the server has ever answered, a wrong URL is likelier than an outage
_MOST_TIMEOUT_DOUBLINGS = 3
_NOT_IMPLEMENTED = 501


class Failed(Exception):
    """This attempt gave no reply; another may."""


class Busy(Failed):
    """The server has no room for the request just now."""


class Refused(InputError):
    """The server will not take this request, however often it is sent."""


class Client:
    """For one event loop: `async with Client(...)`. `counts` gains `requests` and `failed`."""

    def __init__(self, settings: DataSettings, counts: Counter[str], has_answered: bool = True) -> None:
        self.root, self._settings, self._counts = api_root(settings.endpoint or ""), settings, counts
        self._key = read_key(settings.endpoint_key_env)
        self._has_answered, self._not_before, self._served = has_answered, 0.0, 0
        self._slots = asyncio.Semaphore(settings.endpoint_concurrency)

    async def __aenter__(self) -> Self:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=self._settings.endpoint_concurrency)
        self._http = httpx.AsyncClient(headers=headers, timeout=None, limits=limits, trust_env=not is_local(self.root))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def ask(self, url: str, body: dict[str, Any] | None, read: Callable[[Any], T]) -> T:
        """POST `body`, or GET. `read` takes the JSON answer, and raises Failed if it holds no reply."""
        async with self._slots:  # held while backing off too, which eases the load on a server in trouble
            attempt, stalls, served = 0, 0, self._served
            while True:
                while (wait := self._not_before - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                self._counts["requests"] += 1
                # A slow server looks like a stalled one, so each timeout buys the next attempt more time.
                seconds = self._settings.endpoint_timeout * 2 ** min(stalls, _MOST_TIMEOUT_DOUBLINGS)
                try:
                    async with asyncio.timeout(seconds):
                        reply = read(await self._send(url, body))
                    self._served += 1
                    return reply
                except TimeoutError:
                    stalls, cause = stalls + 1, f"no answer in {seconds:g} s"
                except (Failed, httpx.RequestError) as error:
                    cause = self.hide_key(first_line(error))
                    if isinstance(error, Busy) and self._served > served:
                        attempt = 0  # it lost its turn to our other requests, and the server is getting through them
                self._counts["failed"] += 1
                attempt, served = attempt + 1, self._served
                self._check_attempts(attempt, cause)
                delay = min(FIRST_DELAY * 2 ** min(attempt - 1, 16), LONGEST_DELAY)
                await asyncio.sleep(delay * random.uniform(0.5, 1))

    def hide_key(self, text: str) -> str:
        """Some servers repeat the key in their errors."""
        return text.replace(self._key, "[key]") if self._key else text

    def _check_attempts(self, attempt: int, cause: str) -> None:
        if not self._has_answered and attempt >= min(_ATTEMPTS_TO_CONNECT, self._settings.endpoint_attempts):
            raise InputError(f"Cannot reach the server at {self.root} ({cause}). Start it, or mend data.endpoint.")
        if attempt >= self._settings.endpoint_attempts:
            raise RunError(
                f"The server at {self.root} failed one request {attempt} times ({cause}). "
                "Finished replies are kept: once it is well, run the same command to go on."
            )

    async def _send(self, url: str, body: dict[str, Any] | None) -> Any:
        async with self._http.stream("GET" if body is None else "POST", url, json=body) as response:
            self._has_answered = True
            content = bytearray()
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > MAX_ANSWER_BYTES:
                    raise Failed(f"an answer of over {MAX_ANSWER_BYTES >> 20} MiB")
        status, text = response.status_code, content.decode(errors="replace")
        if response.is_success:
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                raise Failed("an answer that is not JSON") from None
        if status in (401, 403):
            raise InputError(
                f"The server at {self.root} {'refuses the key' if self._key else 'wants a key'} (status {status}). "
                + key_advice(self._settings.endpoint_key_env)
            )
        said = "".join(filter(str.isprintable, " ".join(self.hide_key(text).split())[:200]))
        if status == _NOT_IMPLEMENTED or (status < 500 and status not in (408, 409, 425, 429)):
            raise Refused(f"status {status}: {said}")
        self._hold_back(_retry_after(response.headers.get("retry-after", "")))
        raise (Busy if status in (429, 503) else Failed)(f"status {status}: {said}")

    def _hold_back(self, seconds: float) -> None:
        """The limit is on the client, so all its requests wait."""
        if seconds > LONGEST_WAIT:
            raise RunError(
                f"The server at {self.root} asks to wait {seconds:,.0f} s. "
                "Finished replies are kept: run the same command after that to go on."
            )
        self._not_before = max(self._not_before, time.monotonic() + seconds)


def endpoint_notice(settings: DataSettings) -> str | None:
    """Where the prompts will go, and with which key."""
    if not settings.endpoint:
        return None
    variable = settings.endpoint_key_env
    key = f"the key in {variable}" if read_key(variable) else "no key"
    return f"Prompts will be sent to {api_root(settings.endpoint)}, with {key}."


def _retry_after(header: str) -> float:
    """Seconds, or a date."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0
