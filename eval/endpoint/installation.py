"""The user's own vLLM or llama.cpp, and how `check` and `eval --engine` serve an export with it."""

import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import ClassVar

from drafthead.formats.engines import ENGINES, ExportFormat, ServingConfig, find_engine
from drafthead.runtime.engine_process import LLAMA_CPP, VLLM, EngineProcess, EngineProgram
from drafthead.runtime.errors import InputError, RunError, first_line, require
from drafthead.runtime.progress import say

_QUESTION_SECONDS = 600  # vLLM imports PyTorch even to give its version, which is slow on a network file system
_DYING_SECONDS = 1  # an engine fails its open requests just before it ends
_VERSION_LINE = re.compile(r"^(?:version: )?(\d[\w.+-]*)(?: \(.*)?$", re.MULTILINE)
_OUR_FLAG = re.compile(
    r"--(host|port|uds|api-key(-file)?|speculative-config|spec-(type|method|model|tokens|draft-(model|n-max)))|-sc|-md?"
)
_SECRET_FLAG = re.compile(r"-.*(key|secret|password|token|name|alias)|-hft|-a")
_SHAREABLE_WORD = re.compile(r"--?[A-Za-z][\w.-]*|-?[\d.,]+[A-Za-z]?|[A-Za-z][\w-]{0,23}")
_WITHHELD = "VALUE"


class Installation:
    """`arguments` are the user's further flags. They come last in a command, so they override ours."""

    format: ClassVar[ExportFormat]
    program: ClassVar[EngineProgram]
    option: ClassVar[str]  # the flag that says where the program is

    def __init__(self, place: str | None, arguments: Sequence[str] = ()) -> None:
        self.path, self.arguments, self.title = self.program.find(place, self.option), arguments, self.program.title

    @cached_property
    def version(self) -> str:
        found = _VERSION_LINE.search(self._ask("--version"))
        return found[1] if found else "unknown"

    @property
    def on_cpu(self) -> bool:
        raise NotImplementedError

    @property
    def samples_rightly(self) -> bool:
        """Whether this build keeps the target's distribution when it drafts."""
        return True

    def check_serves(self, name: str, is_gguf: bool) -> None:
        require(
            self.format.reads_gguf or not is_gguf,
            f"The target {name} is a GGUF file. Use --engine llamacpp, or give the original checkpoint as --target.",
        )

    def required_flags(self) -> list[str]:
        """The flags that this build needs in any command."""
        return []

    def revision_flags(self, revision: str | None) -> list[str]:
        """The flags that serve this revision of a target on the Hub."""
        return []

    def measuring_flags(self, concurrency: int, context: int) -> list[str]:
        """The flags for timing so many requests of so many tokens.

        They turn the prefix cache off. Every concurrency sends the same prompts, and a server that has stayed up for
        longer would have seen more of them.
        """
        raise NotImplementedError

    def deploy_command(self, serving: ServingConfig, shared: bool = False) -> str:
        """A `shared` command leaves out any of the user's values that could be a path, an address or a key."""
        arguments = shareable(self.arguments) if shared else self.arguments
        return " ".join(filter(None, [self.format.command(serving), shlex.join([*self.required_flags(), *arguments])]))

    @contextmanager
    def serve(self, serving: ServingConfig, flags: Sequence[str], drafts: bool = True) -> Iterator[EngineProcess]:
        """Start the engine with the drafter, or without it. Its log is kept only if it fails."""
        words = self.format.arguments(serving)[1:]
        words = words if drafts else list(takewhile(lambda word: not word.startswith("--spec"), words))
        command = [self.path, *words, *self.required_flags(), *flags, *self.arguments]
        say(f"Starting {self.title} {f'with a chain of {serving.chain}' if drafts else 'without the drafter'}.")
        with tempfile.NamedTemporaryFile(prefix=f"{self.program.name}-", suffix=".log", delete=False) as file:
            log = Path(file.name)
        process, failure = EngineProcess(self.program, command, log), None
        try:
            try:
                process.start()
                process.wait_until_ready()
            except RunError as error:
                failure = error
            else:
                try:
                    yield process
                except RunError:
                    time.sleep(_DYING_SECONDS)
                    if process.is_running:
                        raise
                    failure = process.failure("ended in the middle of the work")
        finally:
            process.stop()
            if not failure:
                log.unlink(missing_ok=True)
        if failure:
            raise RunError(f"{failure}\nThe whole log is {log}. --engine-args gives {self.title} more flags.")

    def _ask(self, flag: str) -> str:
        try:
            done = subprocess.run(
                [self.path, flag], stdin=subprocess.DEVNULL, capture_output=True, timeout=_QUESTION_SECONDS, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RunError(f"{self.path} does not run ({first_line(error)}). Install {self.title} again.") from error
        return (done.stdout + b"\n" + done.stderr).decode(errors="replace")


class Vllm(Installation):
    format, program, option = ENGINES["vllm"], VLLM, "--vllm"

    @property
    def on_cpu(self) -> bool:
        return "cpu" in self.version  # vLLM tells its own builds apart in the same way

    @property
    def samples_rightly(self) -> bool:
        return not (self.on_cpu and self.version.startswith("0.32."))  # it verifies at an uninitialised temperature

    def required_flags(self) -> list[str]:
        return ["--enforce-eager"] if self.on_cpu else []

    def revision_flags(self, revision: str | None) -> list[str]:
        return ["--revision", revision] if revision else []

    def measuring_flags(self, concurrency: int, context: int) -> list[str]:
        return ["--no-enable-prefix-caching", "--max-model-len", str(context)]


class LlamaCpp(Installation):
    format, program, option = ENGINES["llamacpp"], LLAMA_CPP, "--llama-cpp"

    @cached_property
    def on_cpu(self) -> bool:
        return not re.search(r"^ +\w+: .*MiB", self._ask("--list-devices"), re.MULTILINE)

    def measuring_flags(self, concurrency: int, context: int) -> list[str]:
        slots = ["-np", str(concurrency), "-c", str(concurrency * context)]
        return ["--no-cache-prompt", "--cache-ram", "0", "--metrics", *slots]


def find_installation(name: str, vllm: str | None, llama_cpp: str | None, engine_args: str | None) -> Installation:
    """The arguments are the options --engine, --vllm, --llama-cpp and --engine-args."""
    chosen, places = find_engine(name), {Vllm: vllm, LlamaCpp: llama_cpp}
    kind = next((each for each in places if each.format is chosen), None)
    if not kind:
        raise InputError(
            f"drafthead cannot start {chosen.title}. Use --engine vllm or llamacpp, or start the server yourself and "
            "measure it with `drafthead eval --endpoint`."
        )
    for other, place in places.items():
        require(
            other is kind or place is None,
            f"{other.option} goes with --engine {other.format.name}, and the engine is {chosen.name}.",
        )
    return kind(places[kind], _split(engine_args or ""))


def _split(engine_args: str) -> list[str]:
    try:
        words = shlex.split(engine_args)
    except ValueError as error:
        raise InputError(f"Cannot read --engine-args ({first_line(error)}). Quote it as for a shell.") from error
    require(
        not words or words[0].startswith("-"),
        "--engine-args must begin with a flag, as in --engine-args '--tensor-parallel-size 2'.",
    )
    for word in words:
        flag = re.split(r"[=.]", word)[0].replace("_", "-")
        require(
            not _OUR_FLAG.fullmatch(flag),
            f"Leave {flag} out of --engine-args: drafthead sets the engine's address, key, model and drafter itself.",
        )
    return words


def shareable(arguments: Sequence[str]) -> list[str]:
    """Keep the flags, numbers and short plain words, and withhold every other value."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("-") else [word])]
    shared, flag = [], ""
    for word in words:
        is_flag = bool(re.match(r"--?[A-Za-z]", word))
        is_plain = _SHAREABLE_WORD.fullmatch(word) and (is_flag or not _SECRET_FLAG.fullmatch(flag))
        shared.append(word if is_plain else _WITHHELD)
        flag = word if is_flag else flag
    return shared
