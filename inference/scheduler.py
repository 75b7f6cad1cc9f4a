"""Continuous batching: which sequences wait, which are prefilled and which decode. Nothing here depends on timing."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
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
# A time slice has at least this many new tokens. After a preemption it also has one for every few that had to be
# prefilled again, which bounds the share of the work that is done twice.
_MIN_SLICE, _RECOMPUTED_PER_NEW_TOKEN = 32, 4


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
        admitted, followers, blocked = list[SequenceState](), list[SequenceState](), list[SequenceState]()
        while turns:
            sequence = waiting.groups[group := heapq.heappop(turns)[2]][0]
            if not all(_is_short(sequence, other) for other in blocked):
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
                        blocked.append(sequence)  # it waits for others to finish, so short ones may pass it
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

        It is None if those who must give way would not suffice, and empty until their time slices have ended.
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
            # Taking turns in the cache serves a short request soon, and ensures that the oldest always gets on.
            others = [each for each in newest_first if each.slot > sequence.slot or _is_short(sequence, each)]
            victims += sorted((each for each in others if each not in victims), key=_is_within_slice)
        freed = self.kv.pages_freed([each.slot for each in victims], match)
        for count, (victim, held) in enumerate(zip(victims, freed, strict=True), start=1):
            pages -= held + self._promised(victim)
            if count >= places and pages <= 0:
                return [] if any(map(_is_within_slice, victims[over_share:count])) else victims[:count]
        return None

    def _promised(self, sequence: SequenceState) -> int:
        return self.kv.missing_pages(sequence.slot, _expected_length(sequence))

    def _start_prefill(self, sequence: SequenceState, match: Match) -> None:
        self.kv.allocate(sequence, match)
        self.prefilling.append(sequence)
        recomputed = self._unread(sequence) if sequence.tokens else 0
        sequence.slice_end = len(sequence.tokens) + max(_MIN_SLICE, recomputed // _RECOMPUTED_PER_NEW_TOKEN)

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
