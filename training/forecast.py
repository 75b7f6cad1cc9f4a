"""Predicts what twice the data would add to a head's acceptance length, from the run's own held-out curve.

Acceptance length grows by about the same amount with each doubling of the data, so the curve is fitted as a line over
the logarithm of what the head has seen.
"""

import math
from collections.abc import Mapping
from statistics import linear_regression

_SMALLEST_GROWTH = 1.25  # two heads that are closer in their data differ mostly by noise


def gain_within_training(curve: Mapping[int, float], steps: int, decay_share: float) -> float | None:
    """`curve` has the acceptance length by step. Lowering the learning rate adds a gain that more data would not."""
    steady = {step: value for step, value in curve.items() if 0 < step <= math.ceil(steps * (1.05 - decay_share))}
    return _slope(steady)


def gain_between_heads(by_reply_tokens: Mapping[int, float]) -> float | None:
    """From the finished heads of a run that has grown."""
    return _slope(by_reply_tokens) if max(by_reply_tokens) >= _SMALLEST_GROWTH * min(by_reply_tokens) else None


def _slope(points: Mapping[int, float]) -> float | None:
    if len(points) < 2:
        return None
    return round(max(linear_regression(list(map(math.log2, points)), list(points.values())).slope, 0.0), 4)
