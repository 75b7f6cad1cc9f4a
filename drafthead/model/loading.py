"""Load a target's weights into the fastest backend that supports its configuration."""

import math
from typing import Any, Literal

import torch
from safetensors import safe_open
from transformers import logging

from drafthead.model.checkpoint import Checkpoint
from drafthead.model.device import pick_dtype
from drafthead.model.device_trial import decoding_device
from drafthead.model.fused import FusedTarget, unsupported_by_fused
from drafthead.model.hf import HFTarget
from drafthead.model.hf_batched import BatchedRecurrentTarget
from drafthead.model.hf_uncached import UncachedTarget
from drafthead.model.info import ModelInfo
from drafthead.model.loaded_info import LoadedModelInfo
from drafthead.model.probe import Probe
from drafthead.model.quantization import check_loadable, config_to_load, stays_quantized
from drafthead.model.target import Target
from drafthead.model.tensor_parallel import check_shardable, replicate_embeddings, sharding_config
from drafthead.model.wrapper import auto_class, expose_output_layer, text_model, wrapper_class
from drafthead.runtime.errors import require
from drafthead.runtime.memory import check_memory, memory_advice
from drafthead.runtime.progress import warn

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
    if model_info.gguf and backend_class is FusedTarget and torch_device.type == "cpu":
        from drafthead.model.gguf.loading import load_as_stored  # only GGUF needs the gguf package

        return load_as_stored(model_info, torch_dtype, exact)
    with memory_advice(f"loading {model_info.name}", _ADVICE):
        is_whole = backend_class is FusedTarget and tp_size == 1
        checkpoint = Checkpoint.of(model_info, torch_dtype, torch_device) if is_whole else None
        if checkpoint and (known := checkpoint.load(exact)):
            return known
        model = load_hf_model(model_info, torch_dtype, torch_device, tp_size)
        with model_info.reading("layers"):
            probe = Probe.of(model, model_info.tokenizer, stays_quantized(model_info))
        probe.check_reference(model_info.name)
        if checkpoint and checkpoint.is_loaded_as_stored(model):
            checkpoint.remember(probe)
        del checkpoint  # it maps the files
        while True:
            with model_info.reading("layers"):
                is_fused = backend_class is FusedTarget
                target = FusedTarget(model_info, model, exact) if is_fused else backend_class(model_info, model)
            if not (failure := probe.failure(target)):
                break
            require(
                backend != "fused" and backend_class is not UncachedTarget,
                f"Drafts cannot be verified on {model_info.name}: it {failure}. "
                f"Use {'the backend auto' if is_fused else 'another target'}.",
            )
            del target
            if is_fused:  # it has consumed the model
                del model
                model = load_hf_model(model_info, torch_dtype, torch_device, tp_size)
            backend_class = _fall_back(model_info, backend_class, failure)
    if model_info.cache_obstacle:
        warn(
            f"{model_info.name} {model_info.cache_obstacle}, so each pass reads the whole text again. That is slow, "
            "and a speedup over it means nothing: measure a head with `drafthead eval --engine vllm`."
        )
    return target


def _fall_back(model_info: ModelInfo, failed: type[Target], failure: str) -> type[FusedTarget | HFTarget]:
    """The next slower way to decode, which asks less of the model."""
    if failed is FusedTarget:
        warn(f"On the fused backend, {model_info.name} {failure}. It runs on the slower transformers backend.")
    elif not model_info.chains_only:
        warn(f"{model_info.name} {failure}, so it decodes with chains.")
        model_info.tree_obstacle = failure
    else:
        model_info.cache_obstacle = failure
    return pick_backend(model_info, "transformers")


def _placement(model_info: ModelInfo, dtype: str, device: str) -> tuple[torch.dtype, torch.device]:
    """A model that the caller has loaded stays on its device unless told otherwise. If quantized, it stays as it is."""
    own_device, own_dtype = model_info.device, model_info.stored_dtype
    device = str(own_device) if own_device and device in ("auto", own_device.type) else device
    torch_device = decoding_device(model_info, device, dtype)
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
    check_loadable(model_info)
    if tp_size > 1:
        check_shardable(model_info, tp_size)
    obstacle = unsupported_by_fused(model_info)
    require(
        backend != "fused" or not obstacle,
        f"The fused backend cannot run {model_info.name}: {obstacle}. Use the backend auto.",
    )
    if model_info.cache_obstacle:
        return UncachedTarget
    if not obstacle and backend != "transformers":
        return FusedTarget
    return BatchedRecurrentTarget if model_info.chains_only else HFTarget


def verifies_trees(model_info: ModelInfo, backend: str = "auto") -> bool:
    """Only the fused backend can branch the state of recurrent layers."""
    is_fused = backend != "transformers" and not (model_info.cache_obstacle or unsupported_by_fused(model_info))
    return is_fused or not model_info.chains_only


def load_hf_model(model_info: ModelInfo, dtype: torch.dtype, device: torch.device, tp_size: int = 1) -> Any:
    if model_info.gguf:
        from drafthead.model.gguf.loading import load_widened

        return load_widened(model_info, dtype, device)
    with model_info.reading("weights"):
        if isinstance(model_info, LoadedModelInfo):
            return model_info.borrowed.shallow_copy(dtype, device)
        parameters = _count_parameters(model_info)
        if device.type == "cpu" and not model_info.is_quantized:
            check_memory(parameters * dtype.itemsize // tp_size, "its weights")
        placement: dict[str, Any] = {"device_map": _device_map(device)}
        if tp_size > 1:
            placement = {"distributed_config": sharding_config(model_info, tp_size)}
        config = config_to_load(model_info)
        model = _from_pretrained(auto_class(config), model_info, dtype, config=config, **placement)
    if tp_size > 1:
        replicate_embeddings(model)
    if model_info.adapter:
        with model_info.reading("adapter"):
            model = model_info.adapter.merged_into(model)
    return model.eval().requires_grad_(False)


def load_wrapper(target: Target) -> Any:
    """The model around the target's language model, with its encoders. No decoder layer is loaded a second time.

    On the transformers backend it shares the target's language model. On the fused backend its layers are not to be
    run, and may be absent. The caller keeps the result, since a call may read the encoders' weights.
    """
    model_info = target.model_info
    kind = wrapper_class(model_info.full_config)
    require(kind, f"The {model_info.role} {model_info.name} reads only text. Use a vision-language model.")
    if isinstance(target, HFTarget) and isinstance(target.model, kind):
        return target.model
    with model_info.reading("encoders"), memory_advice(f"loading the encoders of {model_info.name}", _ADVICE):
        if isinstance(model_info, LoadedModelInfo):
            return model_info.borrowed.shallow_copy(target.dtype, target.device)
        require(
            not model_info.adapter,
            f"The {model_info.role} {model_info.name} has an adapter, which may change its encoders. Merge it into "
            "its base with peft's merge_and_unload, save the result, and name that.",
        )
        config = config_to_load(model_info)
        config.get_text_config(decoder=True).num_hidden_layers = 0
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # it would list every tensor of the layers as unexpected
        try:
            wrapper = _from_pretrained(
                kind, model_info, target.dtype, config=config, device_map=_device_map(target.device)
            )
        finally:
            logging.set_verbosity(verbosity)
        wrapper.config.get_text_config(decoder=True).num_hidden_layers = model_info.config.num_hidden_layers
        if isinstance(target, HFTarget):
            path = next(name for name, each in wrapper.named_modules() if each is text_model(wrapper))
            wrapper.set_submodule(path, text_model(target.model))
            wrapper.set_output_embeddings(target.model.get_output_embeddings())
    return wrapper.eval().requires_grad_(False)


def _device_map(device: torch.device) -> dict[str, torch.device] | None:
    return None if device.type == "cpu" else {"": device}


def _from_pretrained(kind: Any, model_info: ModelInfo, dtype: torch.dtype, **options: Any) -> Any:
    model, report = kind.from_pretrained(
        model_info.folder,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,  # on a GPU, transformers would otherwise download kernels from the Hub and run them
        output_loading_info=True,
        **options,
    )
    missing = sorted(report["missing_keys"])
    require(
        not missing,
        f"The {model_info.role} {model_info.name} lacks {len(missing)} tensors that its configuration calls for, "
        f"such as {''.join(missing[:1])}. Name a complete causal language model.",
    )
    return expose_output_layer(model)


def _count_parameters(model_info: ModelInfo) -> int:
    total = 0
    for path in model_info.weight_files:
        with safe_open(path, "pt") as file:
            total += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return total
