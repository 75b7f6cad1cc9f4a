"""Compile the kernels for this processor, once. Nothing here imports PyTorch, so that the two can overlap."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

from drafthead.kernels.cache import cached_library
from drafthead.runtime.files import user_path

SWITCH = "DRAFTHEAD_KERNELS"

_SOURCES = Path(__file__).parent
# Without exceptions, the library also loads in a Python whose C++ runtime is older than the compiler's.
_FLAGS = "-std=c++17 -O2 -march=native -ffp-contract=off -fno-exceptions -fopenmp -shared -fPIC -Wno-psabi"
_SECONDS = 300


class BuildError(Exception):
    pass


def switched_off() -> bool:
    """Whether the user has turned off both the CPU kernels and CUDA graphs."""
    return os.environ.get(SWITCH) == "0"


@cache
def start_building() -> Future[Path] | None:
    # Only on Linux do g++ and PyTorch share one OpenMP runtime. Two runtimes would compete for the cores.
    if sys.platform != "linux" or switched_off():
        return None
    builder = ThreadPoolExecutor(1)
    built = builder.submit(build, Path(os.environ.get("XDG_CACHE_HOME") or user_path("~/.cache")))
    builder.shutdown(wait=False)
    return built


def build(caches: Path, more_flags: Sequence[str] = ()) -> Path:
    """Return the compiled library. Its name depends on the processor, so machines can share a home folder."""
    if not (compiler := shutil.which("g++")):
        raise BuildError("there is no g++; install it")
    command = [compiler, *_FLAGS.split(), *more_flags]
    machine = _run([*command, "-E", "-dM", "-x", "c++", os.devnull])  # these macros name the compiler and the ISA
    sources = [path.read_bytes() for pattern in ("*.cpp", "*.h") for path in sorted(_SOURCES.glob(pattern))]
    key = hashlib.sha256(repr((command, sorted(machine.splitlines()), sources)).encode()).hexdigest()[:24]
    command.append(str(_SOURCES / "library.cpp"))
    try:
        return cached_library(caches, f"kernels-{key}.so", lambda library: _run([*command, "-o", str(library)]))
    except OSError as error:
        raise BuildError(f"no folder for them can be written: {error}; set TMPDIR to one") from error


def _run(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL, timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"g++ did not run: {error}") from error
    if done.returncode:
        complaints = [line for line in done.stderr.splitlines() if "error" in line]
        raise BuildError(f"g++ failed: {complaints[0] if complaints else f'status {done.returncode}'}")
    return done.stdout
