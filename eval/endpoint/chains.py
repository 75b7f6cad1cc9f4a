"""Which chain lengths to time in an engine. Each costs a start, which takes minutes, so few are tried."""

from collections.abc import Mapping, Sequence
from typing import Any

MOST_TRIALS = 3

Trials = Mapping[int, Sequence[Mapping[str, Any]]]  # each chain length's `by_concurrency`


def best_chain(trials: Trials, level: int = 0) -> int:
    """The fastest at the concurrency with the index `level`."""
    return max(trials, key=lambda chain: trials[chain][level]["request_speedup"] or 0)


def next_chain(trials: Trials, longest: int) -> int | None:
    """Go longer for as long as the longest chain pays and wins at every load, and otherwise try a shorter one.

    Under load a pass has no spare arithmetic for drafts, so a chain that loses anywhere is halved.
    """
    low, high = min(trials), max(trials)
    if len(trials) >= MOST_TRIALS or not trials[low][0]["head"]["drafted_tokens"]:
        return None
    gains = {chain: [level["request_speedup"] or 0 for level in levels] for chain, levels in trials.items()}
    winners = {best_chain(trials, level) for level in range(len(gains[high]))}
    if winners == {high} and max(gains[high]) > 1 and high < longest:
        return min(high + 2, longest)
    if low in winners and low > 1:
        return low // 2 if min(gains[low]) < 1 else 2 * low // 3
    return None
