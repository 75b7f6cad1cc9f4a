"""Raw counts of an evaluation, and the one definition of each figure that follows from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass
class Tally:
    prompts: int = 0
    replies: int = 0
    skipped_turns: int = 0
    accepted: list[int] = field(default_factory=list)  # drafts accepted in each round
    refusals: int = 0
    seconds: float = 0.0
    plain_tokens: int = 0
    plain_seconds: float = 0.0
    differing_replies: int = 0

    @classmethod
    def pooled(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            for name in (each.name for each in fields(cls)):
                setattr(total, name, getattr(total, name) + getattr(tally, name))
        return total

    def figures(self, depth: int, compared: bool) -> dict[str, Any]:
        """None stands for what was not measured. `depth` is the deepest that a draft could go."""
        rounds, drafts = len(self.accepted), sum(self.accepted)
        tokens = rounds + drafts  # each round also yields a token of the target's own; the prefill's is left out
        speed, plain_speed = _ratio(tokens, self.seconds), _ratio(self.plain_tokens, self.plain_seconds)
        return {
            "prompts": self.prompts,
            "replies": self.replies,
            "skipped_turns": self.skipped_turns,
            "tokens": tokens,
            "rounds": rounds,
            "acceptance_length": _ratio(tokens, rounds),
            "acceptance_rate": _ratio(drafts, drafts + self.refusals),
            "acceptance_by_position": _by_position(self.accepted, depth) if rounds else None,
            "tokens_per_second": speed,
            "plain_tokens_per_second": plain_speed,
            "speedup": speed / plain_speed if speed and plain_speed else None,
            "differing_replies": self.differing_replies if compared else None,
        }


def _by_position(accepted: Sequence[int], depth: int) -> list[float]:
    return [sum(count >= position for count in accepted) / len(accepted) for position in range(1, depth + 1)]


def _ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
