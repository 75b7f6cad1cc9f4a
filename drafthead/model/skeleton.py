"""A target's modules without their weights, and what a pass through them shows of the architecture."""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from drafthead.model.info import ModelInfo
from drafthead.model.readout import TRIAL_TOKENS, Readout
from drafthead.model.wrapper import auto_class, expose_output_layer, text_model
from drafthead.runtime.errors import InputError, first_line

# A layer returns its output alone, or first in a tuple whose length depends on the architecture.
_TUPLE_LENGTHS = (None, 1, 2, 3)


class _MismatchError(Exception):
    """The trial pass ran, and showed what the message says."""


def build_skeleton(model_info: ModelInfo) -> Any:
    """The unquantized model on the meta device, where it takes no memory."""
    config = copy.deepcopy(model_info.full_config)
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    with model_info.reading("configuration"), torch.device("meta"):
        # A configuration may name an attention kernel, which transformers would download and run.
        model = auto_class(config).from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
        return expose_output_layer(model).eval().requires_grad_(False)


def find_final_norm(model_info: ModelInfo) -> tuple[list[str], Readout]:
    """The names of the modules that lead from the last decoder layer to the last hidden state, and what follows.

    Names and types would not show arithmetic that a model's `forward` does between its modules. So the stock forward
    runs with stand-ins for the layers, and the model is refused unless these modules give its output layer's input.
    """
    reason = None
    for tuple_length in _TUPLE_LENGTHS:
        model = build_skeleton(model_info)
        try:
            return _TrialPass(model, model_info.config, tuple_length).final_norm()
        except _MismatchError as mismatch:
            reason = str(mismatch)
        except Exception as error:
            reason = reason or f"a pass without its layers failed with {first_line(error)}"
    raise InputError(
        f"The logits of the {model_info.role} {model_info.name} cannot be computed from the last hidden state that a "
        f"server gives: {reason}. Use data.features=local."
    )


class _TrialPass:
    """It rewires the skeleton that it is given, which is of no other use afterwards."""

    def __init__(self, model: Any, config: Any, tuple_length: int | None) -> None:
        self._model, self._config, self._tuple_length = model, config, tuple_length
        self._generator = torch.Generator().manual_seed(0)
        self._layer_outputs: list[Tensor] = []
        self._calls: list[str] = []  # the modules that were entered since the last layer
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                tensors.update({name: self._filler(each) for name, each in tensors.items() if each is not None})
        for layer in _layers(model):
            layer.forward = self._stand_in
        for name, module in model.named_modules():
            module.register_forward_pre_hook(self._recorder(name))

    def _recorder(self, name: str) -> Callable[..., None]:
        return lambda *_: self._calls.append(name)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _filler(self, tensor: Tensor) -> Tensor:
        """One row or value stands for all, so no size costs memory. A row varies, as a norm hides a uniform gain."""
        if not tensor.is_floating_point():
            return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        is_row = tensor.shape[-1:] == (self._config.hidden_size,)
        return self._random(*(tensor.shape[-1:] if is_row else ())).sigmoid().expand(tensor.shape)

    def _stand_in(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor | tuple[Tensor, ...]:
        outputs = [self._random(*hidden_states.shape) for _ in range(self._tuple_length or 1)]
        self._layer_outputs.append(outputs[0].clone())
        self._calls.clear()
        return tuple(outputs) if self._tuple_length else outputs[0]

    @torch.no_grad()
    def final_norm(self) -> tuple[list[str], Readout]:
        model, config = self._model, self._config
        head = model.get_output_embeddings()
        if type(head).forward is not nn.Linear.forward:
            raise _MismatchError("its output layer is more than a linear map")
        # The measurement replaces the layer's output, so it need not be computed.
        head.forward = lambda hidden: hidden.new_zeros(*hidden.shape[:-1], len(head.weight))
        tokens, last_states = torch.arange(TRIAL_TOKENS)[None], []
        text_model(model).register_forward_hook(lambda _module, _inputs, output: last_states.append(output[0].clone()))
        readout, head_input = Readout.measure(head, lambda: model(input_ids=tokens, use_cache=False).logits)

        if (count := len(self._layer_outputs)) != config.num_hidden_layers:
            raise _MismatchError(f"it runs {count} layers, and its num_hidden_layers is {config.num_hidden_layers}")
        hidden = self._layer_outputs[-1]
        if hidden.numel() != TRIAL_TOKENS * config.hidden_size:
            raise _MismatchError("its layers pass on more than one hidden state for a token")
        # What lies outside the base model comes after the last hidden state, and a module's parts run with it.
        inner = tuple(
            f"{name}."
            for name, each in model.named_modules()
            if name and isinstance(each, transformers.PreTrainedModel)
        )
        calls = [name for name in self._calls if name.startswith(inner) and model.get_submodule(name) is not head]
        names = [name for name in calls if not name.startswith(tuple(f"{other}." for other in calls))]
        norm = nn.Sequential(*map(model.get_submodule, names))
        with suppress(TypeError):  # a module that takes more than the hidden state
            normed = norm(hidden.view(1, TRIAL_TOKENS, -1))
            is_last_state = normed.shape == last_states[-1].shape and torch.allclose(normed, last_states[-1], atol=1e-5)
            if is_last_state and (found := readout.after(normed, head_input)):
                return names, found
        raise _MismatchError("after its last layer it does more than a norm, a linear map, a scale and a soft cap")


def _layers(module: nn.Module) -> Iterator[Any]:
    """The members of the outermost lists of modules. A list of single modules, such as projections, holds no layers."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and any(True for _ in child.children()):
            yield child
        else:
            yield from _layers(child)
