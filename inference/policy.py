"""How large a tree each sequence may draft in a round."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from drafthead.model.limits import MAX_NODES
from drafthead.runtime.errors import require

DEFAULT_NODES, DEFAULT_DEPTH, DEFAULT_CHAIN = 16, 16, 4
RULES = ("keyed", "rejection")


@dataclass(frozen=True)
class Budget:
    nodes: int  # candidates, the root not counted
    depth: int
    chain: bool = False  # one child per node
    sampled: bool = False  # a chain drawn from the drafter's distribution, for the rejection rule

    def as_chain(self) -> "Budget":
        length = self.depth if self.chain else min(self.depth, DEFAULT_CHAIN)
        return replace(self, nodes=length, depth=length, chain=True)

    def no_deeper_than(self, depth: int) -> "Budget":
        return self if depth >= self.depth else replace(self, depth=depth, nodes=self.nodes if depth else 0)


class Policy(Protocol):
    def budgets(self, slots: Sequence[int]) -> list[Budget]: ...


@dataclass(frozen=True)
class FixedPolicy:
    budget: Budget

    def budgets(self, slots: Sequence[int]) -> list[Budget]:
        return [self.budget] * len(slots)


def fixed_budget(
    nodes: int | None = None, depth: int | None = None, chain: int | None = None, rule: str = "keyed"
) -> Budget:
    """From the options as users give them."""
    for name, value in (("nodes", nodes), ("depth", depth), ("chain", chain)):
        require(value is None or 0 <= value <= MAX_NODES, f"{name} must be from 0 to {MAX_NODES}, not {value}.")
    require(rule in RULES, f"Unknown rule {rule!r}. Use {' or '.join(RULES)}.")
    if rule == "rejection":
        require(nodes is None and depth is None, "The rejection rule verifies chains: give chain, not nodes or depth.")
        return replace(fixed_budget(chain=DEFAULT_CHAIN if chain is None else chain), sampled=True)
    if chain is not None:
        require(nodes is None and depth is None, "A chain sets its own size: give chain, or nodes and depth.")
        return Budget(chain, chain, chain=True)
    nodes = DEFAULT_NODES if nodes is None else nodes
    depth = min(DEFAULT_DEPTH if depth is None else depth, nodes)
    return Budget(nodes if depth else 0, depth)
