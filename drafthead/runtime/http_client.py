"""The HTTP client for OpenAI-compatible servers. Reply writing, `eval --endpoint` and the engine check all use it.

A user's API key is only ever read from the environment, so that no recipe, record or message can hold one.
"""

import asyncio
import os
import re
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import httpx

from drafthead.runtime.errors import InputError, first_line, require

T = TypeVar("T")
Item = TypeVar("Item")

KEY_VARIABLE = "DRAFTHEAD_ENDPOINT_KEY"  # holds the key of an endpoint that is named on the command line
MAX_RESPONSE_BYTES = 32 << 20
_TRAILING_ROUTE = re.compile(r"(/(chat/)?completions|/models)?/*$")
_LOOPBACK_HOST = re.compile(r"localhost|::1|0\.0\.0\.0|127(\.\d+){3}")


class RequestFailed(Exception):
    """A request got no usable response, though another attempt might."""


class HttpResponse(NamedTuple):
    status: int
    text: str
    headers: Mapping[str, str]


class HttpClient:
    """Sends requests to one server, and never retries them.

    Requests are coroutines, so that many can be open at once and Ctrl-C cancels them all. `run` and `map` execute
    them in the client's own event loop, which keeps the connections open from one call to the next.
    """

    def __init__(self, url: str, key_variable: str | None = None, key: str = "") -> None:
        """`key` is that of an engine which we started ourselves."""
        self.root = api_root(url)
        self.origin = self.root.removesuffix("/v1")  # routes such as /metrics lie outside the OpenAI API
        self.is_loopback = bool(_LOOPBACK_HOST.fullmatch(urlsplit(url).hostname or ""))
        self._key_variable, self._key = key_variable, key or read_key(key_variable)
        self._runner = asyncio.Runner()
        # httpx scans its whole pool at every event, which takes milliseconds with hundreds of connections. So each
        # open request has an httpx client to itself.
        self._new_connection = partial(
            httpx.AsyncClient,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=None,
            verify=httpx.create_ssl_context(trust_env=not self.is_loopback),
            trust_env=not self.is_loopback,  # a proxy that the environment names could not reach this machine
        )
        self._idle: list[httpx.AsyncClient] = []

    def close(self) -> None:
        self.run(self.aclose())
        self._runner.close()

    async def aclose(self) -> None:
        """For a caller that sends the requests from an event loop of its own."""
        while self._idle:
            await self._idle.pop().aclose()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._runner.run(coroutine)

    def map(self, send: Callable[[Item], Coroutine[Any, Any, T]], items: Iterable[Item], concurrency: int) -> list[T]:
        """Run `send` on each item, `concurrency` at a time. The first error cancels the others and is raised."""
        slots = asyncio.Semaphore(concurrency)

        async def send_one(item: Item) -> T:
            async with slots:
                return await send(item)

        async def send_all() -> list[T]:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(send_one(item)) for item in items]
            return [task.result() for task in tasks]

        try:
            return self.run(send_all())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def request(self, url: str, body: Mapping[str, Any] | None = None, **options: Any) -> HttpResponse:
        """POST `body` as JSON, or GET if there is none. `options` go to httpx. A 401 or 403 raises InputError."""
        content, connection = bytearray(), self._idle.pop() if self._idle else self._new_connection()
        try:
            async with connection.stream("GET" if body is None else "POST", url, json=body, **options) as response:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > MAX_RESPONSE_BYTES:
                        raise RequestFailed(f"an answer of over {MAX_RESPONSE_BYTES >> 20} MiB")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise RequestFailed(self.excerpt(first_line(error))) from error
        finally:
            self._idle.append(connection)
        require(
            response.status_code not in (401, 403),
            f"The server at {self.root} {'refuses the key' if self._key else 'wants a key'} "
            f"(status {response.status_code}). {_key_advice(self._key_variable)}",
        )
        return HttpResponse(response.status_code, content.decode(errors="replace"), response.headers)

    def excerpt(self, text: str) -> str:
        """Shorten a server's text to one printable line for a message. Some servers repeat the key in their errors."""
        text = text.replace(self._key, "[key]") if self._key else text
        return "".join(filter(str.isprintable, " ".join(text.split())[:200]))


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a response's Retry-After header asks to wait, or 0. The header holds seconds or a date."""
    header = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0


def served_models(response: Any) -> dict[str, str]:
    """Map each model's name in a /v1/models response to its `owned_by`. Anything malformed is skipped."""
    models = response.get("data") if isinstance(response, dict) else None
    valid = [model for model in models if isinstance(model, dict) and "id" in model] if isinstance(models, list) else []
    return {str(model["id"]): str(model.get("owned_by")) for model in valid}


def api_root(url: str) -> str:
    """The URL to which `/completions` is appended. Users may also give the bare host, or a whole route."""
    root = _TRAILING_ROUTE.sub("", url, count=1)
    return root if urlsplit(root).path else f"{root}/v1"


def check_key_variable(name: str | None) -> None:
    require(
        name is None or re.fullmatch(r"[A-Z_][A-Z0-9_]*", name),
        "data.endpoint_key_env takes the name of an environment variable, in capitals, and not the key itself.",
    )


def check_address(url: str, key_variable: str | None, option: str = "data.endpoint") -> None:
    """Refuse a bad URL or variable name. The messages repeat neither, since the user may have put a key there."""
    check_key_variable(key_variable)
    example = "such as http://localhost:8000/v1"
    try:
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        raise InputError(f"{option} is not a valid URL. Give one {example}.") from None
    require(is_url and url.isprintable() and " " not in url, f"{option} must be a URL with http or https, {example}.")
    require(
        "@" not in parts.netloc and not parts.query and not parts.fragment,
        f"{option} must hold no password and no query. {_key_advice(key_variable)}",
    )


def read_key(variable: str | None) -> str:
    """The API key in the environment variable of that name, or "" if there is none."""
    key = os.environ.get(variable, "").strip() if variable else ""
    require(key.isascii() and key.isprintable(), f"{variable} holds characters that no key has. Set it again.")
    return key


def _key_advice(variable: str | None) -> str:
    if variable:
        return f"Put its key in the environment variable {variable}."
    return f"Put its key in {KEY_VARIABLE}, and add data.endpoint_key_env={KEY_VARIABLE} to the command line."
