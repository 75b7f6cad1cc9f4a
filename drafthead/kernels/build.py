"""Compile the kernels for this processor once, and cache them. This can run while PyTorch is being imported."""

import atexit
import hashlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from drafthead.kernels.compiler import BuildError, Compiler
from drafthead.runtime.memo import user_caches

SWITCH = "DRAFTHEAD_KERNELS"

_SOURCES = Path(__file__).parent
# Without exceptions, the library also loads in a Python whose C++ runtime is older than the compiler's.
_FLAGS = "-std=c++17 -O2 -ffp-contract=off -fno-exceptions -shared -fPIC -Wno-psabi"
# GCC 12 can rebase a loop's addresses on zero, take that for a null pointer, and drop the call of the whole function.
_FLAGS += " -fno-delete-null-pointer-checks"


def acceleration_is_off() -> bool:
    """Whether the user has turned off both the CPU kernels and CUDA graphs."""
    return os.environ.get(SWITCH) == "0"


@cache
def start_building() -> Future[Path] | None:
    if sys.platform not in ("linux", "darwin") or acceleration_is_off():
        return None
    builder = ThreadPoolExecutor(1)
    built = builder.submit(build, user_caches())
    builder.shutdown(wait=False)
    return built


def build(caches: Path, more_flags: Sequence[str] = ()) -> Path:
    """Return the compiled library. Its name depends on the processor, so machines can share a home folder."""
    compiler = Compiler([*_FLAGS.split(), *more_flags])
    sources = [path.read_bytes() for pattern in ("*.cpp", "*.h") for path in sorted(_SOURCES.glob(pattern))]
    key = hashlib.sha256(repr((compiler.identity(), sources)).encode()).hexdigest()[:24]
    try:
        return cached_library(caches, f"kernels-{key}", partial(compiler.compile, _SOURCES / "library.cpp"))
    except OSError as error:
        raise BuildError(f"no folder for them can be written: {error}; set TMPDIR to one") from error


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
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):  # macOS does not report it
        raise PermissionError(f"{folder} is mounted noexec")
    return folder


def _library_in(folder: Path, name: str, compile_to: Callable[[Path], object]) -> Path:
    """The checksum is part of the file's name, so one rename installs both, and the file stays as macOS signed it."""
    for library in folder.glob(f"{name}-*.so"):
        if _is_intact(library, name):
            return library
        library.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other processes may be compiling it too
        compile_to(fresh := Path(scratch, f"{name}.so"))
        fresh.chmod(0o700)
        return fresh.replace(folder / _file_name(name, fresh.read_bytes()))


def _is_intact(library: Path, name: str) -> bool:
    """Loading a library that was cut off kills the process with SIGBUS, so it is checked first."""
    try:
        status = library.lstat()
        is_private = stat.S_ISREG(status.st_mode) and _is_ours(status) and not _is_shared(status)
        return is_private and library.name == _file_name(name, library.read_bytes())
    except OSError:
        return False


def _file_name(name: str, code: bytes) -> str:
    return f"{name}-{hashlib.sha256(name.encode() + code).hexdigest()[:32]}.so"


def _is_ours(status: os.stat_result) -> bool:
    """Root can change anything anyway."""
    return status.st_uid in (os.geteuid(), 0)


def _is_shared(status: os.stat_result) -> bool:
    return bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
