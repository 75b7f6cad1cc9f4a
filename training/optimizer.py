"""Muon for a head's matrices and AdamW for the rest, in a form that works when ZeRO partitions the parameters."""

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
    """The trained weights of hidden linear layers, which Muon can train, and all other trained parameters."""
    trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
    linear = {module.weight for module in head.modules() if isinstance(module, nn.Linear)}
    linear -= {layer.weight for layer in head.output_layers()}  # like embeddings, they have a row per token
    return [each for each in trained if each in linear], [each for each in trained if each not in linear]


class ElementwiseOptimizer(AdamW):
    """AdamW, except that a "precomputed" group just subtracts its gradient, which `Muon` has turned into the update.

    It never looks at a parameter's shape, so ZeRO may hand it flat partitions.
    """

    def __init__(self, matrices: list[nn.Parameter], others: list[nn.Parameter], settings: TrainSettings) -> None:
        groups = [
            {"params": matrices, "weight_decay": settings.weight_decay, "precomputed": settings.optimizer == "muon"},
            {"params": others, "weight_decay": 0.0, "precomputed": False},
        ]
        super().__init__([group for group in groups if group["params"]], settings.learning_rate, _BETAS)

    def init_state(self) -> None:
        """AdamW creates its state lazily, but ZeRO steps one group at a time and then expects every group's state."""
        for weights in (each for group in self.param_groups if not group["precomputed"] for each in group["params"]):
            self.state[weights] = {"step": torch.tensor(0.0)} | {name: torch.zeros_like(weights) for name in MOMENTS}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weights in group["params"] if group["precomputed"] else ():
                weights.mul_(1 - group["lr"] * group["weight_decay"]).sub_(weights.grad, alpha=group["lr"])
                weights.grad = None
        return super().step()


class Muon:
    """Turns each matrix's gradient into the update of torch.optim.Muon with `match_rms_adamw`.

    PyTorch's optimizer needs whole matrices, which ZeRO does not give it, and always iterates in bfloat16, which takes
    a hundred times as long on a processor without the instructions. Here, also, each matrix is owned by one rank, which
    keeps its momentum, computes its update and broadcasts it.
    """

    def __init__(self, matrices: Sequence[nn.Parameter], ranks: Ranks, settings: TrainSettings) -> None:
        self.matrices, self._ranks, self._settings = matrices, ranks, settings
        self._shapes = [matrix.shape for matrix in matrices]
        self._momenta = {index: self._zeros(index) for index in range(ranks.rank, len(matrices), ranks.world_size)}

    @torch.no_grad()
    def replace_gradients(
        self, read: Callable[[nn.Parameter], Tensor], write: Callable[[nn.Parameter, Tensor], None]
    ) -> None:
        """`read` gives a whole gradient and `write` replaces it; every rank calls both for every matrix."""
        updates, momentum = {}, self._settings.momentum
        for index, matrix in enumerate(self.matrices):
            gradient = read(matrix)
            if index in self._momenta:
                updates[index] = gradient.lerp(self._momenta[index].lerp_(gradient, 1 - momentum), momentum)  # Nesterov
        for update in updates.values():  # the factor gives the update about the RMS of AdamW's
            update.copy_(_orthogonalise(update, self._settings.muon_rows)).mul_(0.2 * math.sqrt(max(update.shape)))
        for index, matrix in enumerate(self.matrices):
            write(matrix, self._broadcast_from_owner(index, updates.pop(index, None)))

    def momentum(self, index: int) -> Tensor:
        return self._broadcast_from_owner(index, self._momenta.get(index))

    def load_momentum(self, read: Callable[[int], Tensor]) -> None:
        for index, momentum in self._momenta.items():
            momentum.copy_(read(index))

    def _broadcast_from_owner(self, index: int, own: Tensor | None) -> Tensor:
        return self._ranks.broadcast(self._zeros(index) if own is None else own, index % self._ranks.world_size)

    def _zeros(self, index: int) -> Tensor:
        return torch.zeros(self._shapes[index], device=self._ranks.device)


def block_layout(shape: Sequence[int], max_rows: int | None) -> tuple[int, int]:
    """How many blocks a matrix's shorter side is cut into, and the rows in each. Muon's work grows with the rows."""
    count = math.ceil(min(shape) / (max_rows or min(shape)))
    return count, math.ceil(min(shape) / count)


def _orthogonalise(matrix: Tensor, max_rows: int | None) -> Tensor:
    """Bring each block's singular values near 1, by Newton-Schulz iteration on a [blocks, rows, columns] tensor."""
    tall, (count, rows) = matrix.shape[0] > matrix.shape[1], block_layout(matrix.shape, max_rows)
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
