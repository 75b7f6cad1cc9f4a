"""What an evaluation keeps of each reply. Every metric of a report is computed from these records."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

REASONING, ANSWER, TOOL_CALL = PARTS = ("reasoning", "answer", "tool_call")

# The markers with which models open and close the parts of a reply. A closing marker belongs to the part it closes.
_MARKERS = re.compile(
    r"""(?P<reasoning> <think> | <thinking> | \[THINK\] | <\|channel\|>analysis )
      | (?P<tool_call> <tool_calls?> | <\|tool_call\|> | \[TOOL_CALLS\] | <\|python_tag\|> | <function=
                     | <.tool.calls.begin.> | <\|channel\|>commentary )
      | (?P<answer> <\|channel\|>final )
      | (?P<closing> </think> | </thinking> | \[/THINK\] | </tool_calls?> | <.tool.calls.end.> )""",
    re.VERBOSE,
)
_BARE_CALL = re.compile(r'\s*\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)"')  # as Llama 3 writes one


@dataclass
class ReplyTiming:
    """How long one engine took over a reply. A batch shares its rounds' time by rounds, and its prefill by tokens."""

    tokens: int  # not counting the first, which comes from the prefill
    seconds: dict[str, float]  # by phase of the round
    first_token_seconds: float
    prefill_seconds: float  # the drafter's too
    rounds: int

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def seconds_for(self, tokens: int) -> float:
        """The time for that many tokens at this speed. Engines' replies can differ in length, as in 16 bits."""
        return self.total * (tokens / self.tokens) if self.tokens else 0.0


@dataclass
class ReplyRecord:
    """Journals store these fields under their names."""

    prompt_tokens: int
    tokens: list[int]
    accepted: list[int]  # drafts accepted in each round
    refused: list[bool]  # whether each round ended with a rejected draft, and not at a leaf
    parts: list[str]  # the part of the reply in which each round began
    chains: list[tuple[int, int]] = field(default_factory=list)  # rounds and drafted tokens, by chain length from 1
    timed: ReplyTiming | None = None  # with the drafter
    plain: ReplyTiming | None = None  # without it
    differs: bool | None = None  # whether plain decoding gave other tokens

    @property
    def round_starts(self) -> list[int]:
        """The index in `tokens` of each round's first token."""
        return list(accumulate((drafts + 1 for drafts in self.accepted), initial=1))[:-1]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        def timing(fields: Mapping[str, Any]) -> ReplyTiming:
            """Fields are only ever added to a journal's format, so a stored timing may lack these two."""
            implied = {"prefill_seconds": fields["first_token_seconds"], "rounds": len(stored["accepted"])}
            return ReplyTiming(**{**implied, **fields})

        timings = {key: timing(stored[key]) for key in ("timed", "plain") if stored[key]}
        return cls(**{**stored, **timings})


@dataclass(frozen=True)
class ConversationRecord:
    id: str
    replies: list[ReplyRecord]  # one for each turn
    skipped_turns: int = 0  # that no longer fitted the context or the chat template
    trained_on: bool | None = None  # None if the head's training prompts are unknown


def token_parts(prompt_end: str, token_texts: Sequence[str]) -> list[str]:
    """Label each token of a reply with one of `PARTS`, from its text with special tokens shown.

    `prompt_end` is needed because some chat templates end the prompt by opening the reasoning.
    """
    opened = list(_MARKERS.finditer(prompt_end))[-1:]
    text = "".join(token_texts)
    part = TOOL_CALL if _BARE_CALL.match(text) else ANSWER
    if opened and opened[0].lastgroup == REASONING and prompt_end[opened[0].end() :].strip() in ("", "<|message|>"):
        part = REASONING
    starts, parts = [0], [part]
    for marker in _MARKERS.finditer(text):
        closing = marker.lastgroup == "closing"
        starts.append(marker.end() if closing else marker.start())
        parts.append(ANSWER if closing else str(marker.lastgroup))
    offsets = [0, *accumulate(map(len, token_texts))][:-1]
    return [parts[bisect_right(starts, offset) - 1] for offset in offsets]
