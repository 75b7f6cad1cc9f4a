"""A run: fetch > prompts > replies > train > eval > publish. The same command again goes on where it stopped."""

import math
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from typing import Any

from drafthead.data.endpoint.replies import endpoint_notice
from drafthead.eval.report import Report
from drafthead.model.device import dtype_name, pick_device
from drafthead.model.info import ModelInfo
from drafthead.pipeline.budget import RecordedBudget
from drafthead.pipeline.context import RunContext
from drafthead.pipeline.data_stages import DataStages
from drafthead.pipeline.engine_layout import EngineLayout, planned_layout
from drafthead.pipeline.engines import find_vllm
from drafthead.pipeline.estimate import Estimate, Speeds
from drafthead.pipeline.eval_publish_stages import EvalStage, PublishStage
from drafthead.pipeline.job import DataProfile, Hardware, Job, TargetSize
from drafthead.pipeline.lock import lock_output
from drafthead.pipeline.manifest import RunManifest
from drafthead.pipeline.outlook import describe_estimate, describe_outlook
from drafthead.pipeline.recipe import Recipe
from drafthead.pipeline.servers import ServerNeeds
from drafthead.pipeline.sizing import BUDGET, SIZED_KEYS, choose_sizes
from drafthead.pipeline.speed import measure_speeds
from drafthead.pipeline.train_stage import TrainStage
from drafthead.runtime.distributed import Ranks, init_distributed
from drafthead.runtime.errors import require
from drafthead.runtime.memory import memory_advice
from drafthead.runtime.progress import say
from drafthead.runtime.tracking import Log, WandbSettings, tracking
from drafthead.training.zero_config import check_deepspeed, warn_of_launcher_precision, zero_config, zero_stage

_DATA_STAGES = ("fetch", "prompts", "replies")
_NO_SERVER: dict[str, Any] = {"endpoint": None, "engine": None}
_IMPORT_SECONDS = 8  # what the process has spent before the run's clock starts
_TRAINING_ADVICE = (
    "Lower train.micro_batch_tokens, or set train.activation_checkpointing=true; the run then goes on. A rank holds "
    "at least one sample, so if that is not enough, raise distributed.zero_stage or lower data.max_length."
)


@contextmanager
def start_runs(recipe: Recipe) -> Iterator[Iterator["Run"]]:
    """Connect the launched processes, and yield the recipe's runs on each of them. Execute each before the next.

    There is one, unless `head.type` lists several families. Then the first writes the replies, and each head has a run
    in a folder of its own, which borrows them.
    """
    zero = zero_config(recipe.distributed, recipe.train)
    device, tp_size = (recipe.device, recipe.distributed.target_parallel) if recipe.runs_target else ("cpu", 1)
    layout = None
    if recipe.data.engine and recipe.runs_target:
        find_vllm(recipe.data)
        target = TargetSize.of(ModelInfo(recipe.target), recipe.data.serves_features)
        hardware = Hardware.of(pick_device(device), 1)
        layout = EngineLayout.launched(recipe, target, hardware, pick_device(device))
        layout.keep_only_trainers()
    tp_size = 1 if recipe.data.serves_features else tp_size  # then it is vLLM that shards the target
    with init_distributed(pick_device(device), tp_size, always=bool(zero) and recipe.runs_target) as ranks:
        later = _recipes_of_heads(recipe) if recipe.other_heads and set(recipe.stages) - set(_DATA_STAGES) else []
        yield (Run(each, ranks, zero, layout) for each in (recipe, *later))


def _recipes_of_heads(recipe: Recipe) -> list[Recipe]:
    replies = recipe.data.replies if recipe.data.borrows_replies else (str(recipe.output),)
    data = replace(recipe.data, replies=replies, **({} if recipe.data.serves_features else _NO_SERVER))
    return [_for_head(replace(recipe, head=head, data=data)) for head in recipe.heads]


def _for_head(recipe: Recipe) -> Recipe:
    """The recipe of its first head alone, in a folder that is named after the family."""
    return replace(recipe, other_heads=(), output=f"{recipe.output}/{recipe.head.type}")


class Run:
    def __init__(
        self, recipe: Recipe, ranks: Ranks, zero: Mapping[str, Any] | None, layout: EngineLayout | None
    ) -> None:
        """Each stage checks its settings when it is built, so bad input is refused before any long work."""
        self.recipe, self._ranks, self._zero, self._started = recipe, ranks, zero, time.monotonic() - _IMPORT_SECONDS
        self.has_head = not recipe.other_heads  # a recipe with several only writes the replies that they share
        self._stages = [stage for stage in recipe.stages if self.has_head or stage in _DATA_STAGES]
        recipe.wandb.check()
        with ranks.main_process_first():  # rank 0 downloads, and the others then find the files in the cache
            self._context = context = RunContext(
                recipe, ranks, layout if recipe.data.engine else None, self._server_needs
            )
            self.output, manifest = context.output, RunManifest(context.output)
            # The data is not read yet. Its index must be the same for every command, so the values that the data and
            # the clock decide are left out here, even if they are recorded.
            recorded = manifest.chosen(set(SIZED_KEYS) - {BUDGET, "data.max_new_tokens"}, recipe)
            self._size(self._job_before_reading(), recorded)
            publishers = [PublishStage(context, training) for training in self._trainings]
            self._publishing = publishers[0]
            self._data = DataStages(context)
            self.evaluation = EvalStage(context, self._data)
        manifest.check_free(self._stages)
        if zero and "train" in self._stages:
            check_deepspeed(zero, ranks)

    @property
    def training(self) -> TrainStage:
        return self._trainings[0]

    @property
    def needs_engine_for_speed(self) -> bool:
        """Our own decoder may be unable to hold a served target, and cannot run one without a cache at speed."""
        return self.recipe.data.serves_features or bool(self._context.model_info.cache_obstacle)

    def execute(self) -> Report | None:
        stages, ranks = self._stages, self._ranks
        with lock_output(self.output, ranks), closing(self._context.servers):
            self._size_for_data()
            ranks.on_main_process(self._check_and_record)
            logs_to_wandb = ranks.is_main_process and {"train", "eval"} & set(stages)
            wandb = self.recipe.wandb if logs_to_wandb else WandbSettings()
            if ranks.tp_size > 1 and not self.recipe.data.engine:
                _ = self._context.target  # all ranks must load it together, also those with no work of their own
            self._make_data()
            if not self.recipe.data.serves_features:
                self._context.servers.release()  # the engines have the memory that the target needs
            with tracking(wandb, self.output, self._context.recipe.settings()) as log:
                report = self._make_head(log)
            self._context.servers.release()
            if "publish" in stages:
                ranks.on_main_process(self._publishing.publish)
        self._context.unload_target()  # the next run loads its own
        return report

    def outlook(self) -> list[str]:
        """What training achieved, and what more time would give."""
        data, recipe = self._data, self._context.recipe
        is_postponed = data.can_grow and (self._follows_hours or data.written < recipe.data.token_budget)
        summaries = {training.head_settings.type: training.summary() for training in self._trainings}
        return describe_outlook(recipe, summaries, data.written, data.can_grow, is_postponed)

    def engine_arguments(self) -> str:
        """The flags with which vLLM runs this target."""
        tp_size = self._estimate().tp_size
        return shlex.join(["--tensor-parallel-size", str(tp_size)] * (tp_size > 1) + self.recipe.data.engine_arguments)

    def _job_before_reading(self) -> Job:
        context, recipe = self._context, self.recipe
        hardware, planned = Hardware.of(self._ranks.device, self._ranks.world_size), recipe.distributed.planned_gpus
        target, layout = TargetSize.of(context.model_info, self.recipe.data.serves_features), context.layout
        target = target.as_loaded(self._ranks.device.type != "cpu", context.backend)
        if planned and not recipe.runs_target:  # a login node fetches for the GPUs
            hardware = Hardware.of_gpus(planned, recipe.distributed.planned_gpu_memory_gb)
            hardware, layout = planned_layout(recipe, target, hardware)
        return Job(
            model_info=context.model_info,
            target=target,
            engines=layout,
            reasons=context.model_info.chat(recipe.data.chat_arguments()).reasons,
            hardware=hardware,
            dtype=context.dtype,
            zero_stage=zero_stage(self._zero),
            backend=context.backend,
            data=DataProfile.without_reading(bool(recipe.data.sources)),
        )

    def _size(self, job: Job, recorded: Mapping[str, Any]) -> None:
        """Choose the recipe's open values, and build the stages that train its heads with them."""
        self._job, self._sizes, context = job, choose_sizes(self.recipe, job, recorded), self._context
        context.recipe = self._sizes[0].recipe
        contexts = [context] if self.has_head else [context.for_recipe(_for_head(each.recipe)) for each in self._sizes]
        self._trainings = [TrainStage(each, self._zero) for each in contexts]

    def _set_budget(self, budget: int, reason: str) -> None:
        for sizes in self._sizes:
            sizes.set(BUDGET, budget, reason)
        self._context.recipe = self._sizes[0].recipe

    def _size_for_data(self) -> None:
        """Read the data, and size the run for it. All ranks go by what rank 0 finds."""

        def facts() -> tuple[dict[str, Any], dict[str, Any], RecordedBudget, tuple[int, int]]:
            profile, manifest, data = self._fetch(), RunManifest(self.output), self._data
            trained = min(training.earlier_training().reply_tokens for training in self._trainings)
            job = {"data": profile, "hardware": self._job.hardware, "written": data.count_written(), "trained": trained}
            recorded = manifest.chosen(SIZED_KEYS, self.recipe)
            budget = RecordedBudget(recorded.get(BUDGET), manifest.hours(self.recipe), data.store.is_finished)
            return job, recorded, budget, data.training_rows()

        job, recorded, self._budget, rows = self._ranks.on_main_process(facts)
        self._size(replace(self._job, **job), recorded)
        self._follows_hours = self._budget.is_outdated(self.recipe)
        is_open = "replies" in self._stages and BUDGET not in self.recipe.given and not self.recipe.hours
        if is_open and (budget := self._budget.for_rows(self._data.written, *rows)) > (self._budget.tokens or math.inf):
            self._set_budget(budget, f"the sources have grown from {rows[0]:,} to {rows[1]:,} rows")

    def _fetch(self) -> DataProfile:
        """On rank 0: claim the output's file names, and read the data."""
        context, stages, ranks = self._context, self._stages, self._ranks
        self._check_stage_inputs()
        manifest = RunManifest(self.output)
        manifest.claim(stages)
        if "eval" in stages and not self.training.has_saved_head:
            self.evaluation.check_folder()  # now, and not after hours of training
        where = ranks.device if ranks.world_size == 1 else f"{ranks.world_size} {ranks.device.type} ranks"
        how = f", {dtype_name(context.dtype)} on {where}" if self.recipe.runs_target else ""
        say(f"Target {context.model_info.name}{how}. Results go to {self.output}.")
        sends = "replies" in stages or (self.recipe.data.serves_features and self.recipe.runs_target)
        if sends and (notice := endpoint_notice(self.recipe.data)):
            say(notice)
        if self.recipe.runs_target:
            warn_of_launcher_precision(dtype_name(context.dtype))
        return self._data.fetch(manifest.made_with("replies"))

    def _check_and_record(self) -> None:
        """On rank 0: check earlier results against the settings, and record those and the chosen sizes."""
        context, chosen = self._context, self._sizes[0].record()
        # Hashing the weights downloads them, so every run does the work of `fetch`, whichever stages it names.
        depends = self._data.dependencies()
        if self._follows_hours:  # the budget is recorded once it is worked out
            del depends["replies"][BUDGET]
            chosen = {key: value for key, value in chosen.items() if key != BUDGET or self._budget.tokens}
        if self.has_head:
            depends["train"] = depends["replies"] | self.training.dependencies()
        else:  # an earlier run of one head may have left it in this folder
            chosen = {key: value for key, value in chosen.items() if key.startswith("data.")}
            chosen |= RunManifest(self.output).choices_for_head()
        for stage in depends.values() if not self.recipe.runs_target else ():
            del stage["dtype"]  # `auto` means another dtype here than on the nodes that do the work
        may_redo, may_change = not set(self._stages) <= {"eval", "publish"}, dict(self._data.may_change())
        if may_redo:
            may_change |= dict.fromkeys((BUDGET, "train.epochs"), lambda before, now: now > before)
        if not self._budget.is_reached:
            may_change[BUDGET] = lambda *_: True
        target = asdict(context.model_info.identity)
        RunManifest(self.output).record(
            depends, may_change, may_redo, target=target, chosen=chosen, hours=self._budget.hours
        )
        if "publish" in self._stages:
            self._publishing.check_access()

    def _make_data(self) -> None:
        """The stages `prompts` and `replies`, after the run has said what it will do and how long that takes."""
        stages, data, ranks = self._stages, self._data, self._ranks
        writes = bool({"prompts", "replies"} & set(stages)) and ranks.on_main_process(self._has_replies_to_write)
        trains = "train" in stages and not ranks.on_main_process(lambda: self.training.is_done(data.written))
        if "replies" in stages and self.recipe.data.borrows_replies:
            ranks.on_main_process(data.copy_trained_prompts)
        if not (writes or trains):
            return
        estimate = self._estimate()
        with memory_advice("measuring the speed", "Lower data.batch_size or train.micro_batch_tokens."):
            speeds = measure_speeds(estimate, lambda: self._context.target, ranks)
        if writes and self._follows_hours:
            self._set_budget(self._budget_for_hours(speeds), f"about what fits hours={self.recipe.hours:g}")
        budget = None if writes else data.written
        for line in describe_estimate(self._sizes, self._estimate(), speeds, budget):
            say(line)
        if writes and "prompts" in stages and not self._follows_hours:  # otherwise they are written as they are needed
            with memory_advice("writing prompts", "Lower data.batch_size."):
                data.write_prompts()
        if writes and "replies" in stages:
            with memory_advice("writing replies", "Lower data.batch_size."):
                self._write_replies(speeds)

    def _has_replies_to_write(self) -> bool:
        data, settings = self._data, self._context.recipe.data
        if settings.borrows_replies or not data.is_whole:
            return not data.is_whole
        wants_more = self._follows_hours or data.written < settings.token_budget
        if wants_more and data.can_grow:
            if not any(training.was_interrupted(data.written) for training in self._trainings):
                return True
            say("The interrupted training is finished first. After that, the same command adds the further replies.")
            return False
        rows_then, rows_now = data.training_rows()
        unused = " The added rows get none, since the budget is met: raise data.token_budget or hours."
        say(f"Replies are done: {data.written:,} tokens in {data.store.folder}.{unused * (rows_now > rows_then)}")
        return False

    def _write_replies(self, speeds: Speeds) -> None:
        data, estimate = self._data, self._estimate()
        generator = data.generator(self._feature_layers, estimate.feature_bytes(estimate.reply_tokens()))
        started = time.monotonic()
        held_out = generator.write_held_out(estimate.lengths.reply)
        seconds, lengths = time.monotonic() - started, self._ranks.on_main_process(data.held_out_reply_lengths)
        self._job = replace(self._job, data=self._job.data.with_replies(lengths), has_held_out=True)
        # Shards that an earlier command has left would be counted as if they had taken no time.
        may_revise = self._follows_hours and self._budget.tokens is None
        if self._follows_hours:  # the held-out replies have shown how long the target's replies are
            if self.recipe.data.endpoints and not self._job.written:
                speeds = replace(speeds, endpoint_token=seconds / max(sum(lengths), 1))
            self._follows_hours, self._budget = False, replace(self._budget, hours=self.recipe.hours)
            say(f"The token budget for hours={self.recipe.hours:g} is {self._record_budget(speeds):,}.")
        started = time.monotonic()

        def revise(written: int) -> tuple[int, int]:
            seconds = time.monotonic() - started
            budget = self._record_budget(replace(speeds, reply_token=seconds / written), seconds, at_least=written)
            say(f"At the speed of the replies so far, the token budget is {budget:,}.")
            return budget, self._estimate().reply_tokens()

        data.write_replies(generator, held_out, self._estimate().reply_tokens(), revise if may_revise else None)

    def _record_budget(self, speeds: Speeds, replying: float = 0.0, at_least: int = 1) -> int:
        """Work out the budget for `hours`. The estimate counts all replies, so their time so far is given back."""
        budget = max(self._budget_for_hours(speeds, replying), at_least)
        self._set_budget(budget, "")
        self._ranks.on_main_process(self._check_and_record)
        return budget

    @property
    def _feature_layers(self) -> list[int]:
        return sorted({layer for training in self._trainings for layer in training.feature_layers})

    def _server_needs(self) -> ServerNeeds:
        estimate, store = self._estimate(), self._data.store
        length = max(estimate.extraction_length(), self.evaluation.longest_text(estimate.lengths.longest_sample))
        if self._ranks.on_main_process(lambda: store.is_finished):
            length = max(length, self._ranks.on_main_process(store.longest_sample))
        keeps = estimate.keeps_features(estimate.reply_tokens())
        is_long = estimate.has_long_replies()
        share = estimate.training_bytes() / self._job.hardware.memory
        return ServerNeeds(self._feature_layers, keeps, is_long, min(length, self._job.model_info.context), share)

    def _estimate(self) -> Estimate:
        return Estimate([sizes.recipe for sizes in self._sizes], self._job)

    def _budget_for_hours(self, speeds: Speeds, replying: float = 0.0) -> int:
        spent = time.monotonic() - self._started - replying
        return self._ranks.on_main_process(lambda: self._budget.for_hours(self._estimate(), speeds, spent))

    def _make_head(self, log: Log) -> Report | None:
        if "train" in self._stages:
            with memory_advice("training", _TRAINING_ADVICE):
                self.training.train(self._data, log)
        if "eval" not in self._stages:
            return None
        with memory_advice("evaluating", "Lower eval.batch_size or eval.nodes."):
            return self.evaluation.evaluate(self.training.head_folder, log)

    def _check_stage_inputs(self) -> None:
        stages, store = self._stages, self._data.store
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
