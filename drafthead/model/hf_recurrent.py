"""The transformers backend on the model's own cache, which rolls back but cannot branch, so it verifies chains."""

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
    """One transformers cache for each slot. Committing rolls its state back to the last accepted token."""

    def __init__(self, config: Any, device: torch.device, token_bytes: int) -> None:
        super().__init__(CacheLayout(0, 1, 1, torch.float32, device))
        self._config, self.token_bytes = config, token_bytes
        self._caches: dict[int, Any] = {}
        self._tentative: dict[int, int] = {}  # by slot, the length of the chain that is being verified

    def open(self, slot: int, tokens: int, tentative: bool) -> Any:
        if slot not in self._caches:
            self._caches[slot] = DynamicCache(config=self._config)
        if tentative:  # rolling back needs a state for each token, which would be too much memory for a prompt
            self._caches[slot].activate_past_recording(recurrent_states_to_keep=tokens - 1)
            self._tentative[slot] = tokens
        return self._caches[slot]

    def commit(self, slots: Sequence[int], counts: Sequence[int]) -> None:
        super().commit(slots, counts)
        for slot, count in zip(slots, counts, strict=True):
            if slot in self._tentative:
                self._caches[slot].crop(count - self._tentative.pop(slot))

    def release(self, slot: int) -> None:
        for by_slot in (self.lengths, self._caches, self._tentative):
            by_slot.pop(slot, None)


class RecurrentTarget(HFTarget):
    """The sequences of a batch run one by one, each on a cache of its own, whatever that holds."""

    chains_only = True
    runs_batches = False

    def _trial_cache(self) -> Any:
        """A transformers cache after a pass over one token, which shows the shapes of what the model keeps."""
        trial = DynamicCache(config=self.model.config)
        self.run(torch.zeros(1, 1, dtype=torch.long, device=self.device), (), trial)
        return trial

    def new_cache(self) -> KVCache:
        trial = self._trial_cache()  # only the attention layers take memory per token
        tensors = [getattr(layer, name, None) for layer in trial.layers for name in ("keys", "values")]
        return RecurrentCache(
            self.model.config, self.device, sum(tensor.nbytes for tensor in tensors if tensor is not None)
        )

    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        assert isinstance(cache, RecurrentCache)
        width, outputs = forward_batch.tokens.shape[1], list[Features]()
        lengths = (forward_batch.depths.amax(1) + 1).tolist()
        for slot, tokens, length in zip(forward_batch.slots, forward_batch.tokens, lengths, strict=True):
            positions = torch.arange(length, device=self.device)[None] + cache.lengths.get(slot, 0)
            hf_cache = cache.open(slot, length, forward_batch.tentative)
            with forward_batch.images.part([len(outputs)], length).given_to(self.model):
                outputs.append(self.run(tokens[None, :length], layers, hf_cache, position_ids=positions))
        return {
            layer: torch.cat([F.pad(output[layer], (0, 0, 0, width - output[layer].shape[1])) for output in outputs])
            for layer in layers
        }
