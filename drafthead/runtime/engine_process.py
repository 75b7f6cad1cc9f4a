"""A serving engine from the user's own installation, as a child process on loopback."""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from drafthead.runtime.errors import InputError, RunError
from drafthead.runtime.files import user_path
from drafthead.runtime.http_client import HttpClient, RequestFailed
from drafthead.runtime.ports import descendant_listens, reserve_port

HOST = "127.0.0.1"
_GUARDIAN = Path(__file__).with_name("engine_guardian.py")
_SILENT_SECONDS = 1800  # a large model takes long to load, so only an engine whose log stands still is given up
_POLL_SECONDS, _HEALTH_SECONDS = 0.1, 10
_LOG_TAIL_BYTES, _SHOWN_LINES = 1 << 18, 5
_TELLING_LINE = re.compile(r"(Error|Exception):|\berror\b|\bfailed\b|GGML_ASSERT|ended with status")
# With these, an engine would take itself for a rank of our job.
_LAUNCHER_VARIABLE = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(TORCHELASTIC|ACCELERATE)_.*"
)


@dataclass(frozen=True)
class EngineProgram:
    """What is particular to one engine's server program."""

    title: str
    name: str
    key_variable: str  # where it looks for an API key
    environment: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)  # variables that the user's own values override

    def locate(self, place: str | None = None) -> str | None:
        """`place` is the program, its folder, its virtual environment or its checkout. Otherwise PATH is searched."""
        inner = ("", self.name, f"bin/{self.name}", f"build/bin/{self.name}")
        candidates = [self.name, str(Path(sys.executable).with_name(self.name))]
        if place:
            candidates = [str((user_path(place) / each).absolute()) for each in inner]
        return next(filter(None, map(shutil.which, candidates)), None)

    def find(self, place: str | None, option: str) -> str:
        if found := self.locate(place):
            return found
        where = f"in {place}" if place else "on PATH"
        raise InputError(f"There is no {self.name} {where}. Install {self.title}, or give its folder as {option}.")


LLAMA_CPP = EngineProgram("llama.cpp", "llama-server", "LLAMA_API_KEY")
VLLM = EngineProgram(
    "vLLM",
    "vllm",
    "VLLM_API_KEY",
    # Its workers' sockets stay on loopback too, and it reports no usage to its makers.
    environment={"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    | {"NCCL_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"},
    # A CPU build would otherwise pin its threads to cores that we use too, and take most of the memory for its cache.
    defaults={"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_CPU_KVCACHE_SPACE": "2"},
)


class EngineProcess:
    """It ends with this process, on every way out. It has a random API key, so other users cannot reach it."""

    def __init__(
        self,
        program: EngineProgram,
        command: Sequence[str],
        log: Path,
        environment: Mapping[str, str] | None = None,
        scratch: Path | None = None,
    ) -> None:
        """`command` gains --host and --port. The folder `scratch` exists only while the engine runs."""
        holder = reserve_port()
        weakref.finalize(self, holder.close)
        self._port = port = holder.getsockname()[1]
        self.title, self.log, self.url, self.key = program.title, log, f"http://{HOST}:{port}", secrets.token_hex(16)
        self._command, self._scratch = [*command, "--host", HOST, "--port", str(port)], scratch
        inherited = {name: value for name, value in os.environ.items() if not _LAUNCHER_VARIABLE.fullmatch(name)}
        # The engine's own tools, such as the compilers that it calls, lie beside it in its virtual environment.
        path = os.pathsep.join([str(Path(command[0]).parent), os.environ.get("PATH", os.defpath)])
        self._environment = {**program.defaults, **inherited, **program.environment, **(environment or {})}
        self._environment |= {program.key_variable: self.key, "PATH": path}
        self._guardian: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_running(self) -> bool:
        return self._guardian is not None and self._guardian.poll() is None

    def start(self) -> None:
        """It returns at once, so that several engines load together. A restart keeps the URL and the key."""
        self.stop()
        if self._scratch:
            self._scratch.mkdir(mode=0o700)
        # The log may quote prompts, so it is private.
        with open(self.log, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as log:
            self._log_start = log.tell()
            self._guardian = subprocess.Popen(
                [sys.executable, "-I", "-S", str(_GUARDIAN), str(self._scratch or ""), *self._command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=self._environment,
                start_new_session=True,  # Ctrl-C reaches only us, and we may still need the engine to finish a step
            )

    def wait_until_ready(self) -> None:
        """A program that names the port can still take it, so nobody gets the key until the engine itself answers."""
        assert self._guardian
        pid = self._guardian.pid
        with closing(HttpClient(self.url)) as client:
            while self.is_running and time.time() - self.log.stat().st_mtime < _SILENT_SECONDS:
                with suppress(RequestFailed):
                    if client.run(client.request(f"{self.url}/health", timeout=_HEALTH_SECONDS)).status == 200:
                        if descendant_listens(pid, self._port):
                            return
                        raise self.failure(f"did not start, since another program answers on its port {self._port}")
                time.sleep(_POLL_SECONDS)
        raise self.failure("did not start")

    def ask_to_stop(self) -> None:
        if self._guardian and self._guardian.stdin:
            self._guardian.stdin.close()

    def stop(self) -> None:
        """Wait until the engine and its workers have ended. Only then is the log complete."""
        if not (guardian := self._guardian):
            return
        self.ask_to_stop()
        guardian.wait()
        self._guardian = None
        with suppress(ProcessLookupError, PermissionError):  # in case it was the guardian that someone killed
            os.killpg(guardian.pid, signal.SIGKILL)
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def failure(self, what: str) -> RunError:
        """An error that quotes the log. Its first errors name the cause, and the later ones only the consequences."""
        with self.log.open("rb") as log:
            log.seek(max(self.log.stat().st_size - _LOG_TAIL_BYTES, self._log_start))
            text = log.read().decode(errors="replace").replace(self.key, "[key]")
        lines = ["".join(filter(str.isprintable, line.strip()))[:400] for line in text.splitlines() if line.strip()]
        telling = list(dict.fromkeys(filter(_TELLING_LINE.search, lines)))
        shown = telling[:_SHOWN_LINES] if len(telling) > 1 else lines[-_SHOWN_LINES:]
        return RunError("\n  ".join([f"{self.title} {what}. From its log:", *shown]))
