"""How large a tree each sequence may draft in a round."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from drafthead.inference.timing import RoundSeconds
from drafthead.model.architecture import MAX_NODES
from drafthead.model.tree import DraftTree
from drafthead.runtime.errors import require

DEFAULT_NODES, DEFAULT_DEPTH, DEFAULT_CHAIN = 16, 16, 4
RULES = ("keyed", "rejection")


@dataclass(frozen=True)
class TreeConfig:
    nodes: int  # candidates, the root not counted
    depth: int
    chain: bool = False  # one child per node
    sampled: bool = False  # a chain drawn from the drafter's distribution, for the rejection rule

    def as_chain(self) -> "TreeConfig":
        length = self.depth if self.chain else min(self.depth, DEFAULT_CHAIN)
        return replace(self, nodes=length, depth=length, chain=True)

    def no_deeper_than(self, depth: int) -> "TreeConfig":
        return self if depth >= self.depth else replace(self, depth=depth, nodes=self.nodes if depth else 0)


NO_DRAFTS = TreeConfig(0, 0)


class Allowance(NamedTuple):
    budget: TreeConfig
    min_probability: float = 0.0  # a less likely node will hardly be verified, so drafters need not look for it


@dataclass(frozen=True)
class RoundResult:
    """Of one round."""

    proposed: DraftTree | None  # before it was trimmed; None if the drafter was not asked
    width: int  # tokens per sequence in the target's pass
    chosen: Sequence[Sequence[int]]  # the target's tokens, by sequence
    seconds: RoundSeconds


class Policy(ABC):
    """What the engine asks before and after drafting."""

    def __init__(self, ceiling: TreeConfig) -> None:
        self.ceiling = ceiling  # the most that it ever allows

    @abstractmethod
    def allowance(self, sequences: int) -> Allowance:
        """For each of this many sequences in the next round."""

    def trim(self, tree: DraftTree) -> DraftTree:
        """The part of a proposal that is worth verifying."""
        return tree

    def learn(self, outcome: RoundResult) -> None:  # noqa: B027 (optional)
        """Called after every round."""

    def charge(self, sequences: int, seconds: float) -> None:  # noqa: B027 (optional)
        """The drafter took this long over prompts, or over text that went by while it rested."""


class FixedPolicy(Policy):
    def allowance(self, sequences: int) -> Allowance:
        return Allowance(self.ceiling)


def fixed_tree(
    nodes: int | None = None, depth: int | None = None, chain: int | None = None, rule: str = "keyed"
) -> TreeConfig:
    """From the options as users give them."""
    for name, value in (("nodes", nodes), ("depth", depth), ("chain", chain)):
        require(value is None or 0 <= value <= MAX_NODES, f"{name} must be from 0 to {MAX_NODES}, not {value}.")
    require(rule in RULES, f"Unknown rule {rule!r}. Use {' or '.join(RULES)}.")
    if rule == "rejection":
        require(nodes is None and depth is None, "The rejection rule verifies chains: give chain, not nodes or depth.")
        return replace(fixed_tree(chain=DEFAULT_CHAIN if chain is None else chain), sampled=True)
    if chain is not None:
        require(nodes is None and depth is None, "A chain sets its own size: give chain, or nodes and depth.")
        return TreeConfig(chain, chain, chain=True)
    nodes = DEFAULT_NODES if nodes is None else nodes
    depth = min(DEFAULT_DEPTH if depth is None else depth, nodes)
    return TreeConfig(nodes if depth else 0, depth)
