"""Tensor parallelism, through transformers, for a target that is too large for one device."""

from typing import Any

import torch.distributed as dist
import transformers
from packaging.version import Version
from torch import nn

from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import require

_TESTED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_LEAST_TRANSFORMERS = "5.27"


def check_shardable(model_info: ModelInfo, tp_size: int) -> None:
    config, setting = model_info.config, f"distributed.target_parallel={tp_size}"
    untested = {
        f"a {config.model_type} model, only with {', '.join(_TESTED_FAMILIES)}. Use a GPU that holds it whole": (
            config.model_type not in _TESTED_FAMILIES
        ),
        "a quantized model. Use the unquantized one": model_info.is_quantized,
        "an adapter. Merge it into its base with peft's merge_and_unload first": model_info.adapter,
        f"transformers {transformers.__version__}. Install {_LEAST_TRANSFORMERS} or newer": (
            Version(transformers.__version__) < Version(_LEAST_TRANSFORMERS)
        ),
    }
    for what, applies in untested.items():
        require(not applies, f"{setting} is not tested with {what}.")
    heads = config.num_key_value_heads
    require(
        heads % tp_size == 0,
        f"{setting} does not divide the {heads} key/value heads of {model_info.name}. Use a number that does.",
    )


def sharding_config(model_info: ModelInfo, tp_size: int) -> Any:
    from transformers.distributed import DistributedConfig

    class IndependentGroups(DistributedConfig):  # type: ignore[misc]
        dp_size = 1  # otherwise transformers joins the groups with FSDP, which a frozen model does not need

    # The `unit_` styles would build their device meshes across groups. The plain ones do, as the heads divide evenly.
    plan = {
        f"model.{name}": style.removeprefix("unit_")
        for name, style in model_info.config.base_model_tp_plan.items()
        if style.startswith("unit_")
    }
    return IndependentGroups(tp_size=tp_size, tp_plan=plan or None, dp_replicate_size=dist.get_world_size() // tp_size)


def replicate_embeddings(model: Any) -> None:
    """Give every rank the whole embedding and LM head, since a draft head reads them without the other ranks."""
    replicated: dict[int, nn.Parameter] = {}
    embeddings = [(layer, layer.weight) for layer in (model.get_input_embeddings(), model.get_output_embeddings())]
    for layer, weight in embeddings:
        if id(weight) not in replicated:  # the two may be tied
            gathered = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
            replicated[id(weight)] = nn.Parameter(gathered.detach().clone(), requires_grad=False)
        layer.weight = replicated[id(weight)]
        vars(layer).pop("forward", None)  # transformers installed this forward to communicate between ranks
