"""The distillation loss: the cross-entropy of the head's draft distribution against the target's.

In shapes, T counts a packed batch's tokens, N the predictions in it, H the hidden size and D the draft vocabulary.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from drafthead.heads.base import Head, Predictions
from drafthead.heads.layers import MLP
from drafthead.model.device import head_dtype
from drafthead.model.packed import PackedBatch, to_device
from drafthead.model.target import Features, OutputLayer, Target
from drafthead.training.confidence import confidence_loss

ROWS_PER_CHUNK = 384  # on a CPU, logits exist for only this many predictions at a time
_GPU_LOGITS_PER_CHUNK = 2**26  # a GPU would spend small chunks on launches and on reading the output layer
_MLP_CHUNKS = 8  # the same on every rank, since under ZeRO-3 each chunk gathers the weights
_FREQUENT_SHARE = 0.75  # of a sampled softmax, which is reserved for the most frequent tokens

SoftLabels = Callable[[slice], Tensor]  # the target's [chunk, D] probabilities for a chunk of the predictions

_checkpointed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Objective(nn.Module):
    """The head and its loss, as the one module that DDP or DeepSpeed wraps. The target is not a submodule."""

    def __init__(self, head: Head, target: Target, activation_checkpointing: bool = False) -> None:
        super().__init__()
        self.head, self._target = head, target
        self._teacher = target.output.restricted_to(head.vocabulary)
        for module in head.modules() if activation_checkpointing else ():
            if hasattr(module, "mlp"):  # a decoder layer
                module.forward = partial(_checkpointed, module.forward)
            elif isinstance(module, MLP):
                module.forward = partial(_chunked_mlp, module.forward)  # type: ignore[method-assign]

    def forward(self, packed: PackedBatch, features: Features, candidates: Tensor | None = None) -> Tensor:
        """The loss, summed over the reply tokens. With `candidates`, both softmaxes span only those draft tokens."""
        head, target = self.head, self._target
        with mixed_precision(target):
            predictions = head(packed, features, target.embed)
        losses, last_hidden = [], features[target.last_layer]
        candidates = None if candidates is None else to_device(candidates, target.device)
        for student, group in head.group_by_output(predictions, head_dtype(target.dtype)):
            teacher = self._teacher
            if candidates is not None:
                student, teacher = (each.restricted_to(candidates) for each in (student, teacher))
            losses.append(distillation_loss(group, student, teacher, last_hidden, head.settings.step_decay))
            if group.confidence is not None:
                rows = rows_per_chunk(len(student.weight), on_gpu=not last_hidden.is_cpu)
                losses.append(confidence_loss(group, student, teacher, last_hidden, head.settings.step_decay, rows))
        return torch.add(torch.stack(losses).sum(), predictions.extra_loss)


def _chunked_mlp(mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """An MLP's wide activations are most of a layer's. It acts on each token alone, so it can run in chunks."""
    return torch.cat([_checkpointed(mlp, chunk) for chunk in x.flatten(0, -2).tensor_split(_MLP_CHUNKS)]).view_as(x)


def mixed_precision(target: Target) -> torch.autocast:
    """A head's weights stay float32, and its matrix products run in bfloat16 if the target does."""
    return torch.autocast(target.device.type, torch.bfloat16, enabled=head_dtype(target.dtype) == torch.bfloat16)


def distillation_loss(
    predictions: Predictions, student: OutputLayer, teacher: OutputLayer, last_hidden: Tensor, step_decay: float
) -> Tensor:
    """`teacher` is the target's output layer, cut to the draft vocabulary; it reads `last_hidden`, [T, H]."""
    assert student.scale == 1  # a head has the target's logit scale folded into its weights
    counted, device = predictions.counted, last_hidden.device
    # Sorting by predicted position puts the draft steps that share a label into one chunk, which computes it once.
    positions, order = predictions.label_positions[counted].sort(stable=True)
    unique, host_inverse = positions.unique_consecutive(return_inverse=True)
    rows, weights = counted.flatten().nonzero()[order, 0], predictions.weights(step_decay)[counted][order]
    rows, weights, sources, inverse = (to_device(each, device) for each in (rows, weights, unique - 1, host_inverse))

    def labels(chunk: slice) -> Tensor:
        first, last = int(host_inverse[chunk][0]), int(host_inverse[chunk][-1])
        logits = teacher(last_hidden[sources[first : last + 1]])
        return logits.softmax(-1, dtype=torch.float32).index_select(0, inverse[chunk] - first)

    hidden = predictions.hidden.flatten(0, 1).index_select(0, rows)  # [N, H]
    loss: Tensor = _SoftCrossEntropy.apply(hidden, student.weight, student, weights, labels)  # type: ignore[no-untyped-call]
    return loss


def rows_per_chunk(softmax_size: int, on_gpu: bool) -> int:
    return max(_GPU_LOGITS_PER_CHUNK // softmax_size // 128 * 128, ROWS_PER_CHUNK) if on_gpu else ROWS_PER_CHUNK


def chunks(rows: int, size: int = ROWS_PER_CHUNK) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, rows, size))


class _SoftCrossEntropy(torch.autograd.Function):
    """The output layer fused with the loss. Gradients are taken in the forward pass, so no [N, D] tensor is made."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, matrix: Tensor, student: OutputLayer, weights: Tensor, labels: SoftLabels
    ) -> Tensor:
        """`hidden` is [N, H] and `weights` is [N]. `matrix`, [D, H], is `student.weight` again, for autograd to see."""
        loss, hidden_gradient = weights.new_zeros(()), torch.empty_like(hidden)
        matrix_gradient = torch.zeros_like(matrix, dtype=torch.float32) if context.needs_input_grad[1] else None
        for chunk in chunks(len(hidden), rows_per_chunk(len(matrix), on_gpu=not hidden.is_cpu)):
            inputs, p = hidden[chunk].to(matrix.dtype), labels(chunk)
            logits = student(inputs)
            log_q = logits.log_softmax(-1, dtype=torch.float32)
            loss -= torch.linalg.vecdot(p, log_q) @ weights[chunk]
            logit_gradient = log_q.exp_().sub_(p).to(matrix.dtype)
            if student.softcap:
                logit_gradient *= 1 - (logits / student.softcap).square()
            hidden_gradient[chunk] = (logit_gradient @ matrix) * weights[chunk, None]
            if matrix_gradient is not None:
                matrix_gradient += logit_gradient.T @ (inputs * weights[chunk, None]).to(matrix.dtype)
        context.save_for_backward(hidden_gradient, matrix_gradient)
        return loss

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if inner is None else inner * outer for inner in context.saved_tensors), None, None, None


class SampledSoftmax:
    """Draws the draft tokens that a step's loss scores, since scoring all of them would be half of a step's work.

    The candidates are the step's own tokens, the most frequent ones, and a random few. The target's distribution and
    the head's are both renormalised over them, so a head that equals the target is optimal on every draw, and the loss
    needs no correction for the sampling.
    """

    def __init__(self, vocabulary: Tensor, counts: Tensor, size: int | None) -> None:
        """`vocabulary`, [D], holds target token ids, and `counts` how often each target token occurs in the replies."""
        self._vocabulary, self._size = vocabulary, min(size or len(vocabulary), len(vocabulary))
        self._is_frequent = torch.zeros(len(vocabulary))
        self._is_frequent[most_frequent_tokens(counts[vocabulary], int(_FREQUENT_SHARE * self._size))] = 1

    def candidates(self, reply_tokens: Tensor, seed: int) -> Tensor | None:
        """Ascending indices into the draft vocabulary, or None for all of it. Every rank draws the same ones."""
        if self._size == len(self._vocabulary):
            return None
        in_step = torch.isin(self._vocabulary, reply_tokens)
        noise = torch.rand(len(in_step), generator=torch.Generator().manual_seed(seed))
        priority = 2 * in_step + self._is_frequent + noise
        return priority.topk(max(self._size, int(in_step.sum()))).indices.sort().values


def count_tokens(replies: Iterable[Tensor], vocab_size: int) -> Tensor:
    counts = torch.zeros(vocab_size, dtype=torch.long)
    for tokens in replies:
        counts += tokens.bincount(minlength=vocab_size)
    return counts


def most_frequent_tokens(counts: Tensor, size: int) -> Tensor:
    """The `size` most frequent ids, ascending. Ties go to low ids, which most tokenizers give to common text."""
    return counts.argsort(descending=True, stable=True)[:size].sort().values
