"""What all stages of a run share: the recipe, the ranks, and the target, which is loaded when it is first needed."""

import copy
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch

from drafthead.inference.generation_config import check_generation_config
from drafthead.model.device import dtype_name, pick_dtype
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target, pick_backend
from drafthead.model.target import Target
from drafthead.pipeline.recipe import Recipe
from drafthead.runtime.distributed import Ranks
from drafthead.runtime.files import user_path


class RunContext:
    def __init__(self, recipe: Recipe, ranks: Ranks) -> None:
        """`recipe` is replaced whenever the run has chosen more of its open values."""
        self.recipe, self.ranks, self.output = recipe, ranks, user_path(recipe.output or "")
        self.model_info = ModelInfo(recipe.target)
        if recipe.runs_target:
            check_generation_config(self.model_info)
        # Writing replies and training verify no drafts, and on a CPU with AMX they are much faster in bfloat16.
        self.dtype = pick_dtype(recipe.dtype, ranks.device, self.model_info.stored_dtype, verifies_drafts=False)
        self.eval_dtype = pick_dtype(recipe.dtype, ranks.device, self.model_info.stored_dtype)
        self.backend = pick_backend(self.model_info, recipe.backend, ranks.tp_size).backend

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
        return self._load(self.dtype)

    def eval_target(self) -> Target:
        """The target in the dtype that `generate` and `serve` will use. All ranks must ask for it together."""
        if self.eval_dtype == self.dtype:
            return self.target
        self.unload_target()  # two copies may not fit in memory
        return self._load(self.eval_dtype)

    def _load(self, dtype: torch.dtype) -> Target:
        device, exact = str(self.ranks.device), dtype == self.eval_dtype
        return load_target(self.model_info, dtype_name(dtype), device, self.backend, self.ranks.tp_size, exact)


def dotted_keys(section: str, settings: Any, exclude: tuple[str, ...] = ()) -> dict[str, Any]:
    """A section's settings by their keys in a recipe, such as `train.epochs`."""
    return {f"{section}.{key}": value for key, value in asdict(settings).items() if key not in exclude}
