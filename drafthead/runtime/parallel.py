"""A `map` that uses all cores, for work that holds the GIL."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

from drafthead.runtime.errors import RunError

T = TypeVar("T")
R = TypeVar("R")

_SERIAL_SECONDS = 1.0  # work that ends sooner starts no process
_CHUNK_ITEMS, _CHUNK_BYTES = 128, 1 << 18  # a chunk ends at either
_MAX_WORKERS = 32  # one process reads the items and takes the results, and it cannot keep more busy


def worker_count() -> int:
    """Workers are forked, which is safe only on Linux. A spawned one would import PyTorch, and run a recipe again."""
    return min(len(os.sched_getaffinity(0)), _MAX_WORKERS) if sys.platform == "linux" else 1


def parallel_map(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Yield what `map` would, and raise what it would at the same item. Closing the generator ends the workers.

    `function` must have no side effects. Each worker holds one chunk of items, so memory does not grow with them.
    """
    items, cores, deadline = iter(items), worker_count(), time.monotonic() + _SERIAL_SECONDS
    for item in items:
        yield function(item)
        if cores > 1 and time.monotonic() >= deadline:
            break
    else:
        return
    with _forked_workers(function, cores) as workers:
        if not workers:
            yield from map(function, items)
            return
        busy: deque[tuple[Connection, list[T]]] = deque()
        chunks = _Chunks(items)
        for worker, (chunk, pickled) in zip(cycle(workers), chunks):
            # The worker gets its next chunk before the caller gets its results, so it does not wait for the caller.
            finished = _receive(*busy.popleft(), function) if len(busy) == len(workers) else ()
            with _worker_alive():
                worker.send(pickled)
            busy.append((worker, chunk))
            yield from finished
        while busy:
            yield from _receive(*busy.popleft(), function)
        if chunks.error:
            raise chunks.error


class _Chunks(Iterable[tuple[list[T], list[bytes]]]):
    """Items in chunks, each also pickled. An error in reading them is kept, since the items before it come first."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items
        self.error: Exception | None = None

    def __iter__(self) -> Iterator[tuple[list[T], list[bytes]]]:
        chunk: list[T] = []
        pickled: list[bytes] = []
        size = 0
        try:
            for item in self._items:
                chunk.append(item)
                pickled.append(_pickled(item))
                size += len(pickled[-1])
                if len(chunk) == _CHUNK_ITEMS or size >= _CHUNK_BYTES:
                    yield chunk, pickled
                    chunk, pickled, size = [], [], 0
        except Exception as error:
            self.error = error
        if chunk:
            yield chunk, pickled


def _pickled(item: object) -> bytes:
    """An item that cannot be pickled becomes bytes that a worker cannot read, so its chunk is done here."""
    try:
        return pickle.dumps(item)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return b""


def _receive(worker: Connection, chunk: Sequence[T], function: Callable[[T], R]) -> Iterable[R]:
    """A chunk that failed is done again in this process, which raises the error with its own traceback."""
    with _worker_alive():
        results: list[R] | None = worker.recv()
    return map(function, chunk) if results is None else results


@contextmanager
def _worker_alive() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise RunError(
            "A worker process was killed, perhaps for lack of memory. Run the same command again, "
            "on fewer cores (with taskset) if it recurs."
        ) from None


@contextmanager
def _forked_workers(function: Callable[[Any], Any], count: int) -> Iterator[list[Connection]]:
    """A connection to each worker. There are fewer than `count` if the system refuses more processes."""
    connections: list[Connection] = []
    with ExitStack() as cleanup:
        # Ctrl-C goes to the whole process group. The workers inherit this mask, so only this process reacts to it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            # Python warns of forking beside other threads, whose locks a worker could inherit. It takes none of them.
            with suppress(OSError), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                for _ in range(count):
                    ours, theirs = multiprocessing.Pipe()
                    with theirs:
                        cleanup.enter_context(ours)
                        if not (pid := os.fork()):
                            _serve(function, theirs, inherited=[*connections, ours])
                    cleanup.callback(_kill, pid)
                    connections.append(ours)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield connections


def _serve(function: Callable[[Any], Any], parent: Connection, inherited: Sequence[Connection]) -> NoReturn:
    """A worker's life. It ends when its connection does, so it does not outlive a parent that is killed."""
    try:
        gc.freeze()  # collecting the parent's objects would copy their pages, and could close its files
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork has none of the tokenizer's threads
        if torch := sys.modules.get("torch"):  # nor of PyTorch's, for which an image processor would wait for ever
            torch.set_num_threads(1)
        for connection in inherited:
            connection.close()
        while True:
            chunk = parent.recv()
            try:
                results = pickle.dumps([function(pickle.loads(item)) for item in chunk])
            except Exception:
                results = pickle.dumps(None)
            parent.send_bytes(results)
    finally:
        os._exit(0)  # the parent's exit handlers and buffered output are not this process's to run or write


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):  # a process that ignores SIGCHLD has no children to wait for
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
