"""A frozen linear layer on the fastest kernel at hand. The only user of oneDNN's private operators."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.kernels.library import takes
from drafthead.kernels.panels import Panels

_TYPICAL_ROWS = 16  # oneDNN chooses the weight layout for this many input rows


class Norm(NamedTuple):
    gain: Tensor
    eps: float


Linear = Callable[..., Tensor]  # of an input and, if given, a residual to add


def frozen_linear(*layers: nn.Linear, norm: Norm | None = None, gated: bool = False, int8: bool = False) -> Linear:
    """One product for all `layers`, which read the same input, with the work before and after it.

    `gated` takes a gate and an up projection, and gives silu(gate) * up. A `int8` one may round its weights.
    The weights are laid out for the kernel, so they can be neither sliced nor trained through.
    """
    weight = torch.cat([layer.weight for layer in layers]).detach() if len(layers) > 1 else layers[0].weight.detach()
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).detach()
    if takes(weight) and not _has_matrix_units(weight.dtype):
        gain, eps = norm or (None, 0.0)
        return Panels(weight, bias, gain, eps, gated, int8)
    product = library_product(weight, bias)

    def linear(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = product(torch.rms_norm(x, x.shape[-1:], *norm) if norm else x)
        if gated:
            gate, up = y.chunk(2, -1)
            y = F.silu(gate).mul_(up)
        return y if residual is None else y.add_(residual)

    return linear


def library_product(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """PyTorch's fastest. Prepacking for oneDNN makes a CPU's pass over a tree up to three times faster."""
    if weight.is_cpu and torch.backends.mkldnn.enabled and _can_prepack(weight.dtype):
        return partial(_prepacked_linear, weight=_prepack(weight), bias=bias)
    return partial(F.linear, weight=weight, bias=bias)


class _Frozen(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.forward = linear


def freeze_linears(module: nn.Module, int8: bool = False) -> None:
    """Swap every linear layer inside `module` for its frozen twin; the module's forward is untouched."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, _Frozen(frozen_linear(child, int8=int8)))
        else:
            freeze_linears(child, int8)


def _has_matrix_units(dtype: torch.dtype) -> bool:
    """oneDNN uses Intel's AMX, which does several times the work of the vector units."""
    return dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()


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
