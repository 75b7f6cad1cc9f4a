"""`drafthead run --plan`: a plan for this machine or for the GPUs that the recipe names, in words."""

import shutil
from collections.abc import Mapping

import torch

from drafthead.data.endpoint.client import endpoint_notice
from drafthead.inference.generation_config import check_generation_config
from drafthead.model.device import dtype_name, pick_device, pick_dtype
from drafthead.model.info import ModelInfo
from drafthead.model.loading import pick_backend
from drafthead.pipeline.plan import Plan
from drafthead.pipeline.recipe import Recipe
from drafthead.pipeline.recipe_file import bundled_target
from drafthead.runtime.errors import require
from drafthead.runtime.files import user_path
from drafthead.runtime.memory import available_memory
from drafthead.runtime.process import launched_world_size
from drafthead.runtime.progress import say, warn
from drafthead.training.zero_config import zero_config, zero_stage

_USABLE = 0.9  # of a GPU's memory: the rest goes to its context, to NCCL and to fragmentation
_ADVICE = {
    "replies": "Lower data.batch_size or data.max_length, or raise distributed.target_parallel.",
    "train": "Lower train.micro_batch_tokens or data.max_length, set train.activation_checkpointing=true, or raise "
    "distributed.zero_stage or distributed.target_parallel.",
    "eval": "Set dtype=bfloat16.",
}


def show_plan(recipe: Recipe) -> None:
    spread, train = recipe.distributed, recipe.train
    model_info = ModelInfo(str(bundled_target(recipe.target) or recipe.target))
    check_generation_config(model_info)
    if spread.planned_gpus:
        ranks, room, place = spread.planned_gpus, spread.planned_gpu_memory_gb * 1e9 * _USABLE, "GPU"
        stored = model_info.stored_dtype or torch.float32
        dtype = stored if recipe.dtype == "auto" else pick_dtype(recipe.dtype, torch.device("cpu"), stored)
        eval_dtype = dtype
    else:
        device, ranks = pick_device(recipe.device), launched_world_size()
        place, room = "process", available_memory() / ranks
        dtype = pick_dtype(recipe.dtype, device, model_info.stored_dtype, verifies_drafts=False)
        eval_dtype = pick_dtype(recipe.dtype, device, model_info.stored_dtype)
        if device.type == "cuda":
            place, room = "GPU", torch.cuda.get_device_properties(device).total_memory * _USABLE
    require(
        ranks % spread.target_parallel == 0,
        f"distributed.target_parallel={spread.target_parallel} does not divide {ranks} ranks. "
        "Set distributed.planned_gpus to a multiple of it.",
    )
    pick_backend(model_info, recipe.backend, spread.target_parallel)
    plan = Plan(recipe, model_info, dtype, ranks, zero_stage(zero_config(spread, train)))
    memory = plan.memory()
    if eval_dtype != dtype:
        memory["eval"] = {
            f"target in {dtype_name(eval_dtype)}": plan.target_bytes / dtype.itemsize * eval_dtype.itemsize
        }

    groups = f"; each {plan.shards} share a target" if plan.shards > 1 else ""
    spreading = f"ZeRO-{plan.zero_stage}" if plan.zero_stage else "DDP" if ranks > 1 else "not distributed"
    limit = f", or what fits {train.max_hours:g} hours" if train.max_hours else ""
    lines = {
        "Target": f"{recipe.target}: {plan.target_parameters:,} parameters in {dtype_name(dtype)}",
        "Head": f"{recipe.head.type}: {plan.head.trained:,} parameters trained, {plan.head.frozen:,} frozen",
        "Ranks": f"{ranks} ({spreading}{groups}), with {_gb(room)} usable per {place}",
        "Data": f"{recipe.data.token_budget:,} reply tokens, about {plan.tokens:,.0f} with their prompts",
        "Steps": f"about {plan.steps:,} of {plan.step_tokens:,} tokens{limit}; each rank takes {plan.rounds} x up "
        f"to {plan.tokens_at_once:,}",
        **{f"Memory, {stage}": f"{_sum(parts)} per {place} at most" + _parts(parts) for stage, parts in memory.items()},
        "Disk": _sum(plan.disk()) + _parts(plan.disk()) + f", and {_gb(plan.target_parameters * 2)} for the target",
        "Features": "kept on disk"
        if plan.keeps_features
        else f"computed in training, not {_gb(plan.feature_bytes)} on disk",
        "Arithmetic": ", ".join(f"{stage} {flops / 1e15:,.2f} PFLOP" for stage, flops in plan.flops().items() if flops),
    }
    for title, text in lines.items():
        say(f"{title:<17}{text}")
    say("Calculated from the configurations. Lengths of prompts and replies are assumed.")
    if notice := endpoint_notice(recipe.data):
        say(notice)

    for stage, parts in memory.items():
        if stage in recipe.stages and sum(parts.values()) > room:
            warn(f"The stage {stage} will not fit: it may take {_sum(parts)} per {place}. {_ADVICE[stage]}")
    output = user_path(recipe.output or "").absolute()
    free = shutil.disk_usage(next(folder for folder in (output, *output.parents) if folder.exists())).free
    if sum(plan.disk().values()) > free:
        warn(f"The results will not fit the {_gb(free)} free under {output}. Change output, or data.feature_cache_gb.")


def _sum(parts: Mapping[str, float]) -> str:
    return _gb(sum(parts.values()))


def _parts(parts: Mapping[str, float]) -> str:
    return " (" + ", ".join(f"{name} {size / 1e9:,.2f}" for name, size in parts.items() if size) + ")"


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
