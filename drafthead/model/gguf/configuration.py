"""A transformers configuration that computes what llama.cpp computes for a GGUF file.

transformers' own mapping passes over keys that it does not know, such as RoPE scaling. Here every key of the
architecture must be read, or the file is refused.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from transformers import AutoConfig

from drafthead.model.gguf.reader import Contents
from drafthead.runtime.errors import InputError, require

ROPE_DIVISORS = "rope_freqs.weight"
Settings = dict[str, Any]
_MAX_EXPERTS = 1 << 17  # in all layers together
_LLAMA3_CONTEXT, _LLAMA3_HIGH = 8192, 4.0  # Llama 3's own RoPE scaling, whose low_freq_factor is 1


class _Keys:
    """The architecture's metadata. It keeps track of what has not been read."""

    def __init__(self, contents: Contents, architecture: str, subject: str) -> None:
        self.tensors, self.subject, self._prefix = contents.tensors, subject, f"{architecture}."
        self._values = {key: value for key, value in contents.metadata.items() if key.startswith(self._prefix)}
        self.unread = {key for key in self._values if ".vision." not in key}
        self.unread |= {key for key in contents.metadata if key.startswith("prism.")}  # weights in a rotated basis

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(self._prefix + key)
        return self._values.get(self._prefix + key, default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key) or default
        self._require_valid(type(value) is int and 0 < value < 2**31, key, value)
        return int(value or 0)

    def number(self, key: str, default: float | None = None) -> float:
        """The shortest decimal that has the stored float32's value, which is what the model's authors wrote."""
        value = self.get(key) or default
        self._require_valid(isinstance(value, int | float) and 0 < value < 1e30, key, value)
        return float(str(np.float32(value)))

    def expect(self, key: str, value: object) -> None:
        """The key may be absent, or have the only value that we can follow."""
        found = self.get(key, value)
        self._require_valid(found == value, key, found)

    def has_tensor(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.tensors)

    def _require_valid(self, is_valid: bool, key: str, value: object) -> None:
        found = f"has no {self._prefix}{key}" if value is None else f"has {self._prefix}{key} = {value!r:.60}"
        require(is_valid, f"{self.subject} {found}, so drafthead cannot run it. Use the original checkpoint.")


def read_config(contents: Contents, subject: str) -> Any:
    architecture = contents.metadata.get("general.architecture")
    require(
        architecture not in ("eagle3", "dflash"),
        f"{subject} holds a draft head, not a model. Give the folder that it was exported into as the drafter.",
    )
    require(
        contents.metadata.get("general.type", "model") == "model",
        f"{subject} is of the type {contents.metadata.get('general.type')!r:.40}. Name the language model's file.",
    )
    if not isinstance(architecture, str) or architecture not in _ARCHITECTURES:
        raise InputError(
            f"{subject} has the architecture {architecture!r:.40}, and drafthead reads GGUF files only of "
            f"{', '.join(_ARCHITECTURES)}. Use the original checkpoint."
        )
    keys = _Keys(contents, architecture, subject)
    settings = _ARCHITECTURES[architecture](keys)
    require(
        not keys.unread,
        f"{subject} sets {', '.join(sorted(keys.unread))[:200]}, which drafthead does not know, and which may change "
        "what the model computes. Use the original checkpoint.",
    )
    return AutoConfig.for_model(**settings)


def _decoder(keys: _Keys, model_type: str, rotates_all: bool = True) -> Settings:
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_size, kv_heads = (
        keys.size("attention.key_length", hidden // heads),
        keys.size("attention.head_count_kv", heads),
    )
    layers = keys.size("block_count") - (keys.size("nextn_predict_layers") if keys.get("nextn_predict_layers") else 0)
    embedding, query = keys.tensors.get("token_embd.weight"), max(each.shape[0] for each in keys.tensors.values())
    # The shapes are compared at load. This bounds what is built from the numbers before that.
    if not (embedding and 0 < layers < len(keys.tensors) and heads * head_size <= query and heads % kv_heads == 0):
        raise InputError(f"{keys.subject} lacks the tensors that its metadata calls for. Download or copy it again.")
    keys.expect("attention.value_length", head_size)
    keys.expect("attention.causal", True)
    keys.expect("vocab_size", embedding.shape[0])
    if rotates_all:
        keys.expect("rope.dimension_count", head_size)
    return {
        "model_type": model_type,
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys.size("feed_forward_length", 4 * hidden),  # a mixture may not state it
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys, head_size),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _rope(keys: _Keys, head_size: int) -> Settings:
    rope: Settings = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 10000.0)}
    kind, factor = keys.get("rope.scaling.type", "linear"), keys.number("rope.scale_linear", 1.0)
    factor = keys.number("rope.scaling.factor", factor)
    original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
    keys.get("rope.scaling.finetuned")  # it only informs
    keys.expect("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        for key, usual in {"beta_fast": 32, "beta_slow": 1, "ext_factor": 1, "truncate": True}.items():
            keys.expect(f"rope.scaling.yarn_{key}", usual)
        return rope | {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    if kind != "none":
        keys.expect("rope.scaling.type", "linear")
    if kind == "linear" and factor != 1:
        return rope | {"rope_type": "linear", "factor": factor}
    if (stored := keys.tensors.get(ROPE_DIVISORS)) and stored.shape == (head_size // 2,):
        return rope | _llama3_scaling(stored.rows().widened()[0].double().numpy(), rope["rope_theta"], keys.subject)
    return rope


def _llama3_scaling(divisors: Any, theta: float, subject: str) -> Settings:
    """The file has only each frequency's divisor. Heads and engines need the settings, so they are solved for.

    The share of a frequency that is left unscaled is (context / wavelength - 1) / (high - 1), clipped to [0, 1].
    """
    factor = round(float(divisors.max()), 4)
    cycles = theta ** -(np.arange(len(divisors)) / len(divisors)) / (2 * math.pi)  # for each token
    candidates = [(_LLAMA3_CONTEXT, _LLAMA3_HIGH)]
    with np.errstate(all="ignore"):
        shares = (factor / divisors - 1) / (factor - 1)
        if len(between := np.flatnonzero((shares > 1e-6) & (shares < 1 - 1e-6))):
            first, last = between[0], between[-1]
            slope = (shares[first] - shares[last]) / (cycles[first] - cycles[last])
            fitted = 1 + 1 / (slope * cycles[first] - shares[first])
            for high in (_LLAMA3_HIGH, np.round(fitted, 3)):
                candidates.append((np.round((1 + shares[first] * (high - 1)) / cycles[first]), high))
        for context, high in candidates:
            kept = np.clip((context * cycles - 1) / (high - 1), 0, 1)
            if factor >= 1 and np.allclose(1 / ((1 - kept) / factor + kept), divisors, rtol=1e-5, atol=0):
                scaling = {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": int(context)}
                return scaling | {"low_freq_factor": 1.0, "high_freq_factor": float(high)}
    raise InputError(f"{subject} scales its RoPE frequencies in another way than Llama 3. Use the original checkpoint.")


def _experts(keys: _Keys, count_key: str = "num_experts") -> Settings:
    count, used = keys.size("expert_count"), keys.size("expert_used_count")
    require(
        used <= count <= _MAX_EXPERTS // keys.size("block_count"),
        f"{keys.subject} uses {used} of {count} experts in each layer. Download or copy it again.",
    )
    return {count_key: count, "num_experts_per_tok": used}


def _expert_width(keys: _Keys, key: str, tensor: str) -> int:
    """Early files do not state the widths."""
    stored = keys.tensors.get(f"blk.0.{tensor}.weight")
    return keys.size(key, stored.shape[-1] if stored else None)


def _llama(keys: _Keys) -> Settings:
    """Mistral and Mixtral have this architecture too. llama.cpp gives none of them a sliding window."""
    if keys.get("expert_count"):
        return _decoder(keys, "mixtral") | _experts(keys, "num_local_experts") | {"sliding_window": None}
    keys.expect("expert_used_count", 0)
    has_bias = keys.has_tensor("attn_q.bias") or keys.has_tensor("attn_output.bias")
    return _decoder(keys, "llama") | {"attention_bias": has_bias, "mlp_bias": keys.has_tensor("ffn_up.bias")}


def _mistral(keys: _Keys) -> Settings:
    return _decoder(keys, "mistral") | {"sliding_window": None}


def _qwen_mixture(keys: _Keys, has_shared_expert: bool) -> Settings:
    widths = {"moe_intermediate_size": _expert_width(keys, "expert_feed_forward_length", "ffn_down_exps")}
    if has_shared_expert:
        width = _expert_width(keys, "expert_shared_feed_forward_length", "ffn_down_shexp")
        widths["shared_expert_intermediate_size"] = width
    else:
        keys.expect("expert_shared_feed_forward_length", 0)
    return _experts(keys) | widths


def _qwen35(keys: _Keys, model_type: str) -> Settings:
    settings = _decoder(keys, model_type, rotates_all=False)
    layers, every = settings["num_hidden_layers"], keys.size("full_attention_interval", 4)
    recurrent = keys.get("attention.recurrent_layers") or [(layer + 1) % every for layer in range(layers)]
    value_heads, rotated = keys.size("ssm.time_step_rank"), keys.size("rope.dimension_count")
    keys.get("rope.dimension_sections")  # text has the same position on all axes
    settings["rope_parameters"]["partial_rotary_factor"] = rotated / settings["head_dim"]
    return settings | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[:layers]],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
    }


# A file does not say whether a router's weights are renormalised. llama.cpp decides that by the architecture.
_ARCHITECTURES: dict[str, Callable[[_Keys], Settings]] = {
    "llama": _llama,
    "mistral3": _mistral,
    "qwen2": lambda keys: _decoder(keys, "qwen2"),
    "qwen2moe": lambda keys: _decoder(keys, "qwen2_moe") | _qwen_mixture(keys, True) | {"norm_topk_prob": False},
    "qwen3": lambda keys: _decoder(keys, "qwen3"),
    "qwen3moe": lambda keys: _decoder(keys, "qwen3_moe") | _qwen_mixture(keys, False) | {"norm_topk_prob": True},
    "qwen35": lambda keys: _qwen35(keys, "qwen3_5_text"),
    "qwen35moe": lambda keys: _qwen35(keys, "qwen3_5_moe_text") | _qwen_mixture(keys, True),
}
