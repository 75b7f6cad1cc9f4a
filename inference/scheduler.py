"""Who waits, who is prefilled and who decodes. Nothing here depends on timing."""

from collections import deque
from collections.abc import Callable, Sequence

from drafthead.inference.limits import KVBudget
from drafthead.inference.sequence import SequenceState

_EXPECTED_REPLY = 256  # a request gets in with room for no more than this; the cache grows if its reply does


class Scheduler:
    """First come, first served. When replies outgrow the cache, the youngest gives way and is prefilled again later."""

    def __init__(self, batch_size: int, room: KVBudget, releases: Sequence[Callable[[int], object]]) -> None:
        self.batch_size, self._room, self._releases = batch_size, room, releases
        self.waiting: deque[SequenceState] = deque()
        self.prefilling: list[SequenceState] = []
        self.running: list[SequenceState] = []  # in the order of the cache's rows
        self.evictions = 0

    @property
    def admitted(self) -> list[SequenceState]:
        return self.running + self.prefilling

    def admit(self) -> int:
        """Take in what there is room for. Returns the width that the cache should then have, or 0 for no change."""
        if not self.waiting:
            return 0
        seated, longest = len(self.admitted), max(map(_expected_length, self.admitted), default=0)
        newcomers: list[SequenceState] = []
        while self.waiting and seated < self.batch_size:
            with_next = max(longest, _expected_length(self.waiting[0]))
            if not self._room.fits(seated + 1, with_next):
                break
            newcomers.append(self.waiting.popleft())
            seated, longest = seated + 1, with_next
        self.prefilling += sorted(newcomers, key=lambda generation: -generation.position)  # like lengths share a pass
        return self._room.width_for(longest) if newcomers else 0

    def preempt(self) -> None:
        """Evict until the next round fits. The oldest fits alone, so it always gets on."""
        while admitted := self.admitted:
            if self._room.fits(len(admitted), max(generation.position for generation in admitted)):
                return
            self.evict([max(admitted, key=lambda generation: generation.slot)])

    def evict(self, generations: Sequence[SequenceState]) -> None:
        for generation in sorted(generations, key=lambda generation: -generation.slot):
            self.remove(generation)
            self.waiting.appendleft(generation)
            self.evictions += 1

    def next_round(self) -> list[SequenceState]:
        suspects = [generation for generation in self.running if generation.suspect]
        return suspects[:1] or list(self.running)

    def start(self, generation: SequenceState) -> None:
        self.prefilling.remove(generation)
        self.running.append(generation)

    def _release(self, generation: SequenceState) -> None:
        for release in self._releases:
            release(generation.slot)

    def remove(self, generation: SequenceState) -> None:
        if generation in self.running:
            # The last one takes its place, so the caches move one sequence instead of all that follow.
            self.running[self.running.index(generation)] = self.running[-1]
            self.running.pop()
            self._release(generation)
        elif generation in self.prefilling:
            self.prefilling.remove(generation)
            self._release(generation)
        elif generation in self.waiting:
            self.waiting.remove(generation)


def _expected_length(generation: SequenceState) -> int:
    return generation.position + min(generation.limit - len(generation.tokens), _EXPECTED_REPLY)
