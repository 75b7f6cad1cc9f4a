"""What training a head takes in memory and arithmetic, from its shapes alone: its weights may be on no device."""

from typing import NamedTuple

import torch
from torch import nn

from drafthead.heads.autoregressive import AutoregressiveHead
from drafthead.heads.base import Head
from drafthead.heads.layers import Attention, RMSNorm
from drafthead.heads.parallel import ParallelHead
from drafthead.model.device import head_dtype
from drafthead.training.loss import ROWS_PER_CHUNK
from drafthead.training.optimizer import blocks_of, parameter_groups
from drafthead.training.settings import TrainSettings

_FLOAT = 4
_USUAL_KEYS = 400  # per query, in the chunks of attention that are not computed again


class Memory(NamedTuple):
    """Bytes on one rank."""

    weights: int
    optimizer: int  # with the gradients
    activations: int


class HeadCost:
    def __init__(self, head: Head, settings: TrainSettings, target_dtype: torch.dtype) -> None:
        self._head, self._settings, self._bytes = head, settings, head_dtype(target_dtype).itemsize
        self._matrices, others = parameter_groups(head)
        self.trained = sum(parameter.numel() for parameter in (*self._matrices, *others))
        self.frozen = sum(parameter.numel() for parameter in head.parameters()) - self.trained
        outputs = head.output_layers()
        self._linears = [each for each in head.modules() if isinstance(each, nn.Linear) and each not in outputs]
        self._output = head.shape.draft_vocab_size * head.shape.hidden_size
        self._scored = min(settings.loss_tokens or head.shape.draft_vocab_size, head.shape.draft_vocab_size)
        steps, share = head.settings.steps, getattr(head.settings, "anchor_share", 1.0)
        self._predictions = steps * share  # per reply token
        self._passes = 1.0  # of each layer, per reply token
        if isinstance(head, AutoregressiveHead):
            self._passes = steps
        elif isinstance(head, ParallelHead) and head.cache_layers:
            self._passes = (steps + 1) * share

    def memory(self, tokens: int, ranks: int, zero_stage: int) -> Memory:
        """For `tokens` at once, all of them replies, which is the most that a batch can take."""
        shape, trained = self._head.shape, _FLOAT * self.trained
        largest = _FLOAT * max((matrix.numel() for matrix in self._matrices), default=0)

        def sharded(size: int, from_stage: int) -> int:
            return size // ranks + largest if zero_stage >= from_stage and ranks > 1 else size

        weights = sharded(trained + _FLOAT * self.frozen, 3) + self._output * self._bytes  # and the teacher's rows
        if self._bytes < _FLOAT:  # autocast's copies
            weights += (self.trained + self._output) * self._bytes
        optimizer = sharded(trained, 2) + (trained // ranks if zero_stage else 0)  # ZeRO's own master weights
        if self._settings.optimizer == "muon":
            optimizer += 2 * max(trained // ranks, largest)  # its share of the momentum and of the updates
        else:
            optimizer += sharded(2 * trained, 1)

        # The backward pass keeps about the input and the output of every product.
        kept = self._bytes * sum(layer.in_features + layer.out_features for layer in self._linears)
        attentions, norms = (sum(isinstance(m, kind) for m in self._head.modules()) for kind in (Attention, RMSNorm))
        kept += norms * 2 * _FLOAT * shape.hidden_size
        kept += attentions * self._bytes * _USUAL_KEYS * (shape.heads // shape.kv_heads + 1)  # masks and joined keys
        passes = min(self._passes, 1.5) if self._settings.recomputes(tokens) else self._passes
        states = shape.hidden_size * ((len(self._head.taps) + 1) * self._bytes + 4 * _FLOAT * self._predictions)
        loss = 4 * _FLOAT * min(ROWS_PER_CHUNK, tokens) * self._scored
        return Memory(weights, optimizer, int(tokens * (kept * passes + states)) + loss)

    def flops(self, reply_tokens: float, steps: int) -> float:
        """Forward and backward through the head and the loss, and Muon's iterations."""
        layers = sum(layer.weight.numel() * (6 if layer.weight.requires_grad else 4) for layer in self._linears)
        per_token = layers * self._passes + self._scored * self._head.shape.hidden_size * (4 * self._predictions + 2)
        return reply_tokens * per_token + steps * self.optimizer_flops

    @property
    def optimizer_flops(self) -> float:
        """In a step."""
        if self._settings.optimizer != "muon":
            return 0
        blocks = ((*blocks_of(each.shape, self._settings.muon_rows), max(each.shape)) for each in self._matrices)
        return sum(5 * count * rows**2 * (4 * columns + 2 * rows) for count, rows, columns in blocks)
