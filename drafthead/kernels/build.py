"""Compile the kernels for this processor once, and cache them. This can run while PyTorch is being imported."""

import atexit
import hashlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from drafthead.runtime.files import user_path

SWITCH = "DRAFTHEAD_KERNELS"

_SOURCES = Path(__file__).parent
# Without exceptions, the library also loads in a Python whose C++ runtime is older than the compiler's.
_FLAGS = "-std=c++17 -O2 -march=native -ffp-contract=off -fno-exceptions -fopenmp -shared -fPIC -Wno-psabi"
_SECONDS = 300
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class BuildError(Exception):
    pass


def acceleration_is_off() -> bool:
    """Whether the user has turned off both the CPU kernels and CUDA graphs."""
    return os.environ.get(SWITCH) == "0"


@cache
def start_building() -> Future[Path] | None:
    # Only on Linux do g++ and PyTorch share one OpenMP runtime. Two runtimes would compete for the cores.
    if sys.platform != "linux" or acceleration_is_off():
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


def cached_library(caches: Path, name: str, compile_to: Callable[[Path], object]) -> Path:
    """Return the library `name`, compiled anew unless it is cached and intact.

    Loading a library runs its code, so the cache is the first of three folders that no other user can change.
    """
    for parent, folder in ((caches, "drafthead"), (Path(tempfile.gettempdir()), f"drafthead-{os.geteuid()}")):
        with suppress(OSError):
            return _library_in(_private_folder(parent, folder), name, compile_to)
    for_this_process = tempfile.mkdtemp(prefix="drafthead-")
    atexit.register(shutil.rmtree, for_this_process, ignore_errors=True)
    return _library_in(Path(for_this_process), name, compile_to)


def _private_folder(parent: Path, name: str) -> Path:
    """Whoever can write to a folder above the library can swap it, so each of them is checked.

    The path that is returned has no links, which could lead elsewhere by the time that the library is loaded.
    """
    folder = Path(os.path.realpath(parent), name)
    for each in (*reversed(folder.parents), folder):
        if not each.exists():
            each.mkdir(mode=0o700, exist_ok=True)
        status = each.lstat()
        # In a sticky folder such as /tmp, others may add entries but cannot replace ours.
        is_sticky_parent = each != folder and bool(status.st_mode & stat.S_ISVTX)
        if not (stat.S_ISDIR(status.st_mode) and _is_ours(status) and (is_sticky_parent or not _is_shared(status))):
            raise PermissionError(f"another user can change {each}")
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise PermissionError(f"{folder} is mounted noexec")
    return folder


def _library_in(folder: Path, name: str, compile_to: Callable[[Path], object]) -> Path:
    library = folder / name
    if not _is_intact(library):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other processes may be compiling it too
            compile_to(fresh := Path(scratch, name))
            # The loader ignores what follows a library, so one rename installs it together with its checksum.
            code = fresh.read_bytes()
            fresh.write_bytes(code + _checksum(name, code))
            fresh.chmod(0o700)
            fresh.replace(library)
    return library


def _is_intact(library: Path) -> bool:
    """Loading a library that was cut off kills the process with SIGBUS, so it is checked first."""
    try:
        status = library.lstat()
        if not stat.S_ISREG(status.st_mode) or not _is_ours(status) or _is_shared(status):
            return False
        content = library.read_bytes()
    except OSError:
        return False
    return content[-_CHECKSUM_BYTES:] == _checksum(library.name, content[:-_CHECKSUM_BYTES])


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _is_ours(status: os.stat_result) -> bool:
    """Root can change anything anyway."""
    return status.st_uid in (os.geteuid(), 0)


def _is_shared(status: os.stat_result) -> bool:
    return bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
