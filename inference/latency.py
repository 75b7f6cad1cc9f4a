"""How long rounds take: measuring their phases, and modelling the cost of a target pass."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add, mul, sub

import numpy as np
import torch
from numpy.typing import NDArray

from drafthead.model.device import synchronize

_DOUBLINGS = np.arange(14)
# Doubling a small pass is nearly free and doubling a large one takes twice as long; devices differ in between.
_PRIOR_SLOPES = np.minimum(0.1 * (_DOUBLINGS + 1), 0.9)
_PRIOR_DOUBT = np.pad(0.25**2 * 0.8 ** np.abs(_DOUBLINGS[:, None] - _DOUBLINGS), (1, 0))  # neighbours are alike
_FORGETTING = 1 / 4000  # of that doubt comes back with each round, so that no belief goes untested for ever
# Standard deviations, in doublings of time.
_NOISE, _NOISE_OF_A_NEW_SHAPE, _DRIFT, _PER_DOUBLING_OF_THE_BATCH = 0.15, 0.3, 0.05, 0.5
_OUTLIER = 2.0  # a surprise counts for no more than this many standard deviations
_SLOPES = (0.01, 1.1)  # no token is quite free, and none costs much more than those before it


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


class LatencyModel:
    """log2(seconds) = level + a slope for each doubling of the tokens, tracked by a Kalman filter.

    The level may drift from round to round. It takes up whatever slows all passes alike, such as a busy machine
    or longer contexts, so the slopes come only from comparing rounds that ran close together.
    """

    def __init__(self) -> None:
        self._mean = np.concatenate([[0.0], _PRIOR_SLOPES])
        self._covariance = _PRIOR_DOUBT.copy()
        self._covariance[0, 0] = 100.0**2
        self._sequences = 1
        self._shapes: set[int] = set()
        self._random = np.random.default_rng(0)

    def record(self, sequences: int, width: int, seconds: float) -> None:
        tokens, covariance = sequences * width, self._covariance
        covariance[0, 0] += _DRIFT**2 + (_PER_DOUBLING_OF_THE_BATCH * math.log2(sequences / self._sequences)) ** 2
        covariance += _FORGETTING * (_PRIOR_DOUBT - covariance)
        noise = _NOISE if tokens in self._shapes else _NOISE_OF_A_NEW_SHAPE  # its kernels were built in that pass
        self._sequences = sequences
        self._shapes.add(tokens)

        reading = np.array([1.0, *_doublings(tokens)])
        shared = covariance @ reading
        variance = reading @ shared + noise**2
        surprise = math.log2(max(seconds, 1e-9)) - reading @ self._mean
        variance *= max(abs(surprise) / (_OUTLIER * math.sqrt(variance)), 1.0)
        self._mean += shared * (surprise / variance)
        covariance -= np.outer(shared, shared) / variance

    def relative(self, sequences: int, widths: Sequence[float]) -> list[float]:
        """The cost of a pass with each of `widths` tokens per sequence, in plain rounds of that batch."""
        return _relative(self._mean[1:], sequences, widths)

    def plausible(self, sequences: int, widths: Sequence[float]) -> list[float]:
        """The same, drawn from all that the measurements allow: acting on it tries out what is still in doubt."""
        doubt = np.linalg.cholesky(self._covariance[1:, 1:]) @ self._random.standard_normal(len(_DOUBLINGS))
        return _relative(self._mean[1:] + doubt, sequences, widths)


def _doublings(tokens: float) -> list[float]:
    """How much of each doubling it takes to get from one token to `tokens`."""
    whole, part = divmod(math.log2(tokens), 1)
    return [*[1.0] * int(whole), part, *[0.0] * len(_DOUBLINGS)][: len(_DOUBLINGS)]


def _relative(slopes: NDArray[np.float64], sequences: int, widths: Sequence[float]) -> list[float]:
    """In lists: a pass has just emptied the processor's caches, and then each call of NumPy's costs more than this."""
    bounded = [min(max(slope, _SLOPES[0]), _SLOPES[1]) for slope in slopes.tolist()]
    plain, *levels = (sum(map(mul, bounded, _doublings(sequences * width))) for width in (1, *widths))
    return [2 ** (level - plain) for level in levels]
