"""Targets with recurrent layers. Their state has no rows to pick a path from, so they verify chains only."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from transformers import DynamicCache

from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.hf import HFTarget
from drafthead.model.target import Features
from drafthead.model.tree import ForwardBatch


class RecurrentCache(KVCache):
    """A transformers cache per slot, which takes back the end of a chain that was not accepted."""

    def __init__(self, config: Any, device: torch.device, token_bytes: int) -> None:
        super().__init__(CacheLayout(0, 1, 1, torch.float32, device))
        self._config, self.token_bytes = config, token_bytes
        self._caches: dict[int, Any] = {}
        self._tentative: dict[int, int] = {}

    def open(self, slot: int, tokens: int, tentative: bool) -> Any:
        if slot not in self._caches:
            self._caches[slot] = DynamicCache(config=self._config)
        if tentative:  # recording keeps a state per token, which a prompt could not afford
            self._caches[slot].activate_past_recording(recurrent_states_to_keep=tokens - 1)
            self._tentative[slot] = tokens
        return self._caches[slot]

    def commit(self, slots: Sequence[int], paths: Sequence[Sequence[int]]) -> None:
        for slot, path in zip(slots, paths, strict=True):
            self.lengths[slot] = self.lengths.get(slot, 0) + len(path)
            if slot in self._tentative:
                self._caches[slot].crop(len(path) - self._tentative.pop(slot))

    def release(self, slot: int) -> None:
        for by_slot in (self.lengths, self._caches, self._tentative):
            by_slot.pop(slot, None)


class RecurrentTarget(HFTarget):
    """Runs the sequences of a batch one by one: padding would enter the recurrent state."""

    def new_cache(self) -> KVCache:
        seen = DynamicCache(config=self.model.config)  # only its attention layers grow with the text
        self.run(torch.zeros(1, 1, dtype=torch.long, device=self.device), (), seen)
        planes = [getattr(layer, name, None) for layer in seen.layers for name in ("keys", "values")]
        return RecurrentCache(
            self.model.config, self.device, sum(plane.nbytes for plane in planes if plane is not None)
        )

    def extend(self, block: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        assert isinstance(cache, RecurrentCache)
        width, found = block.tokens.shape[1], []
        lengths = (block.depths.amax(1) + 1).tolist()
        for slot, tokens, length in zip(block.slots, block.tokens, lengths, strict=True):
            positions = torch.arange(length, device=self.device)[None] + cache.lengths.get(slot, 0)
            own = cache.open(slot, length, block.tentative)
            found.append(self.run(tokens[None, :length], layers, own, position_ids=positions))
        return {
            layer: torch.cat([F.pad(each[layer], (0, 0, 0, width - each[layer].shape[1])) for each in found])
            for layer in layers
        }
