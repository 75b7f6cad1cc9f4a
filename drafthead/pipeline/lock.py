"""One live run per output folder, whichever hosts the runs are on, and a check that all ranks see that folder."""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import make_folder, writing
from drafthead.runtime.hashing import digest
from drafthead.runtime.ownership import in_the_way
from drafthead.runtime.process import exit_now
from drafthead.runtime.progress import say

_LOCK_SECONDS = 8  # an interrupted run may still be saving its checkpoint
_BEAT_SECONDS = 2.0
_SILENT_BEATS = 30  # a network filesystem may take most of a minute to show another host's write


@contextmanager
def claim(output: Path, ranks: Ranks) -> Iterator[None]:
    with ExitStack() as held:
        token = ranks.on_main_process(lambda: held.enter_context(_held(output)))
        sees = ranks.all_gather((socket.gethostname(), _shows(_Lease(output), token)))
        blind = sorted({host for host, seen in sees if not seen})
        require(
            not blind,
            f"{output} is not the same folder for all ranks: {', '.join(blind)} cannot see what rank 0 wrote there. "
            "Set output to a filesystem that all nodes share.",
        )
        yield
        ranks.barrier()


class _Lease:
    """A file whose owner keeps counting in it. No clocks are compared, and a dead owner simply stops."""

    def __init__(self, output: Path) -> None:
        self.path = output / ".lock" / "owner.json"

    def read(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return dict(json.loads(self.path.read_text()))
        return {}

    def check_is_ours(self) -> None:
        """A kill can leave a lease empty, but never with other content."""
        if self.path.parent.is_file():
            raise in_the_way([self.path.parent], "choose another output")
        with suppress(OSError):
            if (content := self.path.read_bytes().strip(b"\0")) and not content.startswith(b'{"host": '):
                raise in_the_way([self.path], "choose another output")

    def write(self, token: str, beat: int) -> None:
        """In place and at one length, so that it is never seen empty and needs no room on a full disk."""
        text = json.dumps({"host": socket.gethostname(), "token": token, "beat": beat}).ljust(512)
        with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(text)


@contextmanager
def _held(output: Path) -> Iterator[str]:
    """On one host the system's lock decides at once. Across hosts such locks may not hold, or outlive their owner."""
    make_folder(output, "output")
    lease, host, token = _Lease(output), socket.gethostname(), os.urandom(8).hex()
    lease.check_is_ours()
    with writing(lease.path):
        lease.path.parent.mkdir(exist_ok=True)
    try:
        lock = FileLock(lease.path.with_name(digest(host))).acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise _in_use(output, host) from None
    with lock:
        if (owner := lease.read()) and owner.get("host") != host:
            _outwait(lease, owner, output)
        with writing(lease.path):
            lease.write(token, 0)
        ended = threading.Event()
        heart = threading.Thread(target=_beat, args=(lease, token, ended), daemon=True)
        heart.start()
        try:
            yield token
        finally:
            ended.set()
            heart.join()
            if lease.read().get("token") == token:
                lease.path.unlink()


def _outwait(lease: _Lease, owner: dict[str, Any], output: Path) -> None:
    say(f"A run on {owner.get('host')} used {output} last. Watching for up to a minute whether it still lives.")
    for _ in range(_SILENT_BEATS):
        time.sleep(_BEAT_SECONDS)
        if not (now := lease.read()):
            return
        if now != owner:
            raise _in_use(output, str(now.get("host")))


def _beat(lease: _Lease, token: str, ended: threading.Event) -> None:
    beat = 0
    while not ended.wait(_BEAT_SECONDS):
        if (owner := lease.read()) and owner.get("token") != token:  # this one was suspended, and taken for dead
            exit_now(f"Error: A run on {owner.get('host')} has taken over the output folder, so this one ends.")
        with suppress(OSError):
            lease.write(token, beat := beat + 1)


def _shows(lease: _Lease, token: str) -> bool:
    for _ in range(_SILENT_BEATS * 10):
        if lease.read().get("token") == token:
            return True
        time.sleep(_BEAT_SECONDS / 10)
    return False


def _in_use(output: Path, host: str) -> InputError:
    return InputError(f"Another run is using {output}, on {host}. Let it end, or choose another output.")
