"""Set-up that changes the whole process, which commands may do and the library may not."""

import io
import os
import sys
from contextlib import suppress
from typing import IO

import psutil

from drafthead.runtime.memory import keep_freed_memory
from drafthead.runtime.progress import show_on, warn


def start(messages: IO[str]) -> None:
    """Call before PyTorch is imported."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal's encoding may lack what a model writes
    show_on(messages)
    _work_alone()
    _undo_single_thread()
    keep_freed_memory()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # we draw our own


def _work_alone() -> None:
    """On a machine with several GPUs, `accelerate launch` starts a process for each. The first does the work."""
    processes = os.environ.get("WORLD_SIZE", "1")
    if processes != "1" and "RANK" in os.environ:
        if os.environ["RANK"] != "0":
            sys.exit(0)
        warn(f"{processes} processes were started, but drafthead uses one. Pass --num_processes 1 to the launcher.")
        for variable in ("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"):
            os.environ.pop(variable, None)


def _undo_single_thread() -> None:
    """Unless told otherwise, `accelerate launch` gives its worker one thread, whatever the machine has."""
    if os.environ.get("OMP_NUM_THREADS") != "1":
        return
    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        command = " ".join(launcher.cmdline()).replace("-", "_")
        asked_for = "OMP_NUM_THREADS" in launcher.environ() or "num_cpu_threads" in command
        if "ACCELERATE_MIXED_PRECISION" in os.environ and not asked_for:
            del os.environ["OMP_NUM_THREADS"]
