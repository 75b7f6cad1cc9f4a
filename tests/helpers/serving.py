"""A server inside the test's process, on a real socket, whose engine the test can hold still."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import httpx
import openai

from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.options import TreeOptions
from drafthead.inference.scheduler import Limits
from drafthead.inference.server.http_server import HttpServer, bind
from drafthead.inference.server.reload import HeadReloader
from drafthead.inference.server.settings import ServerSettings
from drafthead.runtime.errors import RunError

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Served:
    def __init__(self, server, port, key):
        self.server, self.engine, self.port, self.held = server, server.worker.engine, port, False
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key or "none", max_retries=0)
        step = self.engine.step
        self.engine.step = lambda: time.sleep(0.005) if self.held else step()

    def chat(self, **body):
        return self.http.post(CHAT, json={"messages": HELLO, "max_tokens": 8, **body})

    def chunks(self, path=CHAT, **body):
        *events, last, _ = self.http.post(path, json={**body, "stream": True}).text.split("\n\n")
        assert last == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]


@contextmanager
def serving(target, drafters=(), nodes=None, log=None, cache_bytes=10**8, share_replies=False, run=None, **options):
    settings, plan = (
        ServerSettings(**{"served_model_name": "tiny", "port": 0, **options}),
        DecoderPlan(target.model_info, drafters, TreeOptions(nodes=nodes), adaptive=True),
    )
    limits = Limits(cache_bytes, settings.prefill_chunk)
    engine = plan.engine(target, settings.max_batch, limits=limits, share_replies=share_replies)
    reloader = run and HeadReloader(run, drafters, plan.drafter, share_replies)
    server, listener = HttpServer(engine, plan.chat, settings, log, reloader), bind(settings)
    listener.listen()
    served = Served(server, listener.getsockname()[1], settings.api_key)

    def serve():
        with suppress(RunError):
            server.run(listener)

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        assert served.http.get("/health").status_code == 200
        yield served
    finally:
        served.http.close(), served.openai.close()
        server.drain(), server.drain()
        thread.join()


@contextmanager
def server_process(*options, **variables):
    """Yields `drafthead serve` as a process of its own, and its URL."""
    command = [sys.executable, "-m", "drafthead", "serve", "--device", "cpu", "--port", "0", *map(str, options)]
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True) as server:
        try:
            urls = (found[1] for line in server.stderr if (found := re.search(r" at (http://127.0.0.1:\S+)", line)))
            yield server, next(urls)
        finally:
            server.kill()
