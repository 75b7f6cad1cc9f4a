"""The log of served conversations (`--log-requests`), as JSON lines that `data.sources` can train on."""

import json
import os
import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from drafthead.runtime.errors import InputError, first_line
from drafthead.runtime.progress import warn

LOG_FORMAT = 1
_MAX_PENDING_ROWS = 1024
_CLOSING_SECONDS = 5.0


class RequestLog:
    """A thread of its own writes the rows, so a full or slow disk loses rows and never delays a reply."""

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # The file holds what users wrote, so only its owner may read it.
            self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise InputError(f"Cannot write --log-requests {path}: {first_line(error)}. Name another file.") from error
        self._path, self._failing = path, False
        self._pending: queue.Queue[tuple[dict[str, Any], Callable[[], None]] | None] = queue.Queue()
        self._writer = threading.Thread(target=self._write_all, name="request log", daemon=True)
        self._writer.start()

    def add(self, rows: Iterable[dict[str, Any]], on_loss: Callable[[], None]) -> None:
        """`on_loss` is called, perhaps later and from another thread, for each row that cannot be written."""
        for row in rows:
            if self._pending.qsize() < _MAX_PENDING_ROWS:
                self._pending.put(({"format": LOG_FORMAT, **row}, on_loss))
            else:
                on_loss()

    def close(self) -> None:
        self._pending.put(None)
        self._writer.join(_CLOSING_SECONDS)

    def _write_all(self) -> None:
        for row, on_loss in iter(self._pending.get, None):
            try:
                self._append(json.dumps(row, ensure_ascii=False).encode() + b"\n")
                self._failing = False
            except OSError as error:
                if not self._failing:
                    warn(f"Cannot write to {self._path}: {first_line(error)}. Serving goes on without the log.")
                self._failing = True
                on_loss()
        os.close(self._file)

    def _append(self, line: bytes) -> None:
        """Write the whole line, or leave the file as it was."""
        size = os.fstat(self._file).st_size
        if size:
            os.lseek(self._file, -1, os.SEEK_END)
            line = line if os.read(self._file, 1) == b"\n" else b"\n" + line  # a killed server may leave half a line
        try:
            while line:
                line = line[os.write(self._file, line) :]
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._file, size)
            raise
