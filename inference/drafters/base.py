"""The interface between the engine and a drafter."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from drafthead.inference.drafters.structured import constrain
from drafthead.inference.grammar_matcher import GrammarMatcher
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import TreeConfig
from drafthead.model.cache import FeatureCache, KVCache
from drafthead.model.graphs import Arrays
from drafthead.model.tree import DraftTree, TreeTensors


@dataclass(frozen=True)
class AcceptedTokens:
    """Tokens that have just entered the target's KV cache, from prompts or from accepted paths.

    Each span ends in one more token, which the target has not read yet. The slot's next span begins with that token.
    """

    slots: Sequence[int]
    spans: Sequence[Sequence[int]]
    guessed: Sequence[Sequence[int]] = ()  # for each tree, the target's likeliest token after each of its guesses


@dataclass(frozen=True)
class DraftRequest:
    """Asks for one sequence's tree."""

    slot: int
    root: int  # the sequence's last token
    position: int  # of the root
    sampling_params: SamplingParams
    full_config: TreeConfig  # a CUDA graph takes its shapes from this, so that it also serves the end of a reply
    guess_depth: int = 0  # the greatest depth at which the tree may have guesses
    max_depth: float = math.inf  # what the reply's length limit leaves
    matcher: GrammarMatcher | None = None  # at the root, if the request has a grammar
    min_match: int = 1  # a drafter that copies text need not look at shorter matches

    @property
    def is_forced(self) -> bool:
        """Whether the grammar knows the next token. Under the rejection rule it must still be sampled."""
        return self.matcher is not None and self.matcher.mask().size == 1 and not self.full_config.sampled

    @property
    def tree_config(self) -> TreeConfig:
        config = self.full_config
        return config if self.max_depth >= config.depth else config.no_deeper_than(int(self.max_depth))


class DeviceDraft(NamedTuple):
    """Drafting as work for `Graphs.run`, which the engine can join to the rest of a round."""

    work: Callable[..., TreeTensors]
    key: Hashable
    groups: Sequence[Arrays]
    width: int  # the tokens per sequence in its largest pass
    depth: int  # no tree is deeper


class Drafter:
    """The base class drafts nothing, which gives plain decoding. Its attributes declare what a drafter needs."""

    layers: Collection[int] = ()  # the target's layers whose features it reads; a drafter never runs the target
    caches: Sequence[KVCache] = ()  # its own KV caches, which share the engine's pages
    max_guesses = 0  # the nodes that it may add beyond `TreeConfig.nodes`, which are run but never accepted
    fixed_shapes = False  # it runs in a CUDA graph, where a tree takes all the time that its config allows
    replayable = True  # it learns nothing from the target except the accepted tokens and their features
    copies_text = False  # its drafts are copied from earlier text, which merging trusts less than a model's
    remembers_replies = False  # it also drafts from the replies to earlier requests

    @property
    def is_plain(self) -> bool:
        """Plain decoding does not even draft what a grammar forces."""
        return type(self) is Drafter

    @classmethod
    def create(cls, measuring: bool, share_replies: bool) -> Self:
        """Make a built-in drafter. The arguments limit what one that remembers replies may use: see `DrafterChoice`."""
        return cls()

    def attach(self, features: FeatureCache) -> None:
        """Join the engine that keeps these features of every committed token."""

    def headroom(self, tree_config: TreeConfig) -> int:
        """The most entries that drafting writes to its caches past the end of a sequence."""
        return 0

    def observe(self, accepted: AcceptedTokens) -> None:
        """Receive every committed token of a slot, in order. This must run no model, since drafting may be paused."""

    def lagging(self, slots: Sequence[int]) -> list[int]:
        """The slots that must `catch_up` before their next tree."""
        return []

    def catch_up(self, slots: Sequence[int], max_tokens: float) -> None:
        """Run its model over up to `max_tokens` of the observed tokens that are not in its caches yet."""

    def draft(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        """The trees of `propose`, fitted to the requests' grammars. A sampled chain must stay as it was drawn."""
        tree = self.propose(draft_requests)
        if tree.q is not None or not any(each.matcher for each in draft_requests) or self.is_plain:
            return tree
        pairs = zip(tree.nodes, draft_requests, strict=True)
        return DraftTree([constrain(nodes, to.matcher, to.tree_config) if to.matcher else nodes for nodes, to in pairs])

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        """Return one tree for each request, within its `tree_config` and with the likeliest nodes first."""
        return DraftTree.of_roots([draft_request.root for draft_request in draft_requests])

    def prepare(self, draft_requests: Sequence[DraftRequest]) -> DeviceDraft | None:
        """Instead of `propose`, return its work if a graph on the target's device can hold it. The caller runs it."""
        return None

    def release(self, slot: int) -> None:
        """Forget a sequence that has finished or was preempted."""


class DrafterWrapper(Drafter):
    """Forwards calls to other drafters, and declares their needs as its own. A subclass intercepts some calls.

    It does not forward `prepare`, so that every tree passes through its `propose`.
    """

    def __init__(self, *drafters: Drafter) -> None:
        self.drafters = drafters
        self.layers = tuple(dict.fromkeys(layer for drafter in drafters for layer in drafter.layers))
        self.caches = [cache for drafter in drafters for cache in drafter.caches]
        self.max_guesses = sum(drafter.max_guesses for drafter in drafters)
        self.fixed_shapes = any(drafter.fixed_shapes for drafter in drafters)
        self.replayable = all(drafter.replayable for drafter in drafters)
        self.copies_text = all(drafter.copies_text for drafter in drafters)
        self.remembers_replies = any(drafter.remembers_replies for drafter in drafters)

    @property
    def is_plain(self) -> bool:
        return all(drafter.is_plain for drafter in self.drafters)

    def attach(self, features: FeatureCache) -> None:
        for drafter in self.drafters:
            drafter.attach(features)

    def headroom(self, tree_config: TreeConfig) -> int:
        return max(drafter.headroom(tree_config) for drafter in self.drafters)

    def observe(self, accepted: AcceptedTokens) -> None:
        for drafter in self.drafters:
            drafter.observe(accepted)

    def lagging(self, slots: Sequence[int]) -> list[int]:
        return sorted({slot for drafter in self.drafters for slot in drafter.lagging(slots)})

    def catch_up(self, slots: Sequence[int], max_tokens: float) -> None:
        for drafter in self.drafters:
            drafter.catch_up(slots, max_tokens)

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        (drafter,) = self.drafters  # a wrapper of several must combine their trees itself
        return drafter.propose(draft_requests)

    def release(self, slot: int) -> None:
        for drafter in self.drafters:
            drafter.release(slot)
