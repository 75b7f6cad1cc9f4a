"""The server's life: take the port, serve, and drain on a signal."""

import ipaddress
import math
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from drafthead.chat.chat import Chat
from drafthead.inference.engine import Engine
from drafthead.inference.server.app import make_app
from drafthead.inference.server.protocol import OrderReader
from drafthead.inference.server.request_log import RequestLog
from drafthead.inference.server.settings import ServerSettings
from drafthead.inference.server.worker import Worker
from drafthead.runtime.errors import InputError, RunError, first_line
from drafthead.runtime.progress import say, warn

_PARTING_SECONDS = 2.0  # for the last answers to leave
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, or they would now and then write to a closed one


def bind(settings: ServerSettings) -> socket.socket:
    """Before the weights load, so that a taken port is refused at once. Nothing can connect until they have."""
    with _address_advice(settings):
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    if not ipaddress.ip_address(address[0]).is_loopback and not settings.api_key:
        warn(f"Anyone who can reach {settings.host} can use this server. Set --api-key or DRAFTHEAD_API_KEY.")
    return listener


@contextmanager
def _address_advice(settings: ServerSettings) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        where = f"{settings.host}, port {settings.port}"
        raise InputError(f"Cannot listen on {where}: {first_line(error)}. Change --host or --port.") from error


class HttpServer:
    """HTTP runs in a thread of its own, and the engine in the one that calls `run`.

    That should be the thread that loaded the weights: a second team of OpenMP threads would slow both down.
    """

    def __init__(self, engine: Engine, chat: Chat, settings: ServerSettings, log: RequestLog | None = None) -> None:
        self.worker, self._settings = Worker(engine, chat, settings.capacity), settings
        self._orders = OrderReader(engine, chat, settings)
        config = uvicorn.Config(
            make_app(self.worker, self._orders, settings, log),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._http, self._deadline = uvicorn.Server(config), math.inf

    def drain(self, *_: object) -> None:
        """Take no more requests, and finish those that were taken. Asked twice, it gives them up."""
        self._deadline = time.monotonic() + (0 if self._http.should_exit else self._settings.drain_seconds)
        self._http.should_exit = True

    def run(self, listener: socket.socket) -> None:
        self.worker.warm_up()
        with _address_advice(self._settings):
            listener.listen()
        http = threading.Thread(target=self._http.run, args=([listener],), name="http", daemon=True)

        def is_over() -> bool:
            return not http.is_alive() or time.monotonic() > self._deadline

        with self._draining_on_signals():
            self._announce(listener)
            http.start()
            self.worker.run(until=is_over)
            died = not is_over()
            while not is_over():  # /health goes on saying that the engine is dead
                http.join(0.1)
            http.join(_PARTING_SECONDS)
        if died or not self._http.should_exit:
            raise RunError("The server has failed. Its messages above say why.")

    @contextmanager
    def _draining_on_signals(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self.drain) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _announce(self, listener: socket.socket) -> None:
        settings, (host, port) = self._settings, listener.getsockname()[:2]
        say(
            f"Limits: {self._orders.max_length:,} tokens of prompt and reply, {settings.max_batch} replies at once and "
            f"{settings.max_queue} waiting, a cache of {self.worker.engine.kv_budget.tokens:,} tokens, bodies of "
            f"{settings.max_body_mb:g} MiB."
        )
        say(f"Serving {settings.model_name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
