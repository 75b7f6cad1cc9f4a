"""Served conversations as JSON lines that `data.sources` reads. A full or slow disk loses lines, never a reply."""

import json
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from drafthead.runtime.errors import InputError, first_line
from drafthead.runtime.progress import warn

LOG_FORMAT = 1
_MOST_UNWRITTEN = 1024
_CLOSING_SECONDS = 5.0


class RequestLog:
    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # It holds what users wrote, so only its owner may read it.
            self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise InputError(f"Cannot write --log-requests {path}: {first_line(error)}. Name another file.") from error
        self._path, self._failing = path, False
        self._unwritten: queue.Queue[tuple[dict[str, Any], Callable[[], None]] | None] = queue.Queue()
        self._writer = threading.Thread(target=self._write_all, name="request log", daemon=True)
        self._writer.start()

    def add(self, row: dict[str, Any], if_lost: Callable[[], None]) -> None:
        if self._unwritten.qsize() < _MOST_UNWRITTEN:
            self._unwritten.put(({"format": LOG_FORMAT, **row}, if_lost))
        else:
            if_lost()

    def close(self) -> None:
        self._unwritten.put(None)
        self._writer.join(_CLOSING_SECONDS)

    def _write_all(self) -> None:
        for row, if_lost in iter(self._unwritten.get, None):
            try:
                self._append(json.dumps(row, ensure_ascii=False).encode() + b"\n")
                self._failing = False
            except OSError as error:
                if not self._failing:
                    warn(f"Cannot write to {self._path}: {first_line(error)}. Serving goes on without the log.")
                self._failing = True
                if_lost()
        os.close(self._file)

    def _append(self, line: bytes) -> None:
        """Whole or not at all."""
        size = os.fstat(self._file).st_size
        if size:
            os.lseek(self._file, -1, os.SEEK_END)
            line = line if os.read(self._file, 1) == b"\n" else b"\n" + line  # after a server that was killed
        try:
            while line:
                line = line[os.write(self._file, line) :]
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._file, size)
            raise
