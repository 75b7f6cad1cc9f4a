"""Sending requests to one or more servers in the background: sharing the load, retrying, and waiting out a restart."""

import asyncio
import json
import random
import resource
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import count
from typing import Any, TypeVar

import httpx

from drafthead.data.settings import DataSettings
from drafthead.runtime.errors import InputError, RunError
from drafthead.runtime.http_client import HttpClient, RequestFailed, retry_after
from drafthead.runtime.progress import hours, say, warn

T = TypeVar("T")
HttpRequest = tuple[str, dict[str, Any] | None]  # the URL, and the body of a POST

FIRST_DELAY, LONGEST_DELAY = 0.25, 8.0  # seconds between two attempts; the delay doubles from one to the other
LONGEST_RETRY_AFTER = 900.0  # a server that asks for a longer wait has run out of quota
_ATTEMPTS_TO_CONNECT = 4  # until the server has responded once, a wrong URL is likelier than an outage
_MAX_TIMEOUT_DOUBLINGS = 3
_SPARE_DESCRIPTORS = 1024
_GOES_ON = "Finished work is kept: once it is well, run the same command to go on."


class ServerBusy(RequestFailed):
    """The server has no capacity for the request at the moment."""


class RequestRefused(InputError):
    """The server will not take this request, however often it is sent."""


@dataclass(eq=False)
class Server:
    client: HttpClient
    has_responded: bool = False
    open_requests: int = 0
    paused_until: float = 0.0  # a rate limit applies to the client, so Retry-After holds back all of its requests
    down_since: float | None = None
    answered_at: float = 0.0


@dataclass
class Route:
    """Where a job's requests go. A conversation stays with one server, which has its history in the prefix cache."""

    server: Server | None = None
    is_fixed: bool = False  # whether no other server will do
    counts: Counter[str] = field(default_factory=Counter)  # it gains `requests`, and those that `failed`


class ServerPool:
    """Runs jobs on an event loop in a thread of its own, so that the servers stay busy while the caller works.

    A job is a coroutine that sends requests one after another. At most `concurrency` jobs run at once, in the order in
    which they came. One that backs off keeps its place, which eases the load on a failing server.
    """

    def __init__(self, clients: Sequence[HttpClient], settings: DataSettings, concurrency: int) -> None:
        self.servers, self.concurrency = [Server(client) for client in clients], concurrency
        self.failure: RunError | None = None  # whoever knows that no server will come back sets it
        self.on_stall: Callable[[int], None] | None = None  # it is told the index of a server that has gone silent
        self._settings, self._successes, self._numbers = settings, 0, count()
        self._jobs: asyncio.PriorityQueue[tuple[bool, int, Any, Future[Any]]] = asyncio.PriorityQueue()
        _allow_open_files(concurrency * (len(clients) + 1) + _SPARE_DESCRIPTORS)
        self._loop = asyncio.new_event_loop()
        self._workers = [self._loop.create_task(self._work()) for _ in range(concurrency)]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Cancel all jobs. A server aborts the requests whose connections close."""

        async def cancel_all() -> None:
            for worker in self._workers:
                worker.cancel()
            await asyncio.wait(self._workers)
            for server in self.servers:
                await server.client.aclose()
            await self._loop.shutdown_default_executor()

        asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def submit(self, job: Callable[[], Coroutine[Any, Any, T]], is_ahead: bool = False) -> Future[T]:
        """Jobs that run ahead of need give way to those that the caller is waiting for. One may be cancelled."""
        future: Future[T] = Future()
        self._loop.call_soon_threadsafe(self._jobs.put_nowait, (is_ahead, next(self._numbers), job, future))
        return future

    def run_all(self, jobs: Iterable[Callable[[], Coroutine[Any, Any, T]]]) -> list[T]:
        return [future.result() for future in [self.submit(job) for job in jobs]]

    async def _work(self) -> None:
        while True:
            *_, job, future = await self._jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(await job())
                except Exception as error:
                    future.set_exception(error)

    async def fetch(
        self, route: Route, build: Callable[[Server], HttpRequest], parse: Callable[[Server, Any], Awaitable[T]]
    ) -> T:
        """Send a request until `parse` accepts its JSON response. `parse` raises RequestFailed to have it retried."""
        attempts, timeouts, successes_before, failed_on = 0, 0, self._successes, None
        while True:
            server = route.server = await self._choose(route, failed_on)
            route.counts["requests"] += 1
            server.open_requests += 1
            # A slow server looks like a stalled one, so each timeout gives the next attempt twice the time.
            seconds = self._settings.endpoint_timeout * 2 ** min(timeouts, _MAX_TIMEOUT_DOUBLINGS)
            try:
                async with asyncio.timeout(seconds):
                    result = await parse(server, await self._attempt(server, *build(server)))
                self._successes += 1
                return result
            except TimeoutError:
                timeouts, cause = timeouts + 1, f"no answer in {seconds:g} s"
                if self.on_stall and time.monotonic() - server.answered_at >= seconds:
                    self.on_stall(self.servers.index(server))
            except RequestFailed as error:
                cause = str(error)
                if server.has_responded and isinstance(error.__cause__, httpx.ConnectError):
                    route.counts["requests"] -= 1  # it was never sent
                    self._wait_for_restart(server, route)
                    continue
                if isinstance(error, ServerBusy) and self._successes > successes_before:
                    attempts = 0  # the server is working through our other requests, so this one only has to wait
            finally:
                server.open_requests -= 1
            route.counts["failed"] += 1
            attempts, successes_before, failed_on = attempts + 1, self._successes, server
            self._check_attempts(server, attempts, cause)
            delay = min(FIRST_DELAY * 2 ** min(attempts - 1, 16), LONGEST_DELAY)
            await asyncio.sleep(delay * random.uniform(0.5, 1))

    async def _choose(self, route: Route, failed_on: Server | None) -> Server:
        servers = [route.server] if route.server and route.is_fixed else self.servers
        while not self.failure:
            if ready := [server for server in servers if server.paused_until <= time.monotonic()]:
                return min(ready, key=lambda each: (each is failed_on, each is not route.server, each.open_requests))
            await asyncio.sleep(min(server.paused_until for server in servers) - time.monotonic())
        raise self.failure

    def _wait_for_restart(self, server: Server, route: Route) -> None:
        """A server that refuses connections gets no requests for a while. That costs a request none of its attempts."""
        now, patience = time.monotonic(), self._settings.endpoint_wait
        server.paused_until = now + 4 * FIRST_DELAY
        needed = [server] if route.is_fixed else self.servers
        if server.down_since is None:
            server.down_since = now
            has_others = any(each.down_since is None for each in needed)
            plan = "The others take its requests" if has_others else f"The run waits for it, {hours(patience)} at most"
            warn(f"The server at {server.client.root} is down. {plan}.")
        if all(each.down_since is not None and now - each.down_since >= patience for each in needed):
            raise RunError(f"The server at {server.client.root} has been down for {patience:g} s. {_GOES_ON}")

    def _check_attempts(self, server: Server, attempts: int, cause: str) -> None:
        root = server.client.root
        if not server.has_responded and attempts >= min(_ATTEMPTS_TO_CONNECT, self._settings.endpoint_attempts):
            raise InputError(f"Cannot reach the server at {root} ({cause}). Start it, or mend data.endpoint.")
        if attempts >= self._settings.endpoint_attempts:
            raise RunError(f"The server at {root} failed one request {attempts} times ({cause}). {_GOES_ON}")

    async def _attempt(self, server: Server, url: str, body: dict[str, Any] | None) -> Any:
        client, sent_at = server.client, time.monotonic()
        status, text, headers = await client.request(url, body)
        server.has_responded, server.answered_at = True, time.monotonic()
        if 200 <= status < 300:
            if server.down_since is not None and server.down_since < sent_at:
                server.down_since = None
                say(f"The server at {client.root} is back.")
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                raise RequestFailed("an answer that is not JSON") from None
        problem = f"status {status}: {client.excerpt(text)}"
        if status == HTTPStatus.NOT_IMPLEMENTED or (status < 500 and status not in (408, 409, 425, 429)):
            raise RequestRefused(problem)
        if (wait := retry_after(headers)) > LONGEST_RETRY_AFTER:
            raise RunError(
                f"The server at {client.root} asks to wait {wait:,.0f} s. "
                "Finished work is kept: run the same command after that to go on."
            )
        server.paused_until = max(server.paused_until, time.monotonic() + wait)
        raise ServerBusy(problem) if status in (429, 503) else RequestFailed(problem)


def _allow_open_files(wanted: int) -> None:
    """Each open request is a socket, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
