"""Set-up that changes the whole process, which commands may do and the library may not."""

import os
from contextlib import suppress
from typing import IO

import psutil

from drafthead.runtime.memory import keep_freed_memory
from drafthead.runtime.progress import show_on


def start(messages: IO[str]) -> None:
    """Call before PyTorch is imported."""
    show_on(messages)
    _undo_single_thread()
    keep_freed_memory()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # we draw our own


def _undo_single_thread() -> None:
    """Unless told otherwise, `accelerate launch` gives its worker one thread, whatever the machine has."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "WORLD_SIZE" in os.environ:
        return
    with suppress(psutil.Error):
        launcher = psutil.Process(os.getppid())
        command = " ".join(launcher.cmdline()).replace("-", "_")
        asked_for = "OMP_NUM_THREADS" in launcher.environ() or "num_cpu_threads" in command
        if "ACCELERATE_MIXED_PRECISION" in os.environ and not asked_for:
            del os.environ["OMP_NUM_THREADS"]
