"""Adaptive speculation: each round's tree follows from the drafter's confidence and the cost of a target pass."""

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
_SIZES = (0, 1, 2, 3, 4, 5, 7, 9, 11, 15, 19, 23, 31, 47, 63)  # few, since a CPU builds kernels for each shape
_LEAST_PRICE = 0.002  # of a node, in tokens


class AdaptivePolicy(Policy):
    """Tokens are counted per sequence and costs in plain rounds, so a round pays if its tokens exceed its cost."""

    def __init__(self, max_tree: TreeConfig) -> None:
        super().__init__(max_tree)
        self._cost, self._trust = LatencyModel(), AcceptanceCalibrator()
        self._accounts: dict[int, SpeculationGate] = {}
        self._unbilled_seconds: dict[SpeculationGate, float] = {}

    def tree_config(self, batch_size: int) -> TreeConfig:
        account = self._account(batch_size)
        if account.resting:
            return NO_DRAFTS
        # The drafter may propose more than has lately been verified, so that a sure guess can go further.
        nodes = min(max(2 * max(account.recent_nodes), 2), self.max_tree.nodes)
        usual = fmean(account.recent_nodes)
        cheaper, dearer = self._cost.relative(batch_size, [1 + usual / 2, 2 + usual])
        price = account.speedup * (dearer - cheaper) / (1 + usual / 2)
        least = max(price / self._trust.ratio(), _LEAST_PRICE)
        return replace(self.max_tree, nodes=nodes, depth=min(self.max_tree.depth, nodes), min_probability=least)

    def prune(self, tree: DraftTree) -> DraftTree:
        """Trees are padded to one width, so all sequences keep the same number of nodes, each its likeliest."""
        trees = tree.nodes
        tokens = self._expected_tokens(trees)
        most = len(tokens) - 1
        sizes, worth = [*(size for size in _SIZES if size < most), most], self._account(len(trees)).speedup
        besides = 1 + tree.max_guesses
        costs = self._cost.plausible(len(trees), [besides + size for size in sizes])
        size, _ = max(zip(sizes, costs, strict=True), key=lambda option: tokens[option[0]] - worth * option[1])
        return tree if size == most else DraftTree([_first(nodes, size) for nodes in trees])

    def record_round(self, result: RoundResult) -> None:
        batch_size, seconds = len(result.tokens), result.seconds
        account, passing = self._account(batch_size), seconds.target + seconds.verify
        self._cost.record(batch_size, result.width, passing)
        if result.proposed is None:
            account.rested()
            return
        trees = result.proposed.nodes
        for nodes, chosen in zip(trees, result.tokens, strict=True):
            self._trust.learn(nodes, chosen)
        # Tokens that were to be expected, not those that came: luck would end many a trial that pays.
        tokens = self._expected_tokens(trees)
        size = min(max(result.width - 1 - result.proposed.max_guesses, 0), len(tokens) - 1)
        (verifying,) = self._cost.relative(batch_size, [result.width])
        plain_seconds = passing / verifying
        account.charge(self._unbilled_seconds.pop(account, 0.0) / plain_seconds)
        account.drafted(tokens[size], size, (seconds.draft + seconds.observe) / plain_seconds, verifying)

    def record_prefill(self, batch_size: int, seconds: float) -> None:
        account = self._account(batch_size)
        self._unbilled_seconds[account] = self._unbilled_seconds.get(account, 0.0) + seconds

    def _account(self, batch_size: int) -> "SpeculationGate":
        """One for 1 sequence, one for 2, one for 3 and 4, and so on."""
        load = (batch_size - 1).bit_length()
        if load not in self._accounts:
            lighter = [known for known in self._accounts if known < load]
            # What pays little under a lighter load is in no hurry to be tried under this one.
            self._accounts[load] = SpeculationGate(
                2**load, resting=bool(lighter) and self._accounts[max(lighter)].pays_little
            )
        return self._accounts[load]

    def _expected_tokens(self, trees: Sequence[Sequence[Node]]) -> list[float]:
        """Per sequence, if each tree keeps its first 0, 1, 2, ... candidates."""
        by_rank = zip_longest(*map(self._trust.chances, trees), fillvalue=0.0)
        return list(accumulate((sum(chances) / len(trees) for chances in by_rank), initial=1.0))


def _first(nodes: Sequence[Node], size: int) -> list[Node]:
    """The root, `size` candidates and all guesses, which come last and hang from the root or from each other."""
    kept = [node for node in nodes if node.candidate][: 1 + size]
    guesses = [node for node in nodes if not node.candidate]
    dropped = len(nodes) - len(kept) - len(guesses)
    return kept + [node._replace(parent=max(node.parent - dropped, 0)) for node in guesses]


PROBING_SHARE = 0.01  # of the time, which trials that fail may cost
# A trial ends when it is this far below its best, in plain rounds, plus this many times the variance of a round's
# gain. Then bad luck seldom ends one that gains a tenth, and one that loses steadily ends soon.
_PATIENCE, _PATIENCE_PER_VARIANCE = 0.75, 20.0
_SHORTEST_REST, _LONGEST_REST = 32, 5000
_USUAL_LOSS = 4.0  # of a trial that fails, with the text that the drafter must first catch up on
_CLEAR_SPEEDUP = 1.05
_INSTALMENT = 0.02  # of what reading prompts cost the drafter is due each round
_STALL = 2.0  # a drafter that takes longer than this many times its median was held up, or was building kernels
_RECENT = 32
# What is assumed of one sequence until rounds have been seen.
_FIRST_NODES, _FIRST_SPREAD, _FIRST_DRAFTING = 8, 0.4, 0.1


class _Round(NamedTuple):
    tokens: float
    cost: float
    nodes: int


class SpeculationGate:
    """What drafting has gained and lost at about one batch size, counted in plain rounds.

    After a trial that lost, the drafter rests for so long that the loss is a negligible share of the time.
    """

    def __init__(self, batch_size: int, resting: bool) -> None:
        spread, nodes = _FIRST_SPREAD / math.sqrt(batch_size), max(_FIRST_NODES // batch_size, 1)
        self._recent = deque([_Round(1 + spread, 1.0, nodes), _Round(1 - spread, 1.0, nodes)], _RECENT)
        self._drafting = deque([_FIRST_DRAFTING], _RECENT)
        self._rest = _USUAL_LOSS / PROBING_SHARE if resting else 0.0  # rounds until the next trial
        self._gained = self._best = self._owed = 0.0

    @property
    def resting(self) -> bool:
        return self._rest > 0

    @property
    def pays_little(self) -> bool:
        return self.resting or (len(self._recent) == _RECENT and self.speedup < _CLEAR_SPEEDUP)

    @property
    def speedup(self) -> float:
        """Tokens in a plain round's time, of late: what that time is worth."""
        return max(sum(each.tokens for each in self._recent) / sum(each.cost for each in self._recent), 1.0)

    @property
    def recent_nodes(self) -> list[int]:
        return [each.nodes for each in self._recent]

    def rested(self) -> None:
        self._rest -= 1

    def charge(self, cost: float) -> None:
        """It is spread over the coming rounds: giving up right after paying would be the worst of both."""
        self._owed += cost

    def drafted(self, tokens: float, nodes: int, drafting: float, verifying: float) -> None:
        self._drafting.append(drafting)
        cost, due = verifying + min(drafting, _STALL * median_low(self._drafting)), self._owed * _INSTALMENT
        self._recent.append(_Round(tokens, cost, nodes))
        self._owed -= due
        self._gained += tokens - cost - due
        self._best = max(self._best, self._gained)
        gains = [each.tokens - each.cost for each in self._recent]
        variance = fmean(gain**2 for gain in gains) - fmean(gains) ** 2
        if self._best - self._gained > _PATIENCE + _PATIENCE_PER_VARIANCE * variance:
            self._rest = min(max((self._owed - self._gained) / PROBING_SHARE, _SHORTEST_REST), _LONGEST_REST)
            self._gained = self._best = self._owed = 0.0


_MEMORY = 200  # steps down a tree
_BENEFIT_OF_THE_DOUBT = 1.0  # as if this many drafts had been promised, and accepted


class AcceptanceCalibrator:
    """Drafts that came true over drafts that were promised, apart for a node's first choice and for its others.

    Every step along the target's own text tests the drafter, also where the draft was never verified.
    """

    def __init__(self) -> None:
        self._promised, self._kept = {True: 0.0, False: 0.0}, {True: 0.0, False: 0.0}

    def ratio(self, first_choice: bool = True) -> float:
        return (self._kept[first_choice] + _BENEFIT_OF_THE_DOUBT) / (
            self._promised[first_choice] + _BENEFIT_OF_THE_DOUBT
        )

    def chances(self, nodes: Sequence[Node]) -> list[float]:
        """Of each candidate's being accepted, in the tree's order."""
        chances, ratios = {0: 1.0}, {first: self.ratio(first) for first in (True, False)}
        for index, step, first in _steps(nodes):
            chances[index] = chances[nodes[index].parent] * min(step * ratios[first], 1.0)
        return list(chances.values())[1:]

    def learn(self, nodes: Sequence[Node], chosen: Sequence[int]) -> None:
        steps, at = list(_steps(nodes)), 0
        for token in chosen:
            children = [(index, step, first) for index, step, first in steps if nodes[index].parent == at]
            for first in (True, False) if children else ():
                self._promised[first] *= 1 - 1 / _MEMORY
                self._kept[first] *= 1 - 1 / _MEMORY
            at = -1
            for index, step, first in children:
                self._promised[first] += step
                if nodes[index].token == token:
                    self._kept[first] += 1
                    at = index


def _steps(nodes: Sequence[Node]) -> Iterator[tuple[int, float, bool]]:
    """As `conditional_probabilities`, and whether each is its parent's first."""
    parents = set()
    for index, step in conditional_probabilities(nodes):
        yield index, step, nodes[index].parent not in parents
        parents.add(nodes[index].parent)
