"""The fast backend for Llama-like models, also with Gated DeltaNet layers or mixtures of experts.

A dense layer is four fused matmuls, and the KV cache is never copied.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from drafthead.kernels.rows import rms_norm
from drafthead.model.architecture import attention_kinds, rope_parameters
from drafthead.model.attention import Attend
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.delta_net import DeltaCache, DeltaNet, Recur, delta_sizes, sample_recurrence
from drafthead.model.experts import feed_forward
from drafthead.model.flash import SampleAttention
from drafthead.model.image_inputs import NO_IMAGES, ImageInputs
from drafthead.model.info import ModelInfo
from drafthead.model.linear import Linear, Norm
from drafthead.model.packed import PackedBatch
from drafthead.model.quantization import stays_quantized
from drafthead.model.rotary import STATIC_ROPE_TYPES
from drafthead.model.self_attention import PartialRotary, SelfAttention
from drafthead.model.target import Embed, Features, OutputLayer, Target
from drafthead.model.tensor_parallel import parallel_linear, shard_count
from drafthead.model.tree import ForwardBatch
from drafthead.model.wrapper import text_model

# These add 1 to the gains of their norms, may rotate a part of each head, and have Gated DeltaNet layers.
_HYBRID_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe", *_HYBRID_TYPES)
_RECURRENT = "linear_attention"


def unsupported_by_fused(model_info: ModelInfo) -> str | None:
    """The reason why this backend cannot run the model, or None if it can."""
    config = model_info.config
    if config.model_type not in _MODEL_TYPES:
        return f"its architecture is {config.model_type}"
    if model_info.customization:
        return model_info.customization
    rope, kinds = rope_parameters(config), set(attention_kinds(config))
    is_hybrid = config.model_type in _HYBRID_TYPES
    unsupported = {
        "it is quantized": stays_quantized(model_info),
        f"its activation is {config.hidden_act}": config.hidden_act != "silu",
        f"its rope type is {rope['rope_type']}": rope["rope_type"] not in STATIC_ROPE_TYPES,
        "it rotates part of each head": rope.get("partial_rotary_factor", 1.0) != 1.0 and not is_hybrid,
        "its attention is not causal": not getattr(config, "is_causal", True),
        "it has an unknown kind of layer": kinds - {"full_attention", _RECURRENT if is_hybrid else "sliding_attention"},
        "it has no attention layer": kinds == {_RECURRENT},
    }
    return next((reason for reason, applies in unsupported.items() if applies), None)


class _Backbone:
    """The model without its LM head. No shape in it depends on a tensor's values, so a CUDA graph can capture it."""

    def __init__(self, model: Any, config: Any, head_size: int, linear: Callable[..., Linear]) -> None:
        def gain_of(norm: Any) -> Tensor:
            # The sum is kept in float32, as it is in the model.
            gain: Tensor = 1 + norm.weight.float() if config.model_type in _HYBRID_TYPES else norm.weight
            return gain

        def norm_of(norm: Any) -> Norm:
            return Norm(gain_of(norm), config.rms_norm_eps)

        self._embed: Embed = model.embed_tokens
        self._rotary, self._norm = PartialRotary(config, head_size), norm_of(model.norm)
        self._layers: list[tuple[SelfAttention | DeltaNet, Callable[[Tensor], Tensor]]] = []
        self.attention_layers = self.recurrent_layers = 0
        for kind in attention_kinds(config):
            layer = model.layers.pop(0)
            norm = norm_of(layer.input_layernorm)
            mixer: SelfAttention | DeltaNet
            if kind == _RECURRENT:
                mixer = DeltaNet(layer.linear_attn, self.recurrent_layers, config, norm, linear)
                self.recurrent_layers += 1
            else:
                window, order = config.sliding_window if kind == "sliding_attention" else None, self._rotary.order
                mixer = SelfAttention(layer.self_attn, self.attention_layers, window, order, norm, gain_of, linear)
                self.attention_layers += 1
            self._layers.append((mixer, feed_forward(layer.mlp, norm_of(layer.post_attention_layernorm), linear)))

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        recur: Recur | None,
        layers: Collection[int],
        images: ImageInputs = NO_IMAGES,
    ) -> Features:
        x = images.embed(self._embed(tokens))
        rotation, features = images.rotation(self._rotary.at, positions, x.dtype), {}
        for index, (mixer, mlp) in enumerate(self._layers):
            if index in layers:
                features[index] = x
            x = images.before_layer(index, x)
            if isinstance(mixer, SelfAttention):
                x = mlp(mixer(x, rotation, attend))
            else:
                assert recur
                x = mlp(mixer(x, recur))
        if len(self._layers) in layers:
            features[len(self._layers)] = rms_norm(x, *self._norm)
        return features


class FusedTarget(Target):
    """The constructor consumes `model` layer by layer, so that the weights are never in memory twice."""

    backend = "fused"
    reads_images = True

    def __init__(self, model_info: ModelInfo, model: Any, exact: bool = True) -> None:
        """With `exact`, the matmuls are batch-invariant even where faster ones are not."""
        output = model.get_output_embeddings()
        super().__init__(model_info, model.get_input_embeddings(), OutputLayer(output.weight, output.bias))
        config, backbone = model_info.config, text_model(model)
        head_size, tp_size = next(
            (layer.self_attn.head_dim, shard_count(layer.self_attn.q_proj))
            for layer in backbone.layers
            if hasattr(layer, "self_attn")
        )
        # A capture that failed on one rank alone would leave the ranks in different all-reduces.
        self.can_capture = tp_size == 1
        linear = partial(parallel_linear, shared=model_info.device == self.device, batch_invariant=exact)
        self._backbone = _Backbone(backbone, config, head_size, linear)
        self._lm_head = linear(model.get_output_embeddings())
        kv_heads = config.num_key_value_heads // tp_size
        self._layout = CacheLayout(self._backbone.attention_layers, kv_heads, head_size, self.dtype, self.device)

    def new_cache(self) -> KVCache:
        if layers := self._backbone.recurrent_layers:
            return DeltaCache(self._layout, layers, delta_sizes(self.model_info.config))
        return KVCache(self._layout)

    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        view = cache.view(forward_batch)
        recur = cache.recur(forward_batch, view.table) if isinstance(cache, DeltaCache) else None
        return self._backbone(forward_batch.tokens, view.positions, view, recur, layers, forward_batch.images)

    @torch.no_grad()
    def features(self, packed: PackedBatch, layers: Collection[int]) -> Features:
        attend, recur = SampleAttention(packed), sample_recurrence(packed) if self._backbone.recurrent_layers else None
        features = self._backbone(packed.tokens[None], packed.positions[None], attend, recur, layers)
        return {layer: states[0] for layer, states in features.items()}

    def logits(self, hidden: Tensor) -> Tensor:
        return self._lm_head(hidden)
