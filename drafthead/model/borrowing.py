"""Running a model that the caller has loaded, without changing it.

Decoding needs a model in eval mode, adds hooks to it, and in the fused backend takes it apart. All of that is done to a
shallow copy, whose modules are our own and whose tensors share the memory of the caller's.
"""

import copy
import warnings
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from drafthead.model.adapter import check_mergeable
from drafthead.runtime.errors import require
from drafthead.runtime.memory import check_memory

_MASKED_ATTENTION = ("eager", "sdpa")  # the implementations that take the mask of a tree
_STOCK_PACKAGES = ("torch.nn.modules.", "transformers.")
# A module has these if its forward was wrapped to place it, to compile it or to train it in mixed precision. Such a
# wrapper is bound to the caller's module, and decoding does without it.
_WRAPPER_ATTRIBUTES = ("_hf_hook", "_old_forward", "_original_forward", "_compiled_call_impl")


class BorrowedModel:
    """A transformers model, which peft or torch.compile may have wrapped. `name` is what messages call it."""

    def __init__(self, model: Any, name: str) -> None:
        self._wrapped, self.is_peft = model, is_peft_model(model)
        self.model = model.get_base_model() if self.is_peft else model
        for config in model.peft_config.values() if self.is_peft else ():
            check_mergeable(config.to_dict(), f"of {name}")
        devices = sorted({str(parameter.device) for parameter in model.parameters()})
        require(
            len(devices) == 1 and devices != ["meta"],
            f"The target {name} has its weights on {' and '.join(devices)}. Load it whole onto one device.",
        )
        for path, module in self.model.named_modules():
            require(
                _own_forward(module) is None or getattr(module.forward, "__self__", None) is module,
                f"The target {name} has a function in place of the forward of {path or 'the model'}, which drafthead "
                "cannot run without changing the model. Use a forward hook instead.",
            )
        self.device, self.dtype = torch.device(devices[0]), self.model.dtype
        self.is_quantized = getattr(self.model.config, "quantization_config", None) is not None or any(
            type(parameter) is not nn.Parameter for parameter in model.parameters()
        )
        # What the model computes beyond its configuration, if anything. Only its own forward can run that.
        self.customization = _customization(self.model, (*_STOCK_PACKAGES, *["peft."] * self.is_peft))

    def shallow_copy(self, dtype: torch.dtype, device: torch.device) -> Any:
        """A frozen model. It copies only the tensors that need another type or device, or that an adapter changes."""
        if device.type == "cpu" and (dtype, device) != (self.dtype, self.device):
            check_memory(self.model.num_parameters() * dtype.itemsize, "a copy of its weights")
        model = _ShallowCopier(self.dtype, dtype, device).module(self._wrapped).eval()
        if self.is_peft:
            model = model.get_base_model() if self.is_quantized or self.customization else _merged(model)
        if model.config._attn_implementation not in _MASKED_ATTENTION:
            model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
        return model


def without_compilation(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def is_peft_model(model: object) -> bool:
    """Classes are compared by name, because peft is slow to import."""
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def _own_forward(module: nn.Module) -> Any:
    """The forward that was set on this very module, unless it is only a wrapper of accelerate or torch.compile."""
    forward = vars(module).get("forward")
    if any(map(vars(module).get, _WRAPPER_ATTRIBUTES)) or hasattr(forward, "_torchdynamo_orig_callable"):
        return None
    return None if getattr(forward, "__func__", None) is type(module).forward else forward


def _customization(model: nn.Module, known_packages: tuple[str, ...]) -> str | None:
    for path, module in model.named_modules():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        if not all(str(getattr(hook, "__module__", "")).startswith(("transformers.", "peft.")) for hook in hooks):
            return f"{path or 'the model'} has a forward hook"
        if _own_forward(module) or not type(module).__module__.startswith(known_packages):
            return f"{path or 'the model'} has a forward that is not transformers' own"
    return None


class _ShallowCopier:
    """`copy.deepcopy` would also copy whatever a hook is bound to, such as a trainer with its optimizer."""

    def __init__(self, old_dtype: torch.dtype, dtype: torch.dtype, device: torch.device) -> None:
        self._old_dtype, self._dtype, self._device = old_dtype, dtype, device
        self._copies: dict[int, Any] = {}  # by the id of the original, so that what is tied stays tied

    def module(self, module: nn.Module) -> Any:
        if id(module) in self._copies:
            return self._copies[id(module)]
        if getattr(module._buffers.get("inv_freq"), "itemsize", 4) < 4 and "RotaryEmbedding" in type(module).__name__:
            # Casting a whole model to 16 bits rounds its rotary frequencies, which the fused backend does not.
            return type(module)(copy.deepcopy(module.config, self._copies)).to(self._device)
        new = self._copies[id(module)] = object.__new__(type(module))
        state = vars(new)
        for key, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                state[key] = copy.deepcopy(value, self._copies)
            elif key not in ("forward", *_WRAPPER_ATTRIBUTES):
                state[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
        if forward := _own_forward(module):
            state["forward"] = MethodType(forward.__func__, new) if isinstance(forward, MethodType) else forward
        for key, convert in (("_modules", self.module), ("_parameters", self._parameter), ("_buffers", self._buffer)):
            state[key] = {name: None if each is None else convert(each) for name, each in state[key].items()}
        for handle, hook in module._forward_hooks.items():
            # Gradient checkpointing adds this hook, and the kernels take no input that needs gradients.
            if getattr(hook, "__name__", "").startswith("make_inputs_require_grad"):
                del state["_forward_hooks"][handle]
        return new

    def _parameter(self, parameter: Any) -> Any:
        if type(parameter) is not nn.Parameter:
            return parameter  # a quantized weight keeps its scales in attributes, and is frozen already
        if id(parameter) not in self._copies:
            # A 16-bit model may keep a few parameters in float32, and those stay so.
            dtype = self._dtype if parameter.dtype == self._old_dtype else parameter.dtype
            self._copies[id(parameter)] = nn.Parameter(parameter.detach().to(self._device, dtype), requires_grad=False)
        return self._copies[id(parameter)]

    def _buffer(self, buffer: Any) -> Tensor:
        moved: Tensor = buffer.to(self._device)
        return moved


def _merged(model: Any) -> Any:
    """Merge the active adapters. peft adds them in place, so their layers first get weights of their own."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    for module in {module for layer in layers for module in layer.modules()}:
        for name, parameter in list(module.named_parameters(recurse=False)):
            module._parameters[name] = nn.Parameter(parameter.clone(), requires_grad=False)
    with warnings.catch_warnings(action="ignore"):
        plain = model.unload() if any(layer.disable_adapters for layer in layers) else model.merge_and_unload()
    return plain.requires_grad_(False)
