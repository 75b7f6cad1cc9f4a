"""What the engine asks of a drafter."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import TreeConfig
from drafthead.model.target import Features
from drafthead.model.tree import DraftTree, TokenPath


@dataclass(frozen=True)
class AcceptedTokens:
    """Tokens that just entered the target's cache, from prompt chunks or from accepted paths.

    Each run has one token more than it has features: the one that follows, which the target has not read
    yet. So `runs[b][i + 1]` follows `features[layer][b, i]`, and a run starts with its slot's last one's end.
    """

    slots: Sequence[int]
    runs: Sequence[Sequence[int]]
    features: Features  # [B, N, H], padded on the right
    guessed: Sequence[Sequence[int]] = ()  # the target's likeliest token after each guess of the tree, in order


@dataclass(frozen=True)
class DraftRequest:
    """Where one tree is to grow."""

    slot: int
    root: int
    position: int  # the root's
    sampling_params: SamplingParams
    tree_config: TreeConfig
    guess_depth: int = 0  # how deep nodes that are no candidates may go
    # A hint: how surely a cheaper drafter already has the token after a path.
    foreseen: Mapping[TokenPath, float] = field(default_factory=dict)


class Drafter(Protocol):
    @property
    def layers(self) -> Collection[int]:
        """The target's hidden states that `observe` reads. A drafter never calls the target itself."""

    def observe(self, commit: AcceptedTokens) -> None:
        """Gets every committed token of a slot, at the latest before that slot's next proposal."""

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        """One tree per stem, within its budget, the likeliest nodes first."""

    def release(self, slot: int) -> None: ...


class NoDrafter:
    """Plain decoding."""

    layers: Collection[int] = ()

    def observe(self, commit: AcceptedTokens) -> None:
        pass

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        return DraftTree.of_roots([draft_request.root for draft_request in draft_requests])

    def release(self, slot: int) -> None:
        pass


class DrafterWrapper:
    """A drafter that passes everything on to another. Subclasses listen in."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter, self.layers = drafter, drafter.layers

    def observe(self, commit: AcceptedTokens) -> None:
        self.drafter.observe(commit)

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        return self.drafter.propose(draft_requests)

    def release(self, slot: int) -> None:
        self.drafter.release(slot)
