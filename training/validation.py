"""Held-out accuracy per draft position, and the sharpness that makes a head's logits honest chances."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.model.device import head_dtype
from drafthead.model.packed import Packed
from drafthead.model.target import Features, Target
from drafthead.training.loss import chunks

_SHARPNESS_TRIED = (0.8, 1.0, 1.2, 1.4, 1.6, 1.9, 2.3)


@dataclass(frozen=True)
class Validation:
    accuracy: list[float]  # how often the first guess is the target's, given the true tokens before it
    sharpness: list[float]


@torch.no_grad()
def validate(head: Head, target: Target, batches: Iterable[tuple[Packed, Features]]) -> Validation:
    """A choice of the target's that lies outside the draft vocabulary counts as a miss."""
    steps, device = head.settings.steps, target.device
    hits, rows = torch.zeros(2, steps, device=device)
    likelihood = torch.zeros(steps, len(_SHARPNESS_TRIED), device=device)
    draft_id = torch.full((target.vocab_size,), -1, device=device)
    draft_id[head.vocabulary] = torch.arange(len(head.vocabulary), device=device)
    student = head.output(head_dtype(target.dtype))
    for packed, features in batches:
        last = features[target.last_layer]
        choices = draft_id[torch.cat([target.logits(last[some]).max(-1).indices for some in chunks(len(last))])]
        predictions = head(packed, features, target.embed)
        for step, counted in enumerate(predictions.counted):
            hidden, wanted = (predictions.hidden[step, counted], choices[predictions.predicted[step, counted] - 1])
            for some in chunks(len(hidden)):
                logits = student(hidden[some].to(student.weight.dtype)).float()
                hits[step] += (logits.max(-1).indices == wanted[some]).sum()
                likelihood[step] += _likelihood(logits, wanted[some])
            rows[step] += len(hidden)
    sharpness = [_SHARPNESS_TRIED[best] for best in likelihood.argmax(1).tolist()]
    return Validation([round(share, 4) for share in (hits / rows.clamp(min=1)).tolist()], sharpness)


def _likelihood(logits: Tensor, wanted: Tensor) -> Tensor:
    """The log-likelihood of the target's choices at each sharpness. The far tail of logits hardly matters."""
    logits, wanted = logits[wanted >= 0], wanted[wanted >= 0]
    factors = torch.tensor(_SHARPNESS_TRIED, device=logits.device)[:, None, None]
    chosen, top = logits.gather(1, wanted[:, None]), logits.topk(min(64, logits.shape[1])).values
    return (factors * chosen - (factors * top).logsumexp(-1, keepdim=True)).sum((1, 2))
