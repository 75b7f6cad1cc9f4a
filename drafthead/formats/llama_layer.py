"""Reading the Llama keys in the configuration of another project's head.

A missing key takes the default of `LlamaConfig`, never the target's value.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from drafthead.formats.config_keys import check_keys, refuse_if
from drafthead.heads.shape import SOFTCAP
from drafthead.heads.stack import FULL, SLIDING
from drafthead.model.rotary import STATIC_ROPE_TYPES

LM_HEAD_SCALE = "lm_head_scale"  # in an imported configuration: a factor that loading multiplies into `lm_head`

# For `check_keys`: those that `import_llama_layer` reads, and those that it leaves to `import_windows` or a family.
LAYER_KEYS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
    *("draft_vocab_size", "rms_norm_eps", "max_position_embeddings", "num_hidden_layers", "target_hidden_size"),
    *("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", "rope_is_neox_style", "is_neox_style"),
    *("attention_bias", "qkv_bias", "mlp_bias", "quantization_config", "own_embedding"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
)
LOGIT_KEYS = ("logit_scale", SOFTCAP)
USUAL_LAYER: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("silu", "swish"),
    "is_causal": (True,),
    **dict.fromkeys(("rope_interleaved", "use_mrope", "use_qk_norm"), (False,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), (1,)),
}

_MROPE_KEYS = ("mrope_section", "mrope_interleaved")  # text has one position on all axes, so they do not change it
_ROPE_KEYS = (
    *("rope_type", "rope_theta", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", *_MROPE_KEYS),
)
_MODEL_TYPES = (None, "llama", "mistral", "qwen2", "qwen3", "eagle")
# Engines choose a head's class by its architecture, so with one of these it is Llama-like whatever its `model_type`.
_ARCHITECTURES = re.compile(r"(Eagle3?)?(Llama|Qwen[23])ForCausalLM(Eagle3?)?|DFlash2?DraftModel|Qwen3DSparkModel")


def import_llama_layer(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    is_llama_like = any(_ARCHITECTURES.fullmatch(each) for each in config.get("architectures") or ())
    for unsupported, what in (
        (config.get("model_type") not in _MODEL_TYPES and not is_llama_like, f"{config.get('model_type')} layers"),
        (config.get("hidden_act", "silu") not in ("silu", "swish"), f"the hidden_act {config.get('hidden_act')}"),
        (config.get("quantization_config"), "quantized weights"),
        (config.get("target_hidden_size") not in (None, config["hidden_size"]), "another width than its target"),
    ):
        refuse_if(unsupported, name, what)
    heads = config["num_attention_heads"]
    return {
        **{key: config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")},
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "draft_vocab_size": config.get("draft_vocab_size") or config["vocab_size"],
        "rms_norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_parameters": _import_rope(name, config),
        "attention_bias": bool(config.get("attention_bias") or config.get("qkv_bias")),
        "mlp_bias": bool(config.get("mlp_bias")),
        "max_position_embeddings": config.get("max_position_embeddings", 2048),
        "num_hidden_layers": config.get("num_hidden_layers", 1),
        "num_target_layers": config.get("num_target_layers"),
    }


def _import_rope(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    rope = {
        "rope_type": rope.pop("type", "default"),
        "rope_theta": config.get("rope_theta") or 10000.0,
        **{key: value for key, value in rope.items() if value is not None},
    }
    for unsupported, what in (
        (rope["rope_type"] not in STATIC_ROPE_TYPES, f"the rope type {rope['rope_type']}"),
        (rope.pop("partial_rotary_factor", config.get("partial_rotary_factor") or 1) != 1, "a partial_rotary_factor"),
        (False in (config.get("rope_is_neox_style"), config.get("is_neox_style")), "interleaved rope"),
    ):
        refuse_if(unsupported, name, what)
    check_keys(name, rope, _ROPE_KEYS, {}, "rope_parameters")
    return rope


def import_windows(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `stack_config`. As in engines, a `sliding_window` alone gives no layer a window."""
    layers, is_qwen = config.get("num_hidden_layers", 1), str(config.get("model_type")).startswith("qwen")
    if not (kinds := config.get("layer_types")):
        first = config.get("max_window_layers", 28) if is_qwen else 0  # the default of Qwen's configurations
        kinds = [SLIDING if config.get("use_sliding_window") and layer >= first else FULL for layer in range(layers)]
    # A configuration that was copied from the target lists the target's layers, of which engines read the first.
    kinds = kinds[:layers]
    refuse_if(len(kinds) < layers or set(kinds) - {SLIDING, FULL}, name, f"the layer_types {kinds} in {layers} layers")
    if SLIDING not in kinds or (is_qwen and config.get("use_sliding_window") is False):
        return {}
    return {"layer_types": kinds, "sliding_window": config["sliding_window"]}


def import_logits(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """The logits are multiplied by vLLM's `logit_scale`, and then soft-capped as in SGLang."""
    given = {key: config[key] for key in LOGIT_KEYS if config.get(key) is not None}
    for key, value in given.items():
        refuse_if(not (isinstance(value, int | float) and 0 < value < math.inf), name, f"the {key} {value}")
    return {LM_HEAD_SCALE: given.get("logit_scale", 1), SOFTCAP: given.get(SOFTCAP)}
