"""Drafting with a block head: one pass gives every depth's distribution, and the tree is their likeliest paths."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from drafthead.heads.parallel import ParallelHead
from drafthead.inference.drafters.base import AcceptedTokens, DraftRequest
from drafthead.inference.drafters.tree_builder import DraftTreeBuilder, Frontier
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.device import head_dtype
from drafthead.model.target import Features, Target
from drafthead.model.tree import DraftTree, ForwardBatch
from drafthead.model.view import CacheView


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

    def propose(self, stems: Sequence[DraftRequest]) -> DraftTree:
        head, slots, steps = self._head, [stem.slot for stem in stems], self._head.settings.steps

        def open_block(tokens: Tensor) -> CacheView:
            batch, width = tokens.shape
            depths = torch.arange(width, device=self._device).expand(batch, -1)
            # Serving engines end the block with a chain's last draft, and the slots before it notice.
            unused = [max(steps - stem.budget.nodes, 0) if stem.budget.chain else 0 for stem in stems]
            ends = width - torch.tensor(unused, device=self._device)
            visible = (depths < ends.clamp(min=1)[:, None])[:, None].expand(-1, width, -1)
            return self.cache.reserve(ForwardBatch(slots, tokens, depths, visible))

        def expand(frontier: Frontier) -> Tensor:
            following: Tensor = logits[:, frontier.depth, None] + head.bias_after(frontier.tokens)
            return following

        roots = torch.tensor([stem.root for stem in stems], device=self._device)
        last = {layer: torch.stack([self._last[slot][layer] for slot in slots]) for layer in self.layers}
        logits = head.lm_head(head.draft(last, roots, lambda ids: self._embed(ids).to(self._dtype), open_block))
        stems = [replace(stem, budget=stem.budget.no_deeper_than(steps)) for stem in stems]
        return self._grower.grow(stems, logits[:, :1] + head.bias_after(roots[:, None]), expand)

    def release(self, slot: int) -> None:
        self.cache.release(slot)
        self._last.pop(slot, None)
