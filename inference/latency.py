"""How long rounds take: timing their phases, and the model of a target pass's latency that is fitted to the timings."""

import math
import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import add, mul, sub

import numpy as np
import torch

from drafthead.model.device import synchronize
from drafthead.model.graphs import Graphs

_POWERS_OF_TWO = tuple(2**power for power in range(15))
# Standard deviations, in log2 seconds.
_SERVING_NOISE = 0.15  # of one timing in a running server
_DRIFT_PER_BATCH_DOUBLING = 0.5  # of the intercept, since a sequence costs more than its tokens do
_OUTLIER = 2.0  # a timing further than this many standard deviations from the prediction gets less weight
_FORGETTING = (
    1 / 4000
)  # share of the prior's uncertainty that returns with each timing, so that slopes can still change
# Whatever noisy timings suggest, a wider pass is never cheaper, and doubling a pass little more than doubles its time.
_MIN_SLOPE, _MAX_SLOPE = 0.01, 1.1


@dataclass(frozen=True)
class RoundSeconds:
    """The time spent in each phase of one round, or of many rounds added up."""

    draft: float = 0.0  # the drafter proposes its tree
    target: float = 0.0  # the target's forward pass, with its logits
    verify: float = 0.0  # choosing tokens and committing the accepted path
    observe: float = 0.0  # the drafter notes what was committed, or catches up after a pause

    @property
    def total(self) -> float:
        return self.draft + self.target + self.verify + self.observe

    def __add__(self, other: "RoundSeconds") -> "RoundSeconds":
        return RoundSeconds(*map(add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "RoundSeconds") -> "RoundSeconds":
        return RoundSeconds(*map(sub, vars(self).values(), vars(other).values()))


class Stopwatch:
    """It stands still while a CUDA graph is captured."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._last = device, _now()

    def lap(self, wait: bool = True) -> float:
        """Wait for the device to finish its queued work, and return the seconds since the last lap."""
        if wait:
            synchronize(self._device)
        started, self._last = self._last, _now()
        return self._last - started


def _now() -> float:
    return time.perf_counter() - Graphs.capture_seconds


class LatencyModel:
    """The latency of a target pass by the number of tokens in it. The adaptive policy and the tuner both fit one.

    log2(seconds) is a piecewise linear function of log2(tokens). A Kalman filter tracks its intercept and the slope of
    each piece. The intercept may drift from round to round, so it absorbs whatever slows all passes alike, such as a
    busy machine or longer contexts, and the slopes come only from comparing rounds that ran close together.
    """

    def __init__(self, knots: Sequence[float] = _POWERS_OF_TWO, noise: float = _SERVING_NOISE) -> None:
        """`knots` are the ascending token counts between the pieces. `noise` is a timing's error in log2 seconds."""
        self._knots, self._noise = [math.log2(tokens) for tokens in knots], noise
        self._lengths = [end - start for start, end in pairwise(self._knots)]
        # The prior: doubling a small pass is nearly free, and doubling a large one takes nearly twice as long.
        # Neighbouring pieces have similar slopes, but a short one may be steep: kernels work in tiles of a few tokens.
        starts, pieces = np.array(self._knots[:-1]), np.arange(len(self._lengths))
        deviations, correlations = 0.25 / np.array(self._lengths), 0.8 ** np.abs(pieces[:, None] - pieces)
        self._mean = np.concatenate([[0.0], np.minimum(0.1 * (starts + 1), 0.9)])  # the intercept, then the slopes
        self._prior_covariance = np.pad(np.outer(deviations, deviations) * correlations, (1, 0))
        self._covariance = self._prior_covariance.copy()
        self._covariance[0, 0] = 100.0**2  # nothing is known of the intercept
        self._last_batch_size, self._seen_sizes = 1, set[int]()
        self._random = np.random.default_rng(0)

    def record(self, batch_size: int, width: int, seconds: float) -> None:
        """Update the model with one timed pass of `width` tokens per sequence."""
        covariance, batch_doublings = self._covariance, math.log2(batch_size / self._last_batch_size)
        covariance[0, 0] += (self._noise / 3) ** 2 + (_DRIFT_PER_BATCH_DOUBLING * batch_doublings) ** 2
        covariance += _FORGETTING * (self._prior_covariance - covariance)
        self._last_batch_size, tokens = batch_size, batch_size * width
        noise = self._noise if tokens in self._seen_sizes else 2 * self._noise  # a first pass also builds its kernels
        self._seen_sizes.add(tokens)

        basis = np.array([1.0, *self._spans(tokens)])
        error = math.log2(max(seconds, 1e-9)) - basis @ self._mean
        cross_covariance = covariance @ basis
        variance = basis @ cross_covariance + noise**2
        variance *= max(abs(error) / (_OUTLIER * math.sqrt(variance)), 1.0)
        self._mean += cross_covariance * (error / variance)
        covariance -= np.outer(cross_covariance, cross_covariance) / variance

    def costs(self, batch_size: int, widths: Sequence[float], explore: bool = False) -> list[float]:
        """The latency of a pass with each of `widths` tokens per sequence, relative to a plain decoding step.

        With `explore` the slopes are drawn from the posterior (Thompson sampling). Acting on such costs now and then
        tries a size again that one slow timing made look expensive.
        """
        estimate = self._mean[1:]
        if explore:
            draw = self._random.standard_normal(len(estimate))
            estimate = estimate + np.linalg.cholesky(self._covariance[1:, 1:]) @ draw
        # Lists are faster than NumPy here, because the target's pass has just emptied the processor's caches.
        slopes = [min(max(slope, _MIN_SLOPE), _MAX_SLOPE) for slope in estimate.tolist()]
        plain, *wider = (sum(map(mul, slopes, self._spans(batch_size * width))) for width in (1, *widths))
        return [2 ** (log_seconds - plain) for log_seconds in wider]

    def knot_costs(self) -> list[float]:
        """The latency at each knot relative to the first, for a model whose knots have all been timed.

        No knot comes out cheaper than the one before it. Clamping the slopes instead would add up the timings' noise.
        """
        log_costs = np.maximum.accumulate(np.cumsum([0.0, *(self._mean[1:] * self._lengths)]))
        return [2**log_cost for log_cost in log_costs.tolist()]

    def _spans(self, tokens: float) -> list[float]:
        """How much of each piece lies below log2(tokens). The last piece has no upper end."""
        position, pieces = math.log2(tokens), len(self._lengths)
        piece = min(bisect_right(self._knots, position), pieces) - 1
        return [*self._lengths[:piece], position - self._knots[piece], *[0.0] * (pieces - piece - 1)]
