"""How the head and its optimizer are spread over the ranks: replicated by DDP, or partitioned by DeepSpeed ZeRO."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from drafthead.model.flash import without_cudnn_attention
from drafthead.model.packed import PackedBatch
from drafthead.model.target import Features
from drafthead.runtime.distributed import Ranks
from drafthead.training.loss import Objective
from drafthead.training.optimizer import MOMENTS, ElementwiseOptimizer, Muon, parameter_groups
from drafthead.training.settings import TrainSettings
from drafthead.training.zero_config import start_deepspeed, zero_stage


class DDPStrategy:
    """Every rank has the whole head. All ranks must call each method together, and each gets whole tensors."""

    def __init__(self, objective: Objective, settings: TrainSettings, ranks: Ranks) -> None:
        self.head, self._ranks, self._clip_norm = objective.head, ranks, settings.clip_norm
        self.groups = parameter_groups(self.head)
        self.optimizer = ElementwiseOptimizer(*self.groups, settings)
        self.muon = Muon(self.groups[0] if settings.optimizer == "muon" else [], ranks, settings)
        self._model = self._wrap(objective.train())

    def _wrap(self, objective: Objective) -> Any:
        if self._ranks.world_size == 1:
            return objective
        # Looking for unused parameters also stops DDP from reordering its buckets after a first step. That would
        # change the order of sums, and a resumed run would no longer be the same bit for bit.
        return DistributedDataParallel(objective, find_unused_parameters=True, gradient_as_bucket_view=True)

    @without_cudnn_attention()
    def accumulate(
        self, packed: PackedBatch, features: Features, scale: float, last: bool, candidates: Tensor | None = None
    ) -> Tensor:
        """Backpropagate `scale` times one micro-batch's loss. After the `last` one, the ranks sum their gradients."""
        with self._model.no_sync() if self._ranks.world_size > 1 and not last else nullcontext():
            loss: Tensor = self._model(packed, features, candidates) * scale
            (loss * self._ranks.world_size).backward()  # the factor turns DDP's mean into a sum
        return loss.detach()

    def step(self, learning_rate: float) -> None:
        self.muon.replace_gradients(self._gradient, self._set_gradient)
        self._update(learning_rate)

    def weight(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach()

    def moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        """One of AdamW's two moments for this parameter."""
        return cast(Tensor, self.optimizer.state[parameter][name])

    def load_moments(
        self,
        readers: Mapping[nn.Parameter, Callable[[str], Tensor]],
        step: int,
        any_batch: tuple[PackedBatch, Features],
    ) -> None:
        """Restore AdamW's state. ZeRO maps it to the parameters in its first step, so one with no effect goes first."""
        self.accumulate(*any_batch, scale=0.0, last=True)
        self._update(learning_rate=0.0)
        for parameter, read in readers.items():
            for name in MOMENTS:
                self._set_moment(parameter, name, read(name).to(self._ranks.device))
        for state in self.optimizer.state.values():
            if state:
                state["step"] = torch.tensor(float(step))

    def _update(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer_step()

    def _optimizer_step(self) -> None:
        if self._clip_norm:
            nn.utils.clip_grad_norm_(self.head.parameters(), self._clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _gradient(self, parameter: nn.Parameter) -> Tensor:
        assert parameter.grad is not None
        return parameter.grad

    def _set_gradient(self, parameter: nn.Parameter, gradient: Tensor) -> None:
        self._gradient(parameter).copy_(gradient)

    def _set_moment(self, parameter: nn.Parameter, name: str, moment: Tensor) -> None:
        self.moment(parameter, name).copy_(moment)


class ZeroStrategy(DDPStrategy):
    """DeepSpeed partitions the optimizer state, from stage 2 the gradients too, and in stage 3 also the weights."""

    def __init__(self, objective: Objective, settings: TrainSettings, ranks: Ranks, config: Mapping[str, Any]) -> None:
        # The run may have chosen the optimizer, and with it the clipping, after the configuration was made.
        self._config, self._deepspeed = {**config, "gradient_clipping": settings.clip_norm}, start_deepspeed(ranks)
        self._utils, self._is_stage_3 = self._deepspeed.utils, zero_stage(config) == 3
        super().__init__(objective, settings, ranks)

    def _wrap(self, objective: Objective) -> Any:
        engine, *_ = self._deepspeed.initialize(model=objective, optimizer=self.optimizer, config=self._config)
        self.optimizer.init_state()
        if self._is_stage_3:
            for layer in self.head.output_layers():  # the loss reads their weights without calling them
                self._deepspeed.zero.register_external_parameter(objective, layer.weight)
        return engine

    @without_cudnn_attention()
    def accumulate(
        self, packed: PackedBatch, features: Features, scale: float, last: bool, candidates: Tensor | None = None
    ) -> Tensor:
        self._model.set_gradient_accumulation_boundary(last)
        loss: Tensor = self._model(packed, features, candidates) * scale
        self._model.backward(loss * self._ranks.world_size)
        return loss.detach()

    def weight(self, parameter: nn.Parameter) -> Tensor:
        return cast(Tensor, self._utils.safe_get_full_fp32_param(parameter))

    def moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        return cast(Tensor, self._utils.safe_get_full_optimizer_state(parameter, name))

    def _optimizer_step(self) -> None:
        self._model.step()

    def _gradient(self, parameter: nn.Parameter) -> Tensor:
        return cast(Tensor, self._utils.safe_get_full_grad(parameter))

    def _set_gradient(self, parameter: nn.Parameter, gradient: Tensor) -> None:
        if self._is_stage_3:
            self._utils.safe_set_local_grad(parameter, self._own_partition(gradient))
        else:
            self._utils.safe_set_full_grad(parameter, gradient)

    def _set_moment(self, parameter: nn.Parameter, name: str, moment: Tensor) -> None:
        if self._is_stage_3:
            self._utils.safe_set_local_optimizer_state(parameter, self._own_partition(moment), name)
        else:
            self._utils.safe_set_full_optimizer_state(parameter, moment, name)

    def _own_partition(self, whole: Tensor) -> Tensor:
        """Under ZeRO-3, DeepSpeed's setters of whole tensors fail unless the number of ranks divides the size."""
        rank, world_size = self._ranks.rank, self._ranks.world_size
        return nn.functional.pad(whole.flatten(), (0, -whole.numel() % world_size)).view(world_size, -1)[rank]
