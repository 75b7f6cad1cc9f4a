"""A job ends as a whole: no rank waits for a dead one, and no worker outlives its launcher."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple, NoReturn

from drafthead.runtime.errors import ending_of, first_line

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 20  # for an orphan's last checkpoint
_SILENCE = timedelta(minutes=5)  # a node that loses power closes no connection


class _Ending(NamedTuple):
    status: int = 0
    message: str = ""


def end_now(message: str, status: int = 1) -> NoReturn:
    """From any thread, even while the main one is blocked in a collective."""
    with suppress(OSError, ValueError):  # the launcher may have taken the streams with it
        sys.stdout.flush()
        if message:
            print(message, file=sys.stderr, flush=True)
    os._exit(status)


def end_with_launcher() -> None:
    """A launcher that is killed outright leaves its workers running, and they would keep the output locked."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        end_now("")

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def ending_together() -> Iterator[None]:
    """A thread on each rank keeps asking the others how they are, over connections that break when one dies."""
    import torch.distributed as dist

    group = dist.new_group(backend="gloo", timeout=_SILENCE)
    own: _Ending | None = None
    ended = threading.Event()
    speaks = os.environ["LOCAL_RANK"] == "0" or dist.get_rank() == 0  # once in each node's log

    def watch() -> None:
        endings: list[_Ending | None] = [None] * dist.get_world_size()
        while None in endings:
            ended.wait(_POLL_SECONDS)
            try:
                dist.all_gather_object(endings, own, group)
                failed = {rank: ending for rank, ending in enumerate(endings) if ending and ending.status}
                if failed:
                    rank, (status, message) = min(failed.items())
                    if speaks:
                        print(f"{message} (rank {rank})", file=sys.stderr, flush=True)
                    dist.barrier(group)  # or a launcher might end the rank that was about to speak
                    end_now("", status)
            except RuntimeError:
                end_now(
                    f"Error: Rank {dist.get_rank()} lost another rank, which was killed, ran out of memory or lost "
                    "its node. Finished work is kept, and the same command goes on from there."
                )

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
        own = _Ending()
    except BaseException as error:
        if known := ending_of(error):
            own = _Ending(*known)
        else:
            watcher.join(2 * _POLL_SECONDS)  # if it is only a collective that met a dead rank, the watcher says so
            traceback.print_exception(error)
            own = _Ending(1, f"Error: {type(error).__name__}: {first_line(error)}.")
    ended.set()
    watcher.join()
