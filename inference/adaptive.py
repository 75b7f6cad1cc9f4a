"""Adaptive speculation: size each round's tree for the current load, down to no drafting at all.

Tokens are counted per sequence, and costs in plain decoding steps at the same batch size. So plain decoding yields
1 token at a cost of 1, and a speculative round pays if its expected tokens exceed its cost.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest
from statistics import fmean, median_low
from typing import NamedTuple

from drafthead.inference.latency import LatencyModel
from drafthead.inference.policy import NO_DRAFTS, Policy, RoundResult, TreeConfig
from drafthead.model.tree import DraftTree, Node, conditional_probabilities

MOST_NODES = 63
_TREE_SIZES = (0, 1, 2, 3, 4, 5, 6, 7, 9, 11, 15, 19, 23, 31, 47, 63)  # few, since a CPU builds kernels for each shape
_MIN_PROBABILITY = 0.002  # no less likely node is drafted, however cheap nodes are

_CALIBRATION_DECAY = 1 - 1 / 200  # so the calibrator remembers about 200 draft positions
_PRIOR_ACCEPTANCES = 4

_WINDOW = 32  # the gate's statistics cover this many rounds
_MAX_TRIAL_OVERHEAD = 0.01  # share of the total time that unsuccessful trials of drafting may waste
_MIN_PAUSE, _MAX_PAUSE = 32, 5000  # in rounds
_TYPICAL_TRIAL_LOSS = 4.0  # with the tokens that the drafter must first catch up on
# A trial ends when its gain falls this far below its peak, plus a multiple of the variance of a round's gain.
# Then bad luck seldom ends a trial that gains 10%, and one that loses steadily ends soon.
_PATIENCE, _PATIENCE_PER_VARIANCE = 0.75, 20.0
_PREFILL_AMORTIZATION = 0.02  # share of the drafter's outstanding prefill time that is charged to each round
_STALL_FACTOR = 2.0  # drafting that takes longer than this many medians was held up, or was building kernels
# Learning from a round takes a tenth as long as a small model's pass, so of quick rounds only some are learnt from.
_SECONDS_BETWEEN_UPDATES, _MAX_SKIPPED_ROUNDS, _FIRST_UPDATES = 0.025, 7, 16


class AcceptanceCalibrator:
    """Turns a drafter's confidence into acceptance probabilities, by the ratio of actual to predicted acceptances.

    There is one ratio for a node's likeliest child and one for its other children, where drafters err differently.
    """

    def __init__(self) -> None:
        # By whether the node is its parent's first child.
        self._predicted, self._accepted = {True: 0.0, False: 0.0}, {True: 0.0, False: 0.0}

    def ratio(self, is_first: bool = True) -> float:
        """A new drafter starts out believed."""
        return (self._accepted[is_first] + _PRIOR_ACCEPTANCES) / (self._predicted[is_first] + _PRIOR_ACCEPTANCES)

    def probabilities(self, nodes: Sequence[Node]) -> list[float]:
        """The probability that each draft is accepted, in the tree's order."""
        by_node, ratios = {0: 1.0}, {is_first: self.ratio(is_first) for is_first in (True, False)}
        for index, confidence, is_first in _drafts(nodes):
            own = 1.0 if confidence == 1 else min(confidence * ratios[is_first], 1.0)  # a grammar's token is certain
            by_node[index] = by_node[nodes[index].parent] * own
        return list(by_node.values())[1:]

    def record(self, nodes: Sequence[Node], tokens: Sequence[int]) -> None:
        """Follow the target's `tokens` down the unpruned tree, which also tests drafts that were never verified."""
        drafts, parent = list(_drafts(nodes)), 0
        for token in tokens:
            children = [draft for draft in drafts if nodes[draft[0]].parent == parent]
            if not children:
                break
            for is_first in (True, False):
                self._predicted[is_first] *= _CALIBRATION_DECAY
                self._accepted[is_first] *= _CALIBRATION_DECAY
            parent = -1
            for index, confidence, is_first in children:
                weight = not (confidence == 1 and nodes[index].token == token)  # a forced token tests no drafter
                self._predicted[is_first] += weight * confidence
                if nodes[index].token == token:
                    self._accepted[is_first] += weight
                    parent = index


def _drafts(nodes: Sequence[Node]) -> Iterator[tuple[int, float, bool]]:
    """Each draft's index, the drafter's probability for it given its parent, and whether it is the first child."""
    parents = set()
    for index, confidence in conditional_probabilities(nodes):
        yield index, confidence, nodes[index].parent not in parents
        parents.add(nodes[index].parent)


class _Round(NamedTuple):
    tokens: float  # expected
    cost: float
    nodes: int  # verified


class _Plan(NamedTuple):
    batch_size: int
    tree_config: TreeConfig
    prices: dict[int, float]  # of a pass by its width, in tokens; they are added as they are needed


class SpeculationGate:
    """Decides whether to draft at all, for one range of batch sizes.

    Drafting runs as a trial that lasts for as long as it gains time. After a trial that lost time, the drafter is
    paused for so many rounds that the loss is a negligible share of them, and then the next trial begins.
    """

    def __init__(self, batch_size: int, paused: bool) -> None:
        # Until rounds are seen, assume that drafting breaks even. Larger batches vary less and get smaller trees.
        spread, nodes = 0.4 / math.sqrt(batch_size), max(8 // batch_size, 1)
        self.recent = deque([_Round(1 + spread, 1.0, nodes), _Round(1 - spread, 1.0, nodes)], _WINDOW)
        self._batch_size, self._draft_costs = batch_size, deque([0.1], _WINDOW)
        self.paused_rounds = _TYPICAL_TRIAL_LOSS / _MAX_TRIAL_OVERHEAD if paused else 0.0  # until the next trial
        self.prefill_seconds = 0.0  # the drafter's, since its last round
        self._gain = self._peak_gain = self._prefill_cost = 0.0  # of the current trial
        self.updates = 0  # in the current trial or pause
        self.rounds, self.rounds_to_skip = 0, 0  # since the last update
        self.plan: _Plan | None = None  # it holds until the next update

    @property
    def paused(self) -> bool:
        return self.paused_rounds > 0

    @property
    def speedup(self) -> float:
        """Recent speedup over plain decoding, at least 1."""
        return max(sum(each.tokens for each in self.recent) / sum(each.cost for each in self.recent), 1.0)

    def record(self, tokens: float, nodes: int, draft_seconds: float, verify_cost: float, step_seconds: float) -> None:
        """Count a round with drafts, also for those that were skipped. `step_seconds` is a plain step's time."""
        self._draft_costs.append(draft_seconds / step_seconds)
        cost = verify_cost + min(self._draft_costs[-1], _STALL_FACTOR * median_low(self._draft_costs))
        self.recent.append(_Round(tokens, cost, nodes))
        # Prefill is charged gradually. Charged at once, it would end a trial just after its price had been paid.
        self._prefill_cost += self.prefill_seconds / step_seconds
        self.prefill_seconds = 0.0
        charged = self._prefill_cost * _PREFILL_AMORTIZATION * self.rounds
        self._prefill_cost -= charged
        self._gain += (tokens - cost) * self.rounds - charged
        self._peak_gain = max(self._peak_gain, self._gain)

        gains = [each.tokens - each.cost for each in self.recent]
        variance = fmean(gain**2 for gain in gains) - fmean(gains) ** 2
        patience = _PATIENCE + _PATIENCE_PER_VARIANCE * variance * self.rounds
        # The first trial sees a few dozen trees, or it could not tell a bad drafter from a hard sentence.
        if self._peak_gain - self._gain > patience and len(self.recent) * self._batch_size >= _WINDOW:
            loss = self._prefill_cost - self._gain
            self.paused_rounds = min(max(loss / _MAX_TRIAL_OVERHEAD, _MIN_PAUSE), _MAX_PAUSE)
            self._gain = self._peak_gain = self._prefill_cost = 0.0
            self.updates = 0


class AdaptivePolicy(Policy):
    """Drafts and verifies the nodes whose probability of acceptance is worth the latency that they add."""

    learns = True

    def __init__(self, max_tree: TreeConfig) -> None:
        super().__init__(max_tree)
        self._latency, self._calibrator = LatencyModel(), AcceptanceCalibrator()
        self._gates: dict[int, SpeculationGate] = {}  # by batch size, rounded up to a power of two

    def tree_config(self, batch_size: int) -> TreeConfig:
        gate = self._gate(batch_size)
        return NO_DRAFTS if gate.paused else self._plan(gate, batch_size).tree_config

    def _plan(self, gate: SpeculationGate, batch_size: int) -> _Plan:
        if gate.plan and gate.plan.batch_size == batch_size:
            return gate.plan
        recent_nodes = [each.nodes for each in gate.recent]
        # The drafter may propose twice what has lately been verified, so that a confident draft can go further.
        nodes = min(max(2 * max(recent_nodes), 2), self.max_tree.nodes)
        # A node must yield the tokens that its time would yield otherwise. Its cost is the slope near the usual size.
        usual = fmean(recent_nodes)
        narrower, wider = self._latency.costs(batch_size, [1 + usual / 2, 2 + usual])
        break_even = gate.speedup * (wider - narrower) / (1 + usual / 2)
        min_probability = max(break_even / self._calibrator.ratio(), _MIN_PROBABILITY)
        depth = min(self.max_tree.depth, nodes)
        tree_config = replace(self.max_tree, nodes=nodes, depth=depth, min_probability=min_probability)
        gate.plan = _Plan(batch_size, tree_config, {})
        return gate.plan

    def prune(self, tree: DraftTree) -> DraftTree:
        """Trees are padded to one width, so all sequences keep the same number of nodes, each its likeliest."""
        batch_size, tokens = len(tree.nodes), self._expected_tokens(tree)
        gate, proposed, root_and_guesses = self._gate(batch_size), len(tokens) - 1, 1 + tree.max_guesses
        sizes = [*(size for size in _TREE_SIZES if size < proposed), proposed]
        widths = [root_and_guesses + size for size in sizes]
        # Only a round that will be learnt from explores.
        is_exploring = gate.rounds >= gate.rounds_to_skip
        prices = {} if is_exploring else self._plan(gate, batch_size).prices
        if missing := [width for width in widths if width not in prices]:
            speedup, costs = gate.speedup, self._latency.costs(batch_size, missing, explore=is_exploring)
            prices |= {width: speedup * cost for width, cost in zip(missing, costs, strict=True)}
        best = max(sizes, key=lambda size: tokens[size] - prices[root_and_guesses + size])
        return tree if best == proposed else DraftTree([_truncate(nodes, best) for nodes in tree.nodes])

    def record_round(self, result: RoundResult) -> None:
        batch_size, seconds = len(result.tokens), result.seconds
        gate = self._gate(batch_size)
        gate.rounds += not result.is_first_run
        if result.proposed is None and gate.paused:
            gate.paused_rounds -= 1
            if not gate.paused:  # a trial begins
                gate.updates, gate.rounds, gate.rounds_to_skip = 0, 1, 0
        if gate.rounds > gate.rounds_to_skip and not result.is_first_run:
            self._update(gate, result)
            skippable = min(int(_SECONDS_BETWEEN_UPDATES / max(seconds.total, 1e-9)), _MAX_SKIPPED_ROUNDS)
            gate.rounds_to_skip = skippable if gate.updates >= _FIRST_UPDATES else 0
            gate.updates, gate.rounds, gate.plan = gate.updates + 1, 0, None

    def _update(self, gate: SpeculationGate, result: RoundResult) -> None:
        batch_size, seconds = len(result.tokens), result.seconds
        self._latency.record(batch_size, result.width, verify_seconds := seconds.target + seconds.verify)
        if result.proposed is None:
            return
        for nodes, tokens in zip(result.proposed.nodes, result.tokens, strict=True):
            self._calibrator.record(nodes, tokens)
        # The gate gets the expected tokens and not the actual ones, whose luck would end many a trial that pays.
        expected = self._expected_tokens(result.proposed)
        verified = min(max(result.width - 1 - result.proposed.max_guesses, 0), len(expected) - 1)
        (verify_cost,) = self._latency.costs(batch_size, [result.width])
        draft_seconds, step_seconds = seconds.draft + seconds.observe, verify_seconds / verify_cost
        gate.record(expected[verified], verified, draft_seconds, verify_cost, step_seconds)

    def record_prefill(self, batch_size: int, seconds: float) -> None:
        self._gate(batch_size).prefill_seconds += seconds

    def _gate(self, batch_size: int) -> SpeculationGate:
        """There is one for 1 sequence, one for 2, one for 3 and 4, one for 5 to 8, and so on."""
        bucket = 1 << (batch_size - 1).bit_length()
        if bucket not in self._gates:
            # Drafting that does not pay in a smaller batch is unlikely to pay in this one, so its first trial can wait.
            smaller = [known for known in self._gates if known < bucket]
            self._gates[bucket] = SpeculationGate(bucket, paused=bool(smaller) and self._gates[max(smaller)].paused)
        return self._gates[bucket]

    def _expected_tokens(self, tree: DraftTree) -> list[float]:
        """The mean tokens per sequence that a round yields if each sequence keeps its first 0, 1, 2, ... drafts."""
        by_rank = zip_longest(*map(self._calibrator.probabilities, tree.nodes), fillvalue=0.0)
        return list(accumulate((sum(probabilities) / len(tree.nodes) for probabilities in by_rank), initial=1.0))


def _truncate(nodes: Sequence[Node], size: int) -> list[Node]:
    """Keep the root, `size` drafts and all lookahead guesses, which come last and hang from no draft."""
    kept = [node for node in nodes if node.is_draft][: 1 + size]
    guesses = [node for node in nodes if not node.is_draft]
    dropped = len(nodes) - len(kept) - len(guesses)
    return kept + [node._replace(parent=max(node.parent - dropped, 0)) for node in guesses]
