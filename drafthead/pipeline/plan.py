"""`drafthead run --plan`: estimates a run's memory, disk and FLOPs. It reads configurations, and no weights or data."""

import math
import shutil
import time
from collections.abc import Collection, Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from drafthead.data.endpoint.client import endpoint_notice
from drafthead.data.replies import stored_tokens
from drafthead.formats.stored import StoredHead, open_stored
from drafthead.heads.base import Head
from drafthead.heads.draft_model import DraftModel, DraftModelSettings
from drafthead.heads.families import family
from drafthead.heads.shape import HeadShape
from drafthead.inference.generation_config import check_generation_config
from drafthead.model.device import dtype_name, pick_device, pick_dtype, synchronize
from drafthead.model.info import ModelInfo
from drafthead.model.linear import library_product
from drafthead.model.loading import pick_backend
from drafthead.pipeline.recipe import Recipe
from drafthead.pipeline.recipe_file import bundled_target
from drafthead.pipeline.train_stage import check_init_type
from drafthead.runtime.errors import require
from drafthead.runtime.files import user_path
from drafthead.runtime.memory import available_memory
from drafthead.runtime.process import launched_world_size
from drafthead.runtime.progress import say, warn
from drafthead.training.cost import HeadCost
from drafthead.training.zero_config import zero_config, zero_stage

_CACHE_GROWTH = 1 + 1 / 1.5  # while the KV cache grows by half, the old one is still there
_UTILISATION = 0.5  # the share of a large matrix product's FLOP rate that the default run reaches
_USABLE = 0.9  # the usable share of a GPU's memory; the rest goes to the CUDA context, to NCCL and to fragmentation
_ADVICE = {
    "replies": "Lower data.batch_size or data.max_length, or raise distributed.target_parallel.",
    "train": "Lower train.micro_batch_tokens or data.max_length, set train.activation_checkpointing=true, or raise "
    "distributed.zero_stage or distributed.target_parallel.",
    "eval": "Set dtype=bfloat16.",
}


class Plan:
    """The estimates. They assume prompts of half of `data.max_new_tokens`, and replies of three quarters of it."""

    def __init__(self, recipe: Recipe, model_info: ModelInfo, dtype: torch.dtype, ranks: int, zero_stage: int) -> None:
        self.recipe, self.model_info, self.dtype = recipe, model_info, dtype
        self.world_size, self.tp_size, self.zero_stage = ranks, recipe.distributed.target_parallel, zero_stage
        self._shape = HeadShape.like_target(model_info.config, recipe.head.draft_vocab_size)
        with torch.device("meta"):
            target, head = _model_from_config(model_info), self._head()
        self.target_parameters: int = sum(parameter.numel() for parameter in target.parameters())
        embeddings = {layer.weight for layer in (target.get_input_embeddings(), target.get_output_embeddings())}
        self._embedding_parameters = sum(weight.numel() for weight in embeddings)
        self.head = HeadCost(head, recipe.train, dtype)
        self._feature_layers = len({*head.taps, model_info.config.num_hidden_layers})

        data, train = recipe.data, recipe.train
        self.longest_sample = min(data.max_length, model_info.context)
        self.tokens = stored_tokens(data.token_budget, data.max_new_tokens, data.max_new_tokens / 2)
        self.step_tokens = max(train.batch_tokens, min(self.longest_sample, 2 * data.max_new_tokens))
        self._all_steps = math.ceil(train.epochs * self.tokens / self.step_tokens)
        self.steps = self._all_steps if train.max_steps is None else min(self._all_steps, train.max_steps)
        rank_tokens = math.ceil(self.step_tokens / ranks)
        self.micro_batch_tokens = max(min(train.micro_batch_tokens, rank_tokens), self.longest_sample)
        self.micro_batches = math.ceil(rank_tokens / self.micro_batch_tokens)

    def _head(self) -> Head:
        settings = self.recipe.head
        if isinstance(settings, DraftModelSettings):
            base = _model_from_config(ModelInfo(settings.init or "", "draft model"))
            return DraftModel(settings, base, self.model_info.config.vocab_size)
        if not settings.init:
            return family(settings.type)(settings, settings.shape_for(self.model_info.config))
        stored = open_stored(settings.init)
        check_init_type(stored, settings)
        assert isinstance(stored, StoredHead)
        return family(settings.type)(stored.resolve_settings(settings, self.model_info), stored.shape(self.model_info))

    @property
    def target_bytes(self) -> int:
        """The target's size on one rank. Tensor parallelism leaves the embedding and the output layer whole."""
        layers = (self.target_parameters - self._embedding_parameters) // self.tp_size
        return (layers + self._embedding_parameters) * self.dtype.itemsize

    def memory(self) -> dict[str, dict[str, float]]:
        """By stage and part: the bytes on one rank when every sample is as long as it may be."""
        shape, size, batch = self._shape, self.dtype.itemsize, self.recipe.data.batch_size
        per_token = 2 * shape.target_layers * shape.kv_heads * shape.head_size * size / self.tp_size
        replies = {
            "KV cache": batch * self.longest_sample * per_token * _CACHE_GROWTH,
            "logits": batch * shape.vocab_size * 4 * 4,  # sampling holds about four float32 copies
        }
        head = self.head.memory(self.micro_batch_tokens, self.world_size, self.zero_stage)
        training = {"head": head.weights, "gradients and optimizer": head.optimizer, "activations": head.activations}
        stages: dict[str, Any] = {"replies": replies, "train": training}
        return {stage: {"target": self.target_bytes, **parts} for stage, parts in stages.items()}

    @property
    def feature_bytes(self) -> float:
        return self.tokens * self._feature_layers * self._shape.hidden_size * self.dtype.itemsize

    @property
    def keeps_features(self) -> bool:
        data = self.recipe.data
        return data.replies != "keep" and self.feature_bytes <= data.feature_cache_gb * 1e9

    def disk(self) -> dict[str, float]:
        """Bytes by kind of result. A checkpoint has float32 weights and one or two moments; a head is 16-bit."""
        train, trained = self.recipe.train, 4 * self.head.trained
        checkpoint = trained * (2 if train.optimizer == "muon" else 3)
        return {
            "replies": 5 * self.tokens,
            "features": self.feature_bytes if self.keeps_features else 0,
            # A new checkpoint is written before the oldest is deleted, and the best weights are kept too.
            "checkpoints": (train.keep_checkpoints + 1) * checkpoint + trained,
            "head": 2 * (self.head.trained + self.head.frozen),
        }

    def flops(self) -> dict[str, float]:
        data, epochs = self.recipe.data, self.recipe.train.epochs * self.steps / self._all_steps
        target_flops = 2 * self.target_parameters * self.tokens
        training = self.head.flops(epochs * data.token_budget, self.steps)
        return {
            "prompts": 0 if data.sources or data.borrows_replies else target_flops / 3,
            "replies": target_flops if data.replies == "generate" else 0,
            "train": training + (0 if self.keeps_features else epochs * target_flops),
        }

    def seconds(self, stages: Collection[str], device: torch.device) -> float:
        """A rough duration: the stages' FLOPs, at a fixed share of the rate that `device` shows on a matrix product."""
        shape, timings = self._shape, []
        x, weight = (torch.ones(rows, shape.hidden_size, dtype=self.dtype, device=device) for rows in (512, 2048))
        product = library_product(weight)
        for _ in range(4):
            started = time.perf_counter()
            product(x)
            synchronize(device)
            timings.append(time.perf_counter() - started)
        rate = _UTILISATION * self.world_size * 2 * len(x) * weight.numel() / min(timings)
        seconds = {stage: flops / rate for stage, flops in self.flops().items() if stage in stages}
        deadline = 3600 * (self.recipe.train.max_hours or math.inf)
        return sum(min(each, deadline) if stage == "train" else each for stage, each in seconds.items())


def _model_from_config(model_info: ModelInfo) -> Any:
    with model_info.reading("configuration"):
        return AutoModelForCausalLM.from_config(model_info.config)


def show_plan(recipe: Recipe) -> None:
    """Print the plan for the GPUs that the recipe names, or else for this machine, and warn of what will not fit."""
    distributed, train = recipe.distributed, recipe.train
    model_info = ModelInfo(str(bundled_target(recipe.target) or recipe.target))
    check_generation_config(model_info)
    if distributed.planned_gpus:
        ranks, usable_bytes, unit = distributed.planned_gpus, distributed.planned_gpu_memory_gb * 1e9 * _USABLE, "GPU"
        stored = model_info.stored_dtype or torch.float32
        dtype = stored if recipe.dtype == "auto" else pick_dtype(recipe.dtype, torch.device("cpu"), stored)
        eval_dtype = dtype
    else:
        device, ranks = pick_device(recipe.device), launched_world_size()
        unit, usable_bytes = "process", available_memory() / ranks
        dtype = pick_dtype(recipe.dtype, device, model_info.stored_dtype, verifies_drafts=False)
        eval_dtype = pick_dtype(recipe.dtype, device, model_info.stored_dtype)
        if device.type == "cuda":
            unit, usable_bytes = "GPU", torch.cuda.get_device_properties(device).total_memory * _USABLE
    require(
        ranks % distributed.target_parallel == 0,
        f"distributed.target_parallel={distributed.target_parallel} does not divide {ranks} ranks. "
        "Set distributed.planned_gpus to a multiple of it.",
    )
    pick_backend(model_info, recipe.backend, distributed.target_parallel)
    plan = Plan(recipe, model_info, dtype, ranks, zero_stage(zero_config(distributed, train)))
    memory, disk = plan.memory(), plan.disk()
    if eval_dtype != dtype:
        eval_bytes = plan.target_bytes / dtype.itemsize * eval_dtype.itemsize
        memory["eval"] = {f"target in {dtype_name(eval_dtype)}": eval_bytes}

    groups = f"; each {plan.tp_size} share a target" if plan.tp_size > 1 else ""
    strategy = f"ZeRO-{plan.zero_stage}" if plan.zero_stage else "DDP" if ranks > 1 else "not distributed"
    limit = f", or what fits {train.max_hours:g} hours" if train.max_hours else ""
    micro_batches = f"{plan.micro_batches} x up to {plan.micro_batch_tokens:,}"
    recomputed = f"computed in training, not {_gb(plan.feature_bytes)} on disk"
    lines = {
        "Target": f"{recipe.target}: {plan.target_parameters:,} parameters in {dtype_name(dtype)}",
        "Head": f"{recipe.head.type}: {plan.head.trained:,} parameters trained, {plan.head.frozen:,} frozen",
        "Ranks": f"{ranks} ({strategy}{groups}), with {_gb(usable_bytes)} usable per {unit}",
        "Data": f"{recipe.data.token_budget:,} reply tokens, about {plan.tokens:,.0f} with their prompts",
        "Steps": f"about {plan.steps:,} of {plan.step_tokens:,} tokens{limit}; each rank takes {micro_batches}",
        **{f"Memory, {stage}": f"{_total(parts)} per {unit} at most {_list(parts)}" for stage, parts in memory.items()},
        "Disk": f"{_total(disk)} {_list(disk)}, and {_gb(plan.target_parameters * 2)} for the target",
        "Features": "kept on disk" if plan.keeps_features else recomputed,
        "Arithmetic": ", ".join(f"{stage} {flops / 1e15:,.2f} PFLOP" for stage, flops in plan.flops().items() if flops),
    }
    for title, text in lines.items():
        say(f"{title:<17}{text}")
    say("Calculated from the configurations. Lengths of prompts and replies are assumed.")
    if notice := endpoint_notice(recipe.data):
        say(notice)

    for stage, parts in memory.items():
        if stage in recipe.stages and sum(parts.values()) > usable_bytes:
            warn(f"The stage {stage} will not fit: it may take {_total(parts)} per {unit}. {_ADVICE[stage]}")
    output = user_path(recipe.output or "").absolute()
    free = shutil.disk_usage(next(folder for folder in (output, *output.parents) if folder.exists())).free
    if sum(disk.values()) > free:
        warn(f"The results will not fit the {_gb(free)} free under {output}. Change output, or data.feature_cache_gb.")


def _total(parts: Mapping[str, float]) -> str:
    return _gb(sum(parts.values()))


def _list(parts: Mapping[str, float]) -> str:
    return "(" + ", ".join(f"{name} {size / 1e9:,.2f}" for name, size in parts.items() if size) + ")"


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
