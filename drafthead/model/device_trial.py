"""On a Mac, the choice between the CPU and MPS for decoding, by timing a few layers of the target's size on each.

A small model is faster on the CPU, since MPS takes long to launch each operator, and a large one on the GPU. Where
they cross depends on the chip. A run never asks for this, because nothing that shapes its head may depend on timing.
"""

import math
import platform
import time
from types import SimpleNamespace
from typing import Any

import psutil
import torch

from drafthead.kernels.compiler import processor
from drafthead.kernels.library import kernels_support
from drafthead.model.device import pick_device, pick_dtype, synchronize
from drafthead.model.fused import FusedTarget, unsupported_by_fused
from drafthead.model.info import ModelInfo
from drafthead.model.llama_config import LlamaConfig
from drafthead.model.stored_model import StoredModel, parameter_shapes
from drafthead.model.tree import ForwardBatch
from drafthead.runtime.memo import Memo
from drafthead.runtime.progress import say
from drafthead.runtime.version import VERSION

_CPU = torch.device("cpu")
_TRIAL_WEIGHTS = 64 << 20  # more than a cache holds, so that they come from memory as the whole model's do
_TOKENS, _PASSES = 5, 8  # a small tree; the first passes on MPS compile its kernels
_MARGIN = 1.1  # only the CPU promises unchanged output, so MPS must win by more than noise
_USABLE_MEMORY = 0.75


def decoding_device(model_info: ModelInfo, name: str, dtype: str = "auto") -> torch.device:
    """The choice is remembered, so that one seed goes on giving one text."""
    device = pick_device(name)
    if name != "auto" or device.type != "mps" or unsupported_by_fused(model_info):
        return device
    if model_info.gguf:  # only the CPU runs it as stored
        return _CPU
    memory, stored = psutil.virtual_memory().total, model_info.stored_dtype or torch.float32
    types = {each: pick_dtype(dtype, each, model_info.stored_dtype) for each in (_CPU, device)}
    weights = sum(path.stat().st_size for path in model_info.weight_files) // stored.itemsize
    if weights * types[_CPU].itemsize > _USABLE_MEMORY * memory:
        return device
    sizes = _trial_sizes(model_info.config)

    def measure() -> str:
        on_cpu, on_gpu = (_pass_seconds(sizes, stored, types[each], each) for each in (_CPU, device))
        faster = device if on_gpu * _MARGIN < on_cpu else _CPU
        say(f"A trial pass took {on_cpu * 1e3:.1f} ms on cpu and {on_gpu * 1e3:.1f} ms on mps. Using {faster}.")
        return faster.type

    machine = [processor(), memory, platform.mac_ver()[0], torch.__version__, VERSION]
    work = [sizes, str(stored), dtype, torch.get_num_threads(), kernels_support(torch.empty(0))]
    return torch.device(Memo("device", work, machine).get(measure))


def _trial_sizes(config: Any) -> dict[str, int]:
    """A dense model that does as much for each token and layer, with fewer layers and a vocabulary in proportion."""
    hidden, layers, width = config.hidden_size, config.num_hidden_layers, getattr(config, "intermediate_size", 0)
    if chosen := getattr(config, "num_experts_per_tok", None):
        width = chosen * getattr(config, "moe_intermediate_size", width)
    kept = min(math.ceil(_TRIAL_WEIGHTS / (3 * hidden * (hidden + width))), layers)
    head_size = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    return {
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": kept,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.num_key_value_heads,
        "head_dim": head_size,
        "vocab_size": math.ceil(config.vocab_size * kept / layers),
    }


@torch.no_grad()
def _pass_seconds(sizes: dict[str, int], stored: torch.dtype, dtype: torch.dtype, device: torch.device) -> float:
    config: Any = LlamaConfig(tie_word_embeddings=True)
    config.update(sizes)  # its constructor would refuse heads that do not divide the hidden size
    shapes = parameter_shapes(config)
    # The value is rounded as the checkpoint's are, since that decides how many bytes the CPU's kernels keep of it.
    model = StoredModel(config, lambda name: torch.full(shapes[name], 1e-3, dtype=stored).to(device, dtype))
    model_info: Any = SimpleNamespace(config=config, device=None)
    target = FusedTarget(model_info, model)
    cache, last, timings = target.new_cache(), target.last_layer, []
    for _ in range(_PASSES):
        started = time.perf_counter()
        target.logits(target.extend(ForwardBatch.of_spans([0], [[0] * _TOKENS], device), cache, [last])[last])
        synchronize(device)
        timings.append(time.perf_counter() - started)
    return min(timings)
