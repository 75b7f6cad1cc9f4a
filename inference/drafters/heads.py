"""Drafting with a trained head. There is one drafter for autoregressive heads and one for parallel heads."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, TypeVar

import torch
from torch import Tensor

from drafthead.heads.autoregressive import AutoregressiveHead
from drafthead.heads.base import Head
from drafthead.heads.parallel import ParallelHead
from drafthead.inference.drafters.base import AcceptedTokens, Drafter, DraftRequest
from drafthead.inference.drafters.tree_builder import DraftTreeBuilder, Frontier
from drafthead.model.attention import CacheView
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.device import head_dtype
from drafthead.model.target import Features, Target
from drafthead.model.tree import DraftTree, ForwardBatch

State = TypeVar("State")


def head_drafter(head: Head, target: Target, int8: bool = False) -> Drafter:
    """With `int8`, the CPU kernels round the head's matrices to 8 bits, which can change drafts but not the output."""
    if isinstance(head, ParallelHead):
        return ParallelDrafter(head, target, int8)
    assert isinstance(head, AutoregressiveHead)
    return AutoregressiveDrafter(head, target, int8)


class _HeadDrafter(Drafter, Generic[State]):
    deferrable = True

    def __init__(self, head: Head, target: Target, cache_layers: int) -> None:
        self._dtype, self._device, shape = head_dtype(target.dtype), target.device, head.shape
        self.cache = KVCache(CacheLayout(cache_layers, shape.kv_heads, shape.head_size, self._dtype, self._device))
        self.layers, self.caches = head.taps, [self.cache]
        self._last_states: dict[int, State] = {}  # by slot, what drafting starts from

    def release(self, slot: int) -> None:
        self.cache.release(slot)
        self._last_states.pop(slot, None)

    def _features(self, accepted: AcceptedTokens) -> Features:
        return {layer: accepted.features[layer].to(self._dtype) for layer in self.layers}


class AutoregressiveDrafter(_HeadDrafter[Tensor]):
    """Runs the head once for each level of the tree. It keeps the [H] output that predicts the root's children."""

    def __init__(self, head: AutoregressiveHead, target: Target, int8: bool = False) -> None:
        super().__init__(head, target, cache_layers=1)
        self._head, self._embed = head.freeze(self._dtype, self._device, int8), head.embedder(target.embed)
        self._builder = DraftTreeBuilder(head.vocabulary, head.sharpness, max_frontier=math.isqrt)

    def observe(self, accepted: AcceptedTokens) -> None:
        """Cache entries made while drafting are never kept. Accepted tokens are run again on true features."""
        next_tokens = [span[1:] for span in accepted.spans]  # the features at position i are paired with token i + 1
        forward_batch = ForwardBatch.of_spans(accepted.slots, next_tokens, self._device)
        states = self._step(self._head.first_state(self._features(accepted)), forward_batch)
        self.cache.commit(accepted.slots, [range(len(span)) for span in next_tokens])
        for row, (slot, span) in enumerate(zip(accepted.slots, next_tokens, strict=True)):
            self._last_states[slot] = states[row, len(span) - 1].clone()

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        slots = [draft_request.slot for draft_request in draft_requests]
        states = torch.stack([self._last_states[slot] for slot in slots])[:, None]  # [B, W, H], with W = 1 at the root
        visible = torch.zeros(len(slots), 1, 0, dtype=torch.bool, device=self._device)

        def expand(frontier: Frontier) -> Tensor:
            nonlocal states, visible
            forward_batch = frontier.forward_batch(slots, visible)
            parent_states = states.take_along_dim(frontier.parents[..., None], 1)  # these stand in for the features
            states, visible = self._step(parent_states, forward_batch), forward_batch.visible
            return self._logits(states)

        return self._builder.grow(draft_requests, self._logits(states), expand)

    def _step(self, states: Tensor, forward_batch: ForwardBatch) -> Tensor:
        embedded = self._embed(forward_batch.tokens).to(self._dtype)
        return self._head.step(states, embedded, self.cache.reserve(forward_batch))

    def _logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self._head.lm_head(self._head.readout(states))
        return logits


class ParallelDrafter(_HeadDrafter[Features]):
    """Runs the head once for the logits of all depths. It keeps the [H] features of the token before the root."""

    def __init__(self, head: ParallelHead, target: Target, int8: bool = False) -> None:
        super().__init__(head, target, head.cache_layers)
        self._head, self._embed = head.freeze(self._dtype, self._device, int8), target.embed
        # Levels are free, so every node within the budget is expanded, and the tree is exactly the likeliest paths.
        self._builder = DraftTreeBuilder(
            head.vocabulary, head.sharpness, lambda nodes: nodes, min_frontier_probability=0, level_cost=0
        )

    def observe(self, accepted: AcceptedTokens) -> None:
        slots, features, spans = accepted.slots, self._features(accepted), [span[:-1] for span in accepted.spans]
        if self._head.cache_layers:
            self._head.write_context(features, self.cache.reserve(ForwardBatch.of_spans(slots, spans, self._device)))
            self.cache.commit(slots, [range(len(span)) for span in spans])
        for row, (slot, span) in enumerate(zip(slots, spans, strict=True)):
            self._last_states[slot] = {layer: states[row, len(span) - 1].clone() for layer, states in features.items()}

    def propose(self, draft_requests: Sequence[DraftRequest]) -> DraftTree:
        head, steps = self._head, self._head.settings.steps
        slots, configs = [each.slot for each in draft_requests], [each.tree_config for each in draft_requests]

        def open_block(tokens: Tensor) -> CacheView:
            """Reserve the cache for a [B, N] block whose tokens all attend to each other."""
            batch_size, width = tokens.shape
            depths = torch.arange(width, device=self._device).expand(batch_size, -1)
            # Serving engines end the block at a chain's last draft. That changes the earlier drafts, so do the same.
            unused = [max(steps - config.nodes, 0) if config.chain else 0 for config in configs]
            ends = width - torch.tensor(unused, device=self._device)
            visible = (depths < ends.clamp(min=1)[:, None])[:, None].expand(-1, width, -1)
            return self.cache.reserve(ForwardBatch(slots, tokens, depths, visible))

        def expand(frontier: Frontier) -> Tensor:
            child_logits: Tensor = logits[:, frontier.depth, None] + head.bias_after(frontier.tokens)
            return child_logits

        roots = torch.tensor([each.root for each in draft_requests], device=self._device)
        last = {layer: torch.stack([self._last_states[slot][layer] for slot in slots]) for layer in self.layers}
        hidden = head.draft(last, roots, lambda ids: self._embed(ids).to(self._dtype), open_block)
        logits = head.lm_head(hidden)  # [B, steps, D]
        within_steps = [replace(each, tree_config=each.tree_config.no_deeper_than(steps)) for each in draft_requests]
        return self._builder.grow(within_steps, logits[:, :1] + head.bias_after(roots[:, None]), expand)
