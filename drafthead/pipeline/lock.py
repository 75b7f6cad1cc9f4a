"""One live run per output folder, whichever hosts the runs are on, and a check that all ranks see that folder."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, LeaseCompromise, SoftFileLease, Timeout

from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import make_folder, writing
from drafthead.runtime.hashing import digest
from drafthead.runtime.ownership import in_the_way
from drafthead.runtime.process import exit_now
from drafthead.runtime.progress import say

_SAME_HOST_SECONDS = 8  # an interrupted run may still be saving its checkpoint
_LEASE_SECONDS = 60.0  # a network filesystem may take most of a minute to show another host's write
_HEARTBEATS_PER_LEASE = 30


@contextmanager
def lock_output(output: Path, ranks: Ranks) -> Iterator[None]:
    """Rank 0 holds the folder until all ranks have left the block. The others check that they can see its lease."""
    lease = SoftFileLease(
        output / ".lock" / "lease",
        lease_duration=_LEASE_SECONDS,
        heartbeat_interval=_LEASE_SECONDS / _HEARTBEATS_PER_LEASE,
        on_compromise=lambda loss: _exit_without_lease(lease, loss),
    )
    with ExitStack() as held:
        token = ranks.on_main_process(lambda: held.enter_context(_acquire(lease, output)))
        visible = ranks.all_gather((socket.gethostname(), _wait_for_token(lease, token)))
        blind_hosts = sorted({host for host, is_visible in visible if not is_visible})
        require(
            not blind_hosts,
            f"{output} is not the same folder for all ranks: {', '.join(blind_hosts)} cannot see what rank 0 wrote "
            "there. Set output to a filesystem that all nodes share.",
        )
        yield
        ranks.barrier()


@contextmanager
def _acquire(lease: SoftFileLease, output: Path) -> Iterator[str | None]:
    """Take this host's kernel lock and then the lease, and yield the lease's token.

    Kernel locks may not hold across hosts, or may outlive a dead node, so other hosts are kept out by the lease. The
    lease alone would make a restarted container wait a minute, since filelock cannot see into its old PID namespace.
    """
    make_folder(output, "output")
    path, host = Path(lease.lock_file), socket.gethostname()
    _refuse_users_files(path)
    with ExitStack() as held:
        with writing(path):
            try:
                holder = host
                held.enter_context(FileLock(path.with_name(digest(host)), timeout=_SAME_HOST_SECONDS))
                if (holder := _holder(lease) or host) == host:
                    lease.force_break()  # a live holder on this host would have had the kernel lock
                else:
                    say(f"A run on {holder} used {output} last. Watching for up to a minute whether it still lives.")
                held.enter_context(lease.acquire(timeout=1.1 * _LEASE_SECONDS))  # a dead holder's expires before that
            except Timeout:
                raise InputError(
                    f"Another run is using {output}, on {holder}. Let it end, or choose another output."
                ) from None
        yield lease.token


def _refuse_users_files(lease_path: Path) -> None:
    """filelock would delete any file there that it cannot parse. A kill can leave one empty, but nothing else."""
    if lease_path.parent.is_file():
        raise in_the_way([lease_path.parent], "choose another output")
    with suppress(OSError):
        content = lease_path.read_bytes().strip(b"\0")
        if content and not content.startswith(b"filelock/"):
            raise in_the_way([lease_path], "choose another output")


def _holder(lease: SoftFileLease) -> str | None:
    """The host that holds the lease, without the PID namespace that filelock appends to its name."""
    return owner.hostname.partition("?pidns")[0] if (owner := lease.owner) else None


def _exit_without_lease(lease: SoftFileLease, loss: LeaseCompromise) -> None:
    """The usual cause is that this run was suspended, and another one took it for dead."""
    if loss.reason == "owner-changed":
        exit_now(f"Error: A run on {_holder(lease)} has taken over the output folder, so this one ends.")
    exit_now(f"Error: {loss.lock_file} is gone or cannot be renewed, so this run ends. The same command goes on.")


def _wait_for_token(lease: SoftFileLease, token: str | None) -> bool:
    deadline = time.monotonic() + _LEASE_SECONDS
    while not ((owner := lease.owner) and owner.token == token):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True
