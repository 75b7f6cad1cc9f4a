"""Load a target's weights into the best backend that computes all of its configuration."""

import math
from typing import Any, Literal

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from drafthead.model.device import pick_device, pick_dtype
from drafthead.model.fused import FusedTarget, why_not_fused
from drafthead.model.probe import Probe
from drafthead.model.recurrent import RecurrentTarget
from drafthead.model.source import TargetSource
from drafthead.model.stock import StockTarget
from drafthead.model.target import Target
from drafthead.runtime.errors import require
from drafthead.runtime.memory import check_memory, memory_advice

BackendName = Literal["auto", "fused", "transformers"]


def load_target(source: TargetSource, dtype: str = "auto", device: str = "auto", backend: str = "auto") -> Target:
    where = pick_device(device)
    number_type = pick_dtype(dtype, where, source.stored_dtype)
    backend_class = pick_backend(source, backend)
    with memory_advice(f"loading {source.name}", "Use a 16-bit dtype, a larger device or a smaller model."):
        model = load_stock_model(source, number_type, where)
        probe = Probe(model, source.tokenizer)
        target = backend_class(source, model)
        probe.check(target)
    return target


def pick_backend(source: TargetSource, backend: str) -> type[Target]:
    known = ("auto", "fused", "transformers")
    require(backend in known, f"Unknown backend {backend!r}. Use {', '.join(known)}.")
    obstacle = why_not_fused(source)
    require(
        backend != "fused" or not obstacle,
        f"The fused backend cannot run {source.name}: {obstacle}. Use the backend auto.",
    )
    if source.chains_only:
        return RecurrentTarget
    return StockTarget if obstacle or backend == "transformers" else FusedTarget


def load_stock_model(source: TargetSource, dtype: torch.dtype, device: torch.device) -> Any:
    with source.reading("weights"):
        values = _count_values(source)
        if device.type == "cpu" and not source.is_quantized:
            check_memory(values * dtype.itemsize, "its weights")
        model, report = AutoModelForCausalLM.from_pretrained(
            source.folder,
            dtype=dtype,
            device_map=None if device.type == "cpu" else {"": device},
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    missing = sorted(report["missing_keys"])
    require(
        not missing,
        f"The {source.role} {source.name} lacks {len(missing)} tensors that its configuration calls for, "
        f"such as {''.join(missing[:1])}. Name a complete causal language model.",
    )
    return model.eval().requires_grad_(False)


def _count_values(source: TargetSource) -> int:
    total = 0
    for path in source.weight_files:
        with safe_open(path, "pt") as file:
            total += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return total
