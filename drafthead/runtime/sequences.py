"""Comparing texts and lists of tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import TypeVar

S = TypeVar("S", bound=Sequence[object])


def common_prefix_length(first: S, second: S) -> int:
    """Found by bisection, since comparing slices is far faster than a Python loop. Both must be of one type."""
    if first == second:
        return len(first)
    return bisect_left(
        range(min(len(first), len(second))), True, key=lambda index: first[: index + 1] != second[: index + 1]
    )
