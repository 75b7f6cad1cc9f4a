"""Load a target's weights into the fastest backend that supports its configuration."""

import math
from typing import Any, Literal

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import AutoHfQuantizer

from drafthead.model.device import pick_device, pick_dtype
from drafthead.model.fused import FusedTarget, unsupported_by_fused
from drafthead.model.hf import HFTarget, RecurrentTarget
from drafthead.model.info import ModelInfo
from drafthead.model.loaded_info import LoadedModelInfo
from drafthead.model.probe import Probe
from drafthead.model.target import Target
from drafthead.model.tensor_parallel import check_shardable, replicate_embeddings, sharding_config
from drafthead.runtime.errors import require
from drafthead.runtime.memory import check_memory, memory_advice

BackendName = Literal["auto", "fused", "transformers"]

_ADVICE = "Use a 16-bit dtype or a larger device; a run can also shard it, with distributed.target_parallel."


def load_target(
    model_info: ModelInfo,
    dtype: str = "auto",
    device: str = "auto",
    backend: str = "auto",
    tp_size: int = 1,
    exact: bool = True,
) -> Target:
    """With tensor parallelism, each group of `tp_size` ranks holds one copy, and all ranks must call this together.

    A model that verifies no drafts need not be `exact`, and may then use matmuls whose rounding depends on the batch.
    """
    torch_dtype, torch_device = _placement(model_info, dtype, device)
    backend_class = pick_backend(model_info, backend, tp_size)
    with memory_advice(f"loading {model_info.name}", _ADVICE):
        model = load_hf_model(model_info, torch_dtype, torch_device, tp_size)
        with model_info.reading("layers"):
            probe = Probe(model, model_info.tokenizer)
            target = (
                FusedTarget(model_info, model, exact)
                if backend_class is FusedTarget
                else backend_class(model_info, model)
            )
        probe.check(target)
    return target


def _placement(model_info: ModelInfo, dtype: str, device: str) -> tuple[torch.dtype, torch.device]:
    """A model that the caller has loaded stays on its device unless told otherwise. If quantized, it stays as it is."""
    own_device, own_dtype = model_info.device, model_info.stored_dtype
    torch_device = pick_device(str(own_device) if own_device and device in ("auto", own_device.type) else device)
    torch_dtype = pick_dtype(dtype, torch_device, own_dtype)
    if not (own_device and own_dtype and model_info.is_quantized):
        return torch_dtype, torch_device
    require(
        torch_device == own_device and (dtype == "auto" or torch_dtype == own_dtype),
        f"{model_info.name} is quantized, so it cannot take another dtype or device. Leave both out.",
    )
    return own_dtype, own_device


def pick_backend(model_info: ModelInfo, backend: str, tp_size: int = 1) -> type[FusedTarget | HFTarget]:
    known = ("auto", "fused", "transformers")
    require(backend in known, f"Unknown backend {backend!r}. Use {', '.join(known)}.")
    _check_quantization(model_info)
    if tp_size > 1:
        check_shardable(model_info, tp_size)
    obstacle = unsupported_by_fused(model_info)
    require(
        backend != "fused" or not obstacle,
        f"The fused backend cannot run {model_info.name}: {obstacle}. Use the backend auto.",
    )
    if model_info.chains_only:
        return RecurrentTarget
    return HFTarget if obstacle or backend == "transformers" else FusedTarget


def _check_quantization(model_info: ModelInfo) -> None:
    """transformers passes over a method that it does not know, and would take the stored codes for the weights."""
    if stated := model_info.quantization:
        with model_info.reading("quantization settings"):
            is_seen = any(hasattr(each, "quantization_config") for each in (model_info.full_config, model_info.config))
            is_known = is_seen and AutoHfQuantizer.supports_quant_method(stated)
        require(
            is_known,
            f"The {model_info.role} {model_info.name} is quantized with {stated.get('quant_method')}, which "
            "transformers cannot load. A run can use it through vLLM: add data.engine=vllm data.features=endpoint.",
        )


def load_hf_model(model_info: ModelInfo, dtype: torch.dtype, device: torch.device, tp_size: int = 1) -> Any:
    with model_info.reading("weights"):
        if isinstance(model_info, LoadedModelInfo):
            return model_info.borrowed.shallow_copy(dtype, device)
        parameters = _count_parameters(model_info)
        if device.type == "cpu" and not model_info.is_quantized:
            check_memory(parameters * dtype.itemsize // tp_size, "its weights")
        placement: dict[str, Any] = {"device_map": None if device.type == "cpu" else {"": device}}
        if tp_size > 1:
            placement = {"distributed_config": sharding_config(model_info, tp_size)}
        model, report = AutoModelForCausalLM.from_pretrained(
            model_info.folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU, transformers would otherwise download kernels from the Hub and run them
            output_loading_info=True,
            **placement,
        )
    missing = sorted(report["missing_keys"])
    require(
        not missing,
        f"The {model_info.role} {model_info.name} lacks {len(missing)} tensors that its configuration calls for, "
        f"such as {''.join(missing[:1])}. Name a complete causal language model.",
    )
    if tp_size > 1:
        replicate_embeddings(model)
    if model_info.adapter:
        with model_info.reading("adapter"):
            model = model_info.adapter.merged_into(model)
    return model.eval().requires_grad_(False)


def _count_parameters(model_info: ModelInfo) -> int:
    total = 0
    for path in model_info.weight_files:
        with safe_open(path, "pt") as file:
            total += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return total
