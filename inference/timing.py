"""Where a round's time goes."""

import time
from dataclasses import dataclass
from operator import add, sub

import torch

from drafthead.model.device import synchronize


@dataclass(frozen=True)
class RoundSeconds:
    """Of one round, or of many added up."""

    draft: float = 0.0  # the drafter proposes
    target: float = 0.0  # the target's pass, with its logits
    verify: float = 0.0  # choosing tokens and committing the accepted path
    observe: float = 0.0  # the drafter reads what was committed

    @property
    def total(self) -> float:
        return self.draft + self.target + self.verify + self.observe

    def __add__(self, other: "RoundSeconds") -> "RoundSeconds":
        return RoundSeconds(*map(add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "RoundSeconds") -> "RoundSeconds":
        return RoundSeconds(*map(sub, vars(self).values(), vars(other).values()))


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device, self._last = device, time.perf_counter()

    def lap(self) -> float:
        """Seconds since the last lap, once the device has finished what it was given."""
        synchronize(self._device)
        started, self._last = self._last, time.perf_counter()
        return self._last - started
