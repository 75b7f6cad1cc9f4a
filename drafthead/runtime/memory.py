"""Memory checks, so that running out of memory ends in advice and not in a traceback or the kernel's OOM killer."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from drafthead.runtime.errors import RunError, first_line

# PyTorch reports a failed allocation as a RuntimeError, worded differently on each device.
_ALLOCATOR_PHRASES = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
_CGROUP = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(words in str(error).lower() for words in _ALLOCATOR_PHRASES)


@contextmanager
def memory_advice(doing: str, advice: str) -> Iterator[None]:
    """Turn a failed allocation in the block into an error that says which setting to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Ran out of memory while {doing} ({first_line(error)}). {advice}") from error


def available_memory() -> int:
    """Bytes of main memory left to this process, within its container's limit if it has one."""
    available = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, KeyError):  # no cgroup, or its limit reads "max"
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    return available


def check_memory(needed: int, what: str) -> None:
    """Raise MemoryError if `needed` bytes are not free. Linux would grant them, and later kill the process."""
    available = available_memory()
    if needed > available:
        raise MemoryError(f"{needed / 1e9:.1f} GB needed for {what}, {available / 1e9:.1f} GB free")


def release_freed_memory() -> None:
    """Hand back to the kernel what glibc holds unused in any thread's arena, as after weights have been replaced."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's temporaries back to the kernel, only to fault them in again.

    It changes the whole process, so commands call it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
