"""`--fail-under`: the least that every workload must reach."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from drafthead.runtime.errors import RunError, require

_FIGURES = ("acceptance_length", "acceptance_rate", "speedup")


def floors(words: Sequence[str]) -> dict[str, float]:
    """From words such as `2.0`, which is an acceptance length, and `speedup=1.2`."""
    least: dict[str, float] = {}
    for word in words:
        name, _, number = word.rpartition("=")
        name = name.strip().lower().replace("-", "_") or _FIGURES[0]
        try:
            value = float(number)
        except ValueError:
            value = math.nan
        require(
            name in _FIGURES and 0 <= value < math.inf,
            f"fail-under cannot read {word!r}. Give an acceptance length such as 2.0, or FIGURE=NUMBER for one of "
            f"{', '.join(_FIGURES)}.",
        )
        least[name] = max(value, least.get(name, 0))
    return least


def check_floors(workloads: Mapping[str, Mapping[str, Any]], words: Sequence[str]) -> None:
    """A figure that could not be measured fails too: a check that cannot fail protects nothing."""
    misses = [
        f"{name} of {workload!r} is {'not measured' if row[name] is None else f'{row[name]:.4f}'}, under {least:g}"
        for name, least in floors(words).items()
        for workload, row in workloads.items()
        if row[name] is None or row[name] < least
    ]
    if misses:
        raise RunError(f"The fail-under check failed: {'; '.join(misses)}.")
