"""Adaptive speculation for a drafter that runs in a CUDA graph, where a tree's size is fixed before it is drafted.

The policy has a ladder of a few trees, each with a graph. At each batch size it stands on the rung that gives the most
tokens a second, and now and then it times the rungs beside that one.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from statistics import fmean, median

from drafthead.inference.adaptive import AcceptanceCalibrator
from drafthead.inference.policy import NO_DRAFTS, Policy, RoundResult, TreeConfig
from drafthead.model.graphs import fits_graph, padded_size
from drafthead.model.tree import DraftTree, depths_of

_RUNGS = ((1, 1), (3, 2), (7, 4), (15, 5), (31, 6), (63, 8))  # nodes and depth; with the root, a power of two
_FIRST_NODES, _FREE_TOKENS = 15, 128  # the first tree is the largest within these; a GPU runs so many at little cost
_TIMINGS = 3  # of each rung that count
# The rounds between two trials. One that starts from plain decoding is dear, because the drafter must catch up.
_TRIAL_INTERVAL, _PAUSED_TRIAL_INTERVAL = 50, 500
_GAIN_WINDOW, _SAMPLED_ROWS = 64, 4  # rounds, and the trees of each that are looked at


@dataclass
class _Position:
    """The state for one padded batch size."""

    rung: int
    timings: dict[int, deque[float]] = field(default_factory=lambda: defaultdict(lambda: deque(maxlen=_TIMINGS)))
    trial: int | None = None  # the rung of the next round, if it is not the usual one
    rounds_since_trial: int = 0
    last_direction: int = -1


class LadderPolicy(Policy):
    learns = True

    def __init__(self, max_tree: TreeConfig) -> None:
        depths = ((nodes, min(depth, max_tree.depth)) for nodes, depth in _RUNGS)
        trees = (replace(max_tree, nodes=depth if max_tree.chain else nodes, depth=depth) for nodes, depth in depths)
        self._rungs = [NO_DRAFTS, *dict.fromkeys(tree for tree in trees if 0 < tree.nodes <= max_tree.nodes)]
        super().__init__(self._rungs[-1])
        self._calibrator = AcceptanceCalibrator()
        # What each rung yields beyond the one below. Both are counted in one tree, so the text's luck cancels.
        self._gains = [deque[float](maxlen=_GAIN_WINDOW) for _ in self._rungs]
        self._positions: dict[int, _Position] = {}

    def tree_config(self, batch_size: int) -> TreeConfig:
        position = self._position(batch_size)
        return self._rungs[position.rung if position.trial is None else position.trial]

    def record_round(self, result: RoundResult) -> None:
        if result.is_first_run:
            return
        position, rung = self._position(len(result.tokens)), self._rungs.index(result.tree_config)
        position.timings[rung].append(result.seconds.total)
        if result.proposed:
            self._record_gains(result.proposed, result, rung)
        if position.trial not in (None, rung):  # the drafter is still catching up
            return
        position.trial, position.rounds_since_trial = None, position.rounds_since_trial + 1
        nearby = self._nearby(position.rung, len(result.tokens))
        if timed := [each for each in nearby if len(position.timings[each]) == _TIMINGS]:
            if position.rung not in timed:
                return
            position.rung = max(timed, key=lambda each: self._tokens(each) / median(position.timings[each]))
            self._plan_trial(position, self._nearby(position.rung, len(result.tokens)))

    def _plan_trial(self, position: _Position, nearby: list[int]) -> None:
        if untimed := [each for each in nearby if len(position.timings[each]) < _TIMINGS]:
            position.trial = untimed[-1]
        elif position.rounds_since_trial >= (_TRIAL_INTERVAL if position.rung else _PAUSED_TRIAL_INTERVAL):
            position.rounds_since_trial, position.last_direction = 0, -position.last_direction
            others = [each for each in nearby if each != position.rung]
            position.trial = others[0 if position.last_direction < 0 else -1] if others else None

    def _record_gains(self, tree: DraftTree, result: RoundResult, top: int) -> None:
        """A smaller rung's tree is nearly the likeliest part of a larger one."""
        by_row = []
        for nodes, tokens in zip(tree.nodes[:_SAMPLED_ROWS], result.tokens, strict=False):
            self._calibrator.record(nodes, tokens)
            depths = [depth for node, depth in zip(nodes[1:], depths_of(nodes)[1:], strict=True) if node.is_draft]
            drafts = list(zip(self._calibrator.probabilities(nodes), depths, strict=True))
            by_row.append(
                [
                    sum([p for p, depth in drafts if depth <= each.depth][: each.nodes])
                    for each in self._rungs[: top + 1]
                ]
            )
        for rung in range(1, top + 1):
            self._gains[rung].append(fmean(expected[rung] - expected[rung - 1] for expected in by_row))

    def _tokens(self, rung: int) -> float:
        return 1 + sum(fmean(gains) for gains in self._gains[1 : rung + 1] if gains)

    def _nearby(self, rung: int, batch_size: int) -> list[int]:
        """`rung` and those beside it whose pass fits in a graph."""
        beside = range(max(rung - 1, 0), min(rung + 2, len(self._rungs)))
        return [each for each in beside if each <= rung or fits_graph(batch_size, 1 + self._rungs[each].nodes)]

    def _position(self, batch_size: int) -> _Position:
        if (size := padded_size(batch_size)) not in self._positions:
            free = (
                rung
                for rung, tree in enumerate(self._rungs)
                if tree.nodes <= _FIRST_NODES and size * (1 + tree.nodes) <= _FREE_TOKENS
            )
            self._positions[size] = _Position(max(free, default=0))
        return self._positions[size]
