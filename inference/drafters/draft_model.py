"""Drafting with a smaller model of the same vocabulary, on any device."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from drafthead.inference.drafters.base import AcceptedTokens, DraftRequest
from drafthead.inference.drafters.tree_builder import DraftTreeBuilder, Frontier
from drafthead.model.device import synchronize
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, ForwardBatch

# A level costs a whole pass of the model, so it takes likelier nodes to repay it than a head's does.
_WORTH_A_LEVEL = 0.25
_TIMED_PASSES = 4


class ModelDrafter:
    """Its cache holds the text up to and including the root."""

    layers: Collection[int] = ()

    def __init__(self, model: Target, target: Target, sharpness: Sequence[float] = (1.0,), cost: float = 0.1) -> None:
        """`cost` is that of the model's pass, in the target's."""
        self._model, self.cache = model, model.new_cache()
        self._shared = min(model.vocab_size, target.vocab_size)  # the rest are padding rows
        vocabulary = torch.arange(self._shared, device=model.device)
        self._grower = DraftTreeBuilder(vocabulary, sharpness, math.isqrt, _WORTH_A_LEVEL, cost)
        self._root_states: dict[int, Tensor] = {}

    def observe(self, commit: AcceptedTokens) -> None:
        runs = [
            [min(token, self._shared - 1) for token in (run[1:] if slot in self._root_states else run)]
            for slot, run in zip(commit.slots, commit.runs, strict=True)
        ]
        states = self._run(ForwardBatch.of_runs(commit.slots, runs, self._model.device))
        self.cache.commit(commit.slots, [range(len(run)) for run in runs])
        for row, (slot, run) in enumerate(zip(commit.slots, runs, strict=True)):
            self._root_states[slot] = states[row, len(run) - 1].clone()

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        slots = [draft_request.slot for draft_request in draft_requests]
        visible = torch.zeros(len(slots), 1, 0, dtype=torch.bool, device=self._model.device)

        def expand(frontier: Frontier) -> Tensor:
            nonlocal visible
            forward_batch = frontier.forward_batch(slots, visible)
            visible = forward_batch.visible
            return self._logits(self._run(forward_batch))

        roots = torch.stack([self._root_states[slot] for slot in slots])[:, None]
        return self._grower.grow(draft_requests, self._logits(roots), expand)

    def release(self, slot: int) -> None:
        self.cache.release(slot)
        self._root_states.pop(slot, None)

    def _run(self, forward_batch: ForwardBatch) -> Tensor:
        # Past the end of its own context the model stays at its last position: poor drafts, but no failure.
        kv_budget = [
            [self._model.model_info.context - 1 - self.cache.lengths.get(slot, 0)] for slot in forward_batch.slots
        ]
        forward_batch = replace(
            forward_batch,
            depths=forward_batch.depths.minimum(torch.tensor(kv_budget, device=forward_batch.depths.device)),
        )
        return self._model.extend(forward_batch, self.cache, [self._model.last_layer])[self._model.last_layer]

    def _logits(self, states: Tensor) -> Tensor:
        return self._model.logits(states)[..., : self._shared]


@torch.inference_mode()
def seconds_per_pass(model: Target) -> float:
    cache, timings = model.new_cache(), []
    for _ in range(_TIMED_PASSES):
        started = time.perf_counter()
        model.logits(
            model.extend(ForwardBatch.of_runs([0], [[0]], model.device), cache, [model.last_layer])[model.last_layer]
        )
        synchronize(model.device)
        timings.append(time.perf_counter() - started)
    return min(timings)
