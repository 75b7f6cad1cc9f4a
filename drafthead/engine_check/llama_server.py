"""llama.cpp's server as a child process on loopback."""

import http.client
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from drafthead.runtime.errors import InputError, RunError, first_line
from drafthead.runtime.files import user_path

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
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self._process, self._port, self._log = process, port, log

    def complete(self, prompt: Sequence[int], max_new_tokens: int) -> dict[str, Any]:
        """Greedy. The answer has `tokens` and `timings`."""
        options = {"temperature": 0, "repeat_penalty": 1.0, "cache_prompt": False, "return_tokens": True}
        try:
            status, body = self._ask("/completion", {"prompt": list(prompt), "n_predict": max_new_tokens, **options})
        except (OSError, http.client.HTTPException) as error:
            raise self._failure(f"broke off ({first_line(error)})") from error
        if status != 200:
            raise self._failure(f"answered with status {status}")
        answer: dict[str, Any] = json.loads(body.decode(errors="replace"))
        return answer

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, http.client.HTTPException):
                if self._ask("/health")[0] == 200:
                    return
            time.sleep(0.1)
        raise self._failure("did not start")

    def _ask(self, path: str, content: object = None) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection(_HOST, self._port, timeout=_REPLY_SECONDS)) as connection:
            connection.request("POST" if content else "GET", path, json.dumps(content) if content else None)
            response = connection.getresponse()
            return response.status, response.read()

    def _failure(self, what: str) -> RunError:
        lines = self._log.read_text(errors="replace").splitlines()
        telling = [line for line in lines if any(word in line.lower() for word in ("error", "assert", "failed"))]
        return RunError("\n  ".join([f"{_PROGRAM} {what}. From its log:", *(telling or lines)[-5:]]))


@contextmanager
def llama_server(command: Sequence[str], log: Path) -> Iterator[LlamaServer]:
    """`log` is complete only once the server has stopped."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with log.open("wb") as output:
        arguments = [*command, "--host", _HOST, "--port", str(port)]
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT)
        try:
            server = LlamaServer(process, port, log)
            server.wait_until_ready()
            yield server
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
