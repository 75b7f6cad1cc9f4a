"""Reading the configuration of another project's DFlash, DFlash 2 or DSpark head."""

from typing import Any

from drafthead.formats.config_keys import check_keys, refuse_if
from drafthead.formats.layouts import Config
from drafthead.formats.llama_layer import LAYER_KEYS, USUAL_LAYER, import_llama_layer
from drafthead.formats.weights import Shapes
from drafthead.heads.dflash import DFLASH2_KEYS, SCALE_KEYS
from drafthead.heads.stack import FULL, SLIDING

CONFIDENCE = "confidence_head.proj.weight"
# The keys that are read here, at the top level or in `dflash_config`.
_READ = (
    *("block_size", "mask_token_id", "target_layer_ids", "aux_hidden_state_layer_ids", "num_target_layers"),
    *("sample_from_anchor", "shift_label", "markov_rank", "enable_confidence_head", "confidence_head_with_markov"),
    *("use_swa", "swa_window_size", "causal", "is_causal", "sliding_window_non_causal", "window_from_anchor"),
    *("logit_scale", *SCALE_KEYS, *DFLASH2_KEYS),
)
# These only describe the files or the training.
_HARMLESS = ("mask_token", "has_embed_tokens", "has_lm_head", "has_own_lm_head", "num_anchors", "loss_decay_gamma")
# Engines read these for variants that drafthead lacks. Each is listed with its values for the heads that it has.
_USUAL = {
    "markov_head_type": ("vanilla",),
    "projector_type": ("dflash", "dspark", "dflash2"),
    "attention_mode": ("gqa", "mha"),
    "attention_value_scale": (1,),
    "use_aux_hidden_state": (True,),
    **dict.fromkeys(("attention_sink_bias", "add_swa_attention_sink_bias", "dspark_draft_topk"), (False,)),
}


def import_block_config(name: str, config: Config, shapes: Shapes) -> Config:
    nested = config.get("dflash_config") or {}
    keys = {key: value for each in (config, nested) for key, value in each.items() if value is not None}
    check_keys(name, config, (*_READ, *_HARMLESS, *LAYER_KEYS, "dflash_config"), USUAL_LAYER | _USUAL)
    check_keys(name, nested, (*_READ, *_HARMLESS), _USUAL, "dflash_config")
    if speculators_type := config.get("speculators_model_type"):  # it numbers layer inputs, and the others outputs
        layers, from_anchor = [tap - 1 for tap in keys["aux_hidden_state_layer_ids"]], False
    else:
        layers, from_anchor = keys["target_layer_ids"], "DSpark" in str(config.get("architectures"))
    stored_rank = shapes.get("markov_head.markov_w1.weight", [0])[-1]
    markov_rank = 0 if speculators_type == "dflash" else keys.get("markov_rank", stored_rank)
    has_selector = "candidate_selector.hidden_projection.weight" in shapes or keys.get("selector_rank")
    refuse_if(keys.get("conv_kernel_size") and not has_selector, name, "convolutions without a candidate selector")
    layer = import_llama_layer(name, config)
    return {
        **layer,
        **_attention(name, keys, layer["num_hidden_layers"]),
        "block_size": keys["block_size"],
        "markov_rank": markov_rank,
        "enable_confidence_head": bool(markov_rank) and CONFIDENCE in shapes,
        "sample_from_anchor": keys.get("sample_from_anchor", keys.get("shift_label", from_anchor)),
        "dflash_config": {
            "target_layer_ids": layers,
            "mask_token_id": int(keys["mask_token_id"]),
            **{key: keys[key] for key in DFLASH2_KEYS if has_selector},
            **_scales(name, keys, is_plain=not (markov_rank or has_selector)),
        },
    }


def _scales(name: str, keys: Config, is_plain: bool) -> dict[str, float | None]:
    """vLLM's `logit_scale` is an `output_multiplier` only if nothing is added to the logits."""
    logit_scale = keys.get("logit_scale", 1)
    refuse_if(logit_scale != 1 and not is_plain, name, "a logit_scale beside a Markov head or a selector")
    multiplier = keys.get("output_multiplier", logit_scale)
    return {
        "input_embedding_scale": keys.get("input_embedding_scale"),
        "output_multiplier": None if multiplier == 1 else multiplier,
        "final_logit_softcapping": max(keys.get("final_logit_softcapping", 0), 0) or None,
    }


def _attention(name: str, keys: Config, layers: int) -> dict[str, Any]:
    """Windows and causal blocks, under the keys that `DFlash.config` writes."""
    kinds = list(keys.get("layer_types") or [FULL] * layers)
    refuse_if(len(kinds) != layers or set(kinds) - {SLIDING, FULL}, name, f"the layer_types {kinds} in {layers} layers")
    is_speculators, causal = "speculators_model_type" in keys, keys.get("is_causal", keys.get("causal"))
    if keys.get("use_swa") and SLIDING not in kinds:
        kinds, causal = [SLIDING] * layers, bool(causal)
    if causal is None and keys.get("sliding_window_non_causal", keys.get("speculators_model_type") == "dflash2"):
        causal = False
    found: dict[str, Any] = {} if causal is None else {"is_causal": bool(causal)}
    if SLIDING in kinds:
        found["sliding_window"] = keys.get("swa_window_size") or keys["sliding_window"]
        found |= {"layer_types": kinds, "window_from_anchor": keys.get("window_from_anchor", is_speculators)}
    return found
