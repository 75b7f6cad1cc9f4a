"""Frozen linear layers on the fastest kernel available. No other module calls oneDNN's private operators."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.kernels.library import kernels_support
from drafthead.kernels.linear import PackedLinear
from drafthead.kernels.quantized import Quantized
from drafthead.kernels.rows import rms_norm, silu_gate
from drafthead.model.batch_invariance import exactness_is_off, invariant_product

_TYPICAL_ROWS = 16  # oneDNN chooses the weight layout for this many input rows


class Norm(NamedTuple):
    gain: Tensor
    eps: float


class Weights(NamedTuple):
    """Stands in for an nn.Linear."""

    weight: Tensor | Quantized
    bias: Tensor | None = None


Linear = Callable[..., Tensor]  # it takes an input and, optionally, a residual to add to the output


def frozen_linear(
    *layers: nn.Linear | Weights,
    norm: Norm | None = None,
    gated: bool = False,
    int8: bool = False,
    shared: bool = False,
    batch_invariant: bool = False,
) -> Linear:
    """Fuse `layers`, which read the same input, into one matmul. With `norm`, the input is RMS-normed first.

    With `gated`, the layers are a gate and an up projection, and the result is silu(gate) * up. With `int8`, our CPU
    kernel quantises the weights. They are repacked for the kernel, so they can be neither sliced nor trained.

    With `shared`, the layers' own weights stay in memory. They are then copied only for a CPU's faster layout, since
    elsewhere one matmul in place of two or three would not repay a second copy of the model.

    With `batch_invariant`, a row gets the same bits in any batch, even where a faster matmul exists. That holds on our
    CPU kernel, and on CUDA in 16 bits.
    """
    layers = tuple(
        Weights(each.weight.widened().to(each.weight.dtype), each.bias) if isinstance(each.weight, Quantized) else each
        for each in layers
    )
    first, batch_invariant = layers[0].weight.detach(), batch_invariant and not exactness_is_off()
    if kernels_support(first) and (batch_invariant or not _has_amx(first.dtype)):
        gain, eps = norm or (None, 0.0)
        return PackedLinear(*_concatenated(layers), gain, eps, gated, int8)
    is_split = shared and not _is_prepacked(first)
    parts = [[layer] for layer in layers] if is_split else [list(layers)]
    products = [_product(*_concatenated(part), batch_invariant) for part in parts]
    product = products[0] if len(products) == 1 else partial(_one_by_one, products)
    norm = norm and Norm(norm.gain.detach(), norm.eps)  # no kernel takes a gain that requires gradients

    def linear(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = product(rms_norm(x, *norm) if norm else x)
        y = silu_gate(y) if gated else y
        return y if residual is None else y.add_(residual)

    return linear


def _concatenated(layers: Sequence[nn.Linear | Weights]) -> tuple[Tensor, Tensor | None]:
    def joined(tensors: list[Tensor]) -> Tensor:
        return (torch.cat(tensors) if len(tensors) > 1 else tensors[0]).detach()

    biases = [layer.bias for layer in layers if layer.bias is not None]
    return joined([layer.weight for layer in layers]), joined(biases) if biases else None


def _product(weight: Tensor, bias: Tensor | None, batch_invariant: bool) -> Callable[[Tensor], Tensor]:
    return (invariant_product(weight, bias) if batch_invariant else None) or library_product(weight, bias)


def _one_by_one(products: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    return torch.cat([product(x) for product in products], -1)


def _is_prepacked(weight: Tensor) -> bool:
    return weight.is_cpu and bool(torch.backends.mkldnn.enabled) and _can_prepack(weight.dtype)


def library_product(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """The fastest matmul that PyTorch has. On a CPU, prepacking for oneDNN is up to three times faster for a tree."""
    if _is_prepacked(weight):
        return partial(_prepacked_linear, weight=_prepack(weight), bias=bias)
    return partial(F.linear, weight=weight, bias=bias)


class _Frozen(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.forward = linear


def freeze_linears(module: nn.Module, int8: bool = False) -> None:
    """Replace every nn.Linear inside `module` with a `frozen_linear`, so that the module's own forward still runs."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, _Frozen(frozen_linear(child, int8=int8)))
        else:
            freeze_linears(child, int8)


def _has_amx(dtype: torch.dtype) -> bool:
    """With Intel's AMX, oneDNN is several times faster on large inputs than our kernel, which uses vectors only."""
    return dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()


def _prepack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    return packed


def _prepacked_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return y


@cache
def _can_prepack(dtype: torch.dtype) -> bool:
    """This has to be tried, as some builds lack the operators, and some processors do not support every dtype."""
    weight = torch.arange(64).view(8, 8).to(dtype)
    try:
        return torch.equal(_prepacked_linear(torch.eye(8, dtype=dtype), _prepack(weight), None), weight.T)
    except (AttributeError, RuntimeError):
        return False
