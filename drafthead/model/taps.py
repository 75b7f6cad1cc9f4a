"""From the hidden states that a transformers model returns to features: one vector of its hidden size for each token.

Where a model has several residual streams, the features are those that serving engines give a head.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.model.target import Features

# Where streams are mixed by learned gates, SGLang taps the mix that a layer's attention reads. This module computes it.
_STREAM_MIXER = ".attn_hyper_connection"


class Taps:
    def __init__(self, model: Any, config: Any, output_layer: nn.Module | None) -> None:
        """With an `output_layer`, the last feature is its input, for a model that transforms its last hidden state."""
        self._width, self._last_layer = config.hidden_size, config.num_hidden_layers
        self._output_layer = output_layer
        self._mixers = [module for name, module in model.named_modules() if name.endswith(_STREAM_MIXER)]

    def __call__(self, forward: Callable[[], Sequence[Tensor]], tokens: Tensor, layers: Collection[int]) -> Features:
        """`forward` runs the model on the [B, N] `tokens`, and returns its `hidden_states`."""
        captured: Features = {}

        def keep_output(layer: int, _module: nn.Module, _inputs: Any, outputs: Sequence[Tensor]) -> None:
            captured[layer] = outputs[0]

        def keep_input(_module: nn.Module, inputs: Sequence[Tensor]) -> None:
            captured[self._last_layer] = inputs[0]

        with ExitStack() as hooks:
            for layer in layers:
                if 0 < layer < len(self._mixers):
                    hooks.enter_context(self._mixers[layer].register_forward_hook(partial(keep_output, layer)))
            if self._output_layer:
                hooks.enter_context(self._output_layer.register_forward_pre_hook(keep_input))
            states = forward()
        # A model that repeats or skips layers returns another number of states. They are then taken at the same depth.
        depth = len(states) - 1
        return {
            layer: self._single(captured.get(layer, states[layer * depth // self._last_layer]), tokens)
            for layer in layers
        }

    def _single(self, state: Tensor, tokens: Tensor) -> Tensor:
        """[B, N, H]. vLLM takes the mean over streams that have an axis of their own."""
        if state.dim() == 4:
            state = state.mean(2 if state.shape[:2] == tokens.shape else 0)
        if state.shape[-1] > self._width:
            state = state.unflatten(-1, (-1, self._width)).mean(-2)
        return widened(state, self._width)


def widened(tensor: Tensor, width: int) -> Tensor:
    """Some models have an embedding or an output layer that is narrower than their layers. A head has one width."""
    return tensor if tensor.shape[-1] == width else F.pad(tensor, (0, width - tensor.shape[-1]))
