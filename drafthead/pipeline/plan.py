"""What a run will take, calculated from configurations alone: no weights, no tokenizer and no data are read."""

import math
import time
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from drafthead.data.replies import stored_tokens
from drafthead.formats.stored import StoredHead, open_stored
from drafthead.heads.base import Head
from drafthead.heads.draft_model import DraftModel, DraftModelSettings
from drafthead.heads.families import family
from drafthead.heads.shape import HeadShape
from drafthead.model.device import synchronize
from drafthead.model.info import ModelInfo
from drafthead.model.linear import library_product
from drafthead.pipeline.head_stage import check_init_type
from drafthead.pipeline.recipe import Recipe
from drafthead.training.cost import HeadCost

_CACHE_GROWTH = 1 + 1 / 1.5  # while the KV cache grows by half, the old one is still there
_USEFUL_SHARE = 0.5  # of the rate of one large product, which is about what the default run reaches


class Plan:
    """Prompts are taken to be half as long as the longest reply, and replies three quarters as long."""

    def __init__(self, recipe: Recipe, model_info: ModelInfo, dtype: torch.dtype, ranks: int, zero_stage: int) -> None:
        self.recipe, self.model_info, self.dtype, self.ranks, self.zero_stage = (
            recipe,
            model_info,
            dtype,
            ranks,
            zero_stage,
        )
        self.shards = recipe.distributed.target_parallel
        self._shape = HeadShape.like_target(model_info.config, recipe.head.draft_vocab_size)
        with torch.device("meta"):
            target, head = _skeleton(model_info), self._head()
        self.target_parameters: int = sum(parameter.numel() for parameter in target.parameters())
        ends = {layer.weight for layer in (target.get_input_embeddings(), target.get_output_embeddings())}
        self._ends = sum(weight.numel() for weight in ends)
        self.head = HeadCost(head, recipe.train, dtype)
        self._layers = len({*head.taps, model_info.config.num_hidden_layers})

        data, train = recipe.data, recipe.train
        self.longest = min(data.max_length, model_info.context)
        self.tokens = stored_tokens(data.token_budget, data.max_new_tokens, data.max_new_tokens / 2)
        self.step_tokens = max(train.batch_tokens, min(self.longest, 2 * data.max_new_tokens))
        self._all_steps = math.ceil(train.epochs * self.tokens / self.step_tokens)
        self.steps = self._all_steps if train.max_steps is None else min(self._all_steps, train.max_steps)
        self.tokens_at_once = max(min(train.micro_batch_tokens, math.ceil(self.step_tokens / ranks)), self.longest)
        self.rounds = math.ceil(self.step_tokens / ranks / self.tokens_at_once)

    def _head(self) -> Head:
        settings = self.recipe.head
        if isinstance(settings, DraftModelSettings):
            base = _skeleton(ModelInfo(settings.init or "", "draft model"))
            return DraftModel(settings, base, self.model_info.config.vocab_size)
        if not settings.init:
            return family(settings.type)(settings, settings.shape_for(self.model_info.config))
        stored = open_stored(settings.init)
        check_init_type(stored, settings)
        assert isinstance(stored, StoredHead)
        return family(settings.type)(stored.resolve_settings(settings, self.model_info), stored.shape(self.model_info))

    @property
    def target_bytes(self) -> int:
        """On one rank. The embedding and the output rows stay whole."""
        return ((self.target_parameters - self._ends) // self.shards + self._ends) * self.dtype.itemsize

    def memory(self) -> dict[str, dict[str, float]]:
        """By stage and part: the bytes on one rank when every sample is as long as it may be."""
        shape, size, batch = self._shape, self.dtype.itemsize, self.recipe.data.batch_size
        per_token = 2 * shape.target_layers * shape.kv_heads * shape.head_size * size / self.shards
        replies = {
            "KV cache": batch * self.longest * per_token * _CACHE_GROWTH,
            "logits": batch * shape.vocab_size * 4 * 4,
        }
        head = self.head.memory(self.tokens_at_once, self.ranks, self.zero_stage)
        training = {"head": head.weights, "gradients and optimizer": head.optimizer, "activations": head.activations}
        stages: dict[str, Any] = {"replies": replies, "train": training}
        return {stage: {"target": self.target_bytes, **parts} for stage, parts in stages.items()}

    @cached_property
    def feature_bytes(self) -> float:
        return self.tokens * self._layers * self._shape.hidden_size * self.dtype.itemsize

    @property
    def keeps_features(self) -> bool:
        data = self.recipe.data
        return data.replies != "keep" and self.feature_bytes <= data.feature_cache_gb * 1e9

    def disk(self) -> dict[str, float]:
        train, trained = self.recipe.train, 4 * self.head.trained
        checkpoint = trained * (2 if train.optimizer == "muon" else 3)
        return {
            "replies": 5 * self.tokens,
            "features": self.feature_bytes if self.keeps_features else 0,
            # One more is written before the oldest goes, and the best weights are kept too.
            "checkpoints": (train.keep_checkpoints + 1) * checkpoint + trained,
            "head": 2 * (self.head.trained + self.head.frozen),
        }

    def flops(self) -> dict[str, float]:
        data, passes = self.recipe.data, self.recipe.train.epochs * self.steps / self._all_steps
        reading = 2 * self.target_parameters * self.tokens
        training = self.head.flops(passes * data.token_budget, self.steps)
        return {
            "prompts": 0 if data.sources or data.borrows_replies else reading / 3,
            "replies": reading if data.replies == "generate" else 0,
            "train": training + (0 if self.keeps_features else passes * reading),
        }

    def seconds(self, stages: Collection[str], device: torch.device) -> float:
        """Rough: the arithmetic, at a fixed share of the rate that `device` shows on one of the target's products."""
        shape, timings = self._shape, []
        x, weight = (torch.ones(rows, shape.hidden_size, dtype=self.dtype, device=device) for rows in (512, 2048))
        product = library_product(weight)
        for _ in range(4):
            started = time.perf_counter()
            product(x)
            synchronize(device)
            timings.append(time.perf_counter() - started)
        rate = _USEFUL_SHARE * self.ranks * 2 * len(x) * weight.numel() / min(timings)
        seconds = {stage: flops / rate for stage, flops in self.flops().items() if stage in stages}
        deadline = 3600 * (self.recipe.train.max_hours or math.inf)
        return sum(min(each, deadline) if stage == "train" else each for stage, each in seconds.items())


def _skeleton(model_info: ModelInfo) -> Any:
    with model_info.reading("configuration"):
        return AutoModelForCausalLM.from_config(model_info.config)
