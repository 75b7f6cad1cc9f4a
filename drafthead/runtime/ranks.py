"""The processes that a launcher started, joined into one job."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from drafthead.runtime.errors import require
from drafthead.runtime.launcher import launched_ranks
from drafthead.runtime.supervision import ending_together
from drafthead.runtime.workers import T, Workers

# One rank may wait hours for another's download or shard. A dead rank is noticed by the supervision instead.
_PATIENCE = timedelta(days=7)


class Ranks(Workers):
    """Adjacent ranks form groups of `group_size` that shard one target. Each rank trains a head on its own samples."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1, group_size: int = 1) -> None:
        self.device, self.rank, self.size, self.group_size = device, rank, size, group_size
        self.shard, self.shards = rank // group_size, size // group_size
        self.writes, self.leads = rank % group_size == 0, rank == 0
        self.group = range(self.shard * group_size, (self.shard + 1) * group_size)
        # Waiting goes through the host, so that it holds no GPU in a collective.
        self._host = dist.new_group(backend="gloo", timeout=_PATIENCE) if size > 1 else None

    def gather(self, item: T) -> list[T]:
        return self.from_every_rank(item)[:: self.group_size]

    def from_every_rank(self, item: T) -> list[T]:
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, self._host)
        return items

    def by_leader(self, work: Callable[[], T]) -> T:
        result: list[Any] = [work() if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(result, 0, self._host)
        return result[0]  # type: ignore[no-any-return]

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """Everyone does the work, but the others wait until the leader has. It may hold no collective."""
        if not self.leads:
            self.gather(None)
        yield
        if self.leads:
            self.gather(None)

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, source)
        return tensor


@contextmanager
def joined(device: torch.device, group_size: int = 1, always: bool = False) -> Iterator[Ranks]:
    """With `always`, even a lone process gets a process group, which DeepSpeed cannot do without."""
    size = launched_ranks()
    require(
        size % group_size == 0,
        f"distributed.target_parallel={group_size} needs a multiple of {group_size} processes, not {size}. "
        "Start them with `accelerate launch --multi_gpu --num_processes N`.",
    )
    if size == 1 and not always:
        yield Ranks(device)
        return
    if size > 1:
        unset = [name for name in ("LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
        require(not unset, f"RANK and WORLD_SIZE are set, but not {', '.join(unset)}. Use `accelerate launch`.")
        device = _own_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if size == 1:
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK=str(device.index or 0))  # DeepSpeed's device
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    else:
        dist.init_process_group(backend, timeout=timedelta(hours=2))
    with ending_together():
        yield Ranks(device, dist.get_rank(), size, group_size)
    dist.destroy_process_group()


def _own_device(device: torch.device) -> torch.device:
    require(device.type != "mps", "Several processes cannot share Apple's GPU. Start one, or use the device cpu.")
    if device.type == "cpu":
        return device
    require(device.index is None, f"Several processes cannot all use {device}. Use the device auto.")
    local, present = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    require(local < present, f"This node has {present} GPUs, and more processes than that. Lower --num_processes.")
    torch.cuda.set_device(local)
    return torch.device("cuda", local)
