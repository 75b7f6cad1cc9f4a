"""How a model turns its last hidden state into logits. It is measured, since each architecture has its own settings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.model.target import OutputLayer

TRIAL_TOKENS = 3
MASKED_LOGIT = -3e4  # for a token that the model never writes; float16 can hold it
_SMALL, _HUGE = 2.0**-10, 2.0**30  # a soft cap leaves the first as it is, and turns the second into the cap itself
_IDENTITY_ROWS = 256  # in one pass through a quantized layer


@dataclass(frozen=True)
class Readout:
    """The arithmetic around the output layer."""

    input_scale: float = 1.0
    scale: float = 1.0
    softcap: float | None = None
    masked: Tensor | None = None  # [V] bool: padding that the model cuts off, or tokens that stand for an image
    reads_last_state: bool = True  # false if the model transforms its last hidden state first

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any) -> tuple[Self, Tensor]:
        """The readout of a loaded model, and a sample of its output layer's input."""
        tokens, states = torch.arange(TRIAL_TOKENS, device=model.device)[None], []

        def forward() -> Any:
            output = model(input_ids=tokens, use_cache=False, output_hidden_states=True)
            states.extend(output.hidden_states)
            return output.logits

        readout, layer_input = cls.measure(model.get_output_embeddings(), forward)
        return readout.after(states[-1], layer_input) or replace(readout, reads_last_state=False), layer_input

    @classmethod
    def measure(cls, layer: nn.Module, forward: Callable[[], Tensor]) -> tuple[Self, Tensor]:
        """Give the layer known outputs, and see which [1, TRIAL_TOKENS, V] logits `forward` makes of them.

        Also returns what the layer read.
        """
        seen = []

        def substitute(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            seen.append((inputs[0], output.shape[-1]))
            values = torch.tensor([0.0, _SMALL, _HUGE], device=output.device)
            return values[:, None].expand(output.shape).clone()

        with layer.register_forward_hook(substitute):
            zero, small, huge = forward()[0].float()
        if not seen:
            raise ValueError("its logits do not come from the output layer that it names")
        (hidden, rows), is_written = seen[-1], zero == 0
        scale, top = float(small[is_written].median()) / _SMALL, float(huge[is_written].median())
        masked = F.pad(~is_written, (0, rows - len(zero)), value=True)
        softcap = _rounded(top) if top < scale * _HUGE / 2 else None
        return cls(1.0, _rounded(scale), softcap, masked if masked.any() else None), hidden

    def after(self, hidden: Tensor, layer_input: Tensor) -> Self | None:
        """The readout that starts at `hidden`. It is None unless the layer read a multiple of that."""
        if hidden.shape != layer_input.shape:
            return None
        gain = _gain(hidden, layer_input)
        error = (gain * hidden.float() - layer_input).norm() / layer_input.float().norm()
        return replace(self, input_scale=gain) if error <= 8 * torch.finfo(hidden.dtype).eps else None

    def output_layer(self, weight: Tensor, bias: Tensor | None) -> OutputLayer:
        if bias is not None and self.input_scale != 1:
            bias = bias / self.input_scale
        if self.masked is not None:
            bias = weight.new_zeros(len(weight)) if bias is None else bias
            bias = bias.masked_fill(self.masked.to(bias.device), MASKED_LOGIT)
        return OutputLayer(weight, bias, self.input_scale * self.scale, self.softcap)

    def logits(self, layer: nn.Module, hidden: Tensor) -> Tensor:
        """Through the layer itself, which may quantize its input too."""
        logits: Tensor = layer(hidden * self.input_scale) * self.scale
        logits = torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits
        return logits if self.masked is None else logits.masked_fill(self.masked, MASKED_LOGIT)


def is_plain_linear(layer: Any) -> bool:
    """Some quantizers keep the class, and replace only the weight or the forward."""
    return (
        type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter
        and layer.weight.is_floating_point()
        and layer.weight.itemsize > 1
        and "forward" not in vars(layer)
    )


def dense_weights(layer: nn.Module, sample: Tensor) -> tuple[Tensor, Tensor | None]:
    """The [V, H] weight and the bias of a quantized or otherwise unusual layer, from its outputs for unit vectors.

    A layer that quantizes its input with a fixed scale rounds their 1. The `sample` of real inputs corrects for that.
    """
    identity = torch.eye(sample.shape[-1], dtype=sample.dtype, device=sample.device)
    offset = layer(torch.zeros_like(identity[:1])).nan_to_num()[0]
    bias = offset.to(sample.dtype) if offset.any() else None
    weight = torch.cat([(layer(rows) - offset).T for rows in identity.split(_IDENTITY_ROWS)], dim=1).to(sample.dtype)
    return weight.mul_(_gain(F.linear(sample, weight), layer(sample) - offset)), bias


def _gain(source: Tensor, result: Tensor) -> float:
    """The least-squares factor from `source` to `result`."""
    source, result = source.float(), result.float()
    return _rounded(float((source * result).sum() / (source * source).sum()))


def _rounded(value: float) -> float:
    """The digits after these are float32's rounding."""
    return float(f"{value:.6g}")
