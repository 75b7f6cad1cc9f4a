"""Limits on tree verification that follow from a model's configuration. The probe at load is too short to see them."""

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import DynamicCache

from drafthead.model.rotary import STATIC_ROPE_TYPES
from drafthead.runtime.errors import require

MAX_NODES = 1024
_UNSTATED_CONTEXT = 2048
_ALIBI_FAMILIES = ("bloom", "mpt")


def check_verifiable(config: Any, name: str) -> None:
    """Refuse an architecture that ignores position ids. In a tree, a node's index in the pass is not its position."""
    reasons = {
        "ALiBi biases follow a token's place in the pass, not its position": (
            config.model_type in _ALIBI_FAMILIES or getattr(config, "alibi", False)
        ),
        "local attention follows a token's place in the pass, not its position": (
            config.model_type == "gpt_neo" and "local" in config.attention_layers
        ),
    }
    for reason, applies in reasons.items():
        require(not applies, f"Drafts cannot be verified on {name}: its {reason}. Use another target.")


def is_recurrent(config: Any) -> bool:
    return any(DynamicCache(config=config).is_linear)


def rope_parameters(config: Any) -> dict[str, Any]:
    """The RoPE settings of the full-attention layers. They are empty for a model with learned positions."""
    parameters: Mapping[str, Any] = getattr(config, "rope_parameters", None) or {}
    return dict(parameters.get("full_attention") or parameters)


def usable_context(config: Any) -> int:
    """The longest sequence for which verifying a tree gives the same logits as decoding token by token."""
    context: int = getattr(config, "max_position_embeddings", None) or _UNSTATED_CONTEXT
    rope = rope_parameters(config)
    if rope.get("rope_type", "default") not in STATIC_ROPE_TYPES:
        context = min(context, rope.get("original_max_position_embeddings") or context)
    if "sliding_window" not in inspect.signature(type(config).__init__).parameters:
        # This architecture has no sliding window, yet `generate` trims its cache if the configuration states one.
        context = min(context, getattr(config, "sliding_window", None) or context)
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 scales queries by cache index, not by position
        context = min(context, config.floor_scale - 2 * MAX_NODES)
    return context


def attention_kinds(config: Any) -> list[str]:
    """transformers' `layer_types`, also for architectures that state one sliding window for all layers."""
    kind = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return list(getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers)
