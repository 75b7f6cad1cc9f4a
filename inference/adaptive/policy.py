"""Each round's tree, from the drafter's confidence, its recent record and what a pass costs at this batch size."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest
from statistics import fmean

from drafthead.inference.adaptive.account import SpeculationGate
from drafthead.inference.adaptive.cost import LatencyModel
from drafthead.inference.adaptive.trust import AcceptanceCalibrator
from drafthead.inference.policy import NO_DRAFTS, Allowance, Policy, RoundResult, TreeConfig
from drafthead.model.tree import DraftTree, Node

MOST_NODES = 63
_SIZES = (0, 1, 2, 3, 4, 5, 7, 9, 11, 15, 19, 23, 31, 47, 63)  # few, since a CPU builds kernels for each shape
_LEAST_PRICE = 0.002  # of a node, in tokens


class AdaptivePolicy(Policy):
    """Tokens are counted per sequence and costs in plain rounds, so a round pays if its tokens exceed its cost."""

    def __init__(self, ceiling: TreeConfig) -> None:
        super().__init__(ceiling)
        self._cost, self._trust = LatencyModel(), AcceptanceCalibrator()
        self._accounts: dict[int, SpeculationGate] = {}
        self._unbilled_seconds: dict[SpeculationGate, float] = {}

    def allowance(self, sequences: int) -> Allowance:
        account = self._account(sequences)
        if account.resting:
            return Allowance(NO_DRAFTS)
        # The drafter may propose more than has lately been verified, so that a sure guess can go further.
        nodes = min(max(2 * max(account.recent_nodes), 2), self.ceiling.nodes)
        usual = fmean(account.recent_nodes)
        cheaper, dearer = self._cost.relative(sequences, [1 + usual / 2, 2 + usual])
        price = account.speedup * (dearer - cheaper) / (1 + usual / 2)
        budget = replace(self.ceiling, nodes=nodes, depth=min(self.ceiling.depth, nodes))
        return Allowance(budget, max(price / self._trust.ratio(), _LEAST_PRICE))

    def trim(self, tree: DraftTree) -> DraftTree:
        """Trees are padded to one width, so all sequences keep the same number of nodes, each its likeliest."""
        trees = tree.nodes
        tokens = self._expected_tokens(trees)
        most = len(tokens) - 1
        sizes, worth = [*(size for size in _SIZES if size < most), most], self._account(len(trees)).speedup
        besides = 1 + tree.most_guesses
        costs = self._cost.plausible(len(trees), [besides + size for size in sizes])
        size, _ = max(zip(sizes, costs, strict=True), key=lambda option: tokens[option[0]] - worth * option[1])
        return tree if size == most else DraftTree([_first(nodes, size) for nodes in trees])

    def learn(self, outcome: RoundResult) -> None:
        sequences, seconds = len(outcome.chosen), outcome.seconds
        account, passing = self._account(sequences), seconds.target + seconds.verify
        self._cost.record(sequences, outcome.width, passing)
        if outcome.proposed is None:
            account.rested()
            return
        trees = outcome.proposed.nodes
        for nodes, chosen in zip(trees, outcome.chosen, strict=True):
            self._trust.learn(nodes, chosen)
        # Tokens that were to be expected, not those that came: luck would end many a trial that pays.
        tokens = self._expected_tokens(trees)
        size = min(max(outcome.width - 1 - outcome.proposed.most_guesses, 0), len(tokens) - 1)
        (verifying,) = self._cost.relative(sequences, [outcome.width])
        plain_seconds = passing / verifying
        account.charge(self._unbilled_seconds.pop(account, 0.0) / plain_seconds)
        account.drafted(tokens[size], size, (seconds.draft + seconds.observe) / plain_seconds, verifying)

    def charge(self, sequences: int, seconds: float) -> None:
        account = self._account(sequences)
        self._unbilled_seconds[account] = self._unbilled_seconds.get(account, 0.0) + seconds

    def _account(self, sequences: int) -> SpeculationGate:
        """One for 1 sequence, one for 2, one for 3 and 4, and so on."""
        load = (sequences - 1).bit_length()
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
