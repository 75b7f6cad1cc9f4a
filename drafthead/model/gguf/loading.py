"""Load the weights of a GGUF file: as they are stored for the fused backend on a CPU, and otherwise widened."""

import math
from typing import Any

import torch
from torch import Tensor

from drafthead.kernels.library import kernels_run_in
from drafthead.model.device import dtype_name
from drafthead.model.fused import FusedTarget
from drafthead.model.gguf.info import GgufInfo
from drafthead.model.info import ModelInfo
from drafthead.model.skeleton import build_skeleton
from drafthead.model.tree import ForwardBatch
from drafthead.runtime.errors import require
from drafthead.runtime.memory import check_memory, memory_advice
from drafthead.runtime.progress import warn

_NOTABLE_GROWTH = 1.5
_ADVICE = (
    "Use a smaller quantization on a CPU, with its kernels and the backend auto. Anything else widens the weights."
)


def load_widened(model_info: ModelInfo, dtype: torch.dtype, device: torch.device) -> Any:
    """An ordinary transformers model with the file's numbers."""
    assert isinstance(model_info, GgufInfo)
    model_info.check_dtype(dtype)
    weights, model = model_info.weights, build_skeleton(model_info)

    def read(name: str) -> Tensor:
        experts, _, projection = name.partition(".experts.")
        if not projection:
            return weights.widened(name).to(device, dtype)
        # transformers stacks the experts, and joins each one's gate and up projections.
        parts, count = projection.removesuffix("_proj").split("_"), len(model.get_parameter(name))
        names = [f"{experts}.experts.{expert}.{part}_proj.weight" for expert in range(count) for part in parts]
        return torch.unflatten(torch.cat([weights.widened(each) for each in names]), 0, (count, -1)).to(device, dtype)

    with memory_advice(f"widening {model_info.name} to {dtype_name(dtype)}", _ADVICE), model_info.reading("weights"):
        if device.type == "cpu":
            check_memory(model.num_parameters() * dtype.itemsize, "its weights")
        model.load_state_dict({name: read(name) for name, _ in model.named_parameters()}, strict=False, assign=True)
    if model_info.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(config=model.config).to(device)  # no file holds its buffers
    model.set_attn_implementation("sdpa")
    return model


def load_as_stored(model_info: ModelInfo, dtype: torch.dtype, exact: bool) -> FusedTarget:
    """There is no probe, whose reference would have to widen every weight.

    The probe guards against configurations that nobody has tried. This one is our own, of a tested architecture.
    """
    assert isinstance(model_info, GgufInfo)
    model_info.check_dtype(dtype)
    with memory_advice(f"loading {model_info.name}", _ADVICE), model_info.reading("weights"):
        needed = sum(map(math.prod, model_info.weights.shapes.values())) * dtype.itemsize
        if kernels_run_in(dtype) and (needed := model_info.packed_bytes) > _NOTABLE_GROWTH * model_info.file_bytes:
            kinds = ", ".join(sorted({tensor.kind.name for tensor in model_info.widened_tensors}))
            warn(
                f"The kernels do not read {kinds}, so {model_info.name} is widened to {needed / 1e9:.1f} GB and "
                "decodes slowly. Q4_K_M, Q8_0 and BF16 files run as they are stored."
            )
        check_memory(needed, "its weights")
        target = FusedTarget(model_info, model_info.stored_model(dtype), exact)
    with torch.no_grad():
        batch, last = ForwardBatch.of_spans([0], [[0]], target.device), target.last_layer
        logits = target.logits(target.extend(batch, target.new_cache(), [last])[last])
    require(
        logits.isfinite().all(),
        f"{model_info.name} gives logits that are not finite, so it is damaged. Download or copy it again.",
    )
    return target
