"""The feed-forward blocks of the fused backend: a gated MLP, or a mixture of such experts."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from drafthead.kernels.experts import by_expert, stacked_experts
from drafthead.kernels.rows import rms_norm, sigmoid_gate
from drafthead.model.linear import Linear, Norm, Weights


def feed_forward(module: Any, norm: Norm, linear: Callable[..., Linear]) -> Callable[[Tensor], Tensor]:
    """The block with the norm before it and the residual addition after."""
    if hasattr(module, "experts"):
        return _Mixture(module, norm, linear)
    gate_up, down = linear(module.gate_proj, module.up_proj, norm=norm, gated=True), linear(module.down_proj)
    return lambda x: down(gate_up(x), residual=x)


class _Mixture:
    """A softmax router, and optionally a gated expert that all tokens share.

    A token's experts are added up in the order of their rank, so its bits do not depend on the other tokens.
    """

    def __init__(self, module: Any, norm: Norm, linear: Callable[..., Linear]) -> None:
        self._norm, self._top_k = Norm(norm.gain.detach(), norm.eps), module.gate.top_k
        self._renormalises = getattr(module.gate, "norm_topk_prob", True)
        self._router = linear(Weights(module.gate.weight))
        self._experts = _experts(module.experts, linear)
        self._shared: tuple[Linear, Linear] | None = None
        if shared := getattr(module, "shared_expert", None):
            self._shared = _expert(shared, linear), linear(module.shared_expert_gate)

    def __call__(self, x: Tensor) -> Tensor:
        normed = rms_norm(x, *self._norm).flatten(0, 1)
        logits = self._router(normed).float()
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : self._top_k]  # ties go to the lower index
        weights = logits.gather(1, chosen).softmax(1) if self._renormalises else logits.softmax(1).gather(1, chosen)
        terms = list((self._experts(normed, chosen) * weights[..., None]).unbind(1))
        if self._shared:
            expert, gate = self._shared
            terms.append(sigmoid_gate(expert(normed), gate(normed)))
        return (reduce(torch.add, terms).view_as(x) + x).to(x.dtype)


def _experts(module: Any, linear: Callable[..., Linear]) -> Callable[[Tensor, Tensor], Tensor]:
    """On a CPU each expert is packed for the matmul, and the host picks them at no cost."""
    if not hasattr(module, "gate_up_proj"):  # a `StoredModel` lists them
        return partial(by_expert, experts=[_expert(each, linear) for each in module])
    gate_up, down = module.gate_up_proj.detach(), module.down_proj.detach()
    if not gate_up.is_cpu:
        return partial(stacked_experts, gate_up=gate_up, down=down)
    pairs = zip(gate_up, down, strict=True)
    experts = [_chain(linear(Weights(first), gated=True), linear(Weights(second))) for first, second in pairs]
    return partial(by_expert, experts=experts)


def _expert(module: Any, linear: Callable[..., Linear]) -> Linear:
    return _chain(linear(module.gate_proj, module.up_proj, gated=True), linear(module.down_proj))


def _chain(gate_up: Linear, down: Linear) -> Linear:
    return lambda x: down(gate_up(x))
