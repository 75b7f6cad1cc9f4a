"""How a stage shares its work. A worker is one process, or a group of them that hold one target together."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Workers:
    """One process alone; `Ranks` are many. Every process must reach `gather` and `by_leader` in the same order."""

    shard, shards = 0, 1
    writes = True  # a group's processes all do its work, and the first stores it
    leads = True  # the one process that writes what belongs to the whole run

    def mine(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.shard :: self.shards]

    def gather(self, item: T) -> list[T]:
        """Wait for all, and return each worker's item."""
        return [item]

    def by_leader(self, work: Callable[[], T]) -> T:
        """Do `work` once, and give everyone its result. It must not run the target, which takes a whole group."""
        return work()


ALONE = Workers()
