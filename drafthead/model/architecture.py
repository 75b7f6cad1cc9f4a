"""Limits on decoding that follow from a model's configuration. The probe at load is too short to see them all."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from transformers import DynamicCache

from drafthead.model.rotary import STATIC_ROPE_TYPES

MAX_NODES = 1024
CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
_UNSTATED_CONTEXT = 2048
_ALIBI_FAMILIES = ("bloom", "mpt")
# The kinds of layer that cache a key and a value for each token and nothing else, and those that cache nothing.
_PLAIN_KINDS = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp"}


def tree_obstacle(config: Any, model_class: Any) -> str | None:
    """Why the model can verify only chains, if so. In a tree, a node's index in the pass is not its position."""
    accepted = inspect.signature(model_class.forward).parameters
    reasons = {
        "has recurrent layers": is_recurrent(config),
        "caches more than a key and a value for each token": not _PLAIN_KINDS.issuperset(attention_kinds(config)),
        "has ALiBi biases": config.model_type in _ALIBI_FAMILIES or getattr(config, "alibi", False),
        "has local attention by place in the pass": "local" in getattr(config, "attention_layers", ()),
        "takes no position ids": "position_ids" not in accepted,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def cache_obstacle(model_class: Any) -> str | None:
    """Why the model has no cache that rejected drafts can be removed from, if so."""
    if not inspect.signature(model_class.forward).parameters.keys() & CACHE_KEYWORDS:
        return "takes none of transformers' caches"
    return None if model_class._supports_default_dynamic_cache() else "has a cache of its own kind"


def position_inputs(model: Any, tokens: torch.Tensor, start: int = 0) -> dict[str, torch.Tensor]:
    """The position ids that `generate` would give with these [B, N] tokens. Some models count otherwise without."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return {}
    return {"position_ids": torch.arange(start, start + tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)}


def is_recurrent(config: Any) -> bool:
    try:
        layers = DynamicCache(config=config).layers
    except KeyError:  # a kind of layer that only the model's own cache knows
        return False
    return any(hasattr(layer, "conv_states") for layer in layers)


def layer_config(config: Any, layer: int = 0) -> Any:
    """The configuration as one layer sees it. transformers refuses to give one value for a size that layers vary."""
    return config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config


def rope_parameters(config: Any) -> dict[str, Any]:
    """The RoPE settings of the full-attention layers. They are empty for a model with learned positions."""
    parameters: Mapping[str, Any] = getattr(layer_config(config), "rope_parameters", None) or {}
    return dict(parameters.get("full_attention") or parameters)


def usable_context(config: Any) -> int:
    """The longest sequence for which verifying a tree gives the same logits as decoding token by token."""
    context: int = max(getattr(config, "max_position_embeddings", None) or 0, 0) or _UNSTATED_CONTEXT
    rope = rope_parameters(config)
    if rope.get("rope_type", "default") not in STATIC_ROPE_TYPES:
        context = min(context, rope.get("original_max_position_embeddings") or context)
    if (window := getattr(layer_config(config), "sliding_window", None)) and not _masks_by_window(config):
        # This architecture has no sliding window, yet `generate` trims its cache if the configuration states one.
        context = min(context, window)
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 scales queries by cache index, not by position
        context = min(context, config.floor_scale - 2 * MAX_NODES)
    return context


def _masks_by_window(config: Any) -> bool:
    """Its code builds the mask of a sliding window, or it has settings of its own for a window and for its layers."""
    settings = {*inspect.signature(type(config).__init__).parameters, *config.attribute_map}
    if {"sliding_window", "layer_types"} <= settings:
        return True
    code = import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    return hasattr(code, "create_sliding_window_causal_mask")


def attention_kinds(config: Any) -> list[str]:
    """transformers' `layer_types`, also for architectures that state one sliding window for all layers."""
    kind = "sliding_attention" if getattr(layer_config(config), "sliding_window", None) else "full_attention"
    return list(getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers)


def attention_spans(config: Any) -> dict[str, tuple[int | None, int | None]]:
    """The sliding window and the chunk size of each kind of layer."""
    layers = {kind: index for index, kind in enumerate(attention_kinds(config))}
    return {
        kind: (
            layer_config(config, index).sliding_window if kind == "sliding_attention" else None,
            layer_config(config, index).attention_chunk_size if kind == "chunked_attention" else None,
        )
        for kind, index in layers.items()
    }
