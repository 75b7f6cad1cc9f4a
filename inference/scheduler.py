"""Who waits, who is prefilled and who decodes. Nothing here depends on timing."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from drafthead.inference.deferred_prefill import caches_of
from drafthead.inference.drafters.base import Drafter
from drafthead.inference.drafters.lookahead import GUESSES
from drafthead.inference.sequence import SequenceState
from drafthead.model.cache import KVCache
from drafthead.model.target import Target
from drafthead.runtime.errors import require


@dataclass(frozen=True)
class Limits:
    """None is no limit."""

    cache_bytes: int | None = None  # for the target's cache and the drafter's together
    prefill_chunk: int | None = None  # prompt tokens between two rounds


class KVBudget:
    """The tokens that the target's cache and each of the drafter's may hold."""

    def __init__(self, target: Target, cache: KVCache, most_nodes: int) -> None:
        self._target, self._cache, self._for_a_tree = target, cache, most_nodes + GUESSES
        self.tokens: int | None = None
        self.max_length = target.model_info.context  # of one request, prompt and reply together

    def preallocate(self, budget: int, drafter: Drafter, batch_size: int) -> None:
        caches, target = [self._cache, *caches_of(drafter)], self._target
        unseen_bytes = (
            len(drafter.layers) * target.model_info.config.hidden_size * target.dtype.itemsize
        )  # the backlog's
        token_bytes = max(sum(cache.token_bytes for cache in caches) + unseen_bytes, 1)
        self.tokens = min(budget // token_bytes, batch_size * self.width_for(self.max_length))
        require(
            self.tokens >= self.width_for(2),
            f"A cache of {budget:,} bytes holds no request: it takes at least {self.width_for(2) * token_bytes:,}. "
            "Give it more memory.",
        )
        bucket = self._cache.whole_buckets(1)
        self.max_length = min(self.max_length, self.tokens // bucket * bucket - self._for_a_tree)
        for cache in caches:
            cache.preallocate(self.tokens)

    def width_for(self, length: int) -> int:
        """What a sequence of this length takes in a round."""
        return self._cache.whole_buckets(length + self._for_a_tree)

    def fits(self, sequences: int, longest: int) -> bool:
        return self.tokens is None or sequences * self.width_for(longest) <= self.tokens


_EXPECTED_REPLY = 256  # a request gets in with room for no more than this; the cache grows if its reply does


class Scheduler:
    """First come, first served. When replies outgrow the cache, the youngest gives way and is prefilled again later."""

    def __init__(self, batch_size: int, kv_budget: KVBudget, releases: Sequence[Callable[[int], object]]) -> None:
        self.batch_size, self._room, self._releases = batch_size, kv_budget, releases
        self.waiting: deque[SequenceState] = deque()
        self.prefilling: list[SequenceState] = []
        self.running: list[SequenceState] = []  # in the order of the cache's rows
        self.preemptions = 0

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
            self.preemptions += 1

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


_LEAST_SHARED = 8  # a shorter common opening would not repay a pass of its own
_MOST_PADDING = 64  # a prompt that would need more gets a pass of its own


class Chunks(NamedTuple):
    """The tokens from `start` to at most `end` of each generation in `group`."""

    group: Sequence[SequenceState]
    start: int
    end: int
    shared: bool = False  # they are the same for all, so they are run once

    @property
    def size(self) -> int:
        """Tokens in the pass, padding included."""
        return (self.end - self.start) * (1 if self.shared else len(self.group))


def prefill_end(generation: SequenceState) -> int:
    """After an eviction the reply is read again too, up to its last token, which is the next round's root."""
    return max(len(generation.request.prompt), generation.position - 1)


def next_chunks(queue: Sequence[SequenceState], cached: Mapping[int, int], most: int, may_share: bool) -> Chunks:
    """At most `most` tokens: what the whole queue begins with, or its first few prompts, or part of the first."""
    start = cached.get(queue[0].slot, 0)
    alike = list(takewhile(lambda each: cached.get(each.slot, 0) == start and not each.suspect, queue))
    if may_share and len(alike) > 1:
        # As in any commit, the last common token is not read yet.
        end = _common_length([each.span(0, min(start + most + 1, prefill_end(each))) for each in alike]) - 1
        if end - start >= _LEAST_SHARED:
            return Chunks(alike, start, end, shared=True)
    end = min(prefill_end(queue[0]), start + most)
    fellows = takewhile(lambda each: 0 <= end - prefill_end(each) <= _MOST_PADDING, alike[1 : most // (end - start)])
    return Chunks([queue[0], *fellows], start, end)


def _common_length(texts: Sequence[list[int]]) -> int:
    first, last = min(texts), max(texts)  # in sorted order, these two differ soonest
    return next((at for at, token in enumerate(first) if token != last[at]), len(first))
