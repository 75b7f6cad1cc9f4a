"""Whether to draft at all: for as long as it pays, and now and then to see if it does again."""

import math
from collections import deque
from statistics import fmean, median_low
from typing import NamedTuple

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

    def __init__(self, sequences: int, resting: bool) -> None:
        spread, nodes = _FIRST_SPREAD / math.sqrt(sequences), max(_FIRST_NODES // sequences, 1)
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
