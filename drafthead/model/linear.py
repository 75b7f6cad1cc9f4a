"""A frozen linear layer on the fastest kernel at hand. The only user of oneDNN's private operators."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TYPICAL_ROWS = 16  # oneDNN chooses the weight layout for this many input rows


class FrozenLinear(nn.Module):
    """On a CPU the weight is prepacked, which makes a pass over a tree up to three times faster.

    A prepacked weight can be neither sliced nor trained through, so it stays private.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.prepacked = (
            weight.device.type == "cpu" and bool(torch.backends.mkldnn.enabled) and _can_prepack(weight.dtype)
        )
        self._weight = _prepack(weight.detach()) if self.prepacked else weight.detach()
        self._bias = None if bias is None else bias.detach()

    @classmethod
    def joining(cls, *layers: nn.Linear) -> "FrozenLinear":
        """One product in place of several that read the same input."""
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        return cls(torch.cat([layer.weight for layer in layers]), bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.prepacked:
            return _prepacked_linear(x, self._weight, self._bias)
        return F.linear(x, self._weight, self._bias)


def freeze_linears(module: nn.Module) -> None:
    """Swap every linear layer inside `module` for its frozen twin; the module's forward is untouched."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, FrozenLinear(child.weight, child.bias))
        else:
            freeze_linears(child)


def _prepack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    return packed


def _prepacked_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return y


@cache
def _can_prepack(dtype: torch.dtype) -> bool:
    """Try it: the operators are missing from some builds, and refuse some types on some processors."""
    weight = torch.arange(64).view(8, 8).to(dtype)
    try:
        return torch.equal(_prepacked_linear(torch.eye(8, dtype=dtype), _prepack(weight), None), weight.T)
    except (AttributeError, RuntimeError):
        return False
