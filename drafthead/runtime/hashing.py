"""Hashes and seeds that are derived from content, so that they are the same in every run and on every machine."""

import hashlib
import json
import time
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_SETTLED_SECONDS = 2


def digest(*parts: object) -> str:
    """`parts` are JSON data, in which an object such as an image counts as its `sha256`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=attrgetter("sha256")).encode()).hexdigest()[:16]


def file_version(path: Path) -> tuple[object, ...]:
    """A value that changes with every write to the file. It includes `st_ctime`, which no tool can set back."""
    status = path.stat()
    return str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_settled(path: Path) -> bool:
    """Whether `file_version` can be trusted. A file written just now could change again with the same time stamps."""
    return time.time() - path.stat().st_ctime > _SETTLED_SECONDS


def once_per_version(read: Callable[[Path], T]) -> Callable[[Path], T]:
    """Cache the result of a function that reads a whole file, until the file changes."""
    remembered = lru_cache(maxsize=16)(lambda path, _version: read(path))
    return lambda path: remembered(path, file_version(path)) if is_settled(path) else read(path)


@once_per_version
def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """A 63-bit seed for one purpose, such as (run seed, "reply", prompt id)."""
    return int(digest(*parts), 16) >> 1
