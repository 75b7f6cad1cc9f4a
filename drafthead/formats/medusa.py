"""Medusa's layouts. Its authors and TGI name block j of head k `k.j.linear`, and vLLM names it `blocks.k.layers.j`."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from drafthead.formats.config_keys import check_keys
from drafthead.formats.engines import Method
from drafthead.formats.layouts import OUTPUT, Config, Destination, FamilyFormat, Layout
from drafthead.formats.llama_layer import LAYER_KEYS, LM_HEAD_SCALE, import_logits
from drafthead.formats.weights import Shapes, Tensors, target_output_weight
from drafthead.heads.medusa import MedusaSettings
from drafthead.runtime.errors import require

# `HeadShape` needs these sizes, but Medusa has no decoder layer and never uses them.
_UNUSED_SIZES = {
    **dict.fromkeys(("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"), 1),
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1},
}
# The authors' configurations repeat their target's, whose layers are no part of the head.
_READ = (
    *("medusa_num_heads", "medusa_num_layers", "num_heads", "medusa_fc_bias", "logit_scale", "max_paths", "topk"),
    *("original_lm_head", "trained_output", "truncated_vocab_size", "hidden_act", *LAYER_KEYS),
)
_TOKEN_MAP = "token_map"  # vLLM's draft vocabulary, as token ids


def _unify_names(tensors: Mapping[str, Any], shares_output: bool) -> dict[str, Any]:
    """Name the blocks as the authors do, and the output layer of head k `output.k` unless all share the first."""
    for pattern, replacement in (
        (r"^medusa_heads?\.", ""),
        (r"^blocks\.(\d+)\.layers\.(\d+)\.", r"\1.\2.linear."),
        (r"^(?:lm_heads\.(\d+)|(\d+)\.\d+)\.weight$", r"output.\1\2"),
        *([(r"^output\.0$", OUTPUT)] if shares_output else []),
    ):
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return dict(tensors)


def _with_rows_for_all_tokens(ours: Layout) -> Layout:
    """Give each token outside the draft vocabulary the mean of the rows inside it.

    Its logit is then the mean of theirs, and never the highest, so an engine that drafts greedily keeps to the draft
    vocabulary. vLLM's own `token_map` would be smaller, but its loader refuses a head that has one.
    """
    tensors, vocab_size = dict(ours.tensors), ours.config["vocab_size"]
    rows, offsets, _ = (tensors.pop(name) for name in (OUTPUT, "d2t", "t2d"))
    means = rows.float().mean(0).to(rows.dtype).expand(vocab_size, -1)
    tensors[OUTPUT] = means.index_copy(0, offsets + torch.arange(len(rows)), rows)
    return Layout(ours.config, tensors).with_config(draft_vocab_size=vocab_size)


class MedusaFormat(FamilyFormat):
    methods = (Method("medusa", {"vllm": "medusa", "tgi": "medusa"}, reduced_vocabulary=("vllm",)),)
    marker_keys, marker_names = ("medusa_num_heads",), ("medusa",)

    def recognises(self, config: Config, shapes: Shapes) -> bool:
        return "medusa_num_heads" in config or config.get("model_type") == "medusa"

    def import_config(self, name: str, config: Config, shapes: Shapes) -> Config:
        check_keys(name, config, _READ, {})
        shapes = _unify_names(shapes, shares_output := bool(config.get("original_lm_head")))
        blocks = [match for key in shapes if (match := re.fullmatch(r"(\d+)\.(\d+)\.linear\.weight", key))]
        # The authors' loader builds five heads whatever the configuration says, so their files may hold more.
        heads = max(config.get("medusa_num_heads") or config["num_heads"], len({block[1] for block in blocks}))
        require(blocks, "A Medusa head needs tensors such as 0.0.linear.weight, and this one has none. Copy it again.")
        outputs = [shape for key, shape in shapes.items() if key.startswith("output.")]
        vocabulary = {"vocab_size": outputs[0][0], "draft_vocab_size": outputs[0][0]} if outputs else {}
        if _TOKEN_MAP in shapes:
            vocabulary = {"vocab_size": config["vocab_size"], "draft_vocab_size": shapes[_TOKEN_MAP][0]}
        return {
            **_UNUSED_SIZES,
            LM_HEAD_SCALE: import_logits(name, config)[LM_HEAD_SCALE],
            "original_lm_head": shares_output,
            "medusa_num_heads": heads,
            "medusa_num_layers": config.get("medusa_num_layers") or config.get("num_hidden_layers") or 1,
            "own_outputs": bool(outputs),
            "trained_output": shares_output and bool(config.get("trained_output")),
            "hidden_size": shapes[blocks[0][0]][-1],
            **vocabulary,
        }

    def import_tensors(self, tensors: Tensors, config: Config) -> Tensors:
        tensors = _unify_names(super().import_tensors(tensors, config), config["original_lm_head"])
        if not any(name.endswith(".bias") for name in tensors):  # vLLM's blocks have none by default
            weights = {name: tensor for name, tensor in tensors.items() if name.endswith(".linear.weight")}
            tensors |= {name.replace("weight", "bias"): each.new_zeros(len(each)) for name, each in weights.items()}
        if config["own_outputs"]:
            heads, expected = range(config["medusa_num_heads"]), [config["vocab_size"], config["hidden_size"]]
            for k in heads:
                require(
                    f"output.{k}" in tensors and list(tensors[f"output.{k}"].shape) == expected,
                    f"The output layer of Medusa head {k} ({k}.{config['medusa_num_layers']}.weight) is missing or is "
                    f"not {expected}. Copy the head again.",
                )
            tensors[OUTPUT] = torch.cat([tensors.pop(f"output.{k}") for k in heads], dim=1)
        if (ids := tensors.pop(_TOKEN_MAP, None)) is not None:
            tensors["d2t"] = ids - torch.arange(len(ids))
            if OUTPUT in tensors and len(tensors[OUTPUT]) > len(ids):  # vLLM picks the rows from a whole layer
                tensors[OUTPUT] = tensors[OUTPUT][ids.long().clamp(0, len(tensors[OUTPUT]) - 1)]

        def our_name(block: re.Match[str]) -> str:
            return f"deeper.{int(block[2]) - 1}.{block[1]}." if int(block[2]) else f"blocks.{block[1]}."

        return {re.sub(r"^(\d+)\.(\d+)\.linear\.", our_name, name): tensor for name, tensor in tensors.items()}

    def always_exports_output(self, settings: MedusaSettings) -> bool:
        return settings.own_outputs or settings.trained_output

    def warnings(self, engine: str) -> list[str]:
        return ["vLLM has Medusa only up to release 0.32."] if engine == "vllm" else []

    def add_required_tensors(self, ours: Layout, to: Destination) -> Layout:
        """Only TGI can share the target's output layer, and only with one block per head. Otherwise it is copied."""
        ours = _with_rows_for_all_tokens(ours) if "d2t" in ours.tensors else ours
        config, weight = ours.config, ours.tensors.get(OUTPUT)
        if weight is None:
            if to.engine == "tgi" and config["medusa_num_layers"] == 1:
                return ours
            weight = target_output_weight(to.open_target()).to(ours.tensors["blocks.0.weight"].dtype)
        elif config["own_outputs"] or to.engine == "vllm":
            return ours
        copies = {OUTPUT: weight.repeat(1, config["medusa_num_heads"])}
        return ours.with_config(own_outputs=True, trained_output=False).with_tensors(copies)

    def convert_to(self, ours: Layout, to: Destination) -> Layout:
        config, for_vllm = ours.config, to.engine == "vllm"
        heads, depth, tensors = config["medusa_num_heads"], config["medusa_num_layers"], {}
        for name, tensor in ours.tensors.items():
            if block := re.fullmatch(r"(?:blocks|deeper\.(\d+))\.(\d+)\.(\w+)", name):
                k, j, part = block[2], int(block[1] or -1) + 1, block[3]
                tensors[f"blocks.{k}.layers.{j}.{part}" if for_vllm else f"{k}.{j}.linear.{part}"] = tensor
            elif not config["own_outputs"]:
                tensors["lm_heads.0.weight"] = tensor
            else:
                for k, weight in enumerate(tensor.chunk(heads, dim=1)):
                    tensors[f"lm_heads.{k}.weight" if for_vllm else f"{k}.{depth}.weight"] = weight
        if not for_vllm:  # with an `architectures` key, TGI would build no Medusa head
            keys = {"medusa_num_heads": heads, "medusa_num_layers": depth, "base_model_name_or_path": to.serving.target}
            return Layout(keys, tensors)
        sizes = {key: config[key] for key in ("hidden_size", "vocab_size", "dtype", "torch_dtype")}
        keys = {"num_heads": heads, "num_hidden_layers": depth, "medusa_fc_bias": True}
        keys |= {} if config["own_outputs"] else {"original_lm_head": True}
        keys |= {"trained_output": True} if config.get("trained_output") else {}  # for our own importer
        return Layout({"model_type": "medusa", "architectures": ["MedusaModel"], **keys, **sizes}, tensors)
