"""Continuous batching: which sequences wait, which are prefilled and which decode. Nothing here depends on timing."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from drafthead.inference.drafters.base import Drafter
from drafthead.inference.sequence import SequenceState
from drafthead.model.cache import KVCache
from drafthead.model.target import Target
from drafthead.runtime.errors import require

_EXPECTED_REPLY = 256  # admission reserves room for at most this many new tokens; a longer reply grows the cache later
_MIN_HEADROOM = 14  # cache entries beyond the tree, because a head may expand more nodes than the tree finally keeps
_MIN_SHARED_PREFIX = 8  # a shorter common prefix would not repay a pass of its own
_MAX_PADDING = 64  # a prompt that would need more padding is prefilled in a pass of its own


@dataclass(frozen=True)
class Limits:
    """The resources that an engine may use. None means no limit."""

    cache_bytes: int | None = None  # for the target's KV cache and the drafter's together
    prefill_chunk: int | None = None  # the most prompt tokens that are prefilled between two rounds


class KVBudget:
    """Converts a memory budget into tokens. The target's KV cache and each of the drafter's hold the same number."""

    def __init__(self, target: Target, cache: KVCache, drafter: Drafter, max_nodes: int) -> None:
        self._cache, self._caches = cache, [cache, *drafter.caches]
        self._tree_tokens = max_nodes + max(drafter.max_guesses, _MIN_HEADROOM)
        # While the drafter is paused, `DeferredPrefill` also keeps the target's features for every token.
        feature_bytes = len(drafter.layers) * target.model_info.config.hidden_size * target.dtype.itemsize
        self._token_bytes = max(sum(each.token_bytes for each in self._caches) + feature_bytes, 1)
        self.tokens: int | None = None  # over all sequences; None lets the caches grow without limit
        self.max_length = target.model_info.context  # of one sequence, prompt and reply together

    def preallocate(self, cache_bytes: int, batch_size: int) -> None:
        self.tokens = min(cache_bytes // self._token_bytes, batch_size * self.width_for(self.max_length))
        min_bytes = self.width_for(2) * self._token_bytes
        require(
            self.tokens >= self.width_for(2),
            f"A cache of {cache_bytes:,} bytes holds no request: it takes at least {min_bytes:,}. Give it more memory.",
        )
        bucket = self._cache.round_to_bucket(1)
        self.max_length = min(self.max_length, self.tokens // bucket * bucket - self._tree_tokens)
        for cache in self._caches:
            cache.preallocate(self.tokens)

    def width_for(self, length: int) -> int:
        """The cache entries that a sequence of this length needs while its largest tree is verified."""
        return self._cache.round_to_bucket(length + self._tree_tokens)

    def fits(self, batch_size: int, longest: int) -> bool:
        """The cache is rectangular, so every sequence takes as much room as the longest."""
        return self.tokens is None or batch_size * self.width_for(longest) <= self.tokens


class Scheduler:
    """First come, first served. When replies outgrow the cache, the newest is preempted and prefilled again later."""

    def __init__(self, batch_size: int, kv_budget: KVBudget, releases: Sequence[Callable[[int], None]]) -> None:
        """Each of `releases` is called with the slot of a sequence that finishes or is preempted."""
        self.batch_size, self._kv_budget, self._releases = batch_size, kv_budget, releases
        self.waiting: deque[SequenceState] = deque()
        self.prefilling: list[SequenceState] = []
        self.running: list[SequenceState] = []  # in the order of the cache's rows
        self.preemptions = 0

    @property
    def admitted(self) -> list[SequenceState]:
        return self.running + self.prefilling

    def admit(self) -> int:
        """Admit waiting sequences while they fit. Returns the width that the cache then needs, or 0 if none fitted."""
        if not self.waiting:
            return 0
        count, longest = len(self.admitted), max(map(_expected_length, self.admitted), default=0)
        new: list[SequenceState] = []
        while self.waiting and count < self.batch_size:
            longest_with_next = max(longest, _expected_length(self.waiting[0]))
            if not self._kv_budget.fits(count + 1, longest_with_next):
                break
            new.append(self.waiting.popleft())
            count, longest = count + 1, longest_with_next
        self.prefilling += sorted(new, key=lambda sequence: -sequence.position)  # so that similar lengths share a pass
        return self._kv_budget.width_for(longest) if new else 0

    def preempt_until_round_fits(self) -> None:
        """The oldest sequence always fits alone, so it is never preempted and some sequence makes progress."""
        while admitted := self.admitted:
            if self._kv_budget.fits(len(admitted), max(sequence.position for sequence in admitted)):
                return
            self.preempt([max(admitted, key=lambda sequence: sequence.slot)])

    def preempt(self, sequences: Sequence[SequenceState]) -> None:
        """Free their caches and put them back at the front of the queue, the oldest first."""
        for sequence in sorted(sequences, key=lambda sequence: -sequence.slot):
            self.remove(sequence)
            self.waiting.appendleft(sequence)
            self.preemptions += 1

    def next_round(self) -> list[SequenceState]:
        isolated = [sequence for sequence in self.running if sequence.isolated]
        return isolated[:1] or list(self.running)

    def start_running(self, sequences: Sequence[SequenceState]) -> None:
        self.prefilling = [sequence for sequence in self.prefilling if sequence not in sequences]
        self.running += sequences

    def remove_finished(self, sequences: Sequence[SequenceState]) -> None:
        for sequence in sequences:
            if sequence.finish_reason:
                self.remove(sequence)

    def remove(self, sequence: SequenceState) -> None:
        if sequence in self.running:
            # The last sequence takes its place, so that the caches move one row instead of all that follow.
            self.running[self.running.index(sequence)] = self.running[-1]
            self.running.pop()
        elif sequence in self.prefilling:
            self.prefilling.remove(sequence)
        else:
            if sequence in self.waiting:
                self.waiting.remove(sequence)
            return
        for release in self._releases:
            release(sequence.slot)


def _expected_length(sequence: SequenceState) -> int:
    return sequence.position + min(sequence.tokens_left, _EXPECTED_REPLY)


class PrefillBatch(NamedTuple):
    """One prefill pass: the tokens of each sequence from position `start` to `end`, or to the end of its prompt."""

    sequences: Sequence[SequenceState]
    start: int
    end: int
    shared_prefix: bool = False  # the tokens are the same for all sequences, so they are run once

    @property
    def size(self) -> int:
        """The tokens in the pass, padding included."""
        return (self.end - self.start) * (1 if self.shared_prefix else len(self.sequences))


def next_prefill_batch(
    queue: Sequence[SequenceState], cached_lengths: Mapping[int, int], max_tokens: int, may_share_prefix: bool
) -> PrefillBatch:
    """Choose a pass of at most `max_tokens`: a common prefix, else the first few prompts, else a chunk of the first."""
    start = cached_lengths.get(queue[0].slot, 0)
    aligned = list(takewhile(lambda each: cached_lengths.get(each.slot, 0) == start and not each.isolated, queue))
    if may_share_prefix and len(aligned) > 1:
        # The last common token is left for the next pass, because a drafter also gets the token after each chunk.
        end = _common_length([each.span(0, min(start + max_tokens + 1, each.prefill_end)) for each in aligned]) - 1
        if end - start >= _MIN_SHARED_PREFIX:
            return PrefillBatch(aligned, start, end, shared_prefix=True)
    end = min(queue[0].prefill_end, start + max_tokens)
    others = takewhile(
        lambda each: 0 <= end - each.prefill_end <= _MAX_PADDING, aligned[1 : max_tokens // (end - start)]
    )
    return PrefillBatch([queue[0], *others], start, end)


def _common_length(texts: Sequence[list[int]]) -> int:
    first, last = min(texts), max(texts)  # in sorted order, these two differ soonest
    return next((index for index, token in enumerate(first) if token != last[index]), len(first))
