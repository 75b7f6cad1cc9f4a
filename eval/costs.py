"""What a round costs on this device at one batch size, fitted to timed rounds of the real engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from statistics import median
from typing import NamedTuple

import numpy as np

from drafthead.eval.metrics import Array
from drafthead.eval.sweep import tree_shapes
from drafthead.inference.drafters.base import Drafter
from drafthead.inference.engine import Engine
from drafthead.inference.latency import LatencyModel
from drafthead.inference.policy import NO_DRAFTS, Policy, RoundResult, TreeConfig, widest
from drafthead.inference.sequence import Request, SequenceState
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree

_ROOM_FOR_REPLY = 64  # tokens of the context that a timed prompt leaves free
_TIMING_NOISE = 0.05  # in log2 seconds; these rounds are warmed up and run on an otherwise idle machine
# Some rounds are disturbed by other work on the machine, and the fits leave them out.
_STALL_FACTOR = 1.3  # a pass that takes this many times the median for its size
_DRAFT_INLIERS = 0.85  # share of the drafting times, those nearest to a first fit, that the second fit uses


class RoundTiming(NamedTuple):
    nodes: int  # of the largest tree that the drafter proposed
    depth: int  # of the deepest
    draft_seconds: float
    verified_nodes: int  # per sequence in the target's pass, with padding and without the root
    verify_seconds: float


@dataclass(frozen=True)
class RoundCosts:
    """The costs of drafting and of verifying, in plain decoding steps at the same batch size."""

    decode_seconds: float  # of one such step
    nodes: Sequence[float]  # the tree sizes that were timed, ascending from 0
    verify_costs: Sequence[float]  # for each of them
    draft_weights: Sequence[float]  # for each of `_draft_terms`

    @classmethod
    def fit(cls, timings: Sequence[RoundTiming], batch_size: int) -> "RoundCosts":
        """`timings` must be in the order in which they were taken, for the latency model to follow the drift."""
        sizes = sorted({timing.verified_nodes for timing in timings})
        medians = {size: median(t.verify_seconds for t in timings if t.verified_nodes == size) for size in sizes}
        latency = LatencyModel([batch_size * (1 + size) for size in sizes], _TIMING_NOISE)
        for timing in timings:
            if timing.verify_seconds <= _STALL_FACTOR * medians[timing.verified_nodes]:
                latency.record(batch_size, 1 + timing.verified_nodes, timing.verify_seconds)

        nodes, depths, seconds, *_ = np.array([timing for timing in timings if timing.verified_nodes]).T
        terms, costs = _draft_terms(nodes, depths), seconds / medians[0]
        errors = abs(terms @ np.linalg.lstsq(terms, costs, rcond=None)[0] - costs)
        inliers = errors <= np.quantile(errors, _DRAFT_INLIERS)
        weights = np.linalg.lstsq(terms[inliers], costs[inliers], rcond=None)[0]
        return cls(medians[0], sizes, latency.knot_costs(), weights.tolist())

    def draft_cost(self, nodes: Array, depths: Array) -> Array:
        costs: Array = (_draft_terms(nodes, depths) @ self.draft_weights).clip(min=0)
        return costs

    def verify_cost(self, nodes: Array) -> Array:
        """Interpolated between the timed sizes. Beyond the largest, each node costs `alpha`."""
        beyond = (nodes - self.nodes[-1]).clip(min=0)
        costs: Array = np.interp(nodes, self.nodes, self.verify_costs) + beyond * self.alpha
        return costs

    @property
    def alpha(self) -> float:
        """The cost of one more node: the slope of the line through plain decoding with the least relative error."""
        nodes, costs = np.array(self.nodes), np.array(self.verify_costs)
        return float((nodes * (costs - 1) / costs**2).sum() / (nodes**2 / costs**2).sum())


def _draft_terms(nodes: Array, depths: Array) -> Array:
    """Drafting has a fixed cost, a cost for each level, and one for each level's width, which is about sqrt(nodes)."""
    return np.stack([np.ones_like(nodes), depths, depths * np.sqrt(nodes)], axis=-1)


class _RoundTimer(Policy):
    """Times one round at a time with a given tree, as the policy of an engine whose batch it keeps full."""

    def __init__(self, max_tree: TreeConfig, prompts: Sequence[Request], batch_size: int, context: int) -> None:
        super().__init__(max_tree)
        by_length = sorted(prompts, key=lambda request: len(request.prompt))
        quantiles = [by_length[(2 * index + 1) * len(prompts) // (2 * batch_size)] for index in range(batch_size)]
        kept = max(context - _ROOM_FOR_REPLY, context // 2)
        # With no end tokens, a sequence stays in the batch until the context is full.
        requests = [Request(each.prompt[-kept:], context, each.sampling_params, frozenset()) for each in quantiles]
        self._requests, self._batch_size = cycle(requests), batch_size
        self._running: list[SequenceState] = []
        self._results: list[RoundResult] = []

    def time(self, engine: Engine, tree_config: TreeConfig) -> RoundTiming:
        self._tree_config = tree_config
        # A step may be a prefill, and a shape's first two runs are slower than the later ones.
        while len(self._results) < 3 and all(each.is_first_run for each in self._results):
            self._running = [sequence for sequence in self._running if not sequence.finish_reason]
            self._running += [engine.add(next(self._requests)) for _ in range(self._batch_size - len(self._running))]
            engine.step()
        result, self._results = self._results[-1], []
        proposed, seconds = result.proposed, result.seconds
        shapes = tree_shapes(proposed, [tree_config], engine.drafter) if proposed else [(0, 0)]
        nodes, depth = map(max, zip(*shapes, strict=True))
        draft_seconds, verify_seconds = seconds.draft + seconds.observe, seconds.target + seconds.verify
        return RoundTiming(nodes, depth, draft_seconds, result.width - 1, verify_seconds)

    def tree_config(self, batch_size: int) -> TreeConfig:
        return self._tree_config

    def prune(self, tree: DraftTree) -> DraftTree:
        """Pad the tree instead, so that every size is timed however little the drafter proposes."""
        return replace(tree, min_width=1 + self._tree_config.nodes + tree.max_guesses)

    def record_round(self, result: RoundResult) -> None:
        self._results.append(result)


def with_half_reply(request: Request, reply: Sequence[int]) -> Request:
    """A round's cost grows with the context, which is on average the prompt and half of its reply."""
    return replace(request, prompt=[*request.prompt, *reply[: len(reply) // 2]])


def measure_costs(
    target: Target,
    drafter: Drafter,
    prompts: Sequence[Request],
    tree_configs: Sequence[TreeConfig],
    batch_size: int,
    repeats: int,
    max_cost: float = math.inf,
) -> RoundCosts:
    """Time each tree size `repeats` times, in rotation. Sizes beyond the first that costs `max_cost` are left out."""
    timer = _RoundTimer(widest(tree_configs), prompts, batch_size, target.model_info.context)
    engine = Engine(target, drafter, timer, batch_size)
    max_seconds = max_cost * min(timer.time(engine, NO_DRAFTS).verify_seconds for _ in range(2))
    by_size = []  # each item cycles through the trees of one size, which differ in depth
    for size in sorted({tree_config.nodes for tree_config in tree_configs}):
        by_size.append(cycle([tree_config for tree_config in tree_configs if tree_config.nodes == size]))
        # This also warms up. A slow round gets a second try, since the first may have been building kernels.
        if all(timer.time(engine, next(by_size[-1])).verify_seconds > max_seconds for _ in range(2)):
            break
    # Plain decoding is timed twice in each rotation, since every cost is divided by it.
    schedule = [each for _ in range(repeats) for each in (NO_DRAFTS, *map(next, by_size), NO_DRAFTS)]
    return RoundCosts.fit([timer.time(engine, tree_config) for tree_config in schedule], batch_size)
