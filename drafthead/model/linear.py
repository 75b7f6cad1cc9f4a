"""Frozen linear layers on the fastest kernel available. No other module calls oneDNN's private operators."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.kernels.approximate import ShortlistOutput, rounded_linear
from drafthead.kernels.library import kernels_run_in, kernels_support
from drafthead.kernels.linear import PackedLinear
from drafthead.kernels.quantized import Quantized
from drafthead.kernels.rows import rms_norm, silu_gate
from drafthead.model.batch_invariance import exactness_is_off, invariant_product

_TYPICAL_ROWS = 16  # oneDNN chooses the weight layout for this many input rows
_MIN_4_BITS = 1 << 18  # a head's matrix with fewer weights is read in no time, and keeps 8 bits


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
    shared: bool = False,
    batch_invariant: bool = False,
) -> Linear:
    """Fuse `layers`, which read the same input, into one matmul. With `norm`, the input is RMS-normed first.

    With `gated`, the layers are a gate and an up projection, and the result is silu(gate) * up. The weights are
    repacked for the kernel, so they can be neither sliced nor trained.

    With `shared`, the layers' own weights stay in memory. They are then copied only for a CPU's faster layout, since
    elsewhere one matmul in place of two or three would not repay a second copy of the model.

    With `batch_invariant`, a row gets the same bits in any batch, even where a faster matmul exists. That holds on our
    CPU kernel, and on CUDA in 16 bits.
    """
    first, batch_invariant = layers[0].weight, batch_invariant and not exactness_is_off()
    if _runs_on_kernel(first) and (batch_invariant or not _has_amx(first.dtype)):
        return _packed(layers, norm, gated)
    is_split = shared and not _is_prepacked(first)
    parts = [[layer] for layer in layers] if is_split else [list(layers)]
    products = [_product(_weight_of(part), _bias_of(part), batch_invariant) for part in parts]
    norm = norm and Norm(norm.gain.detach(), norm.eps)  # no kernel takes a gain that requires gradients
    return _with_epilogue(products[0] if len(products) == 1 else partial(_one_by_one, products), norm, gated)


def _runs_on_kernel(weight: Tensor | Quantized) -> bool:
    return kernels_support(weight.detach()) if isinstance(weight, Tensor) else kernels_run_in(weight.dtype)


def _packed(layers: Sequence[nn.Linear | Weights], norm: Norm | None, gated: bool) -> Linear:
    """Neighbours of one format share a matmul. A GGUF file often has more bits for the values than for the queries."""
    gain, eps = (norm.gain, max(norm.eps, 1e-30)) if norm else (None, 0.0)
    stored = [(Quantized.exactly(layer.weight), layer) for layer in layers]
    runs = [list(zip(*run, strict=True)) for _, run in groupby(stored, lambda each: each[0].kind)]
    products = [PackedLinear(parts, _bias_of(own), gain, eps, gated and len(runs) == 1) for parts, own in runs]
    return products[0] if len(runs) == 1 else _with_epilogue(partial(_one_by_one, products), None, gated)


def _with_epilogue(product: Callable[[Tensor], Tensor], norm: Norm | None, gated: bool) -> Linear:
    def linear(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = product(rms_norm(x, *norm) if norm else x)
        y = silu_gate(y) if gated else y
        return y if residual is None else y.add_(residual)

    return linear


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return (torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]).detach()


def _bias_of(layers: Sequence[nn.Linear | Weights]) -> Tensor | None:
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return _joined(biases) if biases else None


def _weight_of(layers: Sequence[nn.Linear | Weights]) -> Tensor:
    weights = (layer.weight for layer in layers)
    return _joined([each if isinstance(each, Tensor) else each.widened().to(each.dtype) for each in weights])


def _product(weight: Tensor, bias: Tensor | None, batch_invariant: bool) -> Callable[[Tensor], Tensor]:
    return (invariant_product(weight, bias) if batch_invariant else None) or library_product(weight, bias)


def _one_by_one(products: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    return torch.cat([product(x) for product in products], -1)


def _is_prepacked(weight: Tensor | Quantized) -> bool:
    return weight.device.type == "cpu" and bool(torch.backends.mkldnn.enabled) and _can_prepack(weight.dtype)


def library_product(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """The fastest matmul that PyTorch has. On a CPU, prepacking for oneDNN is up to three times faster for a tree."""
    if _is_prepacked(weight):
        return partial(_prepacked_linear, weight=_prepack(weight), bias=bias)
    return partial(F.linear, weight=weight, bias=bias)


class _Frozen(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.forward = linear


def drafting_linear(layer: nn.Linear, approximate: bool, is_output: bool = False, shared: bool = False) -> Linear:
    """With `approximate`, our CPU kernels round the weights, and estimate most of an output layer's logits."""
    weight = layer.weight.detach()
    if not (approximate and kernels_support(weight)):
        return frozen_linear(layer, shared=shared)
    if is_output and layer.bias is None and ShortlistOutput.saves_time(weight):
        return ShortlistOutput(weight)
    return rounded_linear(weight, layer.bias, 8 if is_output or weight.numel() < _MIN_4_BITS else 4, weight.dtype)


def freeze_linears(module: nn.Module, approximate: bool, output: nn.Module) -> None:
    """Replace every nn.Linear inside `module` with a `drafting_linear`, so that the module's own forward still runs."""
    outputs = set(output.modules())
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, _Frozen(drafting_linear(child, approximate, child in outputs)))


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
