"""The size of draft trees: `TreeConfig`, and the policies that choose one for each round.

A fixed policy always gives the same tree, and a tuned policy looks it up by batch size. The adaptive policy, which
learns from the rounds that it serves, is in adaptive.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from drafthead.inference.latency import RoundSeconds
from drafthead.model.architecture import MAX_NODES
from drafthead.model.tree import DraftTree
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import check_format, read_json, user_path
from drafthead.runtime.progress import warn

DEFAULT_NODES, DEFAULT_DEPTH, DEFAULT_CHAIN = 16, 16, 4
RULES = ("keyed", "rejection")
TUNING_FILE, TUNING_FORMAT = "tuning.json", 1


@dataclass(frozen=True)
class TreeConfig:
    """The limits within which a drafter builds one sequence's tree for one round."""

    nodes: int  # the most draft tokens, not counting the root
    depth: int
    chain: bool = False  # every node has at most one child
    sampled: bool = False  # the chain is sampled from the drafter's distribution, as the rejection rule requires
    # A hint from the adaptive policy: nodes with a lower probability of acceptance are unlikely to be verified, so the
    # drafter need not spend time on them. At 0, only `nodes` and `depth` limit the drafter.
    min_probability: float = 0.0

    def as_chain(self) -> "TreeConfig":
        """The chain that replaces this tree for a target that cannot verify trees."""
        length = self.depth if self.chain else min(self.depth, DEFAULT_CHAIN)
        return replace(self, nodes=length, depth=length, chain=True)

    def no_deeper_than(self, depth: int) -> "TreeConfig":
        return self if depth >= self.depth else replace(self, depth=depth, nodes=self.nodes if depth else 0)

    def to_json(self) -> dict[str, Any]:
        """The fields that reports record. They are hashed into the names of stored journals, so they cannot change."""
        return {"nodes": self.nodes, "depth": self.depth, "chain": self.chain, "sampled": self.sampled}


NO_DRAFTS = TreeConfig(0, 0)


def widest(tree_configs: Sequence[TreeConfig]) -> TreeConfig:
    """A config within which all of these fit."""
    nodes, depth = max(each.nodes for each in tree_configs), max(each.depth for each in tree_configs)
    return replace(tree_configs[0], nodes=nodes, depth=depth, chain=all(each.chain for each in tree_configs))


def fixed_tree(
    nodes: int | None = None, depth: int | None = None, chain: int | None = None, rule: str = "keyed"
) -> TreeConfig:
    """Check the tree options as users give them, and fill in the defaults."""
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


@dataclass(frozen=True)
class RoundResult:
    """What the engine tells the policy after a round."""

    tree_config: TreeConfig  # NO_DRAFTS while the drafter catches up, whatever the policy asked for
    proposed: DraftTree | None  # the drafter's tree before pruning; None if the drafter did not run
    width: int  # tokens per sequence in the target's forward pass
    tokens: Sequence[Sequence[int]]  # for each sequence, its accepted drafts and then the target's own token
    seconds: RoundSeconds
    is_first_run: bool = False  # of some shape, so its time says little about later rounds


class Policy(ABC):
    """Decides how much to speculate. In each round the engine calls `tree_config`, `prune` and `record_round`."""

    learns = False  # its trees depend on the timing of earlier rounds

    def __init__(self, max_tree: TreeConfig) -> None:
        self.max_tree = max_tree  # the largest tree that it ever asks for, which the KV cache must have room for

    @abstractmethod
    def tree_config(self, batch_size: int) -> TreeConfig:
        """The tree that each of `batch_size` sequences may draft next. With no nodes, the drafter does not run."""

    def prune(self, tree: DraftTree) -> DraftTree:
        """The part of the drafter's tree that the target should verify. A round that is one graph skips this."""
        return tree

    def record_round(self, result: RoundResult) -> None:  # noqa: B027 (optional)
        """Learn from a round that has just ended."""

    def record_prefill(self, batch_size: int, seconds: float) -> None:  # noqa: B027 (optional)
        """Learn that the drafter spent `seconds` on prompts, or on tokens that were generated while it was paused."""


class FixedPolicy(Policy):
    def tree_config(self, batch_size: int) -> TreeConfig:
        return self.max_tree


class TunedPolicy(Policy):
    """The best tree for each batch size, as `drafthead tune` found it. It has no nodes where drafting does not pay."""

    def __init__(self, by_batch_size: Mapping[int, TreeConfig], tuned_for: Mapping[str, Any]) -> None:
        super().__init__(widest(list(by_batch_size.values())))
        self.by_batch_size, self.tuned_for = by_batch_size, tuned_for

    def tree_config(self, batch_size: int) -> TreeConfig:
        """Between two tuned batch sizes, use the larger one's tree, since too small a tree is the safer error."""
        sizes = self.by_batch_size
        return sizes[min((size for size in sizes if size >= batch_size), default=max(sizes))]

    def warn_of_differences(self, **now: object) -> None:
        """Compare `target` (its weights' hash), `drafter` (its description), `device` or `dtype` with the tuning's."""
        if changed := [key for key, value in now.items() if self.tuned_for[key] != value]:
            warn(f"The tuning was made with another {' and '.join(changed)}, so it may not be the best. Tune again.")


def load_tuning(name: str, workload: str | None = None) -> TunedPolicy:
    """Read the folder that `drafthead tune` wrote, or its tuning.json. With no `workload`, use the overall result."""
    path = user_path(name)
    path = path / TUNING_FILE if path.is_dir() else path
    tuning = read_json(path, "tuning")
    advice = f"Name the {TUNING_FILE} that `drafthead tune` wrote."
    require("tuned_for" in tuning, f"{path} is not a tuning. {advice}")
    check_format(tuning.get("format"), TUNING_FORMAT, path)
    try:
        known = list(tuning["workloads"])
        require(workload in (None, *known), f"{path} has no workload {workload!r}. It has: {', '.join(known)}.")
        rows = (tuning["overall"] if workload is None else tuning["workloads"][workload])["batch_sizes"]
        by_batch_size = {int(row["batch_size"]): _stored_tree(row["best"]) for row in rows}
        tuned_for = {key: tuning["tuned_for"][key] for key in ("target", "drafter", "device", "dtype")}
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The tuning {path} is damaged ({first_line(error)}). {advice}") from error
    require(by_batch_size, f"The tuning {path} holds no batch size. {advice}")
    return TunedPolicy(by_batch_size, tuned_for)


def _stored_tree(best: Mapping[str, Any]) -> TreeConfig:
    nodes, depth = int(best["nodes"]), int(best["depth"])
    return fixed_tree(chain=depth) if best["chain"] else fixed_tree(nodes, depth)
