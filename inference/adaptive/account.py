"""Whether to draft at all: for as long as it pays, and now and then to see if it does again."""

import math
from collections import deque
from statistics import fmean

PROBING_SHARE = 0.01  # of the time, which trials that fail may cost
# In plain rounds, for one sequence. A batch averages its luck out, so it needs less of both.
_STAKE, _MOST_SAVED = 2.0, 6.0
_SHORTEST_REST = 32
_INSTALMENT = 0.02  # of what reading prompts cost the drafter is due each round
_RECENT = 32
_FIRST_WIDTH = 8


class Account:
    """The time that drafting has saved at about one batch size, counted in plain rounds.

    A trial starts with a small stake and lasts until that is lost. The drafter then rests for so long that
    the loss is a negligible share of the time.
    """

    def __init__(self, sequences: int, resting: bool) -> None:
        self._scale = 1 / math.sqrt(sequences)
        self._recent = deque([(1.0, 1.0, max(_FIRST_WIDTH // sequences, 1))], _RECENT)  # tokens, cost, nodes
        self._rest = self._scale * _STAKE / PROBING_SHARE if resting else 0.0  # rounds until the next trial
        self._balance, self._gained, self._owed = self._scale * _STAKE, 0.0, 0.0

    @property
    def resting(self) -> bool:
        return self._rest > 0

    @property
    def speedup(self) -> float:
        """Tokens per plain round's time, of late. It is what a plain round's time is worth."""
        tokens, costs, _ = zip(*self._recent, strict=True)
        return max(fmean(tokens) / fmean(costs), 1.0)

    @property
    def recent_nodes(self) -> list[int]:
        return [nodes for _, _, nodes in self._recent]

    def rested(self) -> None:
        self._rest -= 1

    def charge(self, cost: float) -> None:
        """It is spread over the coming rounds: giving up right after paying would be the worst of both."""
        self._owed += cost

    def drafted(self, tokens: float, cost: float, nodes: int) -> None:
        self._recent.append((tokens, cost, nodes))
        due = self._owed * _INSTALMENT
        self._owed -= due
        self._gained += tokens - cost - due
        self._balance = min(self._balance + tokens - cost - due, self._scale * _MOST_SAVED)
        if self._balance < 0:
            self._rest = max((self._owed - self._gained) / PROBING_SHARE, _SHORTEST_REST)
            self._balance, self._gained, self._owed = self._scale * _STAKE, 0.0, 0.0
