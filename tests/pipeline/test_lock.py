"""One output folder has one live run, whichever hosts the runs are on."""

import json
import socket
import subprocess
import sys
import threading
import time

import pytest

from drafthead.pipeline import lock
from drafthead.runtime.distributed import SINGLE_PROCESS
from drafthead.runtime.errors import InputError


@pytest.fixture
def move_to(monkeypatch):
    """Sets the name of this host."""
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 1.5)
    monkeypatch.setattr(lock, "_SAME_HOST_SECONDS", 0)
    return lambda host: monkeypatch.setattr(socket, "gethostname", lambda: host)


def locked(output):
    return lock.lock_output(output, SINGLE_PROCESS)


def leave_a_dead_runs_lease(output, host):
    program = f"import os, socket, filelock; socket.gethostname = lambda: {host!r}; "
    program += f"lease = filelock.SoftFileLease({str(output / '.lock/lease')!r}, lease_duration={lock._LEASE_SECONDS})"
    subprocess.run([sys.executable, "-c", f"{program}; lease.acquire(); os._exit(0)"], check=True)
    assert f"host={host}" in (output / ".lock/lease").read_text()


def test_a_live_run_is_refused_from_its_own_host_and_from_another(move_to, tmp_path):
    move_to("first")
    with locked(tmp_path):
        for host in ("first", "elsewhere"):
            move_to(host)
            with pytest.raises(InputError, match=r"Another run is using .*, on first\."), locked(tmp_path):
                pass
    with locked(tmp_path):
        assert "host=elsewhere" in (tmp_path / ".lock/lease").read_text()


def test_a_dead_hosts_lock_does_not_block_even_where_the_filesystem_still_holds_it(move_to, tmp_path):
    leave_a_dead_runs_lease(tmp_path, "dead")
    move_to("requeued")
    with lock.FileLock(tmp_path / ".lock" / lock.digest("dead")), locked(tmp_path):
        assert "host=requeued" in (tmp_path / ".lock/lease").read_text()


def test_a_restart_on_the_same_host_does_not_wait_even_in_a_new_container(tmp_path):
    leave_a_dead_runs_lease(tmp_path, host := socket.gethostname())
    lines = (tmp_path / ".lock/lease").read_text().splitlines()
    lines = [f"host={host}?pidns-1" if line.startswith("host=") else line for line in lines]
    (tmp_path / ".lock/lease").write_text("\n".join([*lines, ""]))
    started = time.monotonic()
    with locked(tmp_path):
        assert time.monotonic() - started < lock._LEASE_SECONDS / 2


def test_a_run_that_was_taken_for_dead_ends(move_to, tmp_path, monkeypatch):
    messages, ended = [], threading.Event()
    monkeypatch.setattr(lock, "exit_now", lambda message: (messages.append(message), ended.set()))
    leave_a_dead_runs_lease(tmp_path / "other", "successor")
    with locked(tmp_path):
        (tmp_path / "other/.lock/lease").replace(tmp_path / ".lock/lease")
        assert ended.wait(30)
    assert "A run on successor has taken over" in messages[0] and (tmp_path / ".lock/lease").exists()


def test_the_lock_that_a_killed_run_of_the_last_release_left_does_not_block(tmp_path):
    (tmp_path / ".lock").mkdir()
    (tmp_path / ".lock/owner.json").write_text(json.dumps({"host": "dead", "token": "ab", "beat": 3}).ljust(512))
    with locked(tmp_path):
        assert (tmp_path / ".lock/lease").exists()


def test_a_users_own_lock_file_is_left_alone(tmp_path):
    (tmp_path / ".lock").write_text("mine")
    with pytest.raises(InputError, match="drafthead did not write"), locked(tmp_path):
        pass
    assert (tmp_path / ".lock").read_text() == "mine"
