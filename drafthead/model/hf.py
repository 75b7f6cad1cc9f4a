"""The transformers backend: any stock causal model, steered through its mask, positions and cache."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from drafthead.model.architecture import attention_kinds
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.info import ModelInfo
from drafthead.model.packed import Packed
from drafthead.model.target import QUERIES_AT_ONCE, Features, Target
from drafthead.model.tree import ForwardBatch
from drafthead.model.view import CacheView


class _ViewLayer(DynamicLayer):  # type: ignore[misc]
    """One layer of our cache, in the form that a transformers model writes to."""

    def __init__(self, view: CacheView, index: int) -> None:
        super().__init__()
        self._view, self._index = view, index

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._view.write(self._index, keys.transpose(1, 2), values.transpose(1, 2))


class HFTarget(Target):
    backend = "transformers"

    def __init__(self, model_info: ModelInfo, model: Any) -> None:
        super().__init__(model_info, model)
        self.model = model
        accepted = inspect.signature(model.forward).parameters
        # The keyword was renamed, and a model swallows the one that it does not know.
        self._cache_keyword = "cache" if "cache" in accepted else "past_key_values"
        no_rows = torch.empty(0, dtype=torch.long, device=self.device)
        self._skip_logits = {"logits_to_keep": no_rows} if "logits_to_keep" in accepted else {}

    def new_cache(self) -> KVCache:
        seen = DynamicCache()  # the shapes come from a real pass, as configurations name them in many ways
        self.run(torch.zeros(1, 1, dtype=torch.long, device=self.device), (), seen)
        planes = [plane for layer in seen.layers for plane in (layer.keys, layer.values) if plane is not None]
        heads, head_size = (max(plane.shape[axis] for plane in planes) for axis in (1, 3))
        return KVCache(CacheLayout(len(seen.layers), heads, head_size, self.dtype, self.device))

    def extend(self, block: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        view = cache.reserve(block)
        adapter = Cache(layers=[_ViewLayer(view, index) for index in range(cache.layout.layers)])
        return self.run(block.tokens, layers, adapter, attention_mask=self._mask(view), position_ids=view.positions)

    def features(self, packed: Packed, layers: Collection[int]) -> Features:
        """One sample at a time, which keeps them apart in every architecture."""
        pieces = []
        for start, end in packed.spans:
            # A long one goes in pieces over a cache: the model builds a mask, and returns every layer's states.
            cache = DynamicCache(config=self.model.config) if end - start > QUERIES_AT_ONCE else None
            pieces += [
                self.run(piece, layers, cache) for piece in packed.tokens[None, start:end].split(QUERIES_AT_ONCE, 1)
            ]
        padding = (0, 0, 0, len(packed.tokens) - packed.spans[-1][1])
        return {layer: F.pad(torch.cat([found[layer][0] for found in pieces]), padding) for layer in layers}

    @torch.no_grad()
    def run(self, tokens: Tensor, layers: Collection[int], cache: Any, **steering: Any) -> Features:
        # Asking for a list of layers would save memory, but releases disagree on how it is numbered.
        states = self.model(
            input_ids=tokens,
            use_cache=cache is not None,
            output_hidden_states=True,
            **{self._cache_keyword: cache, **self._skip_logits, **steering},
        ).hidden_states
        return {layer: states[layer].to(self.dtype) for layer in layers}

    def _mask(self, view: CacheView) -> Tensor | dict[str, Tensor]:
        """A model given a 4D mask applies no window of its own, so windows are built in here."""
        config = self.model_info.config
        masks = {
            kind: view.mask(
                window=config.sliding_window if kind == "sliding_attention" else None,
                chunk=config.attention_chunk_size if kind == "chunked_attention" else None,
            )
            for kind in set(attention_kinds(config))
        }
        return masks if len(masks) > 1 else next(iter(masks.values()))
