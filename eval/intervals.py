"""Bootstrap intervals. Prompts are drawn whole, because the rounds of one reply are far from independent."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Interval = list[float] | None

CONFIDENCE = 0.95
_DRAWS = 2000
_CELLS_AT_ONCE = 2_000_000


def by_prompt(rows: Iterable[tuple[str, Sequence[float]]]) -> dict[str, Array]:
    """Add up the rows of each prompt id, in an order that does not depend on the data's."""
    sums: dict[str, Array] = {}
    for prompt, counts in rows:
        sums[prompt] = sums.get(prompt, 0.0) + np.array(counts, dtype=float)
    return dict(sorted(sums.items()))


def bootstrap(rows: Iterable[Array], figure: Callable[..., Array]) -> Interval:
    """The percentile interval of `figure`, which takes the sum of each column. None for fewer than two rows."""
    counts = np.array(list(rows))
    if len(counts) < 2:
        return None
    random, step = np.random.default_rng(0), max(_CELLS_AT_ONCE // counts.size, 1)
    sums = np.concatenate(
        [
            counts[random.integers(len(counts), size=(min(step, _DRAWS - done), len(counts)))].sum(1)
            for done in range(0, _DRAWS, step)
        ]
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        values = figure(*sums.T)
    values = values[np.isfinite(values)]  # a draw may hold only replies with no round
    tail = (1 - CONFIDENCE) / 2
    return [float(end) for end in np.quantile(values, [tail, 1 - tail])] if len(values) else None


def ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def percentile(values: Sequence[float], rank: float) -> float | None:
    return float(np.percentile(values, rank)) if values else None
