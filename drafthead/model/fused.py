"""The fast backend for Llama-like models. Each layer is four fused matmuls, and the KV cache is never copied."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from drafthead.kernels.rows import rms_norm, rotate
from drafthead.model.architecture import attention_kinds, rope_parameters
from drafthead.model.attention import Attend
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.flash import SampleAttention
from drafthead.model.image_inputs import NO_IMAGES, ImageInputs
from drafthead.model.info import ModelInfo
from drafthead.model.linear import Linear, Norm
from drafthead.model.packed import PackedBatch
from drafthead.model.rotary import STATIC_ROPE_TYPES, Rotary, Rotation
from drafthead.model.target import Embed, Features, OutputLayer, Target
from drafthead.model.tensor_parallel import parallel_linear, shard_count
from drafthead.model.tree import ForwardBatch
from drafthead.model.wrapper import text_model

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def unsupported_by_fused(model_info: ModelInfo) -> str | None:
    """The reason why this backend cannot run the model, or None if it can."""
    config = model_info.config
    if config.model_type not in _MODEL_TYPES:
        return f"its architecture is {config.model_type}"
    if model_info.customization:
        return model_info.customization
    rope = rope_parameters(config)
    unsupported = {
        "it is quantized": model_info.is_quantized,
        f"its activation is {config.hidden_act}": config.hidden_act != "silu",
        f"its rope type is {rope['rope_type']}": rope["rope_type"] not in STATIC_ROPE_TYPES,
        "it rotates part of each head": rope.get("partial_rotary_factor", 1.0) != 1.0,
        "its attention is not causal": not getattr(config, "is_causal", True),
        "it has an unknown kind of layer": set(attention_kinds(config)) - {"full_attention", "sliding_attention"},
    }
    return next((reason for reason, applies in unsupported.items() if applies), None)


class _Layer:
    """A decoder layer. The norms, the SiLU gate and the residual additions are fused into its matmuls."""

    def __init__(self, layer: Any, index: int, config: Any, linear: Callable[..., Linear]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.index, self.eps = index, config.rms_norm_eps
        tp_size = shard_count(attention.q_proj)
        self.heads, self.kv_heads = config.num_attention_heads // tp_size, config.num_key_value_heads // tp_size
        sliding = attention_kinds(config)[index] == "sliding_attention"
        self.window: int | None = config.sliding_window if sliding else None
        attention_norm = Norm(layer.input_layernorm.weight, self.eps)
        mlp_norm = Norm(layer.post_attention_layernorm.weight, self.eps)
        self.qkv = linear(attention.q_proj, attention.k_proj, attention.v_proj, norm=attention_norm)
        self.out = linear(attention.o_proj)
        self.gate_up = linear(mlp.gate_proj, mlp.up_proj, norm=mlp_norm, gated=True)
        self.down = linear(mlp.down_proj)
        self.qk_gains: Tensor | None = None  # [A + G, d]; Qwen3 norms every query and key head
        if hasattr(attention, "q_norm"):
            q_gain, k_gain = attention.q_norm.weight, attention.k_norm.weight
            self.qk_gains = torch.cat([q_gain.expand(self.heads, -1), k_gain.expand(self.kv_heads, -1)])

    def __call__(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        heads, kv_heads = self.heads, self.kv_heads
        qkv = self.qkv(x).view(*x.shape[:2], heads + 2 * kv_heads, -1)
        qk, v = qkv.split_with_sizes((heads + kv_heads, kv_heads), 2)
        q, k = rotate(qk, *rotation, self.qk_gains, self.eps).split_with_sizes((heads, kv_heads), 2)
        x = self.out(attend(self.index, q, k, v, self.window), residual=x)
        return self.down(self.gate_up(x), residual=x)


class _Backbone:
    """The model without its LM head. No shape in it depends on a tensor's values, so a CUDA graph can capture it."""

    def __init__(self, model: Any, config: Any, head_size: int, linear: Callable[..., Linear]) -> None:
        self._embed: Embed = model.embed_tokens
        self._rotary = Rotary(rope_parameters(config), head_size, config.max_position_embeddings)
        self._layers = [_Layer(model.layers.pop(0), index, config, linear) for index in range(config.num_hidden_layers)]
        self._norm = Norm(model.norm.weight, config.rms_norm_eps)

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        layers: Collection[int],
        images: ImageInputs = NO_IMAGES,
    ) -> Features:
        x = images.embed(self._embed(tokens))
        rotation, features = images.rotation(self._rotary, positions, x.dtype), {}
        for layer in self._layers:
            if layer.index in layers:
                features[layer.index] = x
            x = layer(images.before_layer(layer.index, x), rotation, attend)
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
        head_size = backbone.layers[0].self_attn.head_dim
        tp_size = shard_count(backbone.layers[0].self_attn.q_proj)
        # A capture that failed on one rank alone would leave the ranks in different all-reduces.
        self.can_capture = tp_size == 1
        kv_heads = config.num_key_value_heads // tp_size
        self._layout = CacheLayout(self.last_layer, kv_heads, head_size, self.dtype, self.device)
        linear = partial(parallel_linear, shared=model_info.device == self.device, batch_invariant=exact)
        self._backbone = _Backbone(backbone, config, head_size, linear)
        self._lm_head = linear(model.get_output_embeddings())

    def new_cache(self) -> KVCache:
        return KVCache(self._layout)

    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        view = cache.view(forward_batch)
        return self._backbone(forward_batch.tokens, view.positions, view.attend, layers, forward_batch.images)

    @torch.no_grad()
    def features(self, packed: PackedBatch, layers: Collection[int]) -> Features:
        attend = SampleAttention(packed)
        features = self._backbone(packed.tokens[None], packed.positions[None], attend, layers)
        return {layer: states[0] for layer, states in features.items()}

    def logits(self, hidden: Tensor) -> Tensor:
        return self._lm_head(hidden)
