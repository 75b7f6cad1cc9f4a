"""llama.cpp's server as a child process on loopback."""

import json
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from drafthead.runtime.errors import InputError, RunError
from drafthead.runtime.files import user_path
from drafthead.runtime.http_client import HttpClient, HttpResponse, RequestFailed

_PROGRAM, _HOST = "llama-server", "127.0.0.1"
_START_SECONDS, _REPLY_SECONDS, _STOP_SECONDS = 600, 1800, 20


def find_server(place: str | None) -> str:
    """`place` is the program, its folder, or a checkout of llama.cpp."""
    paths = (
        [user_path(place) / inner for inner in ("", _PROGRAM, f"bin/{_PROGRAM}", f"build/bin/{_PROGRAM}")]
        if place
        else []
    )
    for candidate in [path.absolute() for path in paths] or [Path(_PROGRAM)]:
        if found := shutil.which(candidate):
            return found
    where = f"in {place}" if place else "on PATH"
    raise InputError(f"There is no {_PROGRAM} {where}. Install llama.cpp, or give its folder as --llama-cpp.")


class LlamaServer:
    def __init__(self, process: subprocess.Popen[bytes], client: HttpClient, log: Path) -> None:
        self._process, self.client, self._log = process, client, log

    def complete(self, prompt: Sequence[int], max_new_tokens: int) -> dict[str, Any]:
        """Greedy. The answer has `tokens` and `timings`."""
        options = {"temperature": 0, "repeat_penalty": 1.0, "cache_prompt": False, "return_tokens": True}
        try:
            status, text, _ = self._send("/completion", {"prompt": [*prompt], "n_predict": max_new_tokens, **options})
        except RequestFailed as error:
            raise self._failure(f"broke off ({error})") from error
        if status != 200:
            raise self._failure(f"answered with status {status}")
        answer: dict[str, Any] = json.loads(text)
        return answer

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(RequestFailed):
                if self._send("/health").status == 200:
                    return
            time.sleep(0.1)
        raise self._failure("did not start")

    def _send(self, route: str, body: dict[str, Any] | None = None) -> HttpResponse:
        # llama.cpp drops idle connections without notice, so each request gets a new one.
        options = {"headers": {"Connection": "close"}, "timeout": _REPLY_SECONDS}
        return self.client.run(self.client.request(self.client.origin + route, body, **options))

    def _failure(self, what: str) -> RunError:
        lines = self._log.read_text(errors="replace").splitlines()
        telling = [line for line in lines if any(word in line.lower() for word in ("error", "assert", "failed"))]
        return RunError("\n  ".join([f"{_PROGRAM} {what}. From its log:", *(telling or lines)[-5:]]))


@contextmanager
def llama_server(command: Sequence[str], log: Path) -> Iterator[LlamaServer]:
    """`log` is complete only once the server has stopped."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with log.open("wb") as output, closing(HttpClient(f"http://{_HOST}:{port}")) as client:
        arguments = [*command, "--host", _HOST, "--port", str(port)]
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT)
        try:
            server = LlamaServer(process, client, log)
            server.wait_until_ready()
            yield server
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
