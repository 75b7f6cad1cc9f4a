"""The loss of DSpark's confidence head, which tells an engine how likely each draft is to be accepted."""

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.heads.base import Predictions
from drafthead.model.packed import to_device
from drafthead.model.target import OutputLayer


def confidence_loss(
    predictions: Predictions,
    student: OutputLayer,
    teacher: OutputLayer,
    last_hidden: Tensor,
    step_decay: float,
    rows_per_chunk: int,
) -> Tensor:
    """The binary cross-entropy against sum min(p, q), which is the rate at which sampled drafts are accepted."""
    assert predictions.confidence is not None
    counted = predictions.counted
    host = counted.flatten().nonzero()[:, 0], predictions.label_positions[counted] - 1
    rows, sources, weights = (
        to_device(x, last_hidden.device) for x in (*host, predictions.weights(step_decay)[counted])
    )
    hidden, overlaps = predictions.hidden.flatten(0, 1), []
    with torch.no_grad():
        for own, labelled in zip(rows.split(rows_per_chunk), sources.split(rows_per_chunk), strict=True):
            q = student(hidden[own].to(student.weight.dtype)).softmax(-1, dtype=torch.float32)
            overlaps.append(q.minimum(teacher(last_hidden[labelled]).softmax(-1, dtype=torch.float32)).sum(-1))
    logits = predictions.confidence.flatten().index_select(0, rows).float()
    return F.binary_cross_entropy_with_logits(logits, torch.cat(overlaps), weights, reduction="sum")
