"""From our layout to an engine's: first what the engine will compute, then how it spells that."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from drafthead.formats.engines import ExportFormat, Serving
from drafthead.formats.origin import Origin
from drafthead.formats.stored import EMBEDDING, OUTPUT
from drafthead.formats.weights import MEDUSA_WEIGHTS, WEIGHTS, Tensors, embedding_of, output_rows_of
from drafthead.heads.eagle3 import TAPS_KEY

SPECULATORS_VERSION = "0.9.0"
_MARKOV_OUTPUT = "markov_head.markov_w2.weight"
_LAYER_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "hidden_act", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "layer_types", "vocab_size"),
    *("max_position_embeddings", "rope_parameters", "rope_theta", "rope_scaling", "tie_word_embeddings"),
)


@dataclass(frozen=True)
class Layout:
    config: Mapping[str, Any]
    tensors: Tensors
    file: str = WEIGHTS

    def changed(self, *leaving_out: str, **keys: Any) -> "Layout":
        return replace(self, config={k: v for k, v in self.config.items() if k not in leaving_out} | keys)

    def adding(self, tensors: Tensors) -> "Layout":
        return replace(self, tensors=self.tensors | tensors)


def as_served(ours: Layout, engine: ExportFormat, kind: str, borrows_output: bool, origin: Origin) -> Layout:
    """Still in our spelling, but with the output layer and the bias that the engine will use."""
    config, dtype = ours.config, ours.tensors[OUTPUT].dtype
    if borrows_output:
        ours = _with_the_targets_output(ours)
    if kind == "eagle" and engine.name == "sglang" and not config.get("bias"):  # it would leave one uninitialised
        ours = ours.changed(bias=True).adding({"fc.bias": torch.zeros(config["hidden_size"], dtype=dtype)})
    if kind == "medusa" and OUTPUT not in ours.tensors and (engine.name == "vllm" or config["medusa_num_layers"] > 1):
        rows = output_rows_of(origin.model_info).to(dtype).repeat(1, config["medusa_num_heads"])
        ours = ours.changed(own_outputs=True).adding({OUTPUT: rows})
    if kind == "eagle3" and engine.name == "speculators" and EMBEDDING not in ours.tensors:
        ours = ours.adding({EMBEDDING: embedding_of(origin.model_info)})  # it would take zeros for a missing one
    return ours


def _with_the_targets_output(ours: Layout) -> Layout:
    tensors, tokens = dict(ours.tensors), ours.config["vocab_size"]
    del tensors[OUTPUT]
    if "d2t" in tensors:
        kept = tensors.pop("t2d")
        del tensors["d2t"]
        if (bias := tensors.get(_MARKOV_OUTPUT)) is not None:  # tokens outside the draft vocabulary get none
            tensors[_MARKOV_OUTPUT] = bias.new_zeros(tokens, bias.shape[1]).index_put_((kept,), bias)
    return replace(ours.changed(draft_vocab_size=tokens), tensors=tensors)


def convert_to(served: Layout, engine: ExportFormat, serving: Serving, origin: Origin) -> Layout:
    if serving.kind == "medusa":
        return _medusa(served, engine, serving)
    if serving.kind == "eagle":
        name = "LlamaForCausalLMEagle" if engine.name == "sglang" else "LlamaForCausalLM"
        keys = {"model_type": "llama", "num_hidden_layers": 1, "bias": "fc.bias" in served.tensors}
        return served.changed("draft_vocab_size", architectures=[name], **keys)
    if serving.kind != "eagle3":
        served = _dflash(served, serving.kind, origin.layers)
    return _speculators(served, serving, origin) if engine.name == "speculators" else served


def _dflash(served: Layout, kind: str, target_layers: int) -> Layout:
    config = served.config
    served = served.changed(
        *([] if "d2t" in served.tensors else ["draft_vocab_size"]),
        model_type="qwen3",
        layer_types=["full_attention"] * config["num_hidden_layers"],
        num_target_layers=target_layers,
    )
    if kind == "dflash":
        return served.changed("markov_rank", architectures=["DFlashDraftModel"])
    return served.changed(
        "dflash_config",
        **config["dflash_config"],
        architectures=["Qwen3DSparkModel"],
        markov_head_type="vanilla",
        enable_confidence_head=False,
        confidence_head_with_markov=False,
        shift_label=config["sample_from_anchor"],  # TensorRT-LLM's word for it
    )


def _medusa(served: Layout, engine: ExportFormat, serving: Serving) -> Layout:
    config, for_vllm = served.config, engine.name == "vllm"
    heads, depth, tensors = config["medusa_num_heads"], config["medusa_num_layers"], {}
    for name, tensor in served.tensors.items():
        if block := re.fullmatch(r"(?:blocks|deeper\.(\d+))\.(\d+)\.(\w+)", name):
            k, j, part = block[2], int(block[1] or -1) + 1, block[3]
            tensors[f"blocks.{k}.layers.{j}.{part}" if for_vllm else f"{k}.{j}.linear.{part}"] = tensor
        else:
            for k, rows in enumerate(tensor.chunk(heads, dim=1)):
                tensors[f"lm_heads.{k}.weight" if for_vllm else f"{k}.{depth}.weight"] = rows
    if not for_vllm:  # given an `architectures` key, TGI would build no Medusa head
        keys = {"medusa_num_heads": heads, "medusa_num_layers": depth, "base_model_name_or_path": serving.target}
        return Layout(keys, tensors, MEDUSA_WEIGHTS)
    sizes = {key: config[key] for key in ("hidden_size", "vocab_size", "dtype", "torch_dtype")}
    keys = {"num_heads": heads, "num_hidden_layers": depth, "medusa_fc_bias": True}
    return Layout({"model_type": "medusa", "architectures": ["MedusaModel"], **keys, **sizes}, tensors)


def _speculators(served: Layout, serving: Serving, origin: Origin) -> Layout:
    config, kind = served.config, serving.kind
    if kind == "eagle3":  # each is written, since vLLM and speculators disagree on what a missing one means
        switches = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
        own = {switch: bool(config.get(switch)) for switch in switches}
        keys = {**own, TAPS_KEY: list(serving.taps)}
    else:
        kept = ("block_size", "sample_from_anchor", "markov_rank", "markov_head_type", "enable_confidence_head")
        keys = {key: config[key] for key in (*kept, "confidence_head_with_markov") if key in config} | {
            "aux_hidden_state_layer_ids": list(serving.taps),
            "mask_token_id": config.get("dflash_config", config)["mask_token_id"],
            "sliding_window_non_causal": True,  # or vLLM would make every layer causal, with a window or not
        }
    nested = {
        "speculators_model_type": kind,
        "speculators_version": SPECULATORS_VERSION,
        "architectures": [{"eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark"}[kind] + "Speculator"],
        "transformer_layer_config": {key: config[key] for key in _LAYER_KEYS if key in config},
        "draft_vocab_size": config.get("draft_vocab_size", config["vocab_size"]),
        "target_hidden_size": None,
        **keys,
        "dtype": config["dtype"],
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": serving.chain}],
            "verifier": {"name_or_path": serving.target, "architectures": origin.architectures},
        },
    }
    return Layout(nested, {name.replace("midlayer.", "layers.0."): t for name, t in served.tensors.items()})
