"""The memory of an engine: one budget of pages for the target's KV cache, its features and the drafter's caches."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from drafthead.inference.drafters.base import AcceptedTokens, Drafter
from drafthead.inference.policy import TreeConfig
from drafthead.inference.prefix_cache import Match, PrefixCache
from drafthead.inference.sequence import SequenceState
from drafthead.kernels.attention import PAGE_SIZE
from drafthead.model.cache import FeatureCache
from drafthead.model.graphs import padded_size
from drafthead.model.pages import pages_for
from drafthead.model.target import Target
from drafthead.runtime.errors import require

# Without a budget, the caches start at this size. Growing copies them, and graphs must then be captured again.
_FIRST_CPU_PAGES, _FIRST_GPU_PAGES = 64, 256


class KVManager:
    """Without a budget the caches grow as needed, but only after every idle page has been evicted."""

    def __init__(self, target: Target, drafter: Drafter, max_tree: TreeConfig) -> None:
        self.cache, self._drafter = target.new_cache(), drafter
        self.features = FeatureCache(self.cache, drafter.layers, target.model_info.config.hidden_size, target.dtype)
        drafter.attach(self.features)
        self.allocator = self.cache.allocator
        self.prefix_cache = PrefixCache(self.allocator)
        self._pools = (self.cache, self.features, *drafter.caches)
        self._shares_prefixes = not target.model_info.chains_only  # a recurrent state is not held in pages
        self._max_tree = max_tree
        self._headroom = _headroom(drafter, max_tree)
        self.cache.expect_trees(_widest(drafter, max_tree))
        self.max_sequences = math.inf  # for which the budget has the states of recurrent layers
        self.tokens: int | None = None  # the budget, over all sequences
        self.max_length = target.model_info.context  # of one sequence, prompt and reply together
        self.cached_tokens = 0  # the prompt tokens that came from the prefix cache, in whole pages

    @property
    def token_bytes(self) -> int:
        return max(sum(each.token_bytes for each in self._pools), 1)

    def set_budget(self, cache_bytes: int, batch_size: int) -> None:
        """The states of recurrent layers get up to half of the budget, or more if the pages could not use the rest."""
        page_bytes, state_bytes = PAGE_SIZE * self.token_bytes, self.cache.sequence_bytes
        sequences, longest = batch_size, self._pages_for(self.max_length)
        # The null page and the null row of states take their share of the memory too.
        if state_bytes:
            per_sequence = state_bytes + min(state_bytes, longest * page_bytes)
            fitting = (cache_bytes - state_bytes - page_bytes) // per_sequence
            self.max_sequences = sequences = min(batch_size, max(fitting, 1))
        all_states = (1 + sequences) * state_bytes
        pages = min((cache_bytes - all_states) // page_bytes - 1, sequences * longest)
        min_bytes = (1 + self._pages_for(2)) * page_bytes + 2 * state_bytes
        require(
            cache_bytes >= min_bytes,
            f"A cache of {cache_bytes:,} bytes holds no request: it takes at least {min_bytes:,}. Give it more memory.",
        )
        self.tokens = pages * PAGE_SIZE
        self.max_length = min(self.max_length, self.tokens - self._headroom)
        self.allocator.add_pages(pages)

    def preallocate(self) -> None:
        """Too large a budget should fail at once, and not at the first request."""
        if self.max_sequences < math.inf:
            self.cache.preallocate(int(self.max_sequences))
        for each in self._pools:
            _ = each.pool

    def can_hand_over(self, drafter: Drafter) -> bool:
        """Whether the pages, as they are, serve this drafter too."""
        old, max_tree = self._drafter, self._max_tree
        return (
            tuple(drafter.layers) == self.features.layers
            and sum(cache.token_bytes for cache in drafter.caches) == sum(cache.token_bytes for cache in old.caches)
            and _headroom(drafter, max_tree) <= self._headroom
            and drafter.max_guesses <= old.max_guesses
        )

    def hand_over(self, drafter: Drafter, sequences: Iterable[SequenceState]) -> None:
        """Replace the drafter. The new one starts with empty caches, and catches up from the features."""
        drafter.attach(self.features)
        self._drafter, self._pools = drafter, (self.cache, self.features, *drafter.caches)
        self.prefix_cache.forget_drafter()
        for sequence in sequences:
            if length := self.cache.lengths[sequence.slot]:
                drafter.observe(AcceptedTokens([sequence.slot], [sequence.span(0, length + 1)]))

    @property
    def available_pages(self) -> float:
        return math.inf if self.tokens is None else self.allocator.free_pages + len(self.prefix_cache.idle)

    @property
    def usage(self) -> float:
        """The share of the budget that sequences hold."""
        return 1 - self.available_pages * PAGE_SIZE / self.tokens if self.tokens else 0.0

    def missing_pages(self, slot: int, length: int) -> int:
        """The pages that a slot lacks for a round at this length."""
        return self.allocator.missing_pages(slot, length + self._headroom)

    def pages_to_admit(self, match: Match, length: int) -> int:
        """Those of the `match` that another sequence is using cost nothing."""
        return self._pages_for(length) - sum(page not in self.prefix_cache.idle for page in match.full_pages)

    def pages_freed(self, slots: Iterable[int], match: Match) -> Iterator[int]:
        """The pages that releasing each of these slots in turn would make available, beyond those of the `match`."""
        references, kept, released = self.allocator.references, set(match.full_pages), Counter[int]()
        for slot in slots:
            released.update(pages := [page for page in self.allocator.tables[slot] if page not in kept])
            yield sum(released[page] + (page in self.prefix_cache) == references[page] for page in pages)

    def shares(self, sequence: SequenceState) -> bool:
        return self._shares_prefixes and sequence.request.cache_scope is not None

    def match(self, sequence: SequenceState) -> Match:
        if not self.shares(sequence) or sequence.scores_prompt:  # a cached token has no logits
            return Match()
        return self.prefix_cache.match(sequence.request.cache_scope, sequence.cache_key(0, sequence.prefill_end))

    def allocate(self, sequence: SequenceState, match: Match) -> None:
        """Give a new sequence the pages for its prompt, of which the `match` are filled already."""
        slot, shared = sequence.slot, match.full_pages
        shared_tokens = len(shared) * PAGE_SIZE
        self.cache.admit(slot)
        self.prefix_cache.mark_used(shared)
        self.allocator.append(slot, shared)
        self.reserve(slot, sequence.position)
        # Nothing has been written since the match was found, so this page is intact even if it was just evicted.
        for page in match.pages[len(shared) :]:
            # A paused drafter has nothing in the page, and copying it would fault in memory that is otherwise unused.
            for each in self._pools if match.drafter_tokens > shared_tokens else (self.cache, self.features):
                each.copy_page(page, self.allocator.tables[slot][len(shared)])
        self.cache.lengths[slot] = match.tokens
        for cache in self._drafter.caches:
            cache.lengths[slot] = match.drafter_tokens
        if match.tokens:
            self._drafter.observe(AcceptedTokens([slot], [sequence.span(0, match.tokens + 1)]))
        if not sequence.slice_end:  # only its first admission counts
            sequence.cached_tokens = match.tokens
            self.cached_tokens += shared_tokens  # any client can read it, and must not learn an exact count

    def reserve(self, slot: int, length: int) -> None:
        if missing := self.missing_pages(slot, length):
            if self.allocator.capacity == 1:
                self.allocator.add_pages(_FIRST_GPU_PAGES if self.cache.device.type == "cuda" else _FIRST_CPU_PAGES)
            self.prefix_cache.evict_until_free(missing)
            assert self.tokens is None or self.allocator.free_pages >= missing
            self.allocator.reserve(slot, length + self._headroom)

    def publish(self, sequence: SequenceState) -> None:
        """Offer what has been computed of the sequence to later ones."""
        if self.shares(sequence):
            slot, length = sequence.slot, self.cache.lengths.get(sequence.slot, 0)
            drafter_tokens = min((cache.lengths.get(slot, 0) for cache in self._drafter.caches), default=length)
            text, pages = sequence.cache_key(0, length + 1), self.allocator.tables[slot]
            self.prefix_cache.insert(sequence.request.cache_scope, text, pages, drafter_tokens)

    def release(self, sequence: SequenceState) -> None:
        self.publish(sequence)
        self.free(sequence.slot)

    def free(self, slot: int) -> None:
        self._drafter.release(slot)  # it may still read the features
        self.cache.release(slot)
        self.prefix_cache.mark_released(self.allocator.release(slot))

    def _pages_for(self, length: int) -> int:
        return pages_for(length + self._headroom)


def _widest(drafter: Drafter, max_tree: TreeConfig) -> int:
    return padded_size(1 + max_tree.nodes + drafter.max_guesses)


def _headroom(drafter: Drafter, max_tree: TreeConfig) -> int:
    """The entries that a round may write past the end of a sequence."""
    return max(_widest(drafter, max_tree), drafter.headroom(max_tree))
