"""The head in training, with its optimizer: alone, or copied onto every rank by DDP."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from drafthead.model.packed import Packed
from drafthead.model.target import Features
from drafthead.runtime.distributed import Ranks
from drafthead.training.objective import Objective
from drafthead.training.optimizer import MOMENTS, ElementwiseOptimizer, Muon, parameter_groups
from drafthead.training.settings import TrainSettings


class DDPStrategy:
    """Every method is collective: all ranks call it together, and each gets whole tensors."""

    def __init__(self, objective: Objective, settings: TrainSettings, ranks: Ranks) -> None:
        self.head, self._ranks, self._clip = objective.head, ranks, settings.clip_norm
        self.groups = parameter_groups(self.head)
        self.optimizer = ElementwiseOptimizer(*self.groups, settings)
        self.muon = Muon(self.groups[0] if settings.optimizer == "muon" else [], ranks, settings)
        self._model = self._spread(objective.train())

    def _spread(self, objective: Objective) -> nn.Module:
        if self._ranks.world_size == 1:
            return objective
        # Looking for unused parameters also stops DDP from reordering its buckets after a first step. That would
        # change the order of sums, and a resumed run would no longer be the same bit for bit.
        return DistributedDataParallel(objective, find_unused_parameters=True, gradient_as_bucket_view=True)

    def accumulate(
        self, packed: Packed, features: Features, scale: float, last: bool, scored: Tensor | None = None
    ) -> Tensor:
        """Add the gradient of `scale` times the loss to the step's. The ranks' gradients are summed."""
        model = self._model
        with model.no_sync() if isinstance(model, DistributedDataParallel) and not last else nullcontext():
            loss: Tensor = model(packed, features, scored) * scale
            (loss * self._ranks.world_size).backward()  # DDP takes their mean
        return loss.detach()

    def step(self, rate: float) -> None:
        self.muon.redirect(self._gradient, self._set_gradient)
        self._update(rate)

    def _update(self, rate: float) -> None:
        if self._clip:
            nn.utils.clip_grad_norm_(self.head.parameters(), self._clip)
        self._set_rate(rate)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _set_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def _gradient(self, parameter: nn.Parameter) -> Tensor:
        assert parameter.grad is not None
        return parameter.grad

    def _set_gradient(self, parameter: nn.Parameter, gradient: Tensor) -> None:
        self._gradient(parameter).copy_(gradient)

    def weight(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach()

    def moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        moment: Tensor = self.optimizer.state[parameter][name]
        return moment

    def load_moments(
        self, moments: Mapping[nn.Parameter, Callable[[str], Tensor]], step: int, idle: tuple[Packed, Features]
    ) -> None:
        """ZeRO maps its state to the parameters in its first step, so this takes one that moves nothing."""
        self.accumulate(*idle, scale=0.0, last=True)
        self._update(rate=0.0)
        for parameter, read in moments.items():
            for name in MOMENTS:
                self._set_moment(parameter, name, read(name).to(self._ranks.device))
        for state in self.optimizer.state.values():
            if state:
                state["step"] = torch.tensor(float(step))

    def _set_moment(self, parameter: nn.Parameter, name: str, moment: Tensor) -> None:
        self.moment(parameter, name).copy_(moment)
