"""Estimates the memory and FLOPs of training a head. It reads only shapes, so the head may be on the meta device."""

import math
from typing import NamedTuple

import torch
from torch import nn

from drafthead.heads.autoregressive import AutoregressiveHead
from drafthead.heads.base import Head
from drafthead.heads.dflash import DFlash
from drafthead.heads.layers import Attention, RMSNorm
from drafthead.heads.own_mtp import OwnMtp
from drafthead.heads.parallel import ParallelHead
from drafthead.model.device import head_dtype
from drafthead.training.loss import rows_per_chunk
from drafthead.training.optimizer import block_layout, parameter_groups
from drafthead.training.settings import TrainSettings

_FP32_BYTES = 4
_KEYS_PER_QUERY = 400  # a typical count in the attention chunks whose activations are kept, not recomputed
_FLASH_BACKWARD_BYTES = 16  # for each element of the queries: six tensors in 16 bits, and one sum in float32


class Memory(NamedTuple):
    """Bytes on one rank."""

    weights: int
    optimizer: int  # including the gradients
    activations: int


class HeadCost:
    def __init__(self, head: Head, settings: TrainSettings, target_dtype: torch.dtype) -> None:
        self._head, self._settings, self._itemsize = head, settings, head_dtype(target_dtype).itemsize
        self._matrices, others = parameter_groups(head)
        self.trained = sum(parameter.numel() for parameter in (*self._matrices, *others))
        self.frozen = sum(parameter.numel() for parameter in head.parameters()) - self.trained
        outputs = head.output_layers()
        self._linears = [each for each in head.modules() if isinstance(each, nn.Linear) and each not in outputs]
        self._output_parameters = head.shape.draft_vocab_size * head.shape.hidden_size
        self._softmax_size = min(settings.loss_tokens or head.shape.draft_vocab_size, head.shape.draft_vocab_size)
        steps: float = head.settings.steps
        share = getattr(head.settings, "anchor_share", 1.0)
        if isinstance(head, DFlash):
            steps = head.settings.mean_training_steps
        self._predictions = steps * share  # predictions per reply token
        self._passes = 1.0  # passes through each layer per reply token
        if isinstance(head, AutoregressiveHead):
            self._passes = steps
        elif isinstance(head, ParallelHead) and head.cache_layers:
            self._passes = (steps + 1) * share

    def memory(self, tokens: int, world_size: int, zero_stage: int, on_gpu: bool = False) -> Memory:
        """For a micro-batch of `tokens` that are all reply tokens, which is the worst case."""
        shape, trained = self._head.shape, _FP32_BYTES * self.trained
        largest = _FP32_BYTES * max((matrix.numel() for matrix in self._matrices), default=0)

        def partitioned(size: int, from_stage: int) -> int:
            return size // world_size + largest if zero_stage >= from_stage and world_size > 1 else size

        weights = partitioned(trained + _FP32_BYTES * self.frozen, 3)
        weights += self._output_parameters * self._itemsize  # the target's output layer, which makes the labels
        if self._itemsize < _FP32_BYTES:  # autocast's copies
            weights += (self.trained + self._output_parameters) * self._itemsize
        optimizer = partitioned(trained, 2) + (trained // world_size if zero_stage else 0)  # ZeRO's own master weights
        if self._settings.optimizer == "muon":
            optimizer += 2 * max(trained // world_size, largest)  # this rank's share of the momentum and of the updates
        else:
            optimizer += partitioned(2 * trained, 1)

        # The backward pass keeps about the input and the output of every product.
        kept = self._itemsize * sum(layer.in_features + layer.out_features for layer in self._linears)
        attentions, norms = (sum(isinstance(m, kind) for m in self._head.modules()) for kind in (Attention, RMSNorm))
        if isinstance(self._head, OwnMtp):  # its modules are transformers' own, and its experts are no linear layers
            attentions, norms = 1, sum("norm" in name.rpartition(".")[2] for name, _ in self._head.named_modules())
            kept += _FP32_BYTES * self._head.routed_activations
        kept += norms * 2 * _FP32_BYTES * shape.hidden_size
        steps, is_parallel = self._head.settings.steps, isinstance(self._head, ParallelHead)
        is_flash = self._itemsize < _FP32_BYTES if on_gpu else self._itemsize == _FP32_BYTES and not is_parallel
        if not is_flash:  # masks and keys
            kept += attentions * self._itemsize * _KEYS_PER_QUERY * (shape.heads // shape.kv_heads + 1)
        elif not is_parallel:  # a draft's own keys and values, of which an unrolled step has (steps - 1) / 2 on average
            kept += attentions * self._itemsize * (steps - 1) * shape.kv_heads * shape.head_size
        passes = min(self._passes, 1.5) if self._settings.recomputes(tokens) else self._passes
        # Features take one vector for each layer that is read, and each prediction a few in float32.
        states = shape.hidden_size * ((len(self._head.taps) + 1) * self._itemsize + 4 * _FP32_BYTES * self._predictions)
        rows = min(rows_per_chunk(self._softmax_size, on_gpu), math.ceil(tokens * self._predictions))
        loss = 4 * _FP32_BYTES * rows * self._softmax_size
        # FlashAttention's backward pass has buffers for a query at every position. It runs once the loss's are freed.
        queries = tokens * (steps + 1 if is_parallel else 1) if is_flash and attentions else 0
        flash = _FLASH_BACKWARD_BYTES * queries * shape.heads * shape.head_size
        return Memory(weights, optimizer, int(tokens * (kept * passes + states)) + max(loss, flash))

    def flops(self, reply_tokens: float, steps: int) -> float:
        """The forward and backward passes through the head and the loss, plus Muon's Newton-Schulz iterations."""
        layers = sum(layer.weight.numel() * (6 if layer.weight.requires_grad else 4) for layer in self._linears)
        layers += 6 * self._head.routed_parameters if isinstance(self._head, OwnMtp) else 0
        loss = self._softmax_size * self._head.shape.hidden_size * (4 * self._predictions + 2)
        return reply_tokens * (layers * self._passes + loss) + steps * self._optimizer_flops_per_step()

    def _optimizer_flops_per_step(self) -> float:
        if self._settings.optimizer != "muon":
            return 0
        blocks = ((*block_layout(each.shape, self._settings.muon_rows), max(each.shape)) for each in self._matrices)
        return sum(5 * count * rows**2 * (4 * columns + 2 * rows) for count, rows, columns in blocks)
