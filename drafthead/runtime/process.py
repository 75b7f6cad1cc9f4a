"""One process of a command: how it is set up, what its launcher tells it, and how it ends.

Nothing here imports PyTorch, because some of the set-up only works before that import.
"""

import atexit
import gc
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from typing import IO, Any, NoReturn

import psutil

from drafthead.runtime.memory import keep_freed_memory
from drafthead.runtime.progress import show_on, warn

_LAUNCHER_POLL_SECONDS = 0.5
_ORPHAN_GRACE_SECONDS = 20  # how long a process whose launcher died may take to write its last checkpoint


def launched_world_size() -> int:
    """The number of processes that the launcher started, or 1 without a launcher."""
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def is_on(variable: str) -> bool:
    """Whether an environment variable is set to 1 or true."""
    return os.environ.get(variable, "").lower() in ("1", "true")


def start(messages: IO[str], shares_work: bool = False) -> None:
    """Set this process up for a command. It changes global state, so commands call it and the library does not.

    Call it before PyTorch is imported. A command that `shares_work` runs in every process that a launcher starts; any
    other command runs on rank 0 only.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal's encoding may lack what a model writes
    show_on(messages)
    if launched_world_size() == 1:
        _undo_launcher_thread_limit()
    elif not shares_work:
        _continue_on_rank_0_only()
    elif os.environ["RANK"] != "0":
        show_on(open(os.devnull, "w"))  # noqa: PTH123, SIM115 (only rank 0 prints messages)
    if {"ACCELERATE_MIXED_PRECISION", "TORCHELASTIC_RUN_ID"} & os.environ.keys():  # set by accelerate and by torchrun
        _exit_with_launcher()
    keep_freed_memory()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # drafthead draws its own


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector away from what the block creates, which must be meant to last as long as the process.

    PyTorch and transformers create a million objects. Searching them for cycles, again and again as they grow, takes a
    quarter of the time to import them.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # some extensions report objects that are still there at exit as leaks


def _continue_on_rank_0_only() -> None:
    if os.environ["RANK"] != "0":
        sys.exit(0)
    warn(f"{os.environ['WORLD_SIZE']} processes were started, but this command uses one.")
    for variable in ("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"):
        os.environ.pop(variable, None)


def _undo_launcher_thread_limit() -> None:
    """`accelerate launch` sets OMP_NUM_THREADS=1 by default. Remove that limit unless the user asked for it."""
    if os.environ.get("OMP_NUM_THREADS") != "1":
        return
    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        command = " ".join(launcher.cmdline()).replace("-", "_")
        asked_for = "OMP_NUM_THREADS" in launcher.environ() or "num_cpu_threads" in command
        if "ACCELERATE_MIXED_PRECISION" in os.environ and not asked_for:
            del os.environ["OMP_NUM_THREADS"]


def _exit_with_launcher() -> None:
    """End this process if its launcher is killed. It would otherwise run on and keep the output folder locked."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(_LAUNCHER_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_ORPHAN_GRACE_SECONDS)
        exit_now("")

    threading.Thread(target=watch, daemon=True).start()


def exit_now(message: str, status: int = 1) -> NoReturn:
    """End the process from any thread, even while the main thread is blocked in a collective."""
    with suppress(OSError, ValueError):  # the streams may have closed with the launcher
        sys.stdout.flush()
        if message:
            print(message, file=sys.stderr, flush=True)
    os._exit(status)


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Make Ctrl-C and SIGTERM set an event, so that the caller can save and stop. A second Ctrl-C interrupts at once.

    SIGTERM never counts as the second one, because `accelerate launch` follows every Ctrl-C with a SIGTERM.
    """
    requested, presses = threading.Event(), count()

    def handle(number: int, _frame: object) -> None:
        requested.set()
        if number == signal.SIGINT and next(presses):
            raise KeyboardInterrupt

    with _handling({signal.SIGINT: handle, signal.SIGTERM: handle}):
        yield requested


def immediate_interrupt() -> AbstractContextManager[None]:
    """Undo `deferred_interrupt` for a block that may wait long, and before which all work was saved."""
    return _handling({signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL})


@contextmanager
def _handling(handlers: Mapping[int, Any]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items() if in_main_thread}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
