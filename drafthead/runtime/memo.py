"""Results that are kept in the user's cache folder, because computing them again would slow every start."""

import json
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from drafthead.runtime.files import user_path
from drafthead.runtime.hashing import digest

T = TypeVar("T")

_BYTES_OF_A_KIND, _BLOCK_BYTES = 128 << 20, 4096


def user_caches() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or user_path("~/.cache"))


class Memo:
    """One JSON value of some `kind` about a `subject`. It counts only while all that it `depends_on` stays the same.

    A subject has one file, so a newer value replaces an outdated one. A missing or damaged file only costs time.
    """

    def __init__(self, kind: str, subject: object, depends_on: object = None) -> None:
        self._path = user_caches() / "drafthead" / f"{kind}-{digest(subject)}.jsonl"
        self._kind, self._key = kind, [subject, depends_on]

    def read(self) -> Any:
        """The value, or None. A file that another user could have written is passed over."""
        with suppress(OSError, ValueError), self._path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                checksum, text = file.readline().strip().decode(), file.read().decode()
                if checksum == json.dumps(digest(self._key, text)):
                    return json.loads(text)
        return None

    def write(self, value: object) -> None:
        text = json.dumps(value)
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as scratch:  # other ranks may be writing it too
                (fresh := Path(scratch, self._path.name)).touch(mode=0o600)
                fresh.write_text(f"{json.dumps(digest(self._key, text))}\n{text}")
                fresh.replace(self._path)
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        """Subjects such as a training run's checkpoints come and go, and nothing says when."""
        files, room = {path: path.stat() for path in self._path.parent.glob(f"{self._kind}-*.jsonl")}, _BYTES_OF_A_KIND
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            if (room := room - max(files[path].st_size, _BLOCK_BYTES)) < 0:
                path.unlink()

    def get(self, compute: Callable[[], T]) -> T:
        """`compute` gives a value that JSON leaves as it is, other than None."""
        value: T | None = self.read()
        if value is None:
            self.write(value := compute())
        return value
