"""The interface between the engine and a drafter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import TreeConfig
from drafthead.model.cache import KVCache
from drafthead.model.target import Features
from drafthead.model.tree import DraftTree


@dataclass(frozen=True)
class AcceptedTokens:
    """Tokens that have just entered the target's KV cache, from prompt chunks or from accepted paths.

    `features[layer][b, i]` belongs to the token `spans[b][i]`. Each span ends in one more token, which the target
    has not read yet and which therefore has no features. The slot's next span begins with that token.
    """

    slots: Sequence[int]
    spans: Sequence[Sequence[int]]
    features: Features  # [B, N, H], padded on the right
    guessed: Sequence[Sequence[int]] = ()  # for each tree, the target's likeliest token after each of its guesses


@dataclass(frozen=True)
class DraftRequest:
    """Asks for one sequence's tree."""

    slot: int
    root: int  # the sequence's last token
    position: int  # of the root
    sampling_params: SamplingParams
    tree_config: TreeConfig
    guess_depth: int = 0  # the greatest depth at which the tree may have guesses


class Drafter:
    """The base class drafts nothing, which gives plain decoding. Its attributes declare what a drafter needs."""

    layers: Collection[int] = ()  # the target's layers whose features `observe` reads; a drafter never runs the target
    caches: Sequence[KVCache] = ()  # its own KV caches, which share the engine's memory budget
    max_guesses = 0  # the nodes that it may add beyond `TreeConfig.nodes`, which are run but never accepted
    deferrable = False  # `observe` runs a model, so the engine should postpone it while drafting is paused
    replayable = True  # it learns nothing from the target except the accepted tokens and their features
    copies_text = False  # its drafts are copied from earlier text, which merging trusts less than a model's
    remembers_replies = False  # it also drafts from the replies to earlier requests

    @classmethod
    def create(cls, measuring: bool, share_replies: bool) -> Self:
        """Make a built-in drafter. The arguments limit what one that remembers replies may use: see `DrafterChoice`."""
        return cls()

    def observe(self, accepted: AcceptedTokens) -> None:
        """Receive every committed token of a slot, in order, before the slot's next `propose`."""

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        """Return one tree for each request, within its `tree_config` and with the likeliest nodes first."""
        return DraftTree.of_roots([draft_request.root for draft_request in draft_requests])

    def release(self, slot: int) -> None:
        """Forget a sequence that has finished or was preempted."""


class DrafterWrapper(Drafter):
    """Forwards every call to other drafters, and declares their needs as its own. A subclass intercepts some calls.

    It is not deferrable, so that a subclass sees every token even if the sequence is never drafted for.
    """

    def __init__(self, *drafters: Drafter) -> None:
        self.drafters = drafters
        self.layers = tuple(dict.fromkeys(layer for drafter in drafters for layer in drafter.layers))
        self.caches = [cache for drafter in drafters for cache in drafter.caches]
        self.max_guesses = sum(drafter.max_guesses for drafter in drafters)
        self.replayable = all(drafter.replayable for drafter in drafters)
        self.copies_text = all(drafter.copies_text for drafter in drafters)
        self.remembers_replies = any(drafter.remembers_replies for drafter in drafters)

    def observe(self, accepted: AcceptedTokens) -> None:
        for drafter in self.drafters:
            drafter.observe(accepted)

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        (drafter,) = self.drafters  # a wrapper of several must combine their trees itself
        return drafter.propose(draft_requests)

    def release(self, slot: int) -> None:
        for drafter in self.drafters:
            drafter.release(slot)
