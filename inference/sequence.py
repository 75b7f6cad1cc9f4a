"""A request to the engine, and its state while it is decoded."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.options import SamplingParams
from drafthead.inference.processors import LogitsProcessor
from drafthead.runtime.errors import require

FinishReason = Literal["stop", "length", "abort", "error"]
StopCriterion = Callable[["SequenceState"], bool]  # whether the latest token ends the reply


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    sampling_params: SamplingParams = field(default_factory=SamplingParams)
    end_tokens: frozenset[int] | None = None  # None: the target's own, and its stop_strings too
    stop: tuple[str, ...] = ()
    logits_processors: tuple[LogitsProcessor, ...] = ()  # they run after the target's own, before the temperature

    def check(self, context: int) -> None:
        require(self.max_new_tokens >= 1, f"max-new-tokens must be 1 or more, not {self.max_new_tokens}.")
        require(all(self.stop), "A stop string is empty. Give some text to stop at.")
        require(self.prompt, "The prompt is empty. Give some text to reply to.")
        require(
            len(self.prompt) < context,
            f"The prompt has {len(self.prompt):,} tokens, and the target's context of {context:,} must hold "
            "the reply too. Shorten the prompt.",
        )


@dataclass(eq=False)
class SequenceState:
    request: Request
    limit: int  # new tokens allowed, by the request and by the context
    end_tokens: frozenset[int]
    slot: int = -1
    text: Detokenizer | None = None  # watches for stop strings, and feeds `read_text`
    stop_criterion: StopCriterion | None = None
    tokens: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)  # drafts accepted in each round
    rejected: list[bool] = field(default_factory=list)  # whether each round ended at a node that had children
    drafted: int = 0  # candidates verified, in all rounds
    finish_reason: FinishReason | None = None
    added_at: float = field(default_factory=time.perf_counter)
    first_token_seconds: float | None = None  # from when it was added, so with its wait for room
    suspect: bool = False  # it was in a pass that failed, and runs alone until it has come through a round
    _unread_text: str = ""

    @property
    def position(self) -> int:
        """Of the next token to be chosen."""
        return len(self.request.prompt) + len(self.tokens)

    @property
    def rejections(self) -> int:
        return sum(self.rejected)

    def span(self, start: int, end: int) -> list[int]:
        """Of the prompt and the reply, laid end to end."""
        prompt = self.request.prompt
        return prompt[start:end] + self.tokens[max(start - len(prompt), 0) : max(end - len(prompt), 0)]

    def read_text(self) -> str:
        """What has become certain since the last call."""
        piece, self._unread_text = self._unread_text, ""
        return piece + self.text.flush() if self.text and self.finish_reason else piece

    def take(self, tokens: list[int]) -> int:
        """Append `tokens` up to the first end token, stop string or the limit, and return how many that was."""
        if not self.tokens:
            self.first_token_seconds = time.perf_counter() - self.added_at
        for count, token in enumerate(tokens, start=1):
            self.tokens.append(token)
            if self.text:
                self._unread_text += self.text.add(token)
            at_stop_string = (self.text and self.text.stopped) or (self.stop_criterion and self.stop_criterion(self))
            if token in self.end_tokens or at_stop_string:
                self.finish_reason = "stop"
            elif len(self.tokens) >= self.limit:
                self.finish_reason = "length"
            if self.finish_reason:
                return count
        return len(tokens)
