"""The layers around a target's decoder layers. A trainer needs no more of a target whose features a server gives."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from drafthead.model.info import ModelInfo
from drafthead.model.module_loader import ModuleLoader
from drafthead.model.skeleton import build_skeleton, find_final_norm
from drafthead.model.target import Embed, OutputLayer
from drafthead.runtime.errors import require
from drafthead.runtime.memory import memory_advice


@dataclass(frozen=True)
class OuterLayers:
    embed: Embed
    norm: Callable[[Tensor], Tensor]  # from the last decoder layer's output to the hidden state that `output` reads
    output: OutputLayer


def load_outer_layers(model_info: ModelInfo, dtype: torch.dtype, device: torch.device) -> OuterLayers:
    """Read them straight from the checkpoint, dequantized if need be. No decoder layer is read or allocated."""
    require(
        not model_info.adapter,
        f"The {model_info.role} {model_info.name} has an adapter, which may change its embedding and output layer. "
        "Merge it into its base with peft's merge_and_unload, save the result, and name that.",
    )
    model = build_skeleton(model_info)
    norm = nn.Sequential(*map(model.get_submodule, find_final_norm(model_info)))
    loader = ModuleLoader(model_info, model, dtype, device)
    with memory_advice(f"loading the embedding and output layer of {model_info.name}", "Use a 16-bit dtype."):
        for module in (model.get_input_embeddings(), *norm, model.get_output_embeddings()):
            loader.load(module)
    return OuterLayers(model.get_input_embeddings(), norm, OutputLayer.of(model, model_info.config))
