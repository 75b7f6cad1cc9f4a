"""Muon for a head's matrices and AdamW for the rest, in a form that survives being sharded."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import AdamW

from drafthead.heads.base import Head
from drafthead.model.device import has_fast_bfloat16
from drafthead.runtime.distributed import Ranks
from drafthead.training.settings import TrainSettings

MOMENTS = ("exp_avg", "exp_avg_sq")

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_BETAS = (0.9, 0.95)


def parameter_groups(head: Head) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The trained matrices, and what else is trained."""
    trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
    linear = {module.weight for module in head.modules() if isinstance(module, nn.Linear)}
    linear -= {layer.weight for layer in head.output_layers()}  # like embeddings, they have a row per token
    return [each for each in trained if each in linear], [each for each in trained if each not in linear]


class ElementwiseOptimizer(AdamW):
    """AdamW, but for groups whose gradient `Muon` has already made into the update.

    It never looks at a parameter's shape, so ZeRO may hand it flat slices of them.
    """

    def __init__(self, matrices: list[nn.Parameter], others: list[nn.Parameter], settings: TrainSettings) -> None:
        groups = [
            {"params": matrices, "weight_decay": settings.weight_decay, "given": settings.optimizer == "muon"},
            {"params": others, "weight_decay": 0.0, "given": False},
        ]
        super().__init__([group for group in groups if group["params"]], settings.learning_rate, _BETAS)

    def make_state(self) -> None:
        """AdamW would make it in its first step, but ZeRO looks for all of it after one group's."""
        for weights in (each for group in self.param_groups if not group["given"] for each in group["params"]):
            self.state[weights] = {"step": torch.tensor(0.0)} | {name: torch.zeros_like(weights) for name in MOMENTS}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weights in group["params"] if group["given"] else ():
                weights.mul_(1 - group["lr"] * group["weight_decay"]).sub_(weights.grad, alpha=group["lr"])
                weights.grad = None
        return super().step()


class Muon:
    """Turns each matrix's gradient into the update of torch.optim.Muon with `match_rms_adamw`.

    That one needs whole matrices, which ZeRO does not give it, and always iterates in bfloat16, which takes a hundred
    times as long on a processor without the instructions. Here the ranks also share the work and the momentum.
    """

    def __init__(self, matrices: Sequence[nn.Parameter], ranks: Ranks, settings: TrainSettings) -> None:
        self.matrices, self._ranks, self._settings = matrices, ranks, settings
        self._shapes = [matrix.shape for matrix in matrices]
        self._own = {index: self._blank(index) for index in range(ranks.rank, len(matrices), ranks.world_size)}

    @torch.no_grad()
    def redirect(self, read: Callable[[nn.Parameter], Tensor], write: Callable[[nn.Parameter, Tensor], None]) -> None:
        """`read` gives a whole gradient and `write` replaces it; every rank calls both for every matrix."""
        updates, momentum = {}, self._settings.momentum
        for index, matrix in enumerate(self.matrices):
            gradient = read(matrix)
            if index in self._own:
                updates[index] = gradient.lerp(self._own[index].lerp_(gradient, 1 - momentum), momentum)  # Nesterov
        for update in updates.values():
            update.copy_(_orthogonalise(update, self._settings.muon_rows)).mul_(0.2 * math.sqrt(max(update.shape)))
        for index, matrix in enumerate(self.matrices):
            write(matrix, self._from_owner(index, updates.pop(index, None)))

    def momentum(self, index: int) -> Tensor:
        return self._from_owner(index, self._own.get(index))

    def load_momentum(self, read: Callable[[int], Tensor]) -> None:
        for index, momentum in self._own.items():
            momentum.copy_(read(index))

    def _from_owner(self, index: int, own: Tensor | None) -> Tensor:
        return self._ranks.broadcast(self._blank(index) if own is None else own, index % self._ranks.world_size)

    def _blank(self, index: int) -> Tensor:
        return torch.zeros(self._shapes[index], device=self._ranks.device)


def blocks_of(shape: Sequence[int], most_rows: int | None) -> tuple[int, int]:
    """How many blocks a matrix's shorter side is cut into, and their rows. The work is in proportion to the rows."""
    count = math.ceil(min(shape) / (most_rows or min(shape)))
    return count, math.ceil(min(shape) / count)


def _orthogonalise(matrix: Tensor, most_rows: int | None) -> Tensor:
    tall, (count, rows) = matrix.shape[0] > matrix.shape[1], blocks_of(matrix.shape, most_rows)
    wide = matrix.T if tall else matrix
    x = F.pad(wide, (0, 0, 0, count * rows - len(wide))).reshape(count, rows, -1)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.to(torch.bfloat16 if has_fast_bfloat16(x.device) else torch.float32)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    wide = x.flatten(0, 1)[: len(wide)]
    return wide.T if tall else wide
