"""Distillation: cross-entropy against the target's distribution, in chunks and in float32."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from drafthead.heads.base import Predictions
from drafthead.model.target import OutputLayer

ROWS_PER_CHUNK = 384

Labels = Callable[[slice], Tensor]  # [rows, D] probabilities for a chunk of rows


def distillation_loss(
    predictions: Predictions, student: OutputLayer, teacher: OutputLayer, last_hidden: Tensor, step_decay: float
) -> Tensor:
    """`teacher` is cut to the draft vocabulary, and `last_hidden`, [T, H], is what it reads."""
    assert student.scale == 1  # a head has it in its weights
    counted = predictions.counted
    weights = predictions.weights(step_decay)[counted]
    # In order of the predicted token, so that the draft positions that share a label share a chunk.
    predicted, order = predictions.predicted[counted].sort(stable=True)

    def labels(rows: slice) -> Tensor:
        tokens, spread = predicted[rows].unique_consecutive(return_inverse=True)
        return teacher(last_hidden[tokens - 1]).softmax(-1, dtype=torch.float32).index_select(0, spread)

    hidden = predictions.hidden.flatten(0, 1).index_select(0, counted.flatten().nonzero()[order, 0])
    loss: Tensor = _SoftCrossEntropy.apply(hidden, student.weight, student, weights[order], labels)  # type: ignore[no-untyped-call]
    return loss


def chunks(rows: int) -> Iterator[slice]:
    return (slice(start, start + ROWS_PER_CHUNK) for start in range(0, rows, ROWS_PER_CHUNK))


class _SoftCrossEntropy(torch.autograd.Function):
    """Takes the gradient chunk by chunk on the way forward, so that no [rows, D] tensor outlives its chunk."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, matrix: Tensor, student: OutputLayer, weights: Tensor, labels: Labels
    ) -> Tensor:
        loss, hidden_gradient = weights.new_zeros(()), torch.empty_like(hidden)
        matrix_gradient = torch.zeros_like(matrix, dtype=torch.float32) if context.needs_input_grad[1] else None
        for rows in chunks(len(hidden)):
            inputs, p = hidden[rows].to(matrix.dtype), labels(rows)
            logits = student(inputs)
            log_q = logits.log_softmax(-1, dtype=torch.float32)
            loss -= torch.linalg.vecdot(p, log_q) @ weights[rows]
            error = log_q.exp_().sub_(p).to(matrix.dtype)
            if student.softcap:
                error *= 1 - (logits / student.softcap).square()
            hidden_gradient[rows] = (error @ matrix) * weights[rows, None]
            if matrix_gradient is not None:
                matrix_gradient += error.T @ (inputs * weights[rows, None]).to(matrix.dtype)
        context.save_for_backward(hidden_gradient, matrix_gradient)
        return loss

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if inner is None else inner * outer for inner in context.saved_tensors), None, None, None
