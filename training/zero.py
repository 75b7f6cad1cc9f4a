"""The head in training under DeepSpeed ZeRO, which shards its optimizer state, gradients and weights."""

import copy
import logging
import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from drafthead.model.packed import Packed
from drafthead.model.target import Features
from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import InputError
from drafthead.training.ddp import DDPStrategy
from drafthead.training.objective import Objective
from drafthead.training.settings import TrainSettings
from drafthead.training.zero_config import zero_stage


class ZeroStrategy(DDPStrategy):
    _model: Any

    def __init__(self, objective: Objective, settings: TrainSettings, ranks: Ranks, config: Mapping[str, Any]) -> None:
        self._config, self._deepspeed = dict(config), _start_deepspeed(ranks)
        self._tensors, self._shards_weights = self._deepspeed.utils, zero_stage(config) == 3
        super().__init__(objective, settings, ranks)

    def _spread(self, objective: Objective) -> nn.Module:
        engine: nn.Module = self._deepspeed.initialize(model=objective, optimizer=self.optimizer, config=self._config)[
            0
        ]
        self.optimizer.make_state()
        if self._shards_weights:
            for layer in self.head.output_layers():  # the loss reads their weights without calling them
                self._deepspeed.zero.register_external_parameter(objective, layer.weight)
        return engine

    def accumulate(
        self, packed: Packed, features: Features, scale: float, last: bool, scored: Tensor | None = None
    ) -> Tensor:
        self._model.set_gradient_accumulation_boundary(last)
        loss: Tensor = self._model(packed, features, scored) * scale
        self._model.backward(loss * self._ranks.world_size)
        return loss.detach()

    def _update(self, rate: float) -> None:
        self._set_rate(rate)
        self._model.step()

    def _gradient(self, parameter: nn.Parameter) -> Tensor:
        gradient: Tensor = self._tensors.safe_get_full_grad(parameter)
        return gradient

    def _set_gradient(self, parameter: nn.Parameter, gradient: Tensor) -> None:
        if self._shards_weights:
            self._tensors.safe_set_local_grad(parameter, self._own_slice(gradient))
        else:
            self._tensors.safe_set_full_grad(parameter, gradient)

    def weight(self, parameter: nn.Parameter) -> Tensor:
        weight: Tensor = self._tensors.safe_get_full_fp32_param(parameter)
        return weight

    def moment(self, parameter: nn.Parameter, name: str) -> Tensor:
        moment: Tensor = self._tensors.safe_get_full_optimizer_state(parameter, name)
        return moment

    def _set_moment(self, parameter: nn.Parameter, name: str, moment: Tensor) -> None:
        if self._shards_weights:
            self._tensors.safe_set_local_optimizer_state(parameter, self._own_slice(moment), name)
        else:
            self._tensors.safe_set_full_optimizer_state(parameter, moment, name)

    def _own_slice(self, whole: Tensor) -> Tensor:
        """Under ZeRO-3, DeepSpeed's own setters of whole tensors fail unless the ranks divide the size."""
        ranks = self._ranks
        return nn.functional.pad(whole.flatten(), (0, -whole.numel() % ranks.world_size)).view(ranks.world_size, -1)[
            ranks.rank
        ]


def check_deepspeed(config: Mapping[str, Any], ranks: Ranks) -> None:
    """At the start of a run, so that neither a broken install nor a misspelt key waits for the replies."""
    try:
        _start_deepspeed(ranks).DeepSpeedConfig(copy.deepcopy(dict(config)))
    except Exception as error:  # it has no error type of its own
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"DeepSpeed did not start ({reason}). Mend its configuration, or use DDP.") from error


def _start_deepspeed(ranks: Ranks) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", ranks.device.type)
    import deepspeed

    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")  # about its calls
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On a CPU it would compile collectives that spin on shared memory, and so never notice a dead rank.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("nccl" if ranks.device.type == "cuda" else "gloo", auto_mpi_discovery=False)
    return deepspeed
