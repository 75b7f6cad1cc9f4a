"""The transformers backend. It verifies trees on an unmodified model by passing a mask, position ids and a cache."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from drafthead.model.architecture import CACHE_KEYWORDS, attention_spans, position_inputs
from drafthead.model.attention import DenseAttention
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.flash import without_cudnn_attention
from drafthead.model.info import ModelInfo
from drafthead.model.packed import PackedBatch
from drafthead.model.readout import Readout, dense_weights, is_plain_linear
from drafthead.model.taps import Taps, widened
from drafthead.model.target import ATTENTION_CHUNK, Features, Target
from drafthead.model.tree import ForwardBatch


class ViewLayer(DynamicLayer):  # type: ignore[misc]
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
    feature_chunk: int | None = ATTENTION_CHUNK  # a longer sample runs in chunks over a cache

    @torch.no_grad()
    def __init__(self, model_info: ModelInfo, model: Any) -> None:
        self.model, config = model, model_info.config
        self._spans = attention_spans(config)
        embedding, layer = model.get_input_embeddings(), model.get_output_embeddings()
        no_rows = torch.empty(0, dtype=torch.long, device=model.device)
        self._readout, layer_input = Readout.of(model)
        self._taps = Taps(model, config, None if self._readout.reads_last_state else layer)
        self._custom_output = None if is_plain_linear(layer) else layer
        weight, bias = dense_weights(layer, layer_input) if self._custom_output else (layer.weight, layer.bias)
        self._output_width, embedding_width = weight.shape[1], embedding(no_rows.new_zeros(1, 1)).shape[-1]
        if max(self._output_width, embedding_width) > config.hidden_size:
            raise ValueError("its embedding or its output layer is wider than its layers")
        padding = config.hidden_size - embedding_width
        embed = nn.Sequential(embedding, nn.ZeroPad1d((0, padding))) if padding else embedding
        super().__init__(model_info, embed, self._readout.output_layer(widened(weight, config.hidden_size), bias))

        accepted = inspect.signature(model.forward).parameters
        # transformers renamed this keyword, and a model's **kwargs silently swallow the wrong one.
        self._cache_keyword = next((each for each in CACHE_KEYWORDS if each in accepted), CACHE_KEYWORDS[0])
        skips = self._readout.reads_last_state and "logits_to_keep" in accepted
        # A quantized matmul may not take an empty input.
        self._skip_logits = {"logits_to_keep": 1 if self._custom_output else no_rows} if skips else {}

    def logits(self, hidden: Tensor) -> Tensor:
        if self._custom_output is None:
            return self.output(hidden)
        return self._readout.logits(self._custom_output, hidden[..., : self._output_width])

    def new_cache(self) -> KVCache:
        trial = DynamicCache()  # a real pass gives the shapes, which configurations name in many different ways
        self.run(torch.zeros(1, 1, dtype=torch.long, device=self.device), (), trial)
        tensors = [tensor for layer in trial.layers for tensor in (layer.keys, layer.values) if tensor is not None]
        heads, head_size = (max(tensor.shape[axis] for tensor in tensors) for axis in (1, 3))
        return KVCache(CacheLayout(len(trial.layers), heads, head_size, self.dtype, self.device))

    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        view = cache.view(forward_batch)
        adapter = Cache(layers=[ViewLayer(view.dense, index) for index in range(cache.layout.layers)])
        inputs = {"attention_mask": self._mask(view.dense), "position_ids": view.positions}
        with forward_batch.images.given_to(self.model):
            return self.run(forward_batch.tokens, layers, adapter, **inputs)

    @without_cudnn_attention()
    def features(self, packed: PackedBatch, layers: Collection[int]) -> Features:
        """Samples run one at a time, because not every architecture can be kept from attending across them."""
        chunks = []
        for start, end in packed.spans:
            # A long sample runs in chunks over a cache, which bounds the model's mask and its list of hidden states.
            size = self.feature_chunk or end - start
            cache = DynamicCache(config=self.model.config) if end - start > size else None
            for index, chunk in enumerate(packed.tokens[None, start:end].split(size, 1)):
                chunks.append(self.run(chunk, layers, cache, **position_inputs(self.model, chunk, index * size)))
        padding = (0, 0, 0, len(packed.tokens) - packed.spans[-1][1])
        return {layer: F.pad(torch.cat([states[layer][0] for states in chunks]), padding) for layer in layers}

    @torch.no_grad()
    def run(self, tokens: Tensor, layers: Collection[int], cache: Any, **inputs: Any) -> Features:
        inputs |= {self._cache_keyword: cache} if cache is not None else {}

        def forward() -> Any:
            # Asking only for `layers` would save memory, but releases of transformers number such a list differently.
            return self.model(
                input_ids=tokens, use_cache=cache is not None, output_hidden_states=True, **self._skip_logits, **inputs
            ).hidden_states

        return {layer: states.to(self.dtype) for layer, states in self._taps(forward, tokens, layers).items()}

    def _mask(self, attention: DenseAttention) -> Tensor | dict[str, Tensor]:
        """A model that is given a 4D mask applies no sliding window itself, so each type of layer gets its own mask."""
        masks = {kind: attention.mask(window, chunk) for kind, (window, chunk) in self._spans.items()}
        return masks if len(masks) > 1 else next(iter(masks.values()))
