"""Drafting with a smaller model that has the target's vocabulary. It may run on another device."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from drafthead.inference.drafters.base import AcceptedTokens, Drafter, DraftRequest
from drafthead.inference.drafters.tree_builder import DraftTreeBuilder, Frontier
from drafthead.inference.latency import Stopwatch
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, ForwardBatch

# A level costs a whole pass of the model, so it takes a likelier frontier to repay it than a head's level does.
_MIN_FRONTIER_PROBABILITY = 0.25
_TIMED_PASSES = 4


class ModelDrafter(Drafter):
    """Its KV cache holds each sequence up to and including the root, which is one token more than the target's."""

    deferrable = True

    def __init__(self, model: Target, target: Target, sharpness: Sequence[float] = (1.0,), cost: float = 0.1) -> None:
        """`cost` is the time of one pass of the model, in target passes."""
        self._model, self.cache = model, model.new_cache()
        self.caches = [self.cache]
        self._vocab_size = min(model.vocab_size, target.vocab_size)  # beyond it, either model has only padding rows
        vocabulary = torch.arange(self._vocab_size, device=model.device)
        self._builder = DraftTreeBuilder(vocabulary, sharpness, math.isqrt, _MIN_FRONTIER_PROBABILITY, cost)
        self._root_states: dict[int, Tensor] = {}  # by slot, the [H] hidden state that predicts the root's children

    def observe(self, accepted: AcceptedTokens) -> None:
        # A span's first token is in the cache already, as the previous root, unless this is the slot's first span.
        spans = [
            [min(token, self._vocab_size - 1) for token in (span[1:] if slot in self._root_states else span)]
            for slot, span in zip(accepted.slots, accepted.spans, strict=True)
        ]
        states = self._forward(ForwardBatch.of_spans(accepted.slots, spans, self._model.device))
        self.cache.commit(accepted.slots, [range(len(span)) for span in spans])
        for row, (slot, span) in enumerate(zip(accepted.slots, spans, strict=True)):
            self._root_states[slot] = states[row, len(span) - 1].clone()

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        slots = [draft_request.slot for draft_request in draft_requests]
        visible = torch.zeros(len(slots), 1, 0, dtype=torch.bool, device=self._model.device)

        def expand(frontier: Frontier) -> Tensor:
            nonlocal visible
            forward_batch = frontier.forward_batch(slots, visible)
            visible = forward_batch.visible
            return self._logits(self._forward(forward_batch))

        root_states = torch.stack([self._root_states[slot] for slot in slots])[:, None]
        return self._builder.grow(draft_requests, self._logits(root_states), expand)

    def release(self, slot: int) -> None:
        self.cache.release(slot)
        self._root_states.pop(slot, None)

    def _forward(self, forward_batch: ForwardBatch) -> Tensor:
        # Past the end of its own context, the model stays at its last position. It drafts poorly, but does not fail.
        model, depths = self._model, forward_batch.depths
        max_depths = [[model.model_info.context - 1 - self.cache.lengths.get(slot, 0)] for slot in forward_batch.slots]
        forward_batch = replace(forward_batch, depths=depths.minimum(depths.new_tensor(max_depths)))
        return model.extend(forward_batch, self.cache, [model.last_layer])[model.last_layer]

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
