"""Choosing the target's token after a node: first the logits processors, then the acceptance rule.

An acceptance rule returns a token, and verification accepts a draft if it equals that token. Both rules keep the
target's distribution exactly.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.inference.generation_config import logits_processors
from drafthead.inference.grammar_matcher import TokenMask
from drafthead.inference.logprobs import prompt_logprobs, token_logprobs
from drafthead.inference.options import SamplingParams
from drafthead.inference.sampling import SamplingBatch, warp
from drafthead.inference.sequence import LogitsProcessor, SequenceState
from drafthead.kernels.rows import top
from drafthead.model.info import ModelInfo
from drafthead.model.target import Target
from drafthead.model.tree import SampledDraft
from drafthead.runtime.errors import InputError, RunError
from drafthead.runtime.hashing import derive_seed

_NOT_FINITE = -1  # a rule returns this in place of a token if the logits have overflowed


class SamplingSite(NamedTuple):
    """A place where the target chooses a token: the end of a prompt, or a node that verification has reached."""

    sequence: SequenceState
    accepted: Sequence[int] = ()  # the drafts accepted so far in this round, which are not yet in the sequence
    draft: SampledDraft | None = None  # the node's child, if the drafter sampled it

    @property
    def reply_length(self) -> int:
        return len(self.sequence.tokens) + len(self.accepted)

    @property
    def mask(self) -> TokenMask | None:
        matcher = self.sequence.matcher
        return matcher.mask(tuple(self.accepted)) if matcher else None


@dataclass(frozen=True)
class RuleInput:
    """What an acceptance rule knows of R sites."""

    logits: Tensor  # [R, V] float32, after the logits processors
    sampling_params: Sequence[SamplingParams]
    positions: Sequence[int]
    drafts: Sequence[SampledDraft | None]


AcceptanceRule = Callable[[RuleInput], list[int]]


def keyed(sites: RuleInput) -> list[int]:
    """Take the argmax under noise that is keyed by seed and position. The token does not depend on the drafts."""
    sampling = SamplingBatch.of(sites.sampling_params, sites.positions, sites.logits.device)
    return read_tokens(*keyed_maxima(sites.logits, sampling))


def keyed_maxima(logits: Tensor, sampling: SamplingBatch) -> tuple[Tensor, Tensor]:
    """The keyed rule's best scores and tokens, both [R, 1], for [R, V] logits. It does not wait for the device."""
    if sampling.keys is not None:
        token_ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
        logits = sampling.perturb(logits[:, None], token_ids)[:, 0]
    return top(logits.float(), 1)


def keyed_tokens(logits: Tensor, sampling: SamplingBatch) -> Tensor:
    """The [R] tokens of `keyed_maxima` for a device to go on with."""
    best, tokens = keyed_maxima(logits, sampling)
    return tokens.where(best.abs() < math.inf, _NOT_FINITE)[:, 0]


def read_tokens(best: Tensor, tokens: Tensor) -> list[int]:
    """The same for the host."""
    pairs = zip(best.tolist(), tokens.tolist(), strict=True)
    return [token if math.isfinite(score) else _NOT_FINITE for (score,), (token,) in pairs]


def check_finite(tokens: Sequence[int]) -> None:
    if _NOT_FINITE in tokens:
        raise RunError("The target's logits are not finite. Its type has overflowed: use bfloat16 or float32.")


def rejection(sites: RuleInput) -> list[int]:
    """Keep a sampled draft with probability min(1, p / q), or else sample from max(p - q, 0) (Leviathan et al., 2023).

    Where no draft was sampled, the keyed rule is equivalent: it accepts a fixed draft with probability p.
    """
    tokens = keyed(sites)
    for row, (draft, sampling_params) in enumerate(zip(sites.drafts, sites.sampling_params, strict=True)):
        if draft and sampling_params.temperature and tokens[row] != _NOT_FINITE:
            seed = derive_seed(sampling_params.seed, "rejection")  # independent of the noise that sampled the draft
            p = warp(sites.logits[row], sampling_params).softmax(-1)
            tokens[row] = _keep_or_resample(p, *draft, seed, sites.positions[row])
    return tokens


def _keep_or_resample(p: Tensor, token: int, q: Tensor, seed: int, position: int) -> int:
    q = F.pad(q.to(p.device), (0, len(p) - len(q)))
    residual = (p - q).clamp(min=0)
    uniform = derive_seed(seed, position) / 2**63
    if uniform * float(q[token]) < float(p[token]) or not residual.any():
        return token
    sampling = SamplingBatch.of([SamplingParams(temperature=1.0, seed=seed)], [position], p.device)
    return int(keyed_tokens(residual.log()[None], sampling))


def score_prompt(target: Target, sequence: SequenceState, start: int, hidden: Tensor) -> None:
    """Record the log-probabilities that follow a prefill chunk at `start`, from its [T, H] last hidden states."""
    request = sequence.request
    next_tokens = request.prompt[start + 1 : start + 1 + len(hidden)]
    sequence.prompt_logprobs[start:] = prompt_logprobs(target, hidden, next_tokens, request.prompt_logprobs or 0)


class Sampler:
    """Serves one engine, whose sequences it knows by slot."""

    def __init__(self, model_info: ModelInfo, rule: AcceptanceRule = keyed) -> None:
        self._model_info, self.rule = model_info, rule
        self._processors: dict[int, _ProcessorChain | None] = {}

    def sample(self, logits: Tensor, sites: Sequence[SamplingSite]) -> list[int]:
        """Choose a token at each site from its row of the [R, V] logits, which may be overwritten.

        A sequence that asks for log-probabilities gets them here.
        """
        if forced := _forced_tokens(sites):
            return forced
        logits, logprobs = logits.float(), {}
        sampling_params = [site.sequence.request.sampling_params for site in sites]
        for row, site in enumerate(sites):
            if (count := site.sequence.request.logprobs) is not None:
                logprobs[row] = logits[row : row + 1].log_softmax(-1), count
            if processors := self._processors_of(site.sequence, logits.device):
                logits[row], sampling_params[row] = processors.apply(logits[row], site)
            elif mask := site.mask:
                _apply_mask(logits[row], mask, site)
        positions = [site.sequence.position + len(site.accepted) for site in sites]
        tokens = self.rule(RuleInput(logits, sampling_params, positions, [site.draft for site in sites]))
        check_finite(tokens)
        for row, (values, count) in logprobs.items():  # this overwrites what a failed round left
            sites[row].sequence.logprobs[sites[row].reply_length :] = token_logprobs(values, [tokens[row]], count)
        return tokens

    def needs_host(self, sequences: Sequence[SequenceState], device: torch.device) -> bool:
        """Whether it does more for these sequences than `keyed_tokens`, which a device can run on a whole tree."""
        return self.rule is not keyed or any(
            self._processors_of(each, device) or each.request.grammar or each.request.logprobs is not None
            for each in sequences
        )

    def release(self, slot: int) -> None:
        self._processors.pop(slot, None)

    def _processors_of(self, sequence: SequenceState, device: torch.device) -> "_ProcessorChain | None":
        """They are built for a sequence's first token, because a long queue of them could fill the memory."""
        if sequence.slot not in self._processors:
            before, after = logits_processors(self._model_info, sequence, device)
            no_tokens = torch.empty(1, 0, dtype=torch.long, device=device)
            self._processors[sequence.slot] = _ProcessorChain(before, after, no_tokens) if before or after else None
        return self._processors[sequence.slot]


@dataclass
class _ProcessorChain:
    """One sequence's logits processors, which run `before` or `after` its grammar, temperature and filters."""

    before: Sequence[LogitsProcessor]
    after: Sequence[LogitsProcessor]
    committed: Tensor  # [1, T]: the prompt and the reply, kept as a tensor so that only new tokens are converted

    def apply(self, logits: Tensor, site: SamplingSite) -> tuple[Tensor, SamplingParams]:
        """Process the site's [V] logits. Also returns the sampling parameters that are still to be applied to them."""
        sequence, sampling_params = site.sequence, site.sequence.request.sampling_params
        self.committed = _append(self.committed, sequence.span(self.committed.shape[1], sequence.position))
        history, scores = _append(self.committed, site.accepted), logits[None]
        for processor in self.before:
            scores = processor(history, scores)
        if mask := site.mask:
            _apply_mask(scores[0], mask, site)
            if scores.amax().isneginf():  # a ban on repeats, say, rules out all that it allows, and the grammar wins
                _apply_mask(logits, mask, site)
                scores = logits[None]
        if scores.amax().isneginf():
            raise RunError(
                f"The logits processors rule out every token after {site.reply_length:,} tokens of the reply. "
                "Loosen the bans in the target's generation_config.json."
            )
        if self.after and sampling_params.temperature:
            scores = warp(scores[0], sampling_params)[None]
            sampling_params = SamplingParams(temperature=1.0, seed=sampling_params.seed)
        for processor in self.after:
            scores = processor(history, scores)
        return scores[0], sampling_params


def _forced_tokens(sites: Sequence[SamplingSite]) -> list[int]:
    """The tokens at all of these sites if their grammars leave no choice and nobody needs the logits, or else none."""
    tokens = []
    for site in sites:
        if not (mask := site.mask) or (token := mask.forced) is None or site.sequence.request.logprobs is not None:
            return []
        tokens.append(token)
    return tokens


def _apply_mask(scores: Tensor, mask: TokenMask, site: SamplingSite) -> None:
    """Rule out what the grammar forbids, in these [V] scores themselves."""
    if not mask.size:
        raise InputError(
            f"The schema or grammar cannot go on after {site.reply_length:,} tokens of the reply: "
            f"{mask.failure or 'no token fits'}. Simplify it."
        )
    if scores.is_cpu:  # NumPy fills whole runs, which is several times faster
        np.copyto(scores.numpy(), -np.inf, where=~mask.allowed)
    else:
        scores.masked_fill_(torch.from_numpy(~mask.allowed).to(scores.device), -math.inf)


def _append(ids: Tensor, tokens: Sequence[int]) -> Tensor:
    return torch.cat([ids, ids.new_tensor([tokens])], dim=1) if tokens else ids
