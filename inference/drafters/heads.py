"""Drafting with a block head: one pass gives every depth's distribution, and the tree is their likeliest paths."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from drafthead.heads.autoregressive import AutoregressiveHead
from drafthead.heads.base import Head
from drafthead.heads.parallel import ParallelHead
from drafthead.inference.drafters.base import AcceptedTokens, Drafter, DraftRequest
from drafthead.inference.drafters.tree_builder import DraftTreeBuilder, Frontier
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.device import head_dtype
from drafthead.model.target import Features, Target
from drafthead.model.tree import DraftTree, ForwardBatch
from drafthead.model.view import CacheView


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

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        slots = [draft_request.slot for draft_request in draft_requests]
        state = torch.stack([self._root_states[slot] for slot in slots])[:, None]
        visible = torch.zeros(len(slots), 1, 0, dtype=torch.bool, device=self._device)

        def expand(frontier: Frontier) -> Tensor:
            nonlocal state, visible
            forward_batch = frontier.forward_batch(slots, visible)
            # A node's token goes with its parent's output.
            state, visible = (
                self._step(state.take_along_dim(frontier.origins[..., None], 1), forward_batch),
                forward_batch.visible,
            )
            return self._logits(state)

        return self._grower.grow(draft_requests, self._logits(state), expand)

    def release(self, slot: int) -> None:
        self.cache.release(slot)
        self._root_states.pop(slot, None)

    def _step(self, state: Tensor, forward_batch: ForwardBatch) -> Tensor:
        return self._head.step(
            state, self._embed(forward_batch.tokens).to(self._dtype), self.cache.reserve(forward_batch)
        )

    def _logits(self, state: Tensor) -> Tensor:
        logits: Tensor = self._head.lm_head(self._head.readout(state))
        return logits


class ParallelDrafter:
    def __init__(self, head: ParallelHead, target: Target, int8: bool = False) -> None:
        self._dtype, self._device = head_dtype(target.dtype), target.device
        self._head, self._embed = head.freeze(self._dtype, self._device, int8), target.embed
        self.layers, shape = head.taps, head.shape
        self.cache = KVCache(CacheLayout(head.cache_layers, shape.kv_heads, shape.head_size, self._dtype, self._device))
        # Levels cost no pass, so every node that could have a child in the tree gets some: the tree is the best one.
        self._grower = DraftTreeBuilder(
            head.vocabulary, head.sharpness, lambda nodes: nodes, worth_a_level=0, level_cost=0
        )
        self._last: dict[int, Features] = {}

    def observe(self, commit: AcceptedTokens) -> None:
        features = {layer: commit.features[layer].to(self._dtype) for layer in self.layers}
        read = [run[:-1] for run in commit.runs]
        if self._head.cache_layers:
            self._head.write_context(
                features, self.cache.reserve(ForwardBatch.of_runs(commit.slots, read, self._device))
            )
            self.cache.commit(commit.slots, [range(len(run)) for run in read])
        for row, (slot, run) in enumerate(zip(commit.slots, read, strict=True)):
            self._last[slot] = {layer: states[row, len(run) - 1].clone() for layer, states in features.items()}

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        head, slots, steps = (
            self._head,
            [draft_request.slot for draft_request in draft_requests],
            self._head.settings.steps,
        )

        def open_block(tokens: Tensor) -> CacheView:
            batch, width = tokens.shape
            depths = torch.arange(width, device=self._device).expand(batch, -1)
            # Serving engines end the block with a chain's last draft, and the slots before it notice.
            unused = [
                max(steps - draft_request.tree_config.nodes, 0) if draft_request.tree_config.chain else 0
                for draft_request in draft_requests
            ]
            ends = width - torch.tensor(unused, device=self._device)
            visible = (depths < ends.clamp(min=1)[:, None])[:, None].expand(-1, width, -1)
            return self.cache.reserve(ForwardBatch(slots, tokens, depths, visible))

        def expand(frontier: Frontier) -> Tensor:
            following: Tensor = logits[:, frontier.depth, None] + head.bias_after(frontier.tokens)
            return following

        roots = torch.tensor([draft_request.root for draft_request in draft_requests], device=self._device)
        last = {layer: torch.stack([self._last[slot][layer] for slot in slots]) for layer in self.layers}
        logits = head.lm_head(head.draft(last, roots, lambda ids: self._embed(ids).to(self._dtype), open_block))
        draft_requests = [
            replace(draft_request, tree_config=draft_request.tree_config.no_deeper_than(steps))
            for draft_request in draft_requests
        ]
        return self._grower.grow(draft_requests, logits[:, :1] + head.bias_after(roots[:, None]), expand)

    def release(self, slot: int) -> None:
        self.cache.release(slot)
        self._last.pop(slot, None)


def head_drafter(head: Head, target: Target, int8: bool = False) -> Drafter:
    if isinstance(head, ParallelHead):
        return ParallelDrafter(head, target, int8)
    assert isinstance(head, AutoregressiveHead)
    return AutoregressiveDrafter(head, target, int8)
