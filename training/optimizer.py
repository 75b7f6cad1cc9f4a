"""Muon for a head's matrices, and AdamW for the rest."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from drafthead.heads.base import Head
from drafthead.model.device import has_fast_bfloat16
from drafthead.training.settings import TrainSettings

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_MOMENTUM = 0.95
_BETAS = (0.9, 0.95)


class Muon(Optimizer):
    """torch.optim.Muon with `match_rms_adamw`, but for one thing: that always iterates in bfloat16, which
    takes a hundred times as long on a processor without the instructions for it.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                state = self.state[matrix]
                if not state:
                    state["momentum"] = torch.zeros_like(matrix)
                state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
                update = _orthogonalise(matrix.grad.lerp(state["momentum"], _MOMENTUM))  # Nesterov
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update.float().mul_(group["lr"] * 0.2 * math.sqrt(max(matrix.shape))))


def _orthogonalise(matrix: Tensor) -> Tensor:
    tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = matrix / matrix.norm().clamp(min=1e-7)
    x = (x.T if tall else x).to(torch.bfloat16 if has_fast_bfloat16(x.device) else torch.float32)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


def make_optimizers(head: Head, settings: TrainSettings) -> list[Optimizer]:
    trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
    linear = {module.weight for module in head.modules() if isinstance(module, nn.Linear)}
    linear -= {layer.weight for layer in head.output_layers()}  # like embeddings, they have a row per token
    matrices = [parameter for parameter in trained if parameter in linear]
    others = [parameter for parameter in trained if parameter not in linear]
    rate, decay = settings.learning_rate, settings.weight_decay
    optimizers: list[Optimizer] = [
        Muon(matrices, rate, decay)
        if settings.optimizer == "muon"
        else AdamW(matrices, rate, _BETAS, weight_decay=decay)
    ]
    return [*optimizers, AdamW(others, rate, _BETAS, weight_decay=0.0)] if others else optimizers
