"""Where compiled libraries are kept. Loading one runs it, so it must be whole and beyond other users' reach."""

import atexit
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached_library(caches: Path, name: str, compile_to: Callable[[Path], object]) -> Path:
    """The library `name` from the first folder that can be trusted, compiled anew unless it is there and intact."""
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
