"""Which GPUs of a node run vLLM, and which train, when the run starts the engines (`data.engine`).

All GPUs write replies. If training takes its features from vLLM, a node's last GPUs then go on serving, and its first
ones train. Every node has the same layout, and its ranks talk only to its own engines.
"""

import os
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch

from drafthead.runtime.errors import require
from drafthead.runtime.process import launched_world_size

if TYPE_CHECKING:
    from drafthead.pipeline.job import Hardware, TargetSize
    from drafthead.pipeline.recipe import Recipe

_PLANNED_NODE_GPUS = 8
_WEIGHT_SHARE = 0.7  # of a GPU's memory; with more, too little is left for the KV cache of a large batch
# A step of EAGLE-3 costs about this many FLOPs for each token and each parameter of its layer and output layer.
_TRAINING_FLOPS, _LAYER_MATRICES, _DRAFT_VOCABULARY = 20, 15, 32000


@dataclass(frozen=True)
class EngineLayout:
    nodes: int
    gpus: int  # on a node; on CPUs, each launched process counts as one
    tp_size: int  # GPUs for each engine
    trainers: int  # ranks on a node
    serving: int  # GPUs on a node that only serve during training; with 0, the engines share the trainers' GPUs

    @classmethod
    def choose(
        cls, recipe: "Recipe", target: "TargetSize", hardware: "Hardware", nodes: int, gpus: int, processes: int
    ) -> Self:
        """`processes` were launched on each node, and `hardware` describes one GPU."""
        distributed, serves_features = recipe.distributed, recipe.data.serves_features
        tp_size, serving = distributed.target_parallel, distributed.serving_gpus
        if serves_features and hardware.is_gpu and "distributed.target_parallel" not in recipe.given:
            weights = target.bytes(torch.bfloat16)
            while weights / tp_size > _WEIGHT_SHARE * hardware.memory and gpus % (2 * tp_size) == 0:
                tp_size *= 2
        require(
            tp_size <= gpus,
            f"distributed.target_parallel={tp_size} gives each vLLM {tp_size} GPUs, and a node has {gpus}. Lower it.",
        )
        if not serves_features:
            return cls(nodes, gpus, tp_size, processes, 0)
        if serving is None:
            serving = _balanced(target, gpus, tp_size, processes) if hardware.is_gpu else 0
        require(
            serving % tp_size == 0 and serving < gpus,
            f"distributed.serving_gpus must be a multiple of the {tp_size} GPUs of one vLLM, and leave some of a "
            f"node's {gpus} to train. Change it, or set it to 0, with which vLLM shares the GPUs that train.",
        )
        return cls(nodes, gpus, tp_size, min(processes, gpus - serving), serving)

    @classmethod
    def launched(cls, recipe: "Recipe", target: "TargetSize", hardware: "Hardware", device: torch.device) -> Self:
        """The engines take all visible GPUs, however few processes were launched, unless `device` names one."""
        world_size = launched_world_size()
        visible = torch.cuda.device_count() if hardware.is_gpu and device.index is None else 0
        processes = min(int(os.environ.get("LOCAL_WORLD_SIZE") or visible or world_size), world_size)
        require(
            world_size % processes == 0 and processes <= (visible or processes),
            f"data.engine needs the same number of processes on each node, and a GPU for each. This node has "
            f"{processes} of {world_size}. Change --num_processes, or set LOCAL_WORLD_SIZE to the number on a node.",
        )
        return cls.choose(recipe, target, hardware, world_size // processes, visible or processes, processes)

    def engine_gpus(self, with_features: bool) -> list[range]:
        """The GPUs of each engine on a node."""
        first = self.gpus - self.serving if with_features and self.serving else 0
        return [
            range(start, start + self.tp_size) for start in range(first, self.gpus - self.tp_size + 1, self.tp_size)
        ]

    def engines(self, with_features: bool) -> int:
        return self.nodes * len(self.engine_gpus(with_features))

    def keep_only_trainers(self) -> None:
        """End this process if its GPU is to serve, and number the others anew. Call it before the ranks connect.

        Launchers start a process for each GPU. With this, they need not know how the GPUs are divided.
        """
        if (world_size := launched_world_size()) == self.nodes * self.trainers:
            return
        node, local_rank = divmod(int(os.environ["RANK"]), world_size // self.nodes)
        if local_rank >= self.trainers:
            sys.exit(0)
        ranks = {"RANK": node * self.trainers + local_rank, "WORLD_SIZE": self.nodes * self.trainers}
        os.environ.update({name: str(value) for name, value in ranks.items()}, LOCAL_WORLD_SIZE=str(self.trainers))


def planned_layout(
    recipe: "Recipe", target: "TargetSize", hardware: "Hardware"
) -> tuple["Hardware", EngineLayout | None]:
    """For a job with a process for each of `hardware`'s devices: those that train, and the layout of any engines."""
    if not recipe.data.engine:
        return hardware, None
    gpus = next(size for size in range(_PLANNED_NODE_GPUS, 0, -1) if hardware.count % size == 0)
    layout = EngineLayout.choose(recipe, target, hardware, hardware.count // gpus, gpus, gpus)
    return replace(hardware, count=layout.nodes * layout.trainers), layout


def _balanced(target: "TargetSize", gpus: int, tp_size: int, processes: int) -> int:
    """The number of serving GPUs with which neither side waits long for the other, or 0 if they cannot be divided."""
    width = target.shape.hidden_size
    training = _TRAINING_FLOPS * width * (_LAYER_MATRICES * width + _DRAFT_VOCABULARY)

    def speed(serving: int) -> tuple[float, int]:
        return min(serving / target.prefill_flops, min(gpus - serving, processes) / training), -serving

    return max(range(tp_size, gpus, tp_size), key=speed, default=0)
