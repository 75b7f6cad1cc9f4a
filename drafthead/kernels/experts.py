"""Running the experts that a router chose. Both functions map [T, H] tokens and their [T, k] choices to [T, k, H]."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels import gpu
from drafthead.kernels.rows import silu_gate

_MAX_DENSE_TOKENS = 1024  # no larger pass is captured as a CUDA graph


def by_expert(x: Tensor, chosen: Tensor, experts: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
    """Each expert runs once, on its own tokens. The host has to read the choices."""
    ordered, order = chosen.flatten().sort()
    used, counts = ordered.unique_consecutive(return_counts=True)
    inputs = x.index_select(0, order // chosen.shape[1]).split(counts.tolist())
    outputs = torch.cat([experts[expert](rows) for expert, rows in zip(used.tolist(), inputs, strict=True)])
    return torch.empty_like(outputs).index_copy_(0, order, outputs).view(*chosen.shape, -1)


def stacked_experts(x: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """For an accelerator. `gate_up` is [experts, 2 * intermediate, H], and `down` is [experts, H, intermediate]."""
    kernel = gpu.kernel("experts", _stacked_experts, x, *down.shape[1:])
    return (kernel or _stacked_experts)(x, chosen, gate_up, down)


def _stacked_experts(x: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    if not x.is_cuda or len(x) > _MAX_DENSE_TOKENS:
        return by_expert(x, chosen, [partial(_expert, gate_up, down, index) for index in range(len(down))])
    # A graph cannot wait for the choices, so every expert runs on every token.
    outputs = silu_gate(x.expand(len(down), -1, -1) @ gate_up.mT) @ down.mT
    return outputs.transpose(0, 1).gather(1, chosen[..., None].expand(-1, -1, x.shape[1]))


def _expert(gate_up: Tensor, down: Tensor, index: int, x: Tensor) -> Tensor:
    return F.linear(silu_gate(F.linear(x, gate_up[index])), down[index])
