"""The processes of a distributed job: how they connect, divide work, exchange results and fail together."""

import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from drafthead.runtime.errors import exit_status_and_message, first_line, require
from drafthead.runtime.process import exit_now, launched_world_size

T = TypeVar("T")

_DEVICE_TIMEOUT = timedelta(hours=2)
# One rank may wait hours for another's download or replies. It is the watchdog that notices a dead rank.
_HOST_TIMEOUT = timedelta(days=7)
_WATCHDOG_TIMEOUT = timedelta(minutes=5)  # a node that loses power closes no connection, so it can only time out
_WATCHDOG_POLL_SECONDS = 0.5


class Ranks:
    """This process's place in the job, and the collectives that the stages use. Every rank must call them in order.

    Each `tp_size` adjacent ranks form a tensor-parallel group, which holds one copy of the target. The `dp_size` groups
    divide the work of writing replies and evaluating. In training, every rank has its own head and its own samples.
    """

    def __init__(self, device: torch.device, rank: int = 0, world_size: int = 1, tp_size: int = 1) -> None:
        self.device, self.rank, self.world_size, self.tp_size = device, rank, world_size, tp_size
        self.dp_rank, self.dp_size = rank // tp_size, world_size // tp_size
        self.tp_ranks = range(self.dp_rank * tp_size, (self.dp_rank + 1) * tp_size)
        self.is_main_process = rank == 0  # it writes the files that belong to the whole run
        self.is_group_main = rank % tp_size == 0  # all ranks of a group compute the same results, and this one saves
        # accelerate's `gather_object` and `wait_for_everyone` take no group, so on GPUs they would wait inside NCCL,
        # which keeps the GPU busy and times out after _DEVICE_TIMEOUT. Python objects go over a gloo group instead.
        self._host_group = dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT) if world_size > 1 else None

    def partition(self, items: Sequence[T]) -> Sequence[T]:
        """The items that this rank's tensor-parallel group works on."""
        return items[self.dp_rank :: self.dp_size]

    def all_gather(self, item: T) -> list[T]:
        """One item from every rank."""
        items = [item] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(items, item, self._host_group)
        return items

    def gather_from_groups(self, item: T) -> list[T]:
        """One item from every tensor-parallel group, such as its results for `partition(items)`."""
        return self.all_gather(item)[:: self.tp_size]

    def barrier(self) -> None:
        self.all_gather(None)

    def on_main_process(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 and give every rank its result. It must not run the target, which needs a group."""
        result: list[Any] = [work() if self.is_main_process else None]
        if self.world_size > 1:
            dist.broadcast_object_list(result, 0, self._host_group)
        return result[0]  # type: ignore[no-any-return]

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Run the block on rank 0, and then on the other ranks. The block must contain no collective."""
        if not self.is_main_process:
            self.barrier()
        yield
        if self.is_main_process:
            self.barrier()

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        if self.world_size > 1:
            dist.broadcast(tensor, source)
        return tensor


SINGLE_PROCESS = Ranks(torch.device("cpu"))


@contextmanager
def init_distributed(device: torch.device, tp_size: int = 1, always: bool = False) -> Iterator[Ranks]:
    """Connect the launched processes. With `always`, a single process gets a process group too, as DeepSpeed needs."""
    world_size = launched_world_size()
    require(
        world_size % tp_size == 0,
        f"distributed.target_parallel={tp_size} needs a multiple of {tp_size} processes, not {world_size}. "
        "Start them with `accelerate launch --multi_gpu --num_processes N`.",
    )
    if world_size == 1 and not always:
        yield Ranks(device)
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    if world_size == 1:  # accelerate makes no process group without a launcher
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK=str(device.index or 0))  # DeepSpeed reads these
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    else:
        from accelerate import PartialState

        _check_launch(device)
        with warnings.catch_warnings(action="ignore"):  # accelerate announces how many threads it gives a CPU rank
            device = PartialState(cpu=device.type == "cpu", backend=backend, timeout=_DEVICE_TIMEOUT).device
    with _watchdog():
        yield Ranks(device, dist.get_rank(), world_size, tp_size)
    dist.destroy_process_group()


def _check_launch(device: torch.device) -> None:
    """Refuse what accelerate would guess at: it has defaults for missing variables, and puts two ranks on one GPU."""
    unset = [name for name in ("LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    require(not unset, f"RANK and WORLD_SIZE are set, but not {', '.join(unset)}. Use `accelerate launch`.")
    require(device.type != "mps", "Several processes cannot share Apple's GPU. Start one, or use the device cpu.")
    if device.type == "cuda":
        require(device.index is None, f"Several processes cannot all use {device}. Use the device auto.")
        local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        require(local_rank < gpus, f"This node has {gpus} GPUs, and more processes than that. Lower --num_processes.")


@contextmanager
def _watchdog() -> Iterator[None]:
    """End all ranks as soon as one of them fails or dies, so that none is left waiting in a collective.

    A thread on each rank keeps gathering every rank's exit status and message, which are None while that rank is still
    working. It has a gloo group of its own, whose connections break when a process dies.
    """
    group = dist.new_group(backend="gloo", timeout=_WATCHDOG_TIMEOUT)
    own_exit: tuple[int, str] | None = None
    finished = threading.Event()
    prints_errors = os.environ["LOCAL_RANK"] == "0" or dist.get_rank() == 0  # once in each node's log

    def watch() -> None:
        exits: list[tuple[int, str] | None] = [None] * dist.get_world_size()
        while None in exits:
            finished.wait(_WATCHDOG_POLL_SECONDS)
            try:
                dist.all_gather_object(exits, own_exit, group)
                if failures := {rank: each for rank, each in enumerate(exits) if each and each[0]}:
                    rank, (status, message) = min(failures.items())
                    if prints_errors:
                        print(f"{message} (rank {rank})", file=sys.stderr, flush=True)
                    dist.barrier(group)  # otherwise the launcher might kill a rank before it has printed
                    exit_now("", status)
            except RuntimeError:
                exit_now(
                    f"Error: Rank {dist.get_rank()} lost another rank, which was killed, ran out of memory or lost "
                    "its node. Finished work is kept, and the same command goes on from there."
                )

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
        own_exit = 0, ""
    except BaseException as error:
        if expected := exit_status_and_message(error):
            own_exit = expected
        else:
            # If a collective failed only because another rank died, the watcher reports that and exits meanwhile.
            watcher.join(2 * _WATCHDOG_POLL_SECONDS)
            traceback.print_exception(error)
            own_exit = 1, f"Error: {type(error).__name__}: {first_line(error)}."
    finished.set()
    watcher.join()
