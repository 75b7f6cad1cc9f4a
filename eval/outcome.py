"""What is kept of each reply. Every figure of a report follows from these."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self


@dataclass
class Timed:
    """One decoder's run of a reply. A batch's seconds are shared out by the rounds that each reply was in."""

    tokens: int  # the first left out
    seconds: dict[str, float]  # by part of the round
    first_token_seconds: float

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


@dataclass
class ReplyRecord:
    prompt_tokens: int
    tokens: list[int]
    accepted: list[int]  # drafts accepted in each round
    refused: list[bool]  # whether each round ended at a wrong draft, rather than for want of one
    parts: list[str]  # the part of the reply in which each round began
    chains: list[tuple[int, int]] = field(default_factory=list)  # rounds and drafts, by chain length from 1
    timed: Timed | None = None
    plain: Timed | None = None
    differs: bool | None = None  # from plain decoding

    @property
    def starts(self) -> list[int]:
        """The index of each round's first token."""
        return list(accumulate((drafts + 1 for drafts in self.accepted), initial=1))[:-1]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        timings = {arm: Timed(**stored[arm]) for arm in ("timed", "plain") if stored[arm]}
        return cls(**{**stored, **timings})


@dataclass(frozen=True)
class Measured:
    """One row of a workload."""

    id: str
    replies: list[ReplyRecord]
    skipped_turns: int = 0
    trained_on: bool | None = None
