"""Heads in other projects' layouts, restated in ours. Tensors are trusted over `architectures`.

Only names and keys change here. Whether the tensors are complete is checked afterwards, as for any head.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from drafthead.formats.weights import Shapes, Tensors
from drafthead.heads.eagle3 import TAPS_KEY
from drafthead.model.rotary import STATIC_ROPE_TYPES
from drafthead.runtime.errors import InputError, require

Config = Mapping[str, Any]

_KEYS_OF_HEADS = {"draft_vocab_size", "medusa_num_heads", "dflash_config", "speculators_model_type", "markov_rank"}
_NAMES_OF_HEADS = re.compile(r"eagle3|lmeagle|^eagle(llama|qwen)|^eagle$|dflash|dspark|medusa", re.IGNORECASE)
# Tensors that no draft depends on: a cached table, a trainer's copies of the target, a guess at the chain's length.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|^verifier_(norm|lm_head)\.|^confidence_head\.")
_MEDUSA_SPELLINGS = (
    (r"^medusa_head\.", ""),
    (r"^blocks\.(\d+)\.layers\.(\d+)\.", r"\1.\2.linear."),  # vLLM's
    (r"^(?:lm_heads\.(\d+)|(\d+)\.\d+)\.weight$", r"output.\1\2"),
)
# Medusa attends to nothing, so these sizes are never used.
_NO_LAYER = {
    **dict.fromkeys(("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"), 1),
    **{
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1},
    },
}


@dataclass(frozen=True)
class Converted:
    kind: str
    config: Config
    rename: Callable[[Tensors], Tensors] = dict  # from the stored tensors to ours


def names_a_head(config: Config) -> bool:
    architectures = config.get("architectures")
    names = [config.get("model_type"), *(architectures if isinstance(architectures, list) else [])]
    return bool(_KEYS_OF_HEADS & config.keys()) or any(_NAMES_OF_HEADS.search(str(name)) for name in names)


def has_tensors_of_a_head(shapes: Shapes) -> bool:
    norms = [f"layers.0.{where}_layernorm.weight" in shapes for where in ("input", "post_attention")]
    return "fc.weight" in _plainly_named(shapes) or norms == [False, True] or _is_mtp(shapes)


def convert_from(name: str, config: Config, stored_shapes: Shapes) -> Converted:
    shapes = _plainly_named(stored_shapes)
    if "medusa_num_heads" in config or config.get("model_type") == "medusa":
        return _medusa(config, shapes)
    declared = config.get("speculators_model_type")
    if declared:
        require(
            declared in ("eagle3", "dflash", "dspark"),
            f"{name} is a speculators head of type {declared}, which drafthead does not have. "
            "Use an eagle3, dflash or dspark head.",
        )
        config = {**config["transformer_layer_config"], **{key: v for key, v in config.items() if v is not None}}
    if "hidden_norm.weight" in shapes or {"dflash_config", "markov_rank", "block_size"} & config.keys():
        return _dflash(name, config, shapes)
    if "layers.0.hidden_norm.weight" in shapes or "draft_vocab_size" in config:
        return _eagle3(name, config, shapes)
    require(not _is_mtp(shapes), f"{name} is a model's own MTP module, which is not read. Train head.type=mtp.")
    if "fc.weight" in shapes:
        return _eagle(name, config, shapes)
    raise InputError(f"{name} looks like a head, but has no fc.weight, which EAGLE and DFlash need. Copy it again.")


def _is_mtp(shapes: Shapes) -> bool:
    return any(re.search(r"eh_proj|(^|\.)mtp(_layers)?\.", name) for name in shapes)


def _plainly_named(tensors: Mapping[str, Any], layer: str = "layers.0.") -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for stored, tensor in tensors.items():
        name = re.sub(r"^(midlayer|layers\.0)\.", layer, stored.removeprefix("model."))
        if not _UNUSED.search(name):
            plain[stored if name in plain else name] = tensor  # one of two spellings is then refused as unexpected
    return plain


def _layer(name: str, config: Config) -> dict[str, Any]:
    """The keys of a Llama layer, with the defaults that a Llama configuration has: the head's, never the target's."""
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    rope = {
        "rope_type": rope.pop("type", "default"),
        "rope_theta": config.get("rope_theta") or 10000.0,
        **{key: value for key, value in rope.items() if value is not None},
    }
    windowed = "sliding_attention" in (config.get("layer_types") or ()) or config.get("use_sliding_window")
    for unsupported, what in (
        (rope["rope_type"] not in STATIC_ROPE_TYPES, f"the rope type {rope['rope_type']}"),
        (rope.pop("partial_rotary_factor", config.get("partial_rotary_factor") or 1) != 1, "a partial_rotary_factor"),
        (False in (config.get("rope_is_neox_style"), config.get("is_neox_style")), "interleaved rope"),
        (config.get("hidden_act", "silu") not in ("silu", "swish"), f"the hidden_act {config.get('hidden_act')}"),
        (windowed, "sliding-window attention"),
        (config.get("quantization_config"), "quantized weights"),
        (config.get("target_hidden_size") not in (None, config["hidden_size"]), "another width than its target"),
    ):
        _refuse(unsupported, name, what)
    heads = config["num_attention_heads"]
    return {
        **{key: config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")},
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "draft_vocab_size": config.get("draft_vocab_size") or config["vocab_size"],
        "rms_norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_parameters": rope,
        "max_position_embeddings": config.get("max_position_embeddings", 2048),
        "num_hidden_layers": config.get("num_hidden_layers", 1),
        "num_target_layers": config.get("num_target_layers"),
    }


def _refuse(unsupported: object, name: str, what: str) -> None:
    require(not unsupported, f"The head {name} has {what}, which drafthead does not compute. Use or train another.")


def _eagle3(name: str, config: Config, shapes: Shapes) -> Converted:
    layer, nested = _layer(name, config), config.get("eagle_config") or {}
    _refuse(layer["num_hidden_layers"] != 1, name, f"{layer['num_hidden_layers']} EAGLE-3 layers, not one")
    _refuse("target_layer_ids" in config, name, "DeepSpec's form of EAGLE-3 (target_layer_ids)")
    switches = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")
    ours = {
        **layer,
        **{switch: bool(nested.get(switch, config.get(switch))) for switch in switches},
        "qk_norm": "layers.0.self_attn.q_norm.weight" in shapes,
        TAPS_KEY: config.get(TAPS_KEY),
        "eagle_config": {TAPS_KEY: nested.get(TAPS_KEY)},
    }
    return Converted("eagle3", ours, lambda tensors: _plainly_named(tensors, "midlayer."))


def _eagle(name: str, config: Config, shapes: Shapes) -> Converted:
    layer = _layer(name, config)
    _refuse(layer["num_hidden_layers"] != 1, name, f"{layer['num_hidden_layers']} EAGLE layers, not one")
    return Converted("eagle", {**layer, "bias": config.get("bias", "fc.bias" in shapes)}, _plainly_named)


def _dflash(name: str, config: Config, shapes: Shapes) -> Converted:
    keys = {**config, **(config.get("dflash_config") or {})}
    _refuse(keys.get("use_swa"), name, "sliding-window attention")
    _refuse(keys.get("causal") or keys.get("is_causal"), name, "causal attention within a block")
    _refuse(keys.get("markov_head_type", "vanilla") != "vanilla", name, f"a {keys.get('markov_head_type')} Markov head")
    _refuse(keys.get("attention_value_scale"), name, "an attention_value_scale")
    if declared := config.get("speculators_model_type"):  # it counts layer inputs, where the others count outputs
        layers, from_anchor = [tap - 1 for tap in keys["aux_hidden_state_layer_ids"]], False
    else:
        layers, from_anchor = keys["target_layer_ids"], "DSpark" in str(config.get("architectures"))
    markov = shapes.get("markov_head.markov_w1.weight", [0])[-1]
    ours = {
        **_layer(name, config),
        "block_size": keys["block_size"],
        "markov_rank": 0 if declared == "dflash" else keys.get("markov_rank", markov),
        "sample_from_anchor": keys.get("sample_from_anchor", keys.get("shift_label", from_anchor)),
        "dflash_config": {"target_layer_ids": layers, "mask_token_id": int(keys["mask_token_id"])},
    }
    return Converted("dflash", ours, _plainly_named)


def _medusa(config: Config, stored_shapes: Shapes) -> Converted:
    shapes = _medusa_named(stored_shapes)
    blocks = [found for name in shapes if (found := re.fullmatch(r"(\d+)\.(\d+)\.linear\.weight", name))]
    # The authors' loader builds five heads whatever the configuration says, so their files may hold more.
    heads = max(config.get("medusa_num_heads") or config["num_heads"], len({block[1] for block in blocks}))
    depth = config.get("medusa_num_layers") or config.get("num_hidden_layers") or 1
    require(blocks, "A Medusa head needs tensors such as 0.0.linear.weight, and this one has none. Copy it again.")
    outputs = [shape for name, shape in shapes.items() if name.startswith("output.")]
    width, vocabulary = shapes[blocks[0][0]][-1], outputs[0][0] if outputs else None
    ours = {
        **_NO_LAYER,
        "medusa_num_heads": heads,
        "medusa_num_layers": depth,
        "own_outputs": bool(outputs),
        "hidden_size": width,
        **({"vocab_size": vocabulary, "draft_vocab_size": vocabulary} if outputs else {}),
    }

    def rename(stored: Tensors) -> Tensors:
        found = _medusa_named(stored)
        if outputs:
            for name in (f"output.{head}" for head in range(heads)):
                require(
                    name in found and list(found[name].shape) == [vocabulary, width],
                    f"The output layer of Medusa head {name[7:]} ({name[7:]}.{depth}.weight) is missing or is not "
                    f"{[vocabulary, width]}. Copy the head again.",
                )
            found["lm_head.weight"] = torch.cat([found.pop(f"output.{head}") for head in range(heads)], dim=1)

        def block(match: re.Match[str]) -> str:
            return f"deeper.{int(match[2]) - 1}.{match[1]}." if int(match[2]) else f"blocks.{match[1]}."

        return {re.sub(r"^(\d+)\.(\d+)\.linear\.", block, name): tensor for name, tensor in found.items()}

    return Converted("medusa", ours, rename)


def _medusa_named(tensors: Mapping[str, Any]) -> dict[str, Any]:
    for pattern, replacement in _MEDUSA_SPELLINGS:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return dict(tensors)
