"""Starting and stopping the server: bind the port, size the KV cache, serve, and drain on a signal."""

import ipaddress
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
import uvicorn

from drafthead.chat.chat import Chat
from drafthead.inference.engine import Engine
from drafthead.inference.sequence import Request
from drafthead.inference.server.app import make_app
from drafthead.inference.server.preprocessor import Preprocessor
from drafthead.inference.server.reload import HeadReloader
from drafthead.inference.server.reply_plan import describe_tools
from drafthead.inference.server.request_log import RequestLog
from drafthead.inference.server.settings import ServerSettings
from drafthead.inference.server.worker import EngineWorker
from drafthead.runtime.errors import InputError, RunError, first_line, require
from drafthead.runtime.memory import available_memory
from drafthead.runtime.progress import say, warn

_FLUSH_SECONDS = 2.0  # the time that the last responses get to leave the process
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they never write to a closed one
_ONEDNN_CACHE_CAPACITY = 256
_CACHE_SHARE_OF_FREE_MEMORY = 0.5  # by default
_CACHE_SHARE_AFTER_WEIGHTS = 0.9  # with --gpu-memory-utilization; the activations need the rest


def limit_onednn_cache() -> None:
    """oneDNN caches a kernel of about 0.4 MB for each shape of matrix product, and a server keeps meeting new shapes.

    The limit applies to the whole process, and only if it is set before the first product.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # oneDNN's own cache, and PyTorch's
        os.environ.setdefault(variable, str(_ONEDNN_CACHE_CAPACITY))


def kv_cache_bytes(settings: ServerSettings, device: torch.device) -> int:
    """The memory that the KV caches may take. Call this once all weights are loaded."""
    if settings.cache_gb is not None:
        return int(settings.cache_gb * 2**30)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        (free, total), used = torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device)
    else:
        free, used = available_memory(), psutil.Process().memory_info().rss
        total = free + used
    if (share := settings.gpu_memory_utilization) is None:
        return int(free * _CACHE_SHARE_OF_FREE_MEMORY)
    after_weights = min(share * total - used, free)
    require(
        after_weights > 0,
        f"--gpu-memory-utilization {share} allows {share * total / 2**30:.2f} GiB, "
        f"and the model alone takes {used / 2**30:.2f}. Raise it.",
    )
    return int(after_weights * _CACHE_SHARE_AFTER_WEIGHTS)


def bind(settings: ServerSettings) -> socket.socket:
    """Bind the port without listening yet. This comes before the weights load, so a taken port is refused at once."""
    with _address_advice(settings):
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)  # IPv4 first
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
    """uvicorn runs in a thread of its own, and the engine in the thread that calls `run`.

    That should be the thread that loaded the weights. Another would start a second OpenMP thread pool, which is slower.
    """

    def __init__(
        self,
        engine: Engine,
        chat: Chat,
        settings: ServerSettings,
        log: RequestLog | None = None,
        reloader: HeadReloader | None = None,
    ) -> None:
        self.worker, self._chat, self._settings = EngineWorker(engine, chat, settings), chat, settings
        self._preprocessor = Preprocessor(engine, chat, settings)
        config = uvicorn.Config(
            make_app(self.worker, self._preprocessor, settings, log, reloader),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._http, self._deadline = uvicorn.Server(config), math.inf

    def drain(self, *_: object) -> None:
        """Stop accepting requests, and let the open ones finish. A second call abandons them."""
        self._deadline = time.monotonic() + (0 if self._http.should_exit else self._settings.drain_seconds)
        self._http.should_exit = True

    def run(self, listener: socket.socket) -> None:
        # If the engine cannot decode at all, this warm-up fails before any client has connected.
        self.worker.engine.run([Request([0], 2, end_tokens=frozenset())])
        with _address_advice(self._settings):
            listener.listen()
        http = threading.Thread(target=self._http.run, args=([listener],), name="http", daemon=True)

        def should_stop() -> bool:
            return not http.is_alive() or time.monotonic() > self._deadline

        self._preprocessor.cache_scopes.is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        with self._draining_on_signals():
            self._announce(listener)
            http.start()
            self.worker.run(until=should_stop)
            engine_died = not should_stop()
            while not should_stop():  # keep serving HTTP, so that /health reports the dead engine
                http.join(0.1)
            http.join(_FLUSH_SECONDS)
        if engine_died or not self._http.should_exit:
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
            f"Limits: {self._preprocessor.max_length:,} tokens of prompt and reply, "
            f"{settings.max_batch} replies at once and {settings.max_queue} waiting, "
            f"a cache of {self.worker.engine.kv.tokens:,} tokens, bodies of {settings.max_body_mb:g} MiB."
        )
        say(self._preprocessor.cache_scopes.describe())
        say(describe_tools(self._chat))
        say(f"Serving {settings.served_model_name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
