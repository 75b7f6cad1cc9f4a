"""Drafting with a trained head. There is one drafter for autoregressive heads and one for parallel heads."""

import math

import torch
from torch import Tensor

from drafthead.heads.autoregressive import AutoregressiveHead
from drafthead.heads.base import Head
from drafthead.heads.parallel import ParallelHead
from drafthead.inference.drafters.base import Drafter
from drafthead.inference.drafters.model_based import ModelBasedDrafter, Roots, no_ancestors
from drafthead.inference.drafters.tree_builder import DraftTreeBuilder, Expand, Frontier
from drafthead.inference.policy import TreeConfig
from drafthead.model.attention import CacheView
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.device import head_dtype
from drafthead.model.target import Features, Target
from drafthead.model.tree import ForwardBatch


def head_drafter(head: Head, target: Target, int8: bool = False) -> Drafter:
    """With `int8`, the CPU kernels round the head's matrices to 8 bits, which can change drafts but not the output."""
    if isinstance(head, ParallelHead):
        return ParallelDrafter(head, target, int8)
    assert isinstance(head, AutoregressiveHead)
    return AutoregressiveDrafter(head, target, int8)


class _HeadDrafter(ModelBasedDrafter):
    shift = 1  # the features at position i are paired with token i + 1

    def __init__(self, head: Head, target: Target, builder: DraftTreeBuilder) -> None:
        self.layers, self._dtype, shape = head.taps, head_dtype(target.dtype), head.shape
        layout = CacheLayout(head.cache_layers, shape.kv_heads, shape.head_size, self._dtype, target.device)
        super().__init__(KVCache(layout), builder)

    def _features_of(self, forward_batch: ForwardBatch) -> Features:
        assert forward_batch.table
        features = self._features.read(forward_batch.table, forward_batch.depths)
        return {layer: features[layer].to(self._dtype) for layer in self.layers}


class AutoregressiveDrafter(_HeadDrafter):
    """Runs the head once for each level of the tree."""

    def __init__(self, head: AutoregressiveHead, target: Target, int8: bool = False) -> None:
        self._head = head.freeze(head_dtype(target.dtype), target.device, int8)
        self._embed = head.embedder(target.embed)
        super().__init__(head, target, DraftTreeBuilder(head.vocabulary.int(), head.sharpness, math.isqrt))

    def read(self, forward_batch: ForwardBatch) -> Tensor:
        return self._step(self._head.first_state(self._features_of(forward_batch)), forward_batch)

    def start(self, roots: Roots) -> tuple[Tensor, Expand]:
        states, visible = roots.states, no_ancestors(roots)

        def expand(frontier: Frontier) -> Tensor:
            nonlocal states, visible
            forward_batch = frontier.forward_batch(roots.slots, roots.table, visible)
            # The parents' states stand in for the features.
            parent_states = states.gather(1, frontier.parents[..., None].expand(-1, -1, states.shape[2]))
            states, visible = self._step(parent_states, forward_batch), forward_batch.visible
            return self._head.logits(states)

        return self._head.logits(states), expand

    def _step(self, states: Tensor, forward_batch: ForwardBatch) -> Tensor:
        embedded = self._embed(forward_batch.tokens).to(self._dtype)
        return self._head.step(states, embedded, self.cache.view(forward_batch))


class ParallelDrafter(_HeadDrafter):
    """Runs the head once for the logits of all depths."""

    def __init__(self, head: ParallelHead, target: Target, int8: bool = False) -> None:
        self._head, self._embed = head.freeze(head_dtype(target.dtype), target.device, int8), target.embed
        # Levels are free, so every node within the budget is expanded, and the tree is exactly the likeliest paths.
        builder = DraftTreeBuilder(head.vocabulary.int(), head.sharpness, int, min_frontier_probability=0, level_cost=0)
        super().__init__(head, target, builder)

    def within_reach(self, tree_config: TreeConfig) -> TreeConfig:
        return tree_config.no_deeper_than(self._head.settings.steps)

    def headroom(self, tree_config: TreeConfig) -> int:
        return 1 + self._head.settings.steps

    def read(self, forward_batch: ForwardBatch) -> Tensor:
        """The state is the features themselves, side by side."""
        features = self._features_of(forward_batch)
        if self._head.cache_layers:
            self._head.write_context(features, self.cache.view(forward_batch))
        return torch.cat(list(features.values()), dim=2)

    def start(self, roots: Roots) -> tuple[Tensor, Expand]:
        head = self._head

        def open_block(tokens: Tensor) -> CacheView:
            """The cache for a [B, N] block whose tokens all attend to each other."""
            batch_size, width = tokens.shape
            depths = torch.arange(width, device=tokens.device).expand(batch_size, -1)
            # Serving engines end the block at a chain's last draft. That changes the earlier drafts, so do the same.
            ends = (roots.chain_lengths + (width - head.settings.steps)).clamp(min=1)
            visible = (depths < ends[:, None])[:, None].expand(-1, width, -1)
            return self.cache.view(ForwardBatch(roots.slots, tokens, depths, visible, roots.table))

        def expand(frontier: Frontier) -> Tensor:
            return head.logits_after(hidden[:, frontier.depth], logits[:, frontier.depth], frontier.tokens)

        layers = dict.fromkeys(self.layers)
        last = dict(zip(layers, roots.states[:, 0].chunk(len(layers), dim=1), strict=True))
        hidden = head.draft(last, roots.tokens, self._embed, open_block)
        logits = head.lm_head(hidden)  # [B, steps, D]
        return head.logits_after(hidden[:, 0], logits[:, 0], roots.tokens[:, None]), expand
