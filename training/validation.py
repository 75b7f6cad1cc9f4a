"""A head on held-out data: its accuracy per draft position, its sharpness, and its acceptance length by replay."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from drafthead.data.packing import pack
from drafthead.data.store import HELD_OUT, SampleRef
from drafthead.heads.base import Head
from drafthead.heads.draft_model import DraftModel
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.replay import Recording, Replay, record
from drafthead.inference.sequence import Request
from drafthead.model.device import head_dtype
from drafthead.model.packed import Packed
from drafthead.model.target import Features, Target
from drafthead.training.loader import BatchLoader
from drafthead.training.loss import chunks
from drafthead.training.objective import mixed_precision
from drafthead.training.settings import TrainSettings

_TOKENS_PER_BATCH = 1024
_REPLIES_AT_ONCE, _TOKENS_AT_ONCE, _REPLY_TOKENS = 32, 32768, 96
_SHARPNESS_TRIED = (0.8, 1.0, 1.2, 1.4, 1.6, 1.9, 2.3)


@dataclass(frozen=True)
class Validation:
    accuracy: list[float]  # how often the first guess is the target's, given the true tokens before it
    sharpness: list[float]
    acceptance: float | None  # greedy, with the default tree


class Validator:
    """The workers share batches that do not depend on their number, so neither do the figures."""

    def __init__(self, feed: BatchLoader, settings: TrainSettings) -> None:
        self._feed, self._samples = feed, feed.store.samples([HELD_OUT])
        self._replayed = self._samples[: settings.replay_prompts]

    def validate(self, head: Head) -> Validation | None:
        if not self._samples:
            return None
        feed, target = self._feed, self._feed.target
        head = copy.deepcopy(head).to(target.device).eval()  # drafting freezes it for good
        batches = feed.ranks.partition(pack(self._samples, _TOKENS_PER_BATCH, seed=0))
        counts = feed.ranks.gather_from_groups(count_hits(head, target, map(feed.whole, batches)))
        hits, rows, likelihood = (torch.stack(parts).sum(0) for parts in zip(*counts, strict=True))
        accuracy = [round(share, 4) for share in (hits / rows.clamp(min=1)).tolist()]
        head.sharpness = sharpness = [_SHARPNESS_TRIED[best] for best in likelihood.argmax(1).tolist()]
        # A draft model drafts only once it is merged and saved.
        return Validation(accuracy, sharpness, None if isinstance(head, DraftModel) else self._acceptance(head))

    def _acceptance(self, head: Head) -> float | None:
        target, drafter = self._feed.target, head_drafter(head, self._feed.target, int8=True)
        replays = (
            Replay(target, drafter, FixedPolicy(fixed_tree()), len(some)).replay(some) for some in self._recorded
        )
        own = [accepted for replies in replays for reply in replies for accepted in reply.accepted]
        rounds = [accepted for each in self._feed.ranks.gather_from_groups(own) for accepted in each]
        return round(1 + sum(rounds) / len(rounds), 4) if rounds else None

    @cached_property
    def _recorded(self) -> Sequence[list[Recording]]:
        """The target's greedy replies, since the stored ones may be sampled, or not its own."""
        feed, requests = self._feed, [self._request(sample) for sample in self._replayed]
        longest = max((len(request.prompt) for request in requests), default=1)
        size = max(min(_REPLIES_AT_ONCE, _TOKENS_AT_ONCE // longest), 1)
        batches = [requests[start : start + size] for start in range(0, len(requests), size)]
        return [record(feed.target, batch, feed.layers, size) for batch in feed.ranks.partition(batches)]

    def _request(self, sample: SampleRef) -> Request:
        tokens, supervised = self._feed.store.read(sample)
        start = max(int(supervised.int().argmax()), 1)
        return Request(tokens[:start].tolist(), max(min(len(tokens) - start, _REPLY_TOKENS), 1))


@torch.no_grad()
def count_hits(head: Head, target: Target, batches: Iterable[tuple[Packed, Features]]) -> tuple[Tensor, Tensor, Tensor]:
    """By draft position: right first guesses, all guesses, and the likelihood at each sharpness.

    A choice of the target's that lies outside the draft vocabulary counts as a miss.
    """
    steps, device = head.settings.steps, target.device
    hits, rows = torch.zeros(2, steps, device=device)
    likelihood = torch.zeros(steps, len(_SHARPNESS_TRIED), device=device)
    draft_id = torch.full((target.vocab_size,), -1, device=device)
    draft_id[head.vocabulary] = torch.arange(len(head.vocabulary), device=device)
    for packed, features in batches:
        last = features[target.last_layer]
        choices = draft_id[torch.cat([target.logits(last[some]).max(-1).indices for some in chunks(len(last))])]
        with mixed_precision(target):
            predictions = head(packed, features, target.embed)
        for step, counted in enumerate(predictions.counted):
            hidden, wanted = (predictions.hidden[step, counted], choices[predictions.predicted[step, counted] - 1])
            student = head.output(head_dtype(target.dtype), step)
            for some in chunks(len(hidden)):
                logits = student(hidden[some].to(student.weight.dtype)).float()
                hits[step] += (logits.max(-1).indices == wanted[some]).sum()
                likelihood[step] += _likelihood(logits, wanted[some])
            rows[step] += len(hidden)
    return hits.cpu(), rows.cpu(), likelihood.cpu()


def _likelihood(logits: Tensor, wanted: Tensor) -> Tensor:
    """The log-likelihood of the target's choices at each sharpness. The far tail of logits hardly matters."""
    logits, wanted = logits[wanted >= 0], wanted[wanted >= 0]
    factors = torch.tensor(_SHARPNESS_TRIED, device=logits.device)[:, None, None]
    chosen, top = logits.gather(1, wanted[:, None]), logits.topk(min(64, logits.shape[1])).values
    return (factors * chosen - (factors * top).logsumexp(-1, keepdim=True)).sum((1, 2))
