"""Drafting with a smaller model that has the target's vocabulary. It may run on another device."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from drafthead.inference.drafters.model_based import ModelBasedDrafter, Roots, no_ancestors
from drafthead.inference.drafters.tree_builder import DraftTreeBuilder, Frontier
from drafthead.inference.latency import Stopwatch
from drafthead.kernels.attention import PageTable
from drafthead.model.graphs import Tensors
from drafthead.model.target import Target
from drafthead.model.tree import ForwardBatch

# A level costs a whole pass of the model, so it takes a likelier frontier to repay it than a head's level does.
_MIN_FRONTIER_PROBABILITY = 0.25
_TIMED_PASSES = 4


class ModelDrafter(ModelBasedDrafter):
    """Its KV cache holds each sequence up to and including the root, which is one token more than the target's."""

    shift = 0

    def __init__(self, model: Target, target: Target, sharpness: Sequence[float] = (1.0,), cost: float = 0.1) -> None:
        """`cost` is the time of one pass of the model, in target passes."""
        self._model = model
        self._vocab_size = min(model.vocab_size, target.vocab_size)  # beyond it, either model has only padding rows
        vocabulary = torch.arange(self._vocab_size, dtype=torch.int32, device=model.device)
        builder = DraftTreeBuilder(vocabulary, sharpness, math.isqrt, _MIN_FRONTIER_PROBABILITY, cost)
        super().__init__(model.new_cache(), builder, model.can_capture)

    def read(self, forward_batch: ForwardBatch) -> Tensor:
        model, table = self._model, forward_batch.table
        assert table
        # Past the end of its own context, the model stays at its last position. It drafts poorly, but does not fail.
        depths = forward_batch.depths.minimum(model.model_info.context - 1 - table.lengths[:, None])
        forward_batch = replace(
            forward_batch, tokens=forward_batch.tokens.clamp(max=self._vocab_size - 1), depths=depths
        )
        return model.extend(forward_batch, self.cache, [model.last_layer])[model.last_layer]

    def start(self, roots: Roots) -> tuple[Tensor, Tensors]:
        return self._logits(roots.states), {"visible": no_ancestors(roots)}

    def expand(
        self, slots: Sequence[int], table: PageTable, frontier: Frontier, carried: Tensors
    ) -> tuple[Tensor, Tensors]:
        forward_batch = frontier.forward_batch(slots, table, carried["visible"])
        return self._logits(self.read(forward_batch)), {"visible": forward_batch.visible}

    def _logits(self, states: Tensor) -> Tensor:
        return self._model.logits(states)[..., : self._vocab_size]


@torch.inference_mode()
def seconds_per_pass(model: Target) -> float:
    """The fastest of a few passes over one token, with its logits."""
    cache, stopwatch, timings = model.new_cache(), Stopwatch(model.device), []
    for _ in range(_TIMED_PASSES):
        features = model.extend(ForwardBatch.of_spans([0], [[0]], model.device), cache, [model.last_layer])
        model.logits(features[model.last_layer])
        timings.append(stopwatch.lap())
    return min(timings)
