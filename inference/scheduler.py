"""Continuous batching: which sequences wait, which are prefilled and which decode. Nothing here depends on timing."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from drafthead.inference.kv_manager import KVManager
from drafthead.inference.sequence import SequenceState
from drafthead.model.vision import chunk_end

_EXPECTED_REPLY = 256  # admission keeps room for at most this many new tokens; a longer reply may preempt another
_MIN_SHARED_PREFIX = 8  # a shorter common prefix is not worth waiting for
# In a large batch, one sequence or another ends in almost every round. Prompts then wait until this share of the batch
# is free, because each prefill pass holds up all the others.
_REFILL_SHARE = 1 / 32
_MAX_CPU_PADDING, _MAX_GPU_PADDING = 8, 256  # the tokens of padding that cost as much as one more prefill pass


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


class Scheduler:
    """First come, first served. When replies outgrow the cache, the newest is preempted and prefilled again later."""

    def __init__(self, batch_size: int, kv: KVManager, on_release: Callable[[int], None]) -> None:
        """`on_release` is called with the slot of a sequence that finishes or is preempted."""
        self.batch_size, self._kv, self._on_release = batch_size, kv, on_release
        self.waiting: deque[SequenceState] = deque()
        self.prefilling: list[SequenceState] = []
        self.running: list[SequenceState] = []
        self.preemptions = 0

    @property
    def admitted(self) -> list[SequenceState]:
        return self.running + self.prefilling

    def admit(self) -> None:
        """Admit waiting sequences while they fit. One whose prefix another is about to prefill waits for that."""
        kv, free = self._kv, self.batch_size - len(self.running) - len(self.prefilling)
        if not self.waiting or free < max(min(int(self.batch_size * _REFILL_SHARE), len(self.waiting)), 1):
            return
        promised = sum(kv.missing_pages(each.slot, _expected_length(each)) for each in self.admitted)
        earlier, followers = len(self.prefilling), []
        for _ in range(min(free, len(self.waiting))):
            match, length = kv.match(sequence := self.waiting[0]), _expected_length(sequence)
            if self._has_leader(sequence, match.tokens):
                followers.append(self.waiting.popleft())
                continue
            if promised + kv.pages_to_admit(match, length) > kv.available_pages:
                break
            self.prefilling.append(self.waiting.popleft())
            kv.allocate(sequence, match)
            promised += kv.missing_pages(sequence.slot, length)
        self.waiting.extendleft(reversed(followers))
        # Short prompts should not wait for a long one that came with them, and similar lengths can share a pass.
        self.prefilling[earlier:] = sorted(self.prefilling[earlier:], key=self._unread)

    def _has_leader(self, sequence: SequenceState, cached: int) -> bool:
        end = cached + _MIN_SHARED_PREFIX + 1
        if end > sequence.prefill_end or not self._kv.shares(sequence):
            return False
        scope, next_tokens = sequence.request.cache_scope, sequence.cache_key(cached, end)
        return any(
            other.cache_key(cached, end) == next_tokens
            and other.request.cache_scope == scope
            and other.cache_key(0, cached) == sequence.cache_key(0, cached)
            for other in self.prefilling
        )

    def _unread(self, sequence: SequenceState) -> int:
        return sequence.prefill_end - self._kv.cache.lengths[sequence.slot]

    def next_prefill_batch(self, max_tokens: int) -> PrefillBatch:
        """The first few prompts, or a chunk of the first, in a pass of at most `max_tokens` or of one image."""
        max_padding = _MAX_CPU_PADDING if self._kv.cache.device.type == "cpu" else _MAX_GPU_PADDING
        batch = PrefillBatch([], [])
        for sequence in self.prefilling:
            start = self._kv.cache.lengths[sequence.slot]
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
        """The oldest sequence always fits alone, so it is never preempted and some sequence makes progress."""
        kv = self._kv
        while sum(kv.missing_pages(each.slot, each.position) for each in self.running) > kv.available_pages:
            self.preempt([max(self.admitted, key=lambda sequence: sequence.slot)])
        for sequence in self.running:
            kv.reserve(sequence.slot, sequence.position)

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
        for queue in (self.running, self.prefilling):
            if sequence in queue:
                queue.remove(sequence)
                self._kv.release(sequence)
                self._on_release(sequence.slot)
                return
        if sequence in self.waiting:
            self.waiting.remove(sequence)


def _expected_length(sequence: SequenceState) -> int:
    return sequence.position + min(sequence.tokens_left, _EXPECTED_REPLY)
