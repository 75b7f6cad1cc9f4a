"""Which prompt tokens go into the next pass."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from drafthead.inference.sequence import SequenceState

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
