"""What an engine may use, and what its memory comes to in tokens."""

from dataclasses import dataclass

from drafthead.inference.deferred_prefill import caches_of
from drafthead.inference.drafters.base import Drafter
from drafthead.inference.drafters.lookahead import GUESSES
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
        self.longest = target.model_info.context  # of one request, prompt and reply together

    def preallocate(self, budget: int, drafter: Drafter, batch_size: int) -> None:
        caches, target = [self._cache, *caches_of(drafter)], self._target
        unseen_bytes = (
            len(drafter.layers) * target.model_info.config.hidden_size * target.dtype.itemsize
        )  # the backlog's
        token_bytes = max(sum(cache.token_bytes for cache in caches) + unseen_bytes, 1)
        self.tokens = min(budget // token_bytes, batch_size * self.width_for(self.longest))
        require(
            self.tokens >= self.width_for(2),
            f"A cache of {budget:,} bytes holds no request: it takes at least {self.width_for(2) * token_bytes:,}. "
            "Give it more memory.",
        )
        bucket = self._cache.whole_buckets(1)
        self.longest = min(self.longest, self.tokens // bucket * bucket - self._for_a_tree)
        for cache in caches:
            cache.preallocate(self.tokens)

    def width_for(self, length: int) -> int:
        """What a sequence of this length takes in a round."""
        return self._cache.whole_buckets(length + self._for_a_tree)

    def fits(self, sequences: int, longest: int) -> bool:
        return self.tokens is None or sequences * self.width_for(longest) <= self.tokens
