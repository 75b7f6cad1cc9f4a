"""A request to the engine, and its state while it is decoded."""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from drafthead.chat.processor import PlacedImage
from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.grammar import Grammar
from drafthead.inference.grammar_matcher import GrammarMatcher
from drafthead.inference.logprobs import TokenLogprobs
from drafthead.inference.options import SamplingParams
from drafthead.runtime.errors import require

FinishReason = Literal["stop", "length", "abort", "error"]
StopCriterion = Callable[["SequenceState"], bool]  # tells whether the latest token ends the reply
# As in transformers, it maps [1, T] token ids and [1, V] float32 scores to new scores. The result must depend on these
# two alone, because a sequence that is preempted or retried is sampled at the same position again.
LogitsProcessor = Callable[[Tensor, Tensor], Tensor]

MAX_PENALTY, MAX_LOGIT_BIAS, MAX_LOGPROBS = 2.0, 100.0, 20  # the limits of OpenAI's API


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    sampling_params: SamplingParams = field(default_factory=SamplingParams)
    end_tokens: frozenset[int] | None = None  # None uses the target's end tokens and its `stop_strings`
    stop: tuple[str, ...] = ()
    logits_processors: tuple[LogitsProcessor, ...] = ()  # these run after the target's own, before the temperature
    cache_scope: Hashable | None = ""  # requests reuse each other's prefixes only within a scope, and never with None
    images: tuple[PlacedImage, ...] = ()
    grammar: Grammar | None = None
    presence_penalty: float = 0.0  # taken once from the logit of each token that the reply has
    frequency_penalty: float = 0.0  # taken from it for each time that the reply has it
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # asks for the reply's log-probabilities, each with this many alternatives
    prompt_logprobs: int | None = None  # the same for the prompt; `max_new_tokens` may then be 0
    group: Hashable = None  # the scheduler is fair between groups, and first come, first served within one

    def check(self, context: int) -> None:
        only_scores = self.max_new_tokens == 0 and self.prompt_logprobs is not None
        require(
            self.max_new_tokens >= 1 or only_scores, f"max-new-tokens must be 1 or more, not {self.max_new_tokens}."
        )
        require(all(self.stop), "A stop string is empty. Give some text to stop at.")
        require(self.prompt, "The prompt is empty. Give some text to reply to.")
        require(
            len(self.prompt) < context + only_scores,
            f"The prompt has {len(self.prompt):,} tokens, and the target's context of {context:,} must hold "
            "the reply too. Shorten the prompt.",
        )
        for name in ("presence_penalty", "frequency_penalty"):
            value = getattr(self, name)
            require(abs(value) <= MAX_PENALTY, f"{name} must be from {-MAX_PENALTY:g} to {MAX_PENALTY:g}, not {value}.")
        require(
            all(abs(bias) <= MAX_LOGIT_BIAS for bias in self.logit_bias.values()),
            f"Each value of logit_bias must be from {-MAX_LOGIT_BIAS:g} to {MAX_LOGIT_BIAS:g}.",
        )
        for count in (self.logprobs, self.prompt_logprobs):
            require(0 <= (count or 0) <= MAX_LOGPROBS, f"logprobs must be from 0 to {MAX_LOGPROBS}, not {count}.")


@dataclass(eq=False)
class SequenceState:
    request: Request
    max_new_tokens: int  # the request's, lowered to what the context has room for
    end_tokens: frozenset[int]
    slot: int = -1  # identifies the sequence to the caches and the drafter; later requests get higher slots
    detokenizer: Detokenizer | None = None  # watches for stop strings, and supplies `read_text`
    stop_criterion: StopCriterion | None = None
    tokens: list[int] = field(default_factory=list)  # the reply so far
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # one for each of `tokens`, if the request asks
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # for each prompt token but the first
    accepted: list[int] = field(default_factory=list)  # the number of drafts accepted in each round
    rejected: list[bool] = field(default_factory=list)  # whether each round ended by rejecting drafts, not at a leaf
    drafted: int = 0  # the draft tokens verified in all rounds
    cached_tokens: int = 0  # of the prompt, which came from the prefix cache
    finish_reason: FinishReason | None = None
    added_at: float = field(default_factory=time.perf_counter)
    first_token_seconds: float | None = None  # since `added_at`, so it includes the time in the queue
    isolated: bool = False  # after a failed pass, the sequence runs alone until it has completed a round
    position_offset: int = 0  # under multimodal RoPE, a reply token's position less its index
    refusal: str | None = None  # why it failed, if its input was the cause
    slice_end: int = 0  # the reply length up to which it need not give its place to a waiting request
    matcher: GrammarMatcher | None = None  # from its first prefill to its end, if the request has a grammar
    _unread_text: str = ""

    @property
    def position(self) -> int:
        """The position of the next token to be sampled."""
        return len(self.request.prompt) + len(self.tokens)

    @property
    def tokens_left(self) -> int:
        return self.max_new_tokens - len(self.tokens)

    @property
    def prefill_end(self) -> int:
        """Prefill covers the prompt. After preemption it also covers the reply, except the next round's root."""
        return max(len(self.request.prompt), self.position - 1)

    @property
    def scores_prompt(self) -> bool:
        """Whether log-probabilities of the prompt are still missing."""
        return self.request.prompt_logprobs is not None and len(self.prompt_logprobs) < len(self.request.prompt) - 1

    def span(self, start: int, end: int) -> list[int]:
        """The tokens at these positions of the prompt followed by the reply."""
        prompt = self.request.prompt
        return prompt[start:end] + self.tokens[max(start - len(prompt), 0) : max(end - len(prompt), 0)]

    def cache_key(self, start: int, end: int) -> list[int]:
        """Like `span`, with each image's key in the place of its tokens, which are the same for other pixels."""
        key = self.span(start, end)
        for placed in self.request.images:
            if (first := max(placed.start, start)) < (last := min(placed.end, end)):
                key[first - start : last - start] = [placed.key] * (last - first)
        return key

    def read_text(self) -> str:
        """The text that has become final since the last call."""
        text, self._unread_text = self._unread_text, ""
        return text + self.detokenizer.flush() if self.detokenizer and self.finish_reason else text

    def append_tokens(self, tokens: list[int]) -> int:
        """Append `tokens` up to an end token, a stop string or the length limit. Returns how many were appended."""
        if not self.tokens:
            self.first_token_seconds = time.perf_counter() - self.added_at
        detokenizer = self.detokenizer
        for count, token in enumerate(tokens, start=1):
            self.tokens.append(token)
            if detokenizer:
                self._unread_text += detokenizer.add(token)
            stopped = (detokenizer and detokenizer.stopped) or (self.stop_criterion and self.stop_criterion(self))
            if token in self.end_tokens or stopped:
                self.finish_reason = "stop"
            elif len(self.tokens) >= self.max_new_tokens:
                self.finish_reason = "length"
            if self.finish_reason:
                del self.logprobs[len(self.tokens) :]
                self.matcher = None
                return count
        return len(tokens)

    def append_round(self, tokens: list[int], drafted: int, rejected: bool) -> int:
        """Like `append_tokens` for a round's accepted drafts and final token, and it also records the round."""
        count = self.append_tokens(tokens)
        self.accepted.append(count - 1)
        self.rejected.append(rejected and count == len(tokens))
        self.drafted += drafted
        return count
