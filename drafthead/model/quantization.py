"""Which quantized checkpoints transformers may load, and in what form."""

import copy
from typing import Any

from transformers.utils.import_utils import is_env_variable_true

from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import require

# For these methods transformers downloads kernels from the Hub and runs them, even with `use_kernels=False`.
# It can dequantize the first kind instead.
_DEQUANTIZABLE, _ONLY_WITH_HUB_KERNELS = ("fp8", "mxfp8", "mxfp4", "metal"), ("fbgemm_fp8", "nvfp4", "eetq")
_THROUGH_VLLM = "A run can use it through vLLM: add data.engine=vllm data.features=endpoint."


def _allows_hub_kernels() -> bool:
    """This is transformers' own switch, which it takes to be on where it is unset."""
    return bool(is_env_variable_true("USE_HUB_KERNELS"))


def is_dequantized(model_info: ModelInfo) -> bool:
    """Whether loading turns the checkpoint into a model with plain weights."""
    return model_info.quantization.get("quant_method") in _DEQUANTIZABLE and not _allows_hub_kernels()


def stays_quantized(model_info: ModelInfo) -> bool:
    """Whether the transformers model has quantized modules. That of a GGUF file has none."""
    return model_info.is_quantized and not (is_dequantized(model_info) or model_info.gguf)


def check_loadable(model_info: ModelInfo) -> None:
    """transformers passes over a method that it does not know, and would take the stored codes for the weights."""
    if not (stated := model_info.quantization):
        return
    from transformers.quantizers.auto import AutoHfQuantizer  # slow to import

    subject = f"The {model_info.role} {model_info.name} is quantized with {stated.get('quant_method')}"
    with model_info.reading("quantization settings"):
        is_seen = any(hasattr(each, "quantization_config") for each in (model_info.full_config, model_info.config))
        is_known = is_seen and AutoHfQuantizer.supports_quant_method(stated)
    require(is_known, f"{subject}, which transformers cannot load. {_THROUGH_VLLM}")
    require(
        stated.get("quant_method") not in _ONLY_WITH_HUB_KERNELS or _allows_hub_kernels(),
        f"{subject}, for which transformers downloads kernels from the Hub and runs them. Allow that with "
        f"USE_HUB_KERNELS=1. {_THROUGH_VLLM}",
    )


def config_to_load(model_info: ModelInfo) -> Any:
    config = copy.deepcopy(model_info.full_config)
    if is_dequantized(model_info):
        config.quantization_config = {**model_info.quantization, "dequantize": True}
    return config
