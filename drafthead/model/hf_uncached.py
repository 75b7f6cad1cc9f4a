"""The transformers backend for a model whose cache cannot be rolled back. Each pass reads the whole text again.

That is exact for any causal model, and enough to write replies and to count accepted drafts. But it is slow.
"""

from collections import defaultdict
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.model.architecture import position_inputs
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.hf import HFTarget
from drafthead.model.target import Features
from drafthead.model.tree import ForwardBatch


class TextCache(KVCache):
    """It holds each slot's tokens, of which the committed ones come first."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(CacheLayout(0, 1, 1, torch.float32, device))
        self._texts: dict[int, Tensor] = defaultdict(lambda: torch.empty(0, dtype=torch.long, device=device))

    def append(self, slot: int, tokens: Tensor) -> Tensor:
        self._texts[slot] = torch.cat([self._texts[slot][: self.lengths.get(slot, 0)], tokens])
        return self._texts[slot]

    def release(self, slot: int) -> None:
        super().release(slot)
        self._texts.pop(slot, None)


class UncachedTarget(HFTarget):
    chains_only = True
    runs_batches = False
    feature_chunk = None
    reads_images = False

    def new_cache(self) -> KVCache:
        return TextCache(self.device)

    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        assert isinstance(cache, TextCache)
        width, rows = forward_batch.tokens.shape[1], defaultdict(list)
        lengths = (forward_batch.depths.amax(1) + 1).tolist()
        for slot, tokens, length in zip(forward_batch.slots, forward_batch.tokens, lengths, strict=True):
            text = cache.append(slot, tokens[:length])[None]
            for layer, states in self.run(text, layers, None, **position_inputs(self.model, text)).items():
                rows[layer].append(F.pad(states[:, -length:], (0, 0, 0, width - length)))
        return {layer: torch.cat(states) for layer, states in rows.items()}
