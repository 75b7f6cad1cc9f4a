"""Drafting with a trained head. There is one drafter for autoregressive heads and one for parallel heads."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from drafthead.heads.autoregressive import AutoregressiveHead
from drafthead.heads.base import Head
from drafthead.heads.parallel import ParallelHead
from drafthead.inference.drafters.model_based import ModelBasedDrafter, Roots, no_ancestors
from drafthead.inference.drafters.tree_builder import DraftTreeBuilder, Frontier
from drafthead.inference.policy import TreeConfig
from drafthead.kernels.approximate import ShortlistOutput, rounded_linear
from drafthead.kernels.attention import PageTable
from drafthead.model.attention import CacheView
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.device import head_dtype
from drafthead.model.graphs import Tensors
from drafthead.model.target import Features, Target
from drafthead.model.tree import ForwardBatch

_SAMPLED_STEPS, _FREQUENT_TOKENS = 8, 2048


def head_drafter(head: Head, target: Target, approximate: bool = False) -> ModelBasedDrafter:
    """With `approximate`, a CPU takes cheaper matmuls for the head, which can change drafts but not the output."""
    if isinstance(head, ParallelHead):
        return ParallelDrafter(head, target, approximate)
    assert isinstance(head, AutoregressiveHead)
    return AutoregressiveDrafter(head, target, approximate)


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

    def __init__(self, head: AutoregressiveHead, target: Target, approximate: bool = False) -> None:
        self._head = head.freeze(head_dtype(target.dtype), target.device, approximate)
        self._embed = head.embedder(target.embed)
        super().__init__(head, target, DraftTreeBuilder(head.vocabulary.int(), head.sharpness, math.isqrt))
        if isinstance(output := head.lm_head.forward, ShortlistOutput) and not output.estimate:
            output.lower_rank(self._typical_readouts(output.rows, texts=max(output.rank // 2, 64)))

    @torch.inference_mode()
    def _typical_readouts(self, rows: Tensor, texts: int) -> Tensor:
        """[R, H] inputs of the output layer, which has these rows, from texts that the head writes with no target.

        It chooses among the first tokens, which in most vocabularies are the frequent ones, and a sample of the others.
        """
        head, generator, cache = self._head, torch.Generator().manual_seed(0), KVCache(self.cache.layout)
        choices = torch.arange(_FREQUENT_TOKENS, len(rows), len(rows) // _FREQUENT_TOKENS)
        choices = torch.cat([torch.arange(_FREQUENT_TOKENS), choices])
        score = rounded_linear(rows[choices], None, 8, self._dtype)
        slots, readouts = range(texts), []
        tokens = head.vocabulary[torch.randint(len(rows), (len(slots), 1), generator=generator)]
        states = head.first_state(dict.fromkeys(head.taps, self._embed(tokens).to(self._dtype)))
        for _ in range(_SAMPLED_STEPS):
            view = cache.view(ForwardBatch.of_spans(slots, tokens.tolist(), cache.device))
            states = head.step(states, self._embed(tokens).to(self._dtype), view)
            cache.commit(slots, [1] * len(slots))
            readouts.append(head.readout(states)[:, 0].nan_to_num(0, 0, 0))
            totals = score(readouts[-1]).float().softmax(1).cumsum(1)
            picked = (totals < torch.rand(len(slots), 1, generator=generator)).sum(1, keepdim=True)
            tokens = head.vocabulary[choices[picked.clamp(max=len(choices) - 1)]]
        return torch.stack(readouts[1:], 1).flatten(0, 1)  # the first step had no true features

    def read(self, forward_batch: ForwardBatch) -> Tensor:
        return self._step(self._head.first_state(self._features_of(forward_batch)), forward_batch)

    def start(self, roots: Roots) -> tuple[Tensor, Tensors]:
        return self._head.logits(roots.states), {"states": roots.states, "visible": no_ancestors(roots)}

    def expand(
        self, slots: Sequence[int], table: PageTable, frontier: Frontier, carried: Tensors
    ) -> tuple[Tensor, Tensors]:
        """The parents' states stand in for the features."""
        forward_batch, states = frontier.forward_batch(slots, table, carried["visible"]), carried["states"]
        states = self._step(
            states.gather(1, frontier.parents[..., None].expand(-1, -1, states.shape[2])), forward_batch
        )
        return self._head.logits(states), {"states": states, "visible": forward_batch.visible}

    def _step(self, states: Tensor, forward_batch: ForwardBatch) -> Tensor:
        embedded = self._embed(forward_batch.tokens).to(self._dtype)
        return self._head.step(states, embedded, self.cache.view(forward_batch))


class ParallelDrafter(_HeadDrafter):
    """Runs the head once for the logits of all depths."""

    def __init__(self, head: ParallelHead, target: Target, approximate: bool = False) -> None:
        self._head, self._embed = head.freeze(head_dtype(target.dtype), target.device, approximate), target.embed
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

    def start(self, roots: Roots) -> tuple[Tensor, Tensors]:
        head = self._head

        def open_block(tokens: Tensor) -> CacheView:
            """The cache for a [B, N] block whose tokens all attend to each other."""
            batch_size, width = tokens.shape
            depths = torch.arange(width, device=tokens.device).expand(batch_size, -1)
            # Serving engines end the block at a chain's last draft. That changes the earlier drafts, so do the same.
            ends = (roots.chain_lengths + (width - head.settings.steps)).clamp(min=1)
            visible = (depths < ends[:, None])[:, None].expand(-1, width, -1)
            return self.cache.view(ForwardBatch(roots.slots, tokens, depths, visible, roots.table))

        layers = dict.fromkeys(self.layers)
        last = dict(zip(layers, roots.states[:, 0].chunk(len(layers), dim=1), strict=True))
        hidden = head.draft(last, roots.tokens, self._embed, open_block)
        logits = head.lm_head(hidden)  # [B, steps, D]
        return head.logits_after(hidden[:, 0], logits[:, 0], roots.tokens[:, None]), {
            "hidden": hidden,
            "logits": logits,
        }

    def expand(
        self, slots: Sequence[int], table: PageTable, frontier: Frontier, carried: Tensors
    ) -> tuple[Tensor, Tensors]:
        hidden, logits = (carried[name][:, frontier.depth] for name in ("hidden", "logits"))
        return self._head.logits_after(hidden, logits, frontier.tokens), carried
