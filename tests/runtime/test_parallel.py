"""`parallel_map` against `map`, and what becomes of its workers."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from itertools import count, islice

import psutil
import pytest

from drafthead.runtime import parallel
from drafthead.runtime.errors import RunError
from drafthead.runtime.parallel import parallel_map

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


def process_of(_item):
    return os.getpid()


def test_results_come_in_order_from_all_workers_which_then_end(three_workers):
    items, pids = zip(*parallel_map(lambda item: (item, os.getpid()), range(100)), strict=True)
    workers = set(pids) - {os.getpid()}
    assert items == tuple(range(100)) and len(workers) == 3 and not any(map(psutil.pid_exists, workers))


def test_short_work_starts_no_process(monkeypatch):
    monkeypatch.setattr(parallel, "worker_count", lambda: 3)
    assert set(parallel_map(process_of, range(1000))) == {os.getpid()}


@pytest.mark.parametrize(("item", "most_read"), [(0, 20 + 4 * 7), (bytes(parallel._CHUNK_BYTES), 20 + 4)], ids=type)
def test_only_a_chunk_for_each_worker_is_read_ahead(item, most_read, three_workers):
    read = count()
    with closing(parallel_map(process_of, (item for _ in read))) as results:
        workers = set(islice(results, 20)) - {os.getpid()}
    assert next(read) <= most_read and workers and not any(map(psutil.pid_exists, workers))


@pytest.mark.parametrize(("bad_item", "error", "results"), [(40, ZeroDivisionError, 40), (99, OSError, 45)])
def test_the_first_error_is_raised_after_the_results_before_it(bad_item, error, results, three_workers):
    def items():
        yield from range(45)
        raise OSError

    found = []
    with pytest.raises(error):
        for result in parallel_map(lambda item: item + 0 // (item - bad_item), items()):
            found.append(result)
    assert found == list(range(results))


def test_items_that_cannot_be_pickled_are_done_in_this_process(three_workers):
    assert list(parallel_map(lambda item: item(), (lambda n=n: n for n in range(50)))) == list(range(50))


def test_the_work_goes_on_if_no_process_can_be_started(three_workers, monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert list(parallel_map(str, range(50))) == list(map(str, range(50)))


def test_a_killed_worker_is_an_error_and_not_a_hang(three_workers):
    with pytest.raises(RunError, match="worker process was killed"):
        for pid in parallel_map(process_of, count()):
            if pid != os.getpid():
                os.kill(pid, signal.SIGKILL)


ENDLESS = """
import itertools, os, signal
from drafthead.runtime import parallel
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
parallel._SERIAL_SECONDS, parallel.worker_count = 0, lambda: 2
try:
    for number, pid in enumerate(parallel.parallel_map(lambda _: os.getpid(), itertools.count())):
        if number == 1000:
            print("working", flush=True)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("ctrl_c", [True, False])
def test_workers_end_silently_with_ctrl_c_or_a_killed_parent(ctrl_c):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", ENDLESS], start_new_session=True, **pipes) as parent:
        try:
            assert parent.stdout.readline() == "working\n"
            assert len(psutil.Process(parent.pid).children()) == 2
            os.killpg(parent.pid, signal.SIGINT) if ctrl_c else parent.kill()
            # The workers hold the pipe open too, so this returns only once they have ended.
            assert parent.communicate(timeout=20)[0] == "interrupted\n" * ctrl_c
        finally:
            parent.kill()
