"""Measures a head on held-out samples: its accuracy by draft step, its calibration, and its acceptance length."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, zip_longest

import torch
from torch import Tensor

from drafthead.data.packing import pack
from drafthead.data.store import SampleRef
from drafthead.heads.base import Head
from drafthead.heads.draft_model import DraftModel
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.replay import Recording, Replay, record
from drafthead.inference.sequence import Request
from drafthead.kernels.rows import top
from drafthead.model.device import head_dtype
from drafthead.model.flash import without_cudnn_attention
from drafthead.model.packed import PackedBatch
from drafthead.model.target import Features, Target
from drafthead.training.batches import BatchLoader
from drafthead.training.loss import chunks, mixed_precision
from drafthead.training.settings import TrainSettings

_TOKENS_PER_BATCH = 1024
_REPLAY_BATCH_SIZE, _REPLAY_BATCH_TOKENS, _REPLAY_NEW_TOKENS = 32, 32768, 96
_SHARPNESS_GRID = (0.8, 1.0, 1.15, 1.3, 1.5, 1.7, 2.0, 2.3)
_RANKS_IN_TREES, _RANKS_IN_SOFTMAX = 8, 32


@dataclass(frozen=True)
class Validation:
    accuracy: list[float]  # by draft step: how often the head's top token is the target's, under teacher forcing
    sharpness: list[float]  # by draft step: the inverse temperature that best predicts the target's greedy token
    acceptance: float | None  # the acceptance length under greedy decoding, with the default tree


class Validator:
    """The ranks divide batches that were formed without regard to their number, so the metrics do not depend on it."""

    def __init__(self, loader: BatchLoader, settings: TrainSettings) -> None:
        self._loader, self._samples = loader, loader.store.samples(shards := loader.store.held_out_shards())
        by_turns = chain.from_iterable(zip_longest(*(loader.store.samples([shard]) for shard in shards)))
        self._replayed = list(islice(filter(None, by_turns), settings.replay_prompts))  # from every shard alike

    @without_cudnn_attention()
    def validate(self, head: Head) -> Validation | None:
        if not self._samples:
            return None
        loader, target = self._loader, self._loader.target
        head = copy.deepcopy(head).to(target.device).eval()  # a copy, because drafting freezes a head for good
        batches = loader.ranks.partition(pack(self._samples, _TOKENS_PER_BATCH, seed=0))
        counts = loader.ranks.gather_from_groups(count_hits(head, target, map(loader.load, batches)))
        hits, totals, likelihood = (torch.stack(parts).sum(0) for parts in zip(*counts, strict=True))
        accuracy = [round(share, 4) for share in (hits / totals.clamp(min=1)).tolist()]
        head.sharpness = sharpness = [_SHARPNESS_GRID[best] for best in likelihood.argmax(1).tolist()]
        # A draft model drafts only once it is merged and saved.
        return Validation(accuracy, sharpness, None if isinstance(head, DraftModel) else self._acceptance(head))

    def _acceptance(self, head: Head) -> float | None:
        target, drafter = self._loader.target, head_drafter(head, self._loader.target, approximate=True)
        replays = (
            Replay(target, drafter, FixedPolicy(fixed_tree()), len(batch)).replay(batch) for batch in self._recordings
        )
        own = [accepted for replies in replays for reply in replies for accepted in reply.accepted]
        rounds = [accepted for each in self._loader.ranks.gather_from_groups(own) for accepted in each]
        return round(1 + sum(rounds) / len(rounds), 4) if rounds else None

    @cached_property
    def _recordings(self) -> Sequence[list[Recording]]:
        """The target's greedy replies. The stored replies will not do: they may be sampled, or be the user's own."""
        loader, requests = self._loader, [self._request(sample) for sample in self._replayed]
        longest = max((len(request.prompt) for request in requests), default=1)
        size = max(min(_REPLAY_BATCH_SIZE, _REPLAY_BATCH_TOKENS // longest), 1)
        batches = [requests[start : start + size] for start in range(0, len(requests), size)]
        return [record(loader.target, batch, loader.layers, size) for batch in loader.ranks.partition(batches)]

    def _request(self, sample: SampleRef) -> Request:
        tokens, supervised = self._loader.store.read(sample)
        start = max(int(supervised.int().argmax()), 1)
        images = self._loader.store.read_images(sample._replace(end=sample.start + start))
        return Request(tokens[:start].tolist(), max(min(len(tokens) - start, _REPLAY_NEW_TOKENS), 1), images=images)


@torch.no_grad()
def count_hits(
    head: Head, target: Target, batches: Iterable[tuple[PackedBatch, Features]]
) -> tuple[Tensor, Tensor, Tensor]:
    """For K draft steps: the correct predictions [K], all predictions [K], and the log-likelihoods [K, sharpnesses].

    A prediction is correct if its top token is the target's, which it cannot be if that is not in the draft vocabulary.
    """
    steps, device = head.settings.steps, target.device
    hits, totals = torch.zeros(2, steps, device=device)
    likelihood = torch.zeros(steps, len(_SHARPNESS_GRID), device=device)
    draft_id = torch.full((target.vocab_size,), -1, device=device)  # by target token; -1 outside the draft vocabulary
    draft_id[head.vocabulary] = torch.arange(len(head.vocabulary), device=device)
    for packed, features in batches:
        last = features[target.last_layer]
        target_tokens = torch.cat([target.logits(last[chunk]).max(-1).indices for chunk in chunks(len(last))])
        with mixed_precision(target):
            predictions = head(packed, features, target.embed)
        for step, counted in enumerate(predictions.counted):
            hidden = predictions.hidden[step, counted]
            labels = draft_id[target_tokens[predictions.label_positions[step, counted] - 1]]
            student = head.output(head_dtype(target.dtype), step)
            for chunk in chunks(len(hidden)):
                logits = student(hidden[chunk].to(student.weight.dtype)).float()
                best, tokens = top(logits, min(_RANKS_IN_SOFTMAX, logits.shape[1]))
                is_label = tokens == labels[chunk, None]
                hits[step] += is_label[:, 0].sum()
                likelihood[step] += _likelihood(best, is_label)
            totals[step] += len(hidden)
    return hits.cpu(), totals.cpu(), likelihood.cpu()


def _likelihood(logits: Tensor, is_label: Tensor) -> Tensor:
    """The log-likelihood of the labels at each sharpness. `logits`, [N, ranks], are each prediction's best, in order.

    Only labels that a tree could hold count. The others cost the same however unlikely they were, but their
    log-likelihoods would flatten the fit, and with it the trees.
    """
    factors = torch.tensor(_SHARPNESS_GRID, device=logits.device)[:, None, None]
    return ((factors * logits).log_softmax(-1) * is_label)[..., :_RANKS_IN_TREES].sum((1, 2))
