"""EAGLE-3 and DFlash heads as llama.cpp loads them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from drafthead.formats.gguf_file import NAMES, GgufFile, add_weights, new_gguf
from drafthead.formats.weights import Tensors
from drafthead.heads.eagle3 import TAPS_KEY
from drafthead.heads.shape import HeadShape
from drafthead.model.info import ModelInfo

_NAMES = {
    "eagle3": NAMES | {"hidden_norm": "attn_norm_2", "input_norm": "enc.output_norm"},
    "dflash": NAMES | {"hidden_norm": "enc.output_norm"} | {f"markov_head.markov_w{n}": f"markov_w{n}" for n in (1, 2)},
}
_MASK = "tokenizer.ggml.mask_token_id"
_SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "vocab_size": "vocab_size",
}
_SWITCHES = {"eagle3": ("norm_before_residual", "norm_before_fc"), "dflash": ("sample_from_anchor",)}


def write_head(path: Path, kind: str, config: Mapping[str, Any], tensors: Tensors, model_info: ModelInfo) -> None:
    """`config` and `tensors` are in our own layout. llama.cpp counts taps as we do, by layer input."""
    shape = HeadShape.from_config(config, model_info.config.num_hidden_layers)
    with new_gguf(path, kind, shape, config["num_hidden_layers"], model_info) as writer:
        for switch in _SWITCHES[kind]:
            writer.add_bool(f"{kind}.{switch}", bool(config.get(switch)))
        if kind == "eagle3":
            writer.add_array("eagle3.target_layers", config[TAPS_KEY])
            writer.add_uint32("eagle3.target_hidden_size", shape.hidden_size)
        else:
            writer.add_array("dflash.target_layers", [i + 1 for i in config["dflash_config"]["target_layer_ids"]])
            writer.add_uint32("dflash.block_size", config["block_size"])
            writer.add_bool("dflash.has_confidence_head", False)
            writer.add_uint32(_MASK, config["dflash_config"]["mask_token_id"])
        weights = {name: tensor for name, tensor in tensors.items() if name not in ("d2t", "t2d")}
        add_weights(writer, weights, _NAMES[kind], shape.head_size, getattr(torch, config["dtype"]))
        if "d2t" in tensors:  # ids here, where every other layout has offsets
            writer.add_tensor("d2t", (tensors["d2t"] + torch.arange(shape.draft_vocab_size)).numpy())


class GgufHead:
    def __init__(self, path: Path) -> None:
        self._file = GgufFile(path)
        self.kind = self._file.architecture

    def config(self, beside: Mapping[str, Any]) -> dict[str, Any]:
        """The config.json `beside` the file, overruled by what llama.cpp would read in the file itself."""
        value, taps = self._file.value, self._file.value("target_layers")
        stated = {ours: value(theirs) for ours, theirs in _SIZES.items()}
        stated |= {switch: value(switch, False) for switch in _SWITCHES[self.kind]}
        stated["rope_parameters"] = {**beside["rope_parameters"], "rope_theta": value("rope.freq_base")}
        if self.kind == "eagle3":
            return {**beside, **stated, TAPS_KEY: taps, "eagle_config": {}}
        block = {"target_layer_ids": [tap - 1 for tap in taps], "mask_token_id": value(_MASK)}
        return {**beside, **stated, "block_size": value("block_size"), "dflash_config": block}

    def tensors(self) -> Tensors:
        tensors = self._file.weights(_NAMES[self.kind], "midlayer" if self.kind == "eagle3" else "layers.0")
        if "d2t" in tensors:
            tensors["d2t"] -= torch.arange(len(tensors["d2t"]))
        return tensors
