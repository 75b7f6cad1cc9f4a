"""The transformers backend. It verifies trees on an unmodified model by passing a mask, position ids and a cache."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from drafthead.model.architecture import attention_kinds
from drafthead.model.attention import DenseAttention
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.flash import without_cudnn_attention
from drafthead.model.info import ModelInfo
from drafthead.model.packed import PackedBatch
from drafthead.model.target import ATTENTION_CHUNK, Features, OutputLayer, Target
from drafthead.model.tree import ForwardBatch


class _ViewLayer(DynamicLayer):  # type: ignore[misc]
    """An adapter that lets a transformers model write one layer's keys and values into our KV cache."""

    def __init__(self, attention: DenseAttention, index: int) -> None:
        super().__init__()
        self._attention, self._index = attention, index

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._attention.write(self._index, keys.transpose(1, 2), values.transpose(1, 2))
        return self._attention.read(self._index, keys.shape[1::2], values.shape[1::2])


class HFTarget(Target):
    backend = "transformers"
    reads_images = True

    def __init__(self, model_info: ModelInfo, model: Any) -> None:
        super().__init__(model_info, model.get_input_embeddings(), OutputLayer.of(model, model_info.config))
        self.model = model
        accepted = inspect.signature(model.forward).parameters
        # transformers renamed this keyword, and a model's **kwargs silently swallow the wrong one.
        self._cache_keyword = "cache" if "cache" in accepted else "past_key_values"
        no_rows = torch.empty(0, dtype=torch.long, device=self.device)
        self._skip_logits = {"logits_to_keep": no_rows} if "logits_to_keep" in accepted else {}

    def new_cache(self) -> KVCache:
        trial = DynamicCache()  # a real pass gives the shapes, which configurations name in many different ways
        self.run(torch.zeros(1, 1, dtype=torch.long, device=self.device), (), trial)
        tensors = [tensor for layer in trial.layers for tensor in (layer.keys, layer.values) if tensor is not None]
        heads, head_size = (max(tensor.shape[axis] for tensor in tensors) for axis in (1, 3))
        return KVCache(CacheLayout(len(trial.layers), heads, head_size, self.dtype, self.device))

    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        view = cache.view(forward_batch)
        adapter = Cache(layers=[_ViewLayer(view.dense, index) for index in range(cache.layout.layers)])
        inputs = {"attention_mask": self._mask(view.dense), "position_ids": view.positions}
        with forward_batch.images.given_to(self.model):
            return self.run(forward_batch.tokens, layers, adapter, **inputs)

    @without_cudnn_attention()
    def features(self, packed: PackedBatch, layers: Collection[int]) -> Features:
        """Samples run one at a time, because not every architecture can be kept from attending across them."""
        chunks = []
        for start, end in packed.spans:
            # A long sample runs in chunks over a cache, which bounds the model's mask and its list of hidden states.
            cache = DynamicCache(config=self.model.config) if end - start > ATTENTION_CHUNK else None
            chunks += [
                self.run(chunk, layers, cache) for chunk in packed.tokens[None, start:end].split(ATTENTION_CHUNK, 1)
            ]
        padding = (0, 0, 0, len(packed.tokens) - packed.spans[-1][1])
        return {layer: F.pad(torch.cat([states[layer][0] for states in chunks]), padding) for layer in layers}

    @torch.no_grad()
    def run(self, tokens: Tensor, layers: Collection[int], cache: Any, **inputs: Any) -> Features:
        # Asking only for `layers` would save memory, but releases of transformers number such a list differently.
        states = self.model(
            input_ids=tokens,
            use_cache=cache is not None,
            output_hidden_states=True,
            **{self._cache_keyword: cache, **self._skip_logits, **inputs},
        ).hidden_states
        return {layer: states[layer].to(self.dtype) for layer in layers}

    def _mask(self, attention: DenseAttention) -> Tensor | dict[str, Tensor]:
        """A model that is given a 4D mask applies no sliding window itself, so each type of layer gets its own mask."""
        config = self.model_info.config
        masks = {
            kind: attention.mask(
                window=config.sliding_window if kind == "sliding_attention" else None,
                chunk=config.attention_chunk_size if kind == "chunked_attention" else None,
            )
            for kind in set(attention_kinds(config))
        }
        return masks if len(masks) > 1 else next(iter(masks.values()))
