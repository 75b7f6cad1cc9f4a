"""The stage `train`."""

from collections.abc import Mapping
from typing import Any

import torch

from drafthead.pipeline.data_stage import DataStage
from drafthead.pipeline.head_stage import HeadStage
from drafthead.pipeline.setup import Setup, section
from drafthead.runtime.errors import require
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.memory import check_memory
from drafthead.runtime.progress import say
from drafthead.runtime.tracking import Log
from drafthead.training.batches import BatchLoader
from drafthead.training.cost import HeadCost
from drafthead.training.trainer import Trainer
from drafthead.training.zero_config import zero_stage

# These may change in the middle of a run: they decide how it is computed and watched, not what.
_FREE = (
    "micro_batch_tokens",
    "activation_checkpointing",
    "keep_checkpoints",
    "checkpoint_every",
    "validate_every",
    "log_every",
)


class TrainStage:
    def __init__(self, setup: Setup, head: HeadStage, zero: Mapping[str, Any] | None) -> None:
        self._setup, self._head, self._zero = setup, head, zero
        self._stage = zero_stage(zero)
        require(
            not zero or head.settings.type != "draft_model",
            "ZeRO is not tested with head.type=draft_model, whose LoRA has little to shard. Use DDP.",
        )

    def dependencies(self) -> dict[str, Any]:
        return self._head.dependencies() | section("train", self._setup.recipe.train, leaving_out=_FREE)

    def train(self, data: DataStage, log: Log) -> None:
        setup, settings, ranks = self._setup, self._setup.recipe.train, self._setup.ranks
        if ranks.on_main_process(lambda: self._head.is_saved):
            say(f"Training is done: the head is in {self._head.folder}.")
            return
        target, seed = setup.target, setup.recipe.seed
        torch.manual_seed(derive_seed(seed, "weights"))
        head = self._head.initial()
        if ranks.device.type == "cpu":
            tokens = min(settings.micro_batch_tokens, settings.batch_tokens // ranks.world_size)
            check_memory(
                sum(HeadCost(head, settings, setup.dtype).memory(tokens, ranks.world_size, self._stage)), "a step"
            )
        feed = BatchLoader(data.store, target, self._head.layers, ranks, seed, settings.micro_batch_tokens)
        trained = Trainer(head, feed, settings, setup.output, self._zero, log).train()
        ranks.on_main_process(lambda: self._head.save(head, trained, data))
