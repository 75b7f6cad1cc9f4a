"""What all stages of a run share: the recipe, the ranks, the servers, and the target, which is loaded on first use."""

import copy
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch

from drafthead.data.endpoint.target import ServedTarget
from drafthead.eval.settings import SPEEDUPS, parse_thresholds
from drafthead.inference.generation_config import check_generation_config
from drafthead.model.device import dtype_name, pick_dtype
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target, pick_backend
from drafthead.model.target import Target
from drafthead.pipeline.engine_layout import EngineLayout
from drafthead.pipeline.recipe import Recipe
from drafthead.pipeline.servers import RunServers, ServerNeeds
from drafthead.runtime.distributed import Ranks
from drafthead.runtime.errors import require
from drafthead.runtime.files import user_path


class RunContext:
    def __init__(
        self, recipe: Recipe, ranks: Ranks, layout: EngineLayout | None, server_needs: Callable[[], ServerNeeds]
    ) -> None:
        """`recipe` is replaced whenever the run has chosen more of its open values."""
        self.recipe, self.ranks, self.output = recipe, ranks, user_path(recipe.output or "")
        self.model_info = ModelInfo(recipe.target)
        self.layout, self.servers = layout, RunServers(self, server_needs)
        if recipe.runs_target:
            check_generation_config(self.model_info)
        check_servable(recipe, self.model_info)
        # Writing replies and training verify no drafts, and on a CPU with AMX they are much faster in bfloat16.
        stored, is_served = checkpoint_dtype(self.model_info), recipe.data.serves_features
        self.dtype = pick_dtype(recipe.dtype, ranks.device, stored, verifies_drafts=False)
        self.eval_dtype = pick_dtype(recipe.dtype, ranks.device, stored, verifies_drafts=not is_served)
        self.model_info.check_dtype(self.dtype)
        self.backend = backend_name(recipe, self.model_info, ranks.tp_size)

    def for_recipe(self, recipe: Recipe) -> "RunContext":
        """The context of another recipe with the same target, such as that of one head among several."""
        other = copy.copy(self)
        other.recipe, other.output = recipe, user_path(recipe.output or "")
        other.unload_target()
        return other

    def unload_target(self) -> None:
        vars(self).pop("target", None)

    @cached_property
    def target(self) -> Target:
        """All ranks must first ask for it together, if it is sharded or served."""
        return self._load(self.dtype)

    def eval_target(self) -> Target:
        """The target in the dtype that `generate` and `serve` will use. All ranks must ask for it together."""
        if self.eval_dtype == self.dtype:
            return self.target
        self.unload_target()  # two copies may not fit in memory
        return self._load(self.eval_dtype)

    def _load(self, dtype: torch.dtype) -> Target:
        data = self.recipe.data
        if data.serves_features:
            return ServedTarget(self.servers.for_features(), data.features_ahead_gb * 1e9)
        device, exact = str(self.ranks.device), dtype == self.eval_dtype
        return load_target(self.model_info, dtype_name(dtype), device, self.backend, self.ranks.tp_size, exact)


def checkpoint_dtype(model_info: ModelInfo) -> torch.dtype | None:
    """Some quantized checkpoints state no dtype. Their activations are 16-bit all the same."""
    return model_info.stored_dtype or (torch.bfloat16 if model_info.is_quantized else None)


def backend_name(recipe: Recipe, model_info: ModelInfo, tp_size: int) -> str:
    return (ServedTarget if recipe.data.serves_features else pick_backend(model_info, recipe.backend, tp_size)).backend


def check_servable(recipe: Recipe, model_info: ModelInfo) -> None:
    """Refuse, before any work, what a run through vLLM cannot do."""
    data, evaluation = recipe.data, recipe.eval
    require(
        not (data.runs_in_vllm and model_info.adapter),
        f"vLLM would run the base of {model_info.name} without its adapter. Merge the two with peft's "
        "merge_and_unload, save the result, and name that as the target.",
    )
    require(
        not (data.runs_in_vllm and model_info.gguf),
        f"{model_info.name} is a GGUF file, which a run does not give to vLLM. Remove data.engine and "
        "data.features=endpoint, or name the original checkpoint: its head loads on the file too.",
    )
    speedups = parse_thresholds(evaluation.fail_under).keys() & SPEEDUPS
    require(
        not (
            data.serves_features
            and (evaluation.replay or evaluation.temperature or evaluation.rule != "keyed" or speedups)
        ),
        "With data.features=endpoint, a run counts accepted drafts on the server's greedy replies and times nothing. "
        "So remove eval.replay, eval.temperature, eval.rule and any speedup in eval.fail_under. "
        "`drafthead eval --engine vllm` measures a head in full.",
    )


def dotted_keys(section: str, settings: Any, exclude: tuple[str, ...] = ()) -> dict[str, Any]:
    """A section's settings by their keys in a recipe, such as `train.epochs`."""
    return {f"{section}.{key}": value for key, value in asdict(settings).items() if key not in exclude}
