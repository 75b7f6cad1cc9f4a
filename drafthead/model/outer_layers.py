"""The layers around a target's decoder layers, read from its checkpoint. A trainer needs no more if a server runs it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM

from drafthead.model.info import ModelInfo
from drafthead.model.target import Embed, OutputLayer
from drafthead.runtime.errors import require


@dataclass(frozen=True)
class OuterLayers:
    embed: Embed
    norm: Callable[[Tensor], Tensor]  # from the last decoder layer's output to what the output layer reads
    output: OutputLayer


def load_outer_layers(model_info: ModelInfo, dtype: torch.dtype, device: torch.device) -> OuterLayers:
    require(not model_info.adapter, f"The target {model_info.name} has an adapter. Merge it into its base first.")
    with model_info.reading("weights"):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(model_info.config, dtype=dtype)
        embed, norm = model.get_input_embeddings(), model.get_decoder().norm
        wanted = {id(each) for module in (embed, norm, model.get_output_embeddings()) for each in module.parameters()}
        names = {name for name, each in model.named_parameters(remove_duplicate=False) if id(each) in wanted}
        tensors = {}
        for path in model_info.weight_files:
            with safe_open(path, "pt") as file:
                tensors |= {name: file.get_tensor(name).to(device, dtype) for name in names & set(file.keys())}
        model.load_state_dict(tensors, strict=False, assign=True)
        model.tie_weights()
    model.eval().requires_grad_(False)
    return OuterLayers(embed, norm, OutputLayer.of(model, model_info.config))
