"""Tensor parallelism, for a target that is too large for one device.

transformers loads each rank's shards as DTensors, in Megatron's layout, and the transformers backend runs them so. The
fused backend takes the shards out and does the all-reduces itself.
"""

from typing import Any

import torch.distributed as dist
import transformers
from packaging.version import Version
from torch import Tensor, nn

from drafthead.model.info import ModelInfo
from drafthead.model.linear import Linear, frozen_linear
from drafthead.runtime.errors import require

_TESTED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_LEAST_TRANSFORMERS = "5.27"


def check_shardable(model_info: ModelInfo, tp_size: int) -> None:
    config, setting = model_info.full_config, f"distributed.target_parallel={tp_size}"
    untested = {
        f"a {config.model_type} model, only with {', '.join(_TESTED_FAMILIES)}. Use a GPU that holds it whole": (
            config.model_type not in _TESTED_FAMILIES
        ),
        "a GGUF file. Use the original checkpoint": model_info.gguf,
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


def shard_count(layer: nn.Linear) -> int:
    """The number of ranks that share the layer's weight."""
    mesh = getattr(layer.weight, "device_mesh", None)
    return mesh.size() if mesh else 1


def parallel_linear(*layers: nn.Linear, **options: Any) -> Linear:
    """A `frozen_linear` of this rank's shards of `layers`, which it consumes, or of the layers if they are whole.

    Column-parallel layers give this rank's share of the outputs. A row-parallel layer reads such a share, and an
    all-reduce gives every rank the whole output.
    """
    if shard_count(layers[0]) == 1:
        return frozen_linear(*layers, **options)
    weight: Any = layers[0].weight
    group, is_column_parallel = weight.device_mesh.get_group(), weight.placements[0].is_shard(0)
    # Every rank has the whole bias of a row-parallel layer, which must enter the sum once.
    with_bias = is_column_parallel or dist.get_rank(group) == 0
    local = frozen_linear(*(_take_shard(layer, with_bias) for layer in layers), **options)
    if is_column_parallel:
        return local

    def row_parallel(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = local(x)
        dist.all_reduce(y, group=group)
        # The residual is far larger than the partial sums, so adding it first would round them away in 16 bits.
        return y if residual is None else y.add_(residual)

    return row_parallel


def _take_shard(layer: Any, with_bias: bool) -> nn.Linear:
    shard = nn.Linear(1, 1, bias=False, device="meta")
    shard.weight = nn.Parameter(layer.weight.to_local(), requires_grad=False)
    if with_bias and layer.bias is not None:
        shard.bias = nn.Parameter(layer.bias.to_local(), requires_grad=False)
    # The forward that transformers installed refers to its layer, and that cycle would keep a second copy in memory.
    del layer.weight
    return shard
