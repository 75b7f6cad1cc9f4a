"""Load a target's weights into the best backend that computes all of its configuration."""

import math
from typing import Any, Literal

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from drafthead.model.device import pick_device, pick_dtype
from drafthead.model.fused import FusedTarget, why_not_fused
from drafthead.model.hf import HFTarget
from drafthead.model.info import ModelInfo
from drafthead.model.probe import Probe
from drafthead.model.recurrent import RecurrentTarget
from drafthead.model.sharding import check_shardable, make_ends_whole, sharding_config
from drafthead.model.target import Target
from drafthead.runtime.errors import require
from drafthead.runtime.memory import check_memory, memory_advice

BackendName = Literal["auto", "fused", "transformers"]

_ADVICE = "Use a 16-bit dtype or a larger device; a run can also shard it, with distributed.target_parallel."


def load_target(
    model_info: ModelInfo, dtype: str = "auto", device: str = "auto", backend: str = "auto", shards: int = 1
) -> Target:
    """With `shards`, groups of that many ranks each hold one copy, and all ranks must load it together."""
    where = pick_device(device)
    number_type = pick_dtype(dtype, where, model_info.stored_dtype)
    backend_class = pick_backend(model_info, backend, shards)
    with memory_advice(f"loading {model_info.name}", _ADVICE):
        model = load_hf_model(model_info, number_type, where, shards)
        probe = Probe(model, model_info.tokenizer)
        target = backend_class(model_info, model)
        probe.check(target)
    return target


def pick_backend(model_info: ModelInfo, backend: str, shards: int = 1) -> type[Target]:
    known = ("auto", "fused", "transformers")
    require(backend in known, f"Unknown backend {backend!r}. Use {', '.join(known)}.")
    if shards > 1:
        check_shardable(model_info, shards)
    obstacle = "it is sharded by distributed.target_parallel" if shards > 1 else why_not_fused(model_info)
    require(
        backend != "fused" or not obstacle,
        f"The fused backend cannot run {model_info.name}: {obstacle}. Use the backend auto.",
    )
    if model_info.chains_only:
        return RecurrentTarget
    return HFTarget if obstacle or backend == "transformers" else FusedTarget


def load_hf_model(model_info: ModelInfo, dtype: torch.dtype, device: torch.device, shards: int = 1) -> Any:
    with model_info.reading("weights"):
        values = _count_values(model_info)
        if device.type == "cpu" and not model_info.is_quantized:
            check_memory(values * dtype.itemsize // shards, "its weights")
        placement: dict[str, Any] = {"device_map": None if device.type == "cpu" else {"": device}}
        if shards > 1:
            placement = {"distributed_config": sharding_config(model_info, shards)}
        model, report = AutoModelForCausalLM.from_pretrained(
            model_info.folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **placement,
        )
    missing = sorted(report["missing_keys"])
    require(
        not missing,
        f"The {model_info.role} {model_info.name} lacks {len(missing)} tensors that its configuration calls for, "
        f"such as {''.join(missing[:1])}. Name a complete causal language model.",
    )
    if shards > 1:
        make_ends_whole(model)
    if model_info.adapter:
        with model_info.reading("adapter"):
            model = model_info.adapter.merged_into(model)
    return model.eval().requires_grad_(False)


def _count_values(model_info: ModelInfo) -> int:
    total = 0
    for path in model_info.weight_files:
        with safe_open(path, "pt") as file:
            total += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return total
