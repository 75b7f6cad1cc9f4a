"""`drafthead run --plan`: a run's sizes, memory, disk and hours. It reads configurations and data, and no weights."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from drafthead.chat.chat import Chat
from drafthead.data.borrowed_replies import borrow_replies
from drafthead.data.conversation import Conversation
from drafthead.data.endpoint.replies import endpoint_notice
from drafthead.data.index import PromptIndex
from drafthead.data.reader import read_rows
from drafthead.data.sources.spec import Source
from drafthead.data.store import ReplyStore
from drafthead.inference.generation_config import check_generation_config
from drafthead.model.device import dtype_name, pick_device, pick_dtype
from drafthead.model.info import ModelInfo
from drafthead.pipeline.budget import RecordedBudget
from drafthead.pipeline.context import backend_name, check_servable, checkpoint_dtype
from drafthead.pipeline.data_stages import profile_of
from drafthead.pipeline.engine_layout import EngineLayout, planned_layout
from drafthead.pipeline.estimate import H100, Estimate
from drafthead.pipeline.job import PROFILED_ROWS, DataProfile, Hardware, Job, TargetSize
from drafthead.pipeline.manifest import RunManifest
from drafthead.pipeline.outlook import cautions, describe_engines, describe_sizes, engine_hint
from drafthead.pipeline.recipe import Recipe
from drafthead.pipeline.recipe_file import bundled_target
from drafthead.pipeline.sizing import BUDGET, SIZED_KEYS, choose_sizes
from drafthead.pipeline.speed import measure_rates
from drafthead.runtime.errors import InputError, RunError, require
from drafthead.runtime.files import user_path
from drafthead.runtime.memory import available_memory
from drafthead.runtime.process import launched_world_size
from drafthead.runtime.progress import say, warn
from drafthead.training.zero_config import zero_config, zero_stage

PLAN_FORMAT = 1


class Plan:
    """The plan for the GPUs that the recipe names, or else for this machine."""

    def __init__(self, recipe: Recipe) -> None:
        distributed, self.assumptions = recipe.distributed, list[str]()
        model_info = _open_target(recipe.target)
        check_generation_config(model_info)
        check_servable(recipe, model_info)
        stored, is_served = checkpoint_dtype(model_info) or torch.float32, recipe.data.serves_features
        target, layout = TargetSize.of(model_info, is_served), None
        if distributed.planned_gpus:
            hardware = Hardware.of_gpus(distributed.planned_gpus, distributed.planned_gpu_memory_gb)
            hardware, layout = planned_layout(recipe, target, hardware)
            dtype = stored if recipe.dtype == "auto" else pick_dtype(recipe.dtype, torch.device("cpu"), stored)
            self.eval_dtype, rates = dtype, H100
            self.device = f"{distributed.planned_gpu_memory_gb:g} GB H100"
            self.assumptions.append(f"Each GPU is taken for an {self.device}. No GPU was measured.")
        else:
            device = pick_device(recipe.device)
            hardware, self.device = Hardware.of(device, launched_world_size()), str(device)
            if recipe.data.engine:
                layout = EngineLayout.launched(recipe, target, hardware, device)
                hardware = replace(hardware, count=layout.nodes * layout.trainers)
            dtype = pick_dtype(recipe.dtype, device, stored, verifies_drafts=False)
            self.eval_dtype = pick_dtype(recipe.dtype, device, stored, verifies_drafts=not is_served)
            rates = measure_rates(device, dtype)
            self.assumptions.append("Speeds follow from a few matrix products that were timed on this machine.")
        model_info.check_dtype(dtype)
        self.usable_bytes = hardware.memory if hardware.is_gpu else available_memory() / hardware.count
        require(
            is_served or hardware.count % distributed.target_parallel == 0,
            f"distributed.target_parallel={distributed.target_parallel} does not divide {hardware.count} ranks. "
            "Set distributed.planned_gpus to a multiple of it.",
        )
        chat = self._chat(recipe, model_info)
        backend = backend_name(recipe, model_info, distributed.target_parallel)
        job = Job(
            model_info=model_info,
            target=target.as_loaded(hardware.is_gpu, backend),
            engines=layout,
            reasons=bool(chat and chat.reasons),
            hardware=hardware,
            dtype=dtype,
            zero_stage=zero_stage(zero_config(distributed, recipe.train)),
            backend=backend,
            data=self._read_data(recipe, model_info, chat),
        )
        manifest = RunManifest(user_path(recipe.output or ""))
        recorded = manifest.chosen(SIZED_KEYS, recipe)
        self.sizes = choose_sizes(recipe, job, recorded)
        self.estimate = Estimate([each.recipe for each in self.sizes], job)
        self.speeds = self.estimate.calculated_speeds(rates)
        is_reached = ReplyStore(user_path(recipe.output or "") / "replies").is_finished
        if (earlier := RecordedBudget(recorded.get(BUDGET), manifest.hours(recipe), is_reached)).is_outdated(recipe):
            budget = earlier.for_hours(self.estimate, self.speeds, 0)
            for sizes in self.sizes:
                sizes.set(BUDGET, budget, f"what fits hours={recipe.hours:g}")
            self.estimate = Estimate([each.recipe for each in self.sizes], job)
        self.recipe, self.job = self.sizes[0].recipe, job
        if job.data.reply is None:
            self.assumptions.append(f"A reply is assumed to have {self.estimate.lengths.reply:,.0f} tokens.")
        if recipe.data.endpoints:
            self.assumptions.append("The speed of data.endpoint is assumed; a run with hours measures it.")
        if recipe.data.endpoints and is_served:
            self.assumptions.append("It is taken to give features as fast as training uses them.")

    def _chat(self, recipe: Recipe, model_info: ModelInfo) -> Chat | None:
        arguments = recipe.data.chat_arguments()
        try:
            _ = model_info.tokenizer
        except InputError:
            self.assumptions.append("With no tokenizer at hand, the target is taken not to reason.")
            return None
        return model_info.chat(arguments)

    def _read_data(self, recipe: Recipe, model_info: ModelInfo, chat: Chat | None) -> DataProfile:
        """Local files are read as a run would read them. Of a Hub data set, only the first rows are streamed."""
        data, sources = recipe.data, [Source.of(spec) for spec in recipe.data.sources]
        if data.borrows_replies:
            return DataProfile.of_store(borrow_replies(data.borrowed_runs, model_info))
        if not sources:
            return DataProfile.without_reading(has_sources=False)
        if chat and not any(source.hub_id for source in sources):
            limit = (
                min(data.max_length, model_info.context) if "data.max_length" in recipe.given else model_info.context
            )
            with tempfile.TemporaryDirectory() as folder:
                index = PromptIndex(Path(folder) / "index.sqlite", data, chat, limit, recipe.seed)
                index.build(set())
                say("\n".join(index.describe()))
                index.check_usable()
                if "data.max_length" not in recipe.given:
                    index.check_most_rows_fit()
                return profile_of(index, chat.tokenizer)
        sample: list[Conversation] = []
        counts = [self._sample(source, sample) for source in sources]
        if not sample:
            require(None in counts, "data.sources has no usable row. `drafthead inspect` says why.")
            return DataProfile.without_reading(has_sources=True)
        rows = None if None in counts else max(sum(filter(None, counts)) * 9 // 10, 1)  # the others are held out
        return DataProfile.of_rows(sample, rows, chat.tokenizer if chat else None)

    def _sample(self, source: Source, sample: list[Conversation]) -> int | None:
        """Add the source's first rows to `sample`. Return how many rows it has, or None for a Hub data set."""
        streamed = replace(source, streaming=True, limit=PROFILED_ROWS) if source.hub_id else source
        rows = (row for _, _, row in read_rows(streamed) if isinstance(row, Conversation))
        if not source.hub_id:
            sample += (first := list(islice(rows, PROFILED_ROWS)))
            return len(first) + sum(1 for _ in rows)
        with suppress(InputError, RunError):
            sample += rows
            self.assumptions.append(f"{source.path} is taken to have enough rows, like its first {PROFILED_ROWS}.")
            return None
        self.assumptions.append(f"{source.path} could not be read, so the lengths of its prompts are assumed.")
        return None

    def memory(self) -> dict[str, dict[str, float]]:
        memory = self.estimate.memory()
        if self.eval_dtype != self.job.dtype:
            weights = self.job.target.bytes(self.eval_dtype, self.estimate.tp_size)
            memory["eval"] = {f"target in {dtype_name(self.eval_dtype)}": weights}
        return {stage: parts for stage, parts in memory.items() if stage in self.recipe.stages}

    def hours(self) -> dict[str, float]:
        wanted = {*self.recipe.stages, *(["prompts"] if "replies" in self.recipe.stages else [])}
        return {stage: time / 3600 for stage, time in self.estimate.seconds(self.speeds).items() if stage in wanted}

    def warnings(self) -> list[str]:
        unit, warnings = "GPU" if self.job.hardware.is_gpu else "process", cautions(self.estimate, self.speeds)
        for stage, parts in self.memory().items():
            if sum(parts.values()) > self.usable_bytes:
                advice = self._advice(stage, parts)
                warnings.append(f"The stage {stage} will not fit: it may take {_total(parts)} per {unit}. {advice}")
        output = user_path(self.recipe.output or "").absolute()
        free = shutil.disk_usage(next(folder for folder in (output, *output.parents) if folder.exists())).free
        if sum(self.estimate.disk().values()) > free:
            warnings.append(
                f"The results will not fit the {_gb(free)} free under {output}. "
                "Change output, or data.feature_cache_gb."
            )
        return warnings

    def _advice(self, stage: str, parts: Mapping[str, float]) -> str:
        """Only what the planned number of ranks allows."""
        job, tp_size = self.job, self.estimate.tp_size
        devices = job.engines.gpus if job.engines else job.hardware.count  # over which the target can be sharded
        if stage == "eval":
            return "Set dtype=bfloat16."
        if parts.get("target", 0) > 0.8 * self.usable_bytes:
            needed = next((n for n in (2, 4, 8, 16) if job.target.bytes(job.dtype, n) < 0.6 * self.usable_bytes), 16)
            if not job.hardware.is_gpu:
                return "The target alone is too large: use a machine with more memory, or GPUs."
            if devices >= needed:
                return f"The target alone is too large: set distributed.target_parallel={needed}."
            return f"The target alone is too large: use a quantised checkpoint of it, or at least {needed} such GPUs."
        fixes = ["Lower data.batch_size or data.max_length"]
        if stage == "train":
            fixes = ["Lower train.micro_batch_tokens or data.max_length", "set train.activation_checkpointing=true"]
            fixes += ["raise distributed.zero_stage"] if job.hardware.count > 1 and job.zero_stage < 3 else []
        fixes += ["raise distributed.target_parallel"] if devices > tp_size and "target" in parts else []
        return ", or ".join(fixes) + "."

    def as_json(self) -> dict[str, Any]:
        job, estimate, data = self.job, self.estimate, self.recipe.data
        memory = {stage: sum(parts.values()) / 1e9 for stage, parts in self.memory().items()}
        return {
            "format": PLAN_FORMAT,
            "basis": "calculated",
            "device": self.device,
            "ranks": job.hardware.count,
            "vllm": asdict(job.engines) if job.engines else None,
            "hours": sum(self.hours().values()),
            "stage_hours": self.hours(),
            "reply_tokens": estimate.reply_tokens(),
            "max_new_tokens": data.max_new_tokens,
            "max_length": min(data.max_length, job.model_info.context),
            "longest_sample": estimate.lengths.longest_sample,
            "steps": estimate.steps(self.recipe, estimate.reply_tokens()),
            "peak_gb": max(memory.values(), default=0.0),
            "stage_gb": memory,
            "usable_gb": self.usable_bytes / 1e9,
            "disk_gb": sum(estimate.disk().values()) / 1e9,
            "keeps_features": estimate.keeps_features(estimate.reply_tokens()),
            "target_parameters": job.target.parameters,
            "active_parameters": job.target.active,
            "chosen": {key: choice.value for key, choice in self.sizes[0].choices.items()},
            "assumptions": self.assumptions,
            "warnings": self.warnings(),
        }

    def lines(self) -> list[tuple[str, str]]:
        recipe, job, estimate, target = self.recipe, self.job, self.estimate, self.job.target
        ranks, tokens, disk, hours = job.hardware.count, estimate.reply_tokens(), estimate.disk(), self.hours()
        unit = "GPU" if job.hardware.is_gpu else "process"
        active = f", of which {target.active:,} are active," if target.active < target.parameters else ""
        target_bytes = target.file_bytes or target.bytes(torch.bfloat16)
        stored = f"about {target.bits:.0f} bits" if target.bits else dtype_name(job.dtype)
        groups = f"; each {estimate.tp_size} share a target" if estimate.tp_size > 1 else ""
        groups = "" if recipe.data.serves_features else groups
        strategy = f"ZeRO-{job.zero_stage}" if job.zero_stage else "DDP" if ranks > 1 else "not distributed"
        limit = f", or what fits {recipe.train.max_hours:g} hours" if recipe.train.max_hours else ""
        origin = "borrowed" if recipe.data.borrows_replies else f"in replies of up to {recipe.data.max_new_tokens:,}"
        source = "fetched from vLLM" if recipe.data.serves_features else "computed"
        recomputed = f"{source} in training, not {_gb(estimate.feature_bytes(tokens))} on disk"
        by_stage = ", ".join(f"{stage} {time:,.2f}" for stage, time in hours.items() if time)
        return [
            ("Target", f"{recipe.target}: {target.parameters:,} parameters{active} in {stored}"),
            *(
                ("Head", f"{each.head.type}: {head.trained:,} parameters trained, {head.frozen:,} frozen")
                for each, head in zip(estimate.recipes, estimate.heads, strict=True)
            ),
            ("Ranks", f"{ranks} x {self.device} ({strategy}{groups}), with {_gb(self.usable_bytes)} usable per {unit}"),
            *([("vLLM", describe_engines(estimate))] if job.engines else []),
            ("Data", f"about {tokens:,} reply tokens, {origin}; {estimate.with_prompts(tokens):,.0f} with prompts"),
            ("Steps", f"about {estimate.steps(recipe, tokens):,} of {estimate.step_tokens(recipe):,.0f} tokens{limit}"),
            *(
                (f"Memory, {stage}", f"{_total(parts)} per {unit} at most {_list(parts)}")
                for stage, parts in self.memory().items()
            ),
            ("Disk", f"{_total(disk)} {_list(disk)}, and {_gb(target_bytes)} for the target"),
            ("Features", "kept on disk" if estimate.keeps_features(tokens) else recomputed),
            ("Hours", f"{sum(hours.values()):,.2f} ({by_stage})"),
        ]


def _open_target(name: str) -> ModelInfo:
    """A bundled configuration stands in for a model that is gated or out of reach. It comes with no chat template."""
    try:
        return ModelInfo(name)
    except (InputError, RunError):
        if not (folder := bundled_target(name)):
            raise
        return ModelInfo(str(folder))


def show_plan(recipe: Recipe, as_json: bool) -> None:
    plan = Plan(recipe)
    if as_json:
        print(json.dumps(plan.as_json(), indent=2))
        return
    for title, text in plan.lines():
        say(f"{title:<17}{text}")
    for line in describe_sizes(plan.sizes):
        say(line)
    say(" ".join(["All of this is calculated, not measured.", *plan.assumptions]))
    for notice in filter(None, [endpoint_notice(recipe.data), engine_hint(plan.estimate, plan.speeds)]):
        say(notice)
    for warning in plan.warnings():
        warn(warning)


def _total(parts: Mapping[str, float]) -> str:
    return _gb(sum(parts.values()))


def _list(parts: Mapping[str, float]) -> str:
    return "(" + ", ".join(f"{name} {size / 1e9:,.2f}" for name, size in parts.items() if size) + ")"


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
