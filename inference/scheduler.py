"""Continuous batching: which sequences wait, which are prefilled and which decode. Nothing here depends on timing."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from drafthead.inference.kv_manager import KVManager
from drafthead.inference.prefix_cache import Match
from drafthead.inference.sequence import SequenceState
from drafthead.model.vision import chunk_end

_EXPECTED_REPLY = 256  # admission keeps room for at most this many new tokens; a longer reply may preempt another
_MIN_SHARED_PREFIX = 8  # a shorter common prefix is not worth waiting for
# In a large batch, one sequence or another ends in almost every round. Prompts then wait until this share of the batch
# is free, because each prefill pass holds up all the others.
_REFILL_SHARE = 1 / 32
_MAX_CPU_PADDING, _MAX_GPU_PADDING = 8, 256  # the tokens of padding that cost as much as one more prefill pass
_SHORTER_BY = 4  # a sequence is short beside one that has this many times its tokens, or may write this many times more
_TIME_SLICE = 64  # the new tokens after its admission for which a sequence keeps its place in the cache
# Sequences take turns in the cache only while the tokens that are prefilled again stay within this share of all others,
# so that a crowded server loses little throughput. They may run ahead of that share by one cache's worth.
_RECOMPUTE_SHARE = 0.25


@dataclass(frozen=True)
class Limits:
    """The resources that an engine may use. None means no limit."""

    cache_bytes: int | None = None  # for the target's KV cache and the drafter's together
    prefill_chunk: int | None = None  # the most prompt tokens that are prefilled between two rounds


class PrefillBatch(NamedTuple):
    """One prefill pass: the next chunk of each sequence."""

    sequences: Sequence[SequenceState]
    chunks: Sequence[list[int]]

    @property
    def size(self) -> int:
        """The tokens in the pass, padding included."""
        return len(self.chunks) * max(map(len, self.chunks))


class WaitingQueue:
    """One queue for each group of requests."""

    def __init__(self) -> None:
        self.groups: dict[Hashable, deque[SequenceState]] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[SequenceState]:
        return chain.from_iterable(self.groups.values())

    def add(self, sequence: SequenceState, first: bool = False) -> None:
        queue = self.groups.setdefault(sequence.request.group, deque())
        queue.insert(0 if first else len(queue), sequence)
        self._length += 1

    def discard(self, sequence: SequenceState) -> None:
        if sequence in (queue := self.groups.get(sequence.request.group, deque())):
            queue.remove(sequence)
            self._length -= 1
            if not queue:
                del self.groups[sequence.request.group]


class Scheduler:
    """Within a group of requests it is first come, first served. Groups share the batch equally, the oldest first.

    A preempted sequence is prefilled again later, as far as its pages have left the prefix cache by then.
    """

    def __init__(self, batch_size: int, kv: KVManager, on_release: Callable[[int], None]) -> None:
        """`on_release` is called with the slot of a sequence that finishes or is preempted."""
        self.batch_size, self.kv, self._on_release = batch_size, kv, on_release
        self.waiting = WaitingQueue()
        self.prefilling: list[SequenceState] = []
        self.running: list[SequenceState] = []
        self.preemptions = 0
        self._recompute_debt = 0.0  # in tokens, beyond that share

    @property
    def admitted(self) -> list[SequenceState]:
        return self.running + self.prefilling

    def admit(self) -> None:
        """Admit waiting sequences while they fit. One whose prefix another is about to prefill waits for that."""
        waiting, kv = self.waiting, self.kv
        if not waiting:
            return
        shares = Counter(sequence.request.group for sequence in self.admitted)
        free = int(min(self.batch_size, kv.max_sequences)) - shares.total()
        turns = [(shares[group], queue[0].slot, group) for group, queue in waiting.groups.items()]
        heapq.heapify(turns)
        is_refill_due = free >= max(min(int(self.batch_size * _REFILL_SHARE), len(waiting)), 1)
        if not is_refill_due and turns[0][0] + 2 > max(shares.values(), default=0):
            return
        promised = sum(map(self._promised, self.admitted))
        admitted, followers, passable = list[SequenceState](), list[SequenceState](), list[SequenceState]()
        while turns:
            sequence = waiting.groups[group := heapq.heappop(turns)[2]][0]
            if passable and not any(_is_short(sequence, other) for other in passable):
                continue
            match = kv.match(sequence)
            if self._has_leader(sequence, match.tokens):
                if free < 1:
                    break
                followers.append(sequence)
            else:
                missing = promised + kv.pages_to_admit(match, _expected_length(sequence)) - kv.available_pages
                if free < 1 or missing > 0:
                    victims = self._victims(sequence, match, shares, 1 - free, missing)
                    if victims is None and free > 0:
                        # It must wait for others to finish. One that is short beside it or them may pass it.
                        waits = [sequence, *self.admitted]
                        passable = [max(waits, key=attrgetter(size)) for size in ("position", "tokens_left")]
                        continue
                    if not victims:
                        break
                    free, promised = free + len(victims), promised - sum(map(self._promised, victims))
                    shares.subtract(victim.request.group for victim in victims)
                    self.preempt(victims)
                self._start_prefill(sequence, match)
                admitted.append(sequence)
                promised += self._promised(sequence)
            waiting.discard(sequence)
            free, shares[group] = free - 1, shares[group] + 1
            if group in waiting.groups:
                heapq.heappush(turns, (shares[group], waiting.groups[group][0].slot, group))
        for sequence in reversed(followers):
            waiting.add(sequence, first=True)
        if admitted:
            self._order_prefills(admitted)

    def _victims(
        self, sequence: SequenceState, match: Match, shares: Counter[Hashable], places: int, pages: float
    ) -> list[SequenceState] | None:
        """Whom to preempt to gain so many `places` in the batch and `pages` for this sequence.

        It is None if those who must give way would not suffice, and empty if it is too soon to preempt them.
        """
        victims, shares, own = list[SequenceState](), shares.copy(), shares[sequence.request.group]
        newest_first = sorted(self.admitted, key=lambda each: -each.slot)
        for _ in newest_first:
            ((largest, share),) = shares.most_common(1)
            remaining = (each for each in newest_first if each.request.group == largest and each not in victims)
            if share < own + 2 or not (victim := next(remaining, None)):
                break
            victims.append(victim)
            shares[largest] -= 1
        over_share = len(victims)
        if not own and len(victims) >= places:
            # Sequences take turns in the cache. The older goes first, so that none starves. A short one may step in
            # once, or again if it holds up nobody else.
            steps_in = not sequence.tokens or len(self.waiting) == 1
            others = [e for e in newest_first if e.slot > sequence.slot or (steps_in and _is_short(sequence, e))]
            victims += sorted((each for each in others if each not in victims), key=_is_within_slice)
        freed = self.kv.pages_freed([each.slot for each in victims], match)
        in_debt = self._recompute_debt > (self.kv.tokens or 0)
        for count, (victim, held) in enumerate(zip(victims, freed, strict=True), start=1):
            pages -= held + self._promised(victim)
            if count >= places and pages <= 0:
                is_too_soon = any(in_debt or _is_within_slice(each) for each in victims[over_share:count])
                return [] if is_too_soon else victims[:count]
        return None

    def _promised(self, sequence: SequenceState) -> int:
        return self.kv.missing_pages(sequence.slot, _expected_length(sequence))

    def _start_prefill(self, sequence: SequenceState, match: Match) -> None:
        self.kv.allocate(sequence, match)
        self.prefilling.append(sequence)
        self._count_work(self._unread(sequence), is_repeated=bool(sequence.tokens))
        sequence.slice_end = len(sequence.tokens) + _TIME_SLICE

    def _count_work(self, tokens: int, is_repeated: bool = False) -> None:
        self._recompute_debt = max(self._recompute_debt + tokens * (1 if is_repeated else -_RECOMPUTE_SHARE), 0.0)

    def _order_prefills(self, admitted: Sequence[SequenceState]) -> None:
        """Groups take turns. Short prompts go before a long one that came with them, and so share a pass."""
        new, seen, turns = set(admitted), Counter[Hashable](), {}
        for sequence in sorted(self.prefilling, key=lambda each: self._unread(each) if each in new else 0):
            turns[sequence] = seen[sequence.request.group]
            seen[sequence.request.group] += 1
        self.prefilling = sorted(turns, key=turns.__getitem__)

    def _has_leader(self, sequence: SequenceState, cached: int) -> bool:
        end = cached + _MIN_SHARED_PREFIX + 1
        if end > sequence.prefill_end or not self.kv.shares(sequence) or sequence.scores_prompt:
            return False
        scope, next_tokens = sequence.request.cache_scope, sequence.cache_key(cached, end)
        return any(
            other.cache_key(cached, end) == next_tokens
            and other.request.cache_scope == scope
            and other.cache_key(0, cached) == sequence.cache_key(0, cached)
            for other in self.prefilling
        )

    def _unread(self, sequence: SequenceState) -> int:
        return sequence.prefill_end - self.kv.cache.lengths[sequence.slot]

    def next_prefill_batch(self, max_tokens: int) -> PrefillBatch:
        """The first few prompts, or a chunk of the first, in a pass of at most `max_tokens` or of one image."""
        max_padding = _MAX_CPU_PADDING if self.kv.cache.device.type == "cpu" else _MAX_GPU_PADDING
        batch = PrefillBatch([], [])
        for sequence in self.prefilling:
            start = self.kv.cache.lengths[sequence.slot]
            end = chunk_end(sequence.request.images, start, start + max_tokens)
            chunk = sequence.span(start, min(end, sequence.prefill_end))
            wider = PrefillBatch([*batch.sequences, sequence], [*batch.chunks, chunk])
            if batch.sequences and (
                wider.size > min(max_tokens, batch.size + len(chunk) + max_padding)
                or any(each.isolated for each in wider.sequences)
            ):
                break
            batch = wider
        return batch

    def reserve_for_round(self) -> None:
        """The largest group's newest sequence gives way. The oldest always fits alone, so it is never preempted."""
        kv = self.kv
        while sum(kv.missing_pages(each.slot, each.position) for each in self.running) > kv.available_pages:
            shares = Counter(sequence.request.group for sequence in self.admitted)
            self.preempt([max(self.admitted, key=lambda each: (shares[each.request.group], each.slot))])
        for sequence in self.running:
            kv.reserve(sequence.slot, sequence.position)

    def preempt(self, sequences: Sequence[SequenceState]) -> None:
        """Free their caches and put them back at the front of the queue, the oldest first."""
        for sequence in sorted(sequences, key=lambda sequence: -sequence.slot):
            self.remove(sequence)
            self.waiting.add(sequence, first=True)
            self.preemptions += 1

    def next_round(self) -> list[SequenceState]:
        self._count_work(len(self.running))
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
        for queue in (self.running, self.prefilling):
            if sequence in queue:
                queue.remove(sequence)
                self.kv.release(sequence)
                self._on_release(sequence.slot)
                return
        self.waiting.discard(sequence)


def _expected_length(sequence: SequenceState) -> int:
    return sequence.position + min(sequence.tokens_left, _EXPECTED_REPLY)


def _is_short(sequence: SequenceState, other: SequenceState) -> bool:
    """Many clients set no length limit, so the tokens that it has so far count as well."""
    return _SHORTER_BY * sequence.position <= other.position or _SHORTER_BY * sequence.tokens_left <= other.tokens_left


def _is_within_slice(sequence: SequenceState) -> bool:
    return len(sequence.tokens) < sequence.slice_end
