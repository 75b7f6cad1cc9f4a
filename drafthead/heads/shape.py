"""A head's sizes: taken from its target, and stored under the keys of a Llama configuration."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from drafthead.model.architecture import layer_config, rope_parameters
from drafthead.model.rotary import STATIC_ROPE_TYPES

SOFTCAP = "final_logit_softcapping"
_DEFAULT_THETA = 10000.0
_MLP_MULTIPLE = 128  # engines shard and quantize the MLP in blocks of this width
_GPUS_PER_NODE = 8  # the largest usual degree of tensor parallelism, which must divide the attention heads


def latent_width(config: Any) -> int | None:
    """The values that an engine caches per token and layer under multi-head latent attention, if the model has it."""
    config = layer_config(config)
    rank = getattr(config, "kv_lora_rank", None)
    return rank + (getattr(config, "qk_rope_head_dim", None) or 0) if rank else None


@dataclass(frozen=True)
class HeadShape:
    hidden_size: int
    intermediate_size: int
    heads: int  # attention heads
    kv_heads: int
    head_size: int
    vocab_size: int
    draft_vocab_size: int
    norm_eps: float
    rope: Mapping[str, Any]  # transformers' `rope_parameters`
    max_positions: int
    target_layers: int
    # Only an imported head may have these.
    own_embedding: bool = False  # one other than the target's
    attention_bias: bool = False
    mlp_bias: bool = False
    softcap: float | None = None  # of an autoregressive head's logits

    @classmethod
    def like_target(cls, config: Any, draft_vocab_size: int) -> Self:
        """The sizes of a Llama layer that is as wide as the target's layers, whatever their architecture."""
        target_layers, config = config.num_hidden_layers, layer_config(config)

        def stated(name: str, default: Any) -> Any:
            value = getattr(config, name, None)
            return value if isinstance(value, int | float) and value else default

        hidden = config.hidden_size
        heads = stated("num_attention_heads", max(hidden // 64, 1))  # a state-space model has none
        rope = {"rope_type": "default", "rope_theta": _DEFAULT_THETA} | rope_parameters(config)
        # A head rotates all its channels, by one position for each token.
        rope = {key: value for key, value in rope.items() if key != "partial_rotary_factor" and "mrope" not in key}
        if rope["rope_type"] == "default" or rope["rope_type"] not in STATIC_ROPE_TYPES:
            rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
        return cls(
            hidden_size=hidden,
            intermediate_size=stated("intermediate_size", 4 * hidden),
            heads=heads,
            kv_heads=stated("num_key_value_heads", heads),
            head_size=stated("head_dim", hidden // heads) // 2 * 2,  # even, since RoPE rotates pairs of channels
            vocab_size=config.vocab_size,
            draft_vocab_size=min(draft_vocab_size, config.vocab_size),
            norm_eps=stated("rms_norm_eps", 1e-5),
            rope=rope,
            max_positions=stated("max_position_embeddings", 2048),
            target_layers=target_layers,
        )

    @classmethod
    def for_new_head(cls, config: Any, draft_vocab_size: int) -> Self:
        """The sizes nearest to the target's that serving engines can load, and whose KV cache they budget for.

        Engines read a head's sizes with transformers, which refuses a Llama whose attention heads do not divide its
        hidden size. And they expect its cache to be like a target layer's, which under latent attention is far smaller
        than a key and a value for each attention head.
        """
        shape, latent = cls.like_target(config, draft_vocab_size), latent_width(config)
        step = math.lcm(1 if latent else shape.kv_heads, math.gcd(shape.heads, _GPUS_PER_NODE))
        loadable = [count for count in _divisors(shape.hidden_size) if count % step == 0]
        heads = min(loadable, key=lambda count: (abs(count - shape.heads), -count), default=shape.heads)
        if not latent:
            return replace(shape, heads=heads)
        fitting = (count for count in _divisors(heads) if 2 * count * shape.head_size <= latent)
        return replace(shape, heads=heads, kv_heads=max(fitting, default=1))

    @classmethod
    def from_config(cls, config: Mapping[str, Any], target_layers: int) -> Self:
        sizes = {field: config[key] for field, key in _CONFIG_KEYS.items()}
        switches: dict[str, Any] = {switch: bool(config.get(switch)) for switch in _SWITCHES}
        return cls(**sizes, **switches, target_layers=target_layers, softcap=config.get(SOFTCAP))

    def with_mlp_share(self, share: float) -> Self:
        blocks = max(round(share * self.intermediate_size / _MLP_MULTIPLE), 1)
        return self if share == 1 else replace(self, intermediate_size=blocks * _MLP_MULTIPLE)

    def to_config(self) -> dict[str, Any]:
        scaling = {key: value for key, value in self.rope.items() if key != "rope_theta"}
        return {
            **{key: getattr(self, field) for field, key in _CONFIG_KEYS.items()},
            # The older rope keys are written too: an engine that reads only those would assume a base of 10000.
            "rope_theta": self.rope["rope_theta"],
            "rope_scaling": None if self.rope["rope_type"] == "default" else scaling,
            "hidden_act": "silu",
            "attention_bias": False,
            "tie_word_embeddings": False,
            **{switch: True for switch in _SWITCHES if getattr(self, switch)},
            **({SOFTCAP: self.softcap} if self.softcap else {}),
        }


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


_SWITCHES = ("own_embedding", "attention_bias", "mlp_bias")
_CONFIG_KEYS = {
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "vocab_size": "vocab_size",
    "draft_vocab_size": "draft_vocab_size",
    "norm_eps": "rms_norm_eps",
    "rope": "rope_parameters",
    "max_positions": "max_position_embeddings",
}
