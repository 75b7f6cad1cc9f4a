"""A run: fetch > prompts > replies > train > eval > publish. The same command again goes on where it stopped."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from drafthead.data.endpoint.client import endpoint_notice
from drafthead.eval.report import Report
from drafthead.model.device import dtype_name, pick_device
from drafthead.pipeline.context import RunContext
from drafthead.pipeline.data_stages import DataStages
from drafthead.pipeline.eval_publish_stages import EvalStage, PublishStage
from drafthead.pipeline.lock import lock_output
from drafthead.pipeline.manifest import RunManifest
from drafthead.pipeline.plan import Plan
from drafthead.pipeline.recipe import Recipe
from drafthead.pipeline.train_stage import TrainStage
from drafthead.runtime.distributed import Ranks, init_distributed
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.memory import memory_advice
from drafthead.runtime.progress import hours, say
from drafthead.runtime.tracking import WandbSettings, tracking
from drafthead.training.zero_config import check_deepspeed, warn_of_launcher_precision, zero_config, zero_stage

_TRAINING_ADVICE = (
    "Lower train.micro_batch_tokens, or set train.activation_checkpointing=true; the run then goes on. A rank holds "
    "at least one sample, so if that is not enough, raise distributed.zero_stage or lower data.max_length."
)


@contextmanager
def start_run(recipe: Recipe) -> Iterator["Run"]:
    """Connect the launched processes, and yield the run on each of them."""
    zero = zero_config(recipe.distributed, recipe.train)
    device, tp_size = (recipe.device, recipe.distributed.target_parallel) if recipe.runs_target else ("cpu", 1)
    with init_distributed(pick_device(device), tp_size, always=bool(zero) and recipe.runs_target) as ranks:
        yield Run(recipe, ranks, zero)


class Run:
    def __init__(self, recipe: Recipe, ranks: Ranks, zero: Mapping[str, Any] | None) -> None:
        """Each stage checks its settings when it is built, so bad input is refused before any long work."""
        self.recipe, self._ranks, self._zero_stage = recipe, ranks, zero_stage(zero)
        recipe.wandb.check()
        with ranks.main_process_first():  # rank 0 downloads, and the others then find the files in the cache
            self._context = context = RunContext(recipe, ranks)
            self.training = TrainStage(context, zero)
            self._publishing = PublishStage(context, self.training)
            self._data = DataStages(context)
            self.evaluation = EvalStage(context, self._data)
        self.output = context.output
        RunManifest(self.output).check_free(recipe.stages)
        if zero and "train" in recipe.stages:
            check_deepspeed(zero, ranks)

    def execute(self) -> Report | None:
        stages, ranks, report = self.recipe.stages, self._ranks, None
        with lock_output(self.output, ranks):
            ranks.on_main_process(self._prepare)
            logs_to_wandb = ranks.is_main_process and {"train", "eval"} & set(stages)
            wandb = self.recipe.wandb if logs_to_wandb else WandbSettings()
            with tracking(wandb, self.output, asdict(self.recipe)) as log:
                if ranks.tp_size > 1:
                    _ = self._context.target  # all ranks must load it together, also those with no work of their own
                if "prompts" in stages:
                    with memory_advice("writing prompts", "Lower data.batch_size."):
                        self._data.write_prompts()
                if "replies" in stages:
                    with memory_advice("writing replies", "Lower data.batch_size."):
                        self._data.write_replies(self.training.feature_layers)
                if "train" in stages:
                    with memory_advice("training", _TRAINING_ADVICE):
                        self.training.train(self._data, log)
                if "eval" in stages:
                    with memory_advice("evaluating", "Lower eval.batch_size or eval.nodes."):
                        report = self.evaluation.evaluate(self.training.head_folder, log)
            if "publish" in stages:
                ranks.on_main_process(self._publishing.publish)
        return report

    def _prepare(self) -> None:
        """On rank 0: claim the output's file names, fetch, and check earlier results against the settings."""
        context, stages, ranks = self._context, self.recipe.stages, self._ranks
        self._check_stage_inputs()
        manifest = RunManifest(self.output)
        manifest.claim(stages)
        if "eval" in stages and not self.training.has_saved_head:
            self.evaluation.check_folder()  # now, and not after hours of training
        where = ranks.device if ranks.world_size == 1 else f"{ranks.world_size} {ranks.device.type} ranks"
        how = f", {dtype_name(context.dtype)} on {where}" if self.recipe.runs_target else ""
        say(f"Target {context.model_info.name}{how}. Results go to {self.output}.")
        if "replies" in stages and (notice := endpoint_notice(self.recipe.data)):
            say(notice)
        if self.recipe.runs_target:
            warn_of_launcher_precision(dtype_name(context.dtype))
        # Hashing the weights downloads them, so every run does the work of `fetch`, whichever stages it names.
        self._data.fetch()
        depends = self._data.dependencies()
        depends["train"] = depends["replies"] | self.training.dependencies()
        for stage in depends.values() if not self.recipe.runs_target else ():
            del stage["dtype"]  # `auto` means another dtype here than on the nodes that do the work
        manifest.record(depends, asdict(context.model_info.identity), may_redo=not set(stages) <= {"eval", "publish"})
        if "publish" in stages:
            self._publishing.check_access()
        self._say_expected_hours()

    def _say_expected_hours(self) -> None:
        context, ahead = self._context, {"prompts", "replies", "train"} & set(self.recipe.stages)
        if ahead and not self._data.store.is_finished:  # if only training is left, it soon gives its own estimate
            with suppress(InputError):  # a model that cannot be built without its weights can still be run
                plan = Plan(self.recipe, context.model_info, context.dtype, self._ranks.world_size, self._zero_stage)
                expected = hours(plan.seconds(ahead, self._ranks.device))
                say(f"Expected for the whole token budget, very roughly: {expected}.")

    def _check_stage_inputs(self) -> None:
        stages, store = self.recipe.stages, self._data.store
        trains = "train" in stages and not self.training.has_saved_head
        needs_replies = trains or ("eval" in stages and self.evaluation.needs_replies)
        require(
            not needs_replies or "replies" in stages or store.is_finished,
            f"{store.folder} holds no finished replies. Add replies to stages.",
        )
        needs_head = "eval" in stages or ("publish" in stages and self.recipe.publish.repo_id)
        require(
            not needs_head or "train" in stages or self.training.has_saved_head,
            f"{self.training.head_folder} holds no head. Add train to stages.",
        )
