"""A target too large for one device, split within each group of ranks by transformers' tensor parallelism."""

from typing import Any

import torch.distributed as dist
import transformers
from packaging.version import Version
from torch import nn

from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import require

_TESTED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_LEAST_TRANSFORMERS = "5.27"


def check_shardable(model_info: ModelInfo, shards: int) -> None:
    config, setting = model_info.config, f"distributed.target_parallel={shards}"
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
        heads % shards == 0,
        f"{setting} does not divide the {heads} key/value heads of {model_info.name}. Use a number that does.",
    )


def sharding_config(model_info: ModelInfo, shards: int) -> Any:
    from transformers.distributed import DistributedConfig

    class IndependentGroups(DistributedConfig):  # type: ignore[misc]
        dp_size = 1  # or transformers would tie the groups together with FSDP, which a frozen model does not need

    # Whole heads already divide evenly, and the `unit_` styles would build their meshes across groups.
    plan = {
        f"model.{name}": style.removeprefix("unit_")
        for name, style in model_info.config.base_model_tp_plan.items()
        if style.startswith("unit_")
    }
    return IndependentGroups(tp_size=shards, tp_plan=plan or None, dp_replicate_size=dist.get_world_size() // shards)


def make_ends_whole(model: Any) -> None:
    """A head reads the embedding and the output rows on its own rank, at moments when the others do not."""
    whole: dict[int, nn.Parameter] = {}
    ends = [(layer, layer.weight) for layer in (model.get_input_embeddings(), model.get_output_embeddings())]
    for layer, weight in ends:
        if id(weight) not in whole:  # the two may be tied
            gathered = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
            whole[id(weight)] = nn.Parameter(gathered.detach().clone(), requires_grad=False)
        layer.weight = whole[id(weight)]
        vars(layer).pop("forward", None)  # the one that exchanges shards
