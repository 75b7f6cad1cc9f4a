"""A run: fetch > prompts > replies > train > eval > publish. The same command again goes on where it stopped."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from drafthead.data.endpoint.client import endpoint_notice
from drafthead.eval.report import Report
from drafthead.model.device import dtype_name, pick_device
from drafthead.pipeline.data_stage import DataStage
from drafthead.pipeline.eval_stage import EvalStage
from drafthead.pipeline.head_stage import HeadStage
from drafthead.pipeline.lock import lock_output
from drafthead.pipeline.manifest import RunManifest
from drafthead.pipeline.plan import Plan
from drafthead.pipeline.publish_stage import PublishStage
from drafthead.pipeline.recipe import Recipe
from drafthead.pipeline.setup import Setup
from drafthead.pipeline.train_stage import TrainStage
from drafthead.runtime.distributed import Ranks, init_distributed
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.memory import memory_advice
from drafthead.runtime.progress import hours, say
from drafthead.runtime.tracking import Log, WandbSettings, tracking
from drafthead.training.zero_config import check_deepspeed, warn_of_launcher_precision, zero_config, zero_stage

_TRAINING_ADVICE = (
    "Lower train.micro_batch_tokens, or set train.activation_checkpointing=true; the run then goes on. A rank holds "
    "at least one sample, so if that is not enough, raise distributed.zero_stage or lower data.max_length."
)


@contextmanager
def started(recipe: Recipe) -> Iterator["Run"]:
    """The run, on all the processes that the launcher started."""
    zero = zero_config(recipe.distributed, recipe.train)
    spread = (recipe.device, recipe.distributed.target_parallel, bool(zero))
    device, group_size, needs_group = spread if recipe.runs_target else ("cpu", 1, False)
    with init_distributed(pick_device(device), group_size, needs_group) as ranks:
        yield Run(recipe, ranks, zero)


class Run:
    def __init__(self, recipe: Recipe, ranks: Ranks, zero: Mapping[str, Any] | None) -> None:
        """Refuses here all that can be refused before any long work."""
        self.recipe, self._ranks, self._zero_stage = recipe, ranks, zero_stage(zero)
        recipe.wandb.check()
        with ranks.main_process_first():  # it downloads and caches, and the others then find the files
            self._setup = setup = Setup(recipe, ranks)
            self.head = HeadStage(setup)
            self._training = TrainStage(setup, self.head, zero)
            self._publishing = PublishStage(setup, self.head)
            self._data = DataStage(setup)
            self.evaluation = EvalStage(setup, self._data)
        self.output = setup.output
        RunManifest(self.output).check_free(recipe.stages)
        if zero and "train" in recipe.stages:
            check_deepspeed(zero, ranks)

    def execute(self) -> Report | None:
        stages, ranks, report = self.recipe.stages, self._ranks, None
        with lock_output(self.output, ranks):
            ranks.on_main_process(self._begin)
            with self._tracking() as log:
                if ranks.tp_size > 1:
                    _ = self._setup.target  # all ranks must load it together, also those with no work of their own
                if "prompts" in stages:
                    with memory_advice("writing prompts", "Lower data.batch_size."):
                        self._data.write_prompts()
                if "replies" in stages:
                    with memory_advice("writing replies", "Lower data.batch_size."):
                        self._data.write_replies(self.head.layers)
                if "train" in stages:
                    with memory_advice("training", _TRAINING_ADVICE):
                        self._training.train(self._data, log)
                if "eval" in stages:
                    with memory_advice("evaluating", "Lower eval.batch_size or eval.nodes."):
                        report = self.evaluation.evaluate(self.head.folder, log)
            if "publish" in stages:
                ranks.on_main_process(self._publishing.publish)
        return report

    def _begin(self) -> None:
        setup, stages, ranks = self._setup, self.recipe.stages, self._ranks
        self._check_inputs_of_stages()
        manifest = RunManifest(self.output)
        manifest.claim(stages)
        if "eval" in stages and not self.head.is_saved:
            self.evaluation.check_folder()  # now, and not after hours of training
        where = ranks.device if ranks.world_size == 1 else f"{ranks.world_size} {ranks.device.type} ranks"
        how = f", {dtype_name(setup.dtype)} on {where}" if self.recipe.runs_target else ""
        say(f"Target {setup.model_info.name}{how}. Results go to {self.output}.")
        if "replies" in stages and (notice := endpoint_notice(self.recipe.data)):
            say(notice)
        if self.recipe.runs_target:
            warn_of_launcher_precision(dtype_name(setup.dtype))
        # Naming the weights fetches them, so every stage begins with `fetch`.
        self._data.fetch()
        depends = self._data.dependencies()
        depends["train"] = depends["replies"] | self._training.dependencies()
        for stage in depends.values() if not self.recipe.runs_target else ():
            del stage["dtype"]  # `auto` means another type here than on the nodes that do the work
        manifest.record(depends, asdict(setup.model_info.identity), not set(stages) <= {"eval", "publish"})
        if "publish" in stages:
            self._publishing.check_access()
        self._say_expected_hours()

    def _say_expected_hours(self) -> None:
        setup, ahead = self._setup, {"prompts", "replies", "train"} & set(self.recipe.stages)
        if ahead and not self._data.store.is_finished:  # otherwise training gives its own pace within seconds
            with suppress(InputError):  # a model that cannot be built without its weights can still be run
                plan = Plan(self.recipe, setup.model_info, setup.dtype, self._ranks.world_size, self._zero_stage)
                expected = hours(plan.seconds(ahead, self._ranks.device))
                say(f"Expected for the whole token budget, very roughly: {expected}.")

    @contextmanager
    def _tracking(self) -> Iterator[Log]:
        wanted = self._ranks.is_main_process and {"train", "eval"} & set(self.recipe.stages)
        with tracking(self.recipe.wandb if wanted else WandbSettings(), self.output, asdict(self.recipe)) as log:
            yield log

    def _check_inputs_of_stages(self) -> None:
        stages, store = self.recipe.stages, self._data.store
        trains = "train" in stages and not self.head.is_saved
        needs_replies = trains or ("eval" in stages and self.evaluation.needs_replies)
        require(
            not needs_replies or "replies" in stages or store.is_finished,
            f"{store.folder} holds no finished replies. Add replies to stages.",
        )
        needs_head = "eval" in stages or ("publish" in stages and self.recipe.publish.repo_id)
        require(
            not needs_head or "train" in stages or self.head.is_saved,
            f"{self.head.folder} holds no head. Add train to stages.",
        )
