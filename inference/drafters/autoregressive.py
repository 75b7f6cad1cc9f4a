"""Drafting with a stepwise head: one pass of the head per level of the tree, over a cache of its own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from drafthead.heads.autoregressive import AutoregressiveHead
from drafthead.inference.drafters.base import AcceptedTokens, DraftRequest
from drafthead.inference.drafters.tree_builder import DraftTreeBuilder, Frontier
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.device import head_dtype
from drafthead.model.target import Target
from drafthead.model.tree import DraftTree, ForwardBatch


class AutoregressiveDrafter:
    def __init__(self, head: AutoregressiveHead, target: Target, int8: bool = False) -> None:
        self._dtype, self._device = head_dtype(target.dtype), target.device
        self._head, self._embed = head.freeze(self._dtype, self._device, int8), head.embedder(target.embed)
        self.layers = head.taps
        self.cache = KVCache(CacheLayout(1, head.shape.kv_heads, head.shape.head_size, self._dtype, self._device))
        self._grower = DraftTreeBuilder(head.vocabulary, head.sharpness, width=math.isqrt)
        self._root_states: dict[int, Tensor] = {}

    def observe(self, commit: AcceptedTokens) -> None:
        """Drafted rows are never committed, accepted or not: these, from true features, take their place."""
        following = [run[1:] for run in commit.runs]
        state = self._head.first_state({layer: commit.features[layer].to(self._dtype) for layer in self.layers})
        state = self._step(state, ForwardBatch.of_runs(commit.slots, following, self._device))
        self.cache.commit(commit.slots, [range(len(run)) for run in following])
        for row, (slot, run) in enumerate(zip(commit.slots, following, strict=True)):
            self._root_states[slot] = state[row, len(run) - 1].clone()

    def propose(self, stems: Sequence[DraftRequest]) -> DraftTree:
        slots = [stem.slot for stem in stems]
        state = torch.stack([self._root_states[slot] for slot in slots])[:, None]
        visible = torch.zeros(len(slots), 1, 0, dtype=torch.bool, device=self._device)

        def expand(frontier: Frontier) -> Tensor:
            nonlocal state, visible
            block = frontier.block(slots, visible)
            # A node's token goes with its parent's output.
            state, visible = (self._step(state.take_along_dim(frontier.origins[..., None], 1), block), block.visible)
            return self._logits(state)

        return self._grower.grow(stems, self._logits(state), expand)

    def release(self, slot: int) -> None:
        self.cache.release(slot)
        self._root_states.pop(slot, None)

    def _step(self, state: Tensor, block: ForwardBatch) -> Tensor:
        return self._head.step(state, self._embed(block.tokens).to(self._dtype), self.cache.reserve(block))

    def _logits(self, state: Tensor) -> Tensor:
        logits: Tensor = self._head.lm_head(self._head.readout(state))
        return logits
