"""Set-up that changes the whole process, which commands may do and the library may not."""

import io
import os
import sys
from contextlib import suppress
from typing import IO

import psutil

from drafthead.runtime.launcher import launched_ranks
from drafthead.runtime.memory import keep_freed_memory
from drafthead.runtime.progress import show_on, warn
from drafthead.runtime.supervision import end_with_launcher


def start(messages: IO[str], shares_work: bool = False) -> None:
    """Call before PyTorch is imported. A command that `shares_work` runs in every process that a launcher starts."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal's encoding may lack what a model writes
    show_on(messages)
    if launched_ranks() == 1:
        _undo_single_thread()
    elif not shares_work:
        _work_alone()
    elif os.environ["RANK"] != "0":
        show_on(open(os.devnull, "w"))  # noqa: PTH123, SIM115 (the first rank speaks for all)
    if {"ACCELERATE_MIXED_PRECISION", "TORCHELASTIC_RUN_ID"} & os.environ.keys():
        end_with_launcher()
    keep_freed_memory()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # we draw our own


def _work_alone() -> None:
    if os.environ["RANK"] != "0":
        sys.exit(0)
    warn(f"{os.environ['WORLD_SIZE']} processes were started, but this command uses one.")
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
