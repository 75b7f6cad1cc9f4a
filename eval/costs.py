"""What a round costs on this device, from real rounds of the engine at one batch size."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from drafthead.eval.intervals import Array
from drafthead.eval.sweep import tree_shapes, widest
from drafthead.inference.drafters.base import Drafter, DrafterWrapper, DraftRequest
from drafthead.inference.engine import Engine
from drafthead.inference.policy import NO_DRAFTS, FixedPolicy, TreeConfig
from drafthead.inference.sequence import Request, SequenceState
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree

_ROOM_TO_REPLY = 64
_KEPT_IN_A_FIT = 0.85  # the rounds furthest from it were disturbed by something else on the machine


class Timing(NamedTuple):
    nodes: int  # of the largest tree that the drafter made
    depth: int
    drafting: float  # seconds
    verified: int  # nodes in the pass, per sequence
    verifying: float


@dataclass(frozen=True)
class Costs:
    """Times are in plain decoding steps at the same batch size."""

    decode_seconds: float
    nodes: Sequence[float]  # the sizes that were timed, from 0 up
    passes: Sequence[float]
    draft_terms: Sequence[float]

    @classmethod
    def fit(cls, timings: Mapping[int, Sequence[Timing]]) -> "Costs":
        """From timings by node budget."""
        seconds = _rising([statistics.median(each.verifying for each in timings[size]) for size in sorted(timings)])
        nodes = [statistics.median(each.verified for each in timings[size]) for size in sorted(timings)]
        drafts = np.array([timing for size in timings if size for timing in timings[size]])
        terms, drafting = _draft_terms(drafts[:, 0], drafts[:, 1]), drafts[:, 2] / seconds[0]
        errors = abs(terms @ np.linalg.lstsq(terms, drafting, rcond=None)[0] - drafting)
        kept = errors <= np.quantile(errors, _KEPT_IN_A_FIT)
        weights = np.linalg.lstsq(terms[kept], drafting[kept], rcond=None)[0]
        return cls(seconds[0], nodes, [each / seconds[0] for each in seconds], weights.tolist())

    def drafting(self, nodes: Array, depths: Array) -> Array:
        costs: Array = (_draft_terms(nodes, depths) @ self.draft_terms).clip(min=0)
        return costs

    def verifying(self, nodes: Array) -> Array:
        beyond = (nodes - self.nodes[-1]).clip(min=0)
        costs: Array = np.interp(nodes, self.nodes, self.passes) + beyond * self.alpha
        return costs

    @property
    def alpha(self) -> float:
        """The cost of one more node: the slope of the line through plain decoding with the least relative error."""
        nodes, passes = np.array(self.nodes), np.array(self.passes)
        return float((nodes * (passes - 1) / passes**2).sum() / (nodes**2 / passes**2).sum())


def _rising(values: Sequence[float]) -> list[float]:
    """A wider pass that seems cheaper is noise, so such neighbours share their mean (isotonic regression)."""
    pools: list[list[float]] = []
    for value in values:
        pools.append([value])
        while len(pools) > 1 and statistics.mean(pools[-2]) > statistics.mean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return [statistics.mean(pool) for pool in pools for _ in pool]


def _draft_terms(nodes: Array, depths: Array) -> Array:
    """A drafter pays for a round, for each level, and for the width of each level."""
    return np.stack([np.ones_like(nodes), depths, depths * np.sqrt(nodes)], axis=-1)


class _FullTrees(DrafterWrapper):
    """Drafts within `budget` and pads the tree to it, so that every size is timed however little there is to draft."""

    budget = NO_DRAFTS

    def propose(self, stems: Sequence[DraftRequest]) -> DraftTree:
        stems = [replace(stem, tree_config=self.budget.no_deeper_than(stem.tree_config.depth)) for stem in stems]
        tree = super().propose(stems) if self.budget.nodes else DraftTree.of_roots([stem.root for stem in stems])
        self.proposed, self.verified = tree, self.budget.nodes + tree.max_guesses
        return replace(tree, min_width=self.verified + 1)


class _FullBatch:
    """Keeps the engine's batch full of prompts of typical lengths, and times one round at a time."""

    def __init__(
        self, target: Target, drafter: Drafter, prompts: Sequence[Request], size: int, most: TreeConfig
    ) -> None:
        self._drafter, self._size = _FullTrees(drafter), size
        self._engine = Engine(target, self._drafter, FixedPolicy(most), size)
        self._going: list[SequenceState] = []
        by_length = sorted(prompts, key=lambda request: len(request.prompt))
        typical = [by_length[(2 * row + 1) * len(prompts) // (2 * size)] for row in range(size)]
        context = target.model_info.context
        kept = max(context - _ROOM_TO_REPLY, context // 2)
        self._requests = cycle(
            [Request(each.prompt[-kept:], context, each.sampling_params, frozenset()) for each in typical]
        )

    def time(self, budget: TreeConfig) -> Timing:
        engine, before = self._engine, self._engine.round_seconds
        self._drafter.budget = budget
        while engine.round_seconds == before:  # a step may be a prefill
            self._going = [generation for generation in self._going if not generation.finish_reason]
            self._going += [engine.add(next(self._requests)) for _ in range(self._size - len(self._going))]
            engine.step()
        spent = engine.round_seconds - before
        nodes, depth = map(max, zip(*tree_shapes(self._drafter.proposed), strict=True))
        return Timing(nodes, depth, spent.draft + spent.observe, self._drafter.verified, spent.target + spent.verify)


def halfway(request: Request, reply: Sequence[int]) -> Request:
    """A round's cost grows with the context, which is on average the prompt and half of its reply."""
    return replace(request, prompt=[*request.prompt, *reply[: len(reply) // 2]])


def measure_costs(
    target: Target,
    drafter: Drafter,
    prompts: Sequence[Request],
    budgets: Sequence[TreeConfig],
    batch_size: int,
    repeats: int,
    hopeless: float | None = None,
) -> Costs:
    """The sizes take turns, after one turn to warm up. It stops at the first whose pass costs `hopeless` steps."""
    batch = _FullBatch(target, drafter, prompts, batch_size, widest(budgets))
    sizes = sorted({budget.nodes for budget in budgets})
    turns = {size: cycle([budget for budget in budgets if budget.nodes == size]) for size in sizes}
    turns = {0: cycle([NO_DRAFTS]), **turns}
    plain = min(batch.time(NO_DRAFTS).verifying for _ in range(2))
    timings: dict[int, list[Timing]] = {0: []}
    for size in sizes:
        timings[size] = []
        # Only a second try can show that the first was not slow for building its kernels.
        if all(batch.time(next(turns[size])).verifying > (hopeless or np.inf) * plain for _ in range(2)):
            break
    for _ in range(repeats):
        for size in (*timings, 0):  # plain decoding twice, since every figure is divided by it
            timings[size].append(batch.time(next(turns[size])))
    return Costs.fit(timings)
