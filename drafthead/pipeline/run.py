"""A run: fetch > prompts > replies > train > eval. The same command again goes on where it stopped."""

import os
import shutil
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch

from drafthead.data.filling import fill_store
from drafthead.data.prompts import FilePrompts, PromptSource, SelfPrompts
from drafthead.data.replies import ReplyWriter
from drafthead.data.store import ReplyStore, borrow_store
from drafthead.eval.evaluation import describe, evaluate
from drafthead.eval.report import Report, read_report
from drafthead.eval.workloads import check_prompts, held_out_workloads, read_workloads
from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.head import CONFIG, WEIGHTS, about_head, save_head
from drafthead.formats.stored import open_stored
from drafthead.heads.base import Head, HeadSettings
from drafthead.heads.families import family
from drafthead.heads.shape import HeadShape
from drafthead.inference.decoder import DecoderPlan
from drafthead.model.device import dtype_name, head_dtype, pick_device, pick_dtype
from drafthead.model.loading import load_target, pick_backend
from drafthead.model.source import TargetSource
from drafthead.model.target import Target
from drafthead.pipeline.card import model_card
from drafthead.pipeline.ledger import Ledger, claim
from drafthead.pipeline.recipe import Recipe
from drafthead.runtime.errors import require
from drafthead.runtime.files import atomic, is_whole_tensor_file, make_folder, user_path, write_text
from drafthead.runtime.hashing import derive_seed, digest
from drafthead.runtime.memory import memory_advice
from drafthead.runtime.progress import say
from drafthead.training.trainer import Trainer

_SHORTEST_EXCHANGE = 32  # tokens that a self-written prompt and its reply need, besides the template's


class Run:
    def __init__(self, recipe: Recipe) -> None:
        """Refuses here all that can be refused before any long work."""
        self.recipe, self.output = recipe, user_path(recipe.output or "")
        self.head_folder, self.eval_folder = self.output / "head", self.output / "eval"
        self._workloads = read_workloads(recipe.eval)
        on_cpu = recipe.device == "auto" and os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        self._device = pick_device("cpu" if on_cpu else recipe.device)
        self.source = source = TargetSource(recipe.target)
        self._dtype = dtype_name(pick_dtype(recipe.dtype, self._device, source.stored_dtype))
        self._backend = pick_backend(source, recipe.backend).backend
        self._chat = source.chat(recipe.data.template_args)
        self._max_length = min(recipe.data.max_length, source.context)
        check_prompts(self._workloads, self._chat, source.context)

        self._init = open_stored(recipe.head.init) if recipe.head.init else None
        self._head_settings = self._settings_for_init() if self._init else recipe.head
        if not self._init:
            with torch.device("meta"):  # a head that cannot be built is refused now, not after the replies
                self._initial_head()
        last_layer = source.config.num_hidden_layers
        self._layers = sorted({*self._head_settings.layers(last_layer), last_layer})

        self._files = None
        if recipe.data.borrows_replies:
            self._store = borrow_store(user_path(recipe.data.replies), source)
            written_with = self._store.manifest()["template_args"]
            require(
                recipe.data.template_args in ({}, written_with),
                f"The replies in {self._store.folder} were written with the template arguments {written_with}. "
                "Remove data.template_args, or use data.replies=generate.",
            )
            self._chat = source.chat(written_with)
            say(f"Using all replies in {self._store.folder}, as they are: the other data keys have no effect.")
        else:
            self._store = ReplyStore(self.output / "replies")
            if recipe.data.sources:
                self._files = FilePrompts(recipe.data, self._chat, self._max_length, recipe.seed)
            else:
                needed = len(self._chat.prompt([{"role": "user", "content": "Hello"}])) + _SHORTEST_EXCHANGE
                require(
                    self._max_length >= needed,
                    f"A sample may hold {self._max_length} tokens, by data.max_length and the target's context, "
                    f"but a prompt and its reply need {needed} or more. Raise data.max_length.",
                )

    def _settings_for_init(self) -> HeadSettings:
        init, wanted = self._init, self.recipe.head
        assert init
        require(init.kind == wanted.type, f"head.init is of type {init.kind}, but head.type is {wanted.type}.")
        require(
            init.folder.resolve() != self.head_folder.resolve(),
            f"head.init is {self.head_folder}, where this run would put its own head. Choose another output.",
        )
        init.check_fits(self.source)
        return init.settings_within(wanted)

    def execute(self) -> Report | None:
        stages = self.recipe.stages
        with claim(self.output):
            self._check_inputs_of_stages()
            say(f"Target {self.source.name}, {self._dtype} on {self._device}. Results go to {self.output}.")
            # Naming the weights fetches them, so every stage begins with `fetch`.
            Ledger(self.output).record(self._dependencies(), asdict(self.source.identity), set(stages) != {"eval"})
            if "prompts" in stages and not self._store.is_finished:
                with memory_advice("writing prompts", "Lower data.batch_size."):
                    self._prompts.prepare()
            if "replies" in stages and not self.recipe.data.borrows_replies:
                with memory_advice("writing replies", "Lower data.batch_size."):
                    self._write_replies()
            if "train" in stages:
                advice = (
                    f"Lower train.batch_tokens and delete {self.output / 'train'}; the replies are kept. A batch "
                    "holds at least one sample, so if that is not enough, lower data.max_length in a new output."
                )
                with memory_advice("training", advice):
                    self._train()
            if "eval" in stages:
                with memory_advice("evaluating", "Lower eval.batch_size or eval.nodes."):
                    return self._evaluate()
        return None

    @cached_property
    def _target(self) -> Target:
        return load_target(self.source, self._dtype, str(self._device), self._backend)

    @property
    def _prompts(self) -> PromptSource:
        return self._files or self._self_prompts

    @cached_property
    def _self_prompts(self) -> SelfPrompts:
        recipe = self.recipe
        return SelfPrompts(self.output / "prompts", recipe.data, self._chat, lambda: self._target, recipe.seed)

    @property
    def has_head(self) -> bool:
        return (self.head_folder / CONFIG).exists() and is_whole_tensor_file(self.head_folder / WEIGHTS)

    def _check_inputs_of_stages(self) -> None:
        stages = self.recipe.stages
        needs_replies = ("train" in stages and not self.has_head) or ("eval" in stages and not self._workloads)
        require(
            not needs_replies or "replies" in stages or self._store.is_finished,
            f"{self._store.folder} holds no finished replies. Add replies to stages.",
        )
        require(
            "eval" not in stages or "train" in stages or self.has_head,
            f"{self.head_folder} holds no head to evaluate. Add train to stages.",
        )

    def _dependencies(self) -> dict[str, dict[str, Any]]:
        """Only settings that change a stage's results: a batch size can be lowered in the middle of a run."""
        recipe, data = self.recipe, self.recipe.data
        prompts = {
            **self.source.behaviour(),
            "dtype": self._dtype,
            "seed": recipe.seed,
            "data.sources": self._files.fingerprint if self._files else None,
            **_section("data", data, leaving_out=("sources", "replies", "batch_size", "feature_cache_gb")),
        }
        borrowed = digest(self._store.manifest()) if data.borrows_replies else None
        replies = {**prompts, "data.replies": borrowed or data.replies}
        train = {
            **replies,
            **_section("head", self._head_settings),
            "head.init": self._init.fingerprint() if self._init else None,
            **_section("train", recipe.train, leaving_out=("checkpoint_every", "validate_every")),
        }
        return {"prompts": prompts, "replies": replies, "train": train}

    def _write_replies(self) -> None:
        data, store = self.recipe.data, self._store
        if store.is_finished and store.is_whole():
            say(f"Replies are done: {store.manifest()['reply_tokens']:,} tokens in {store.folder}.")
            return
        make_folder(store.folder, "output")
        writer = ReplyWriter(data, self._chat, self._max_length, self.recipe.seed)
        shards, tokens = fill_store(store, self._prompts, writer, lambda: self._target, self._layers)
        about = {
            "target": asdict(self.source.identity),
            "replies": data.replies,
            "self_prompts": not self._files,
            "template_args": self._chat.template_args,
            "reply_tokens": tokens,
            "settings": digest(self._dependencies()["replies"]),
        }
        store.finish(shards, self._prompts.held_out(), about)

    def _train(self) -> None:
        if self.has_head:
            say(f"Training is done: the head is in {self.head_folder}.")
            return
        recipe, head = self.recipe, self._initial_head()
        trained = Trainer(head, self._target, self._store, recipe.train, recipe.seed, self.output / "train").train()
        card = model_card(head, self.source.identity, trained, self._store.manifest()["replies"] == "keep")
        shutil.rmtree(self.head_folder, ignore_errors=True)  # what is left of a damaged head
        with atomic(self.head_folder) as scratch:
            record = (self.source, self._chat.template_args, asdict(trained))
            if isinstance(self._init, StoredDraftModel):
                self._init.save(head, scratch, about_head(head, *record))
            else:
                save_head(head, scratch, *record)
            write_text(scratch / "README.md", card)

    def _initial_head(self) -> Head:
        settings = self._head_settings
        torch.manual_seed(derive_seed(self.recipe.seed, "weights"))
        if isinstance(self._init, StoredDraftModel):
            return self._init.load_for_training(self.source, settings, head_dtype(self._target.dtype))
        if self._init:
            return self._init.load(self.source, settings)
        return family(settings.type)(settings, HeadShape.like_target(self.source.config, settings.draft_vocab_size))

    def _evaluate(self) -> Report:
        """Of the saved head, which is what users will load."""
        settings, seed = self.recipe.eval, self.recipe.seed
        workloads, prompts_from = self._workloads, "files"
        if not workloads:
            held_out = self._store.held_out_prompts()
            self_written = self._store.manifest()["self_prompts"] or not held_out
            prompts_from = "held-out self-prompts" if self_written else "held-out rows of data.sources"
            workloads = held_out_workloads(held_out or self._self_prompts.held_out(), settings)
        plan = DecoderPlan(
            self.source, [str(self.head_folder)], settings.nodes, settings.depth, settings.chain, rule=settings.rule
        )
        earlier = read_report(self.eval_folder)
        where = {"backend": self._backend, "device": self._device.type}
        same_place = earlier and where.items() <= earlier.get("environment", {}).items()
        if earlier and same_place and earlier.get("settings") == describe(plan, workloads, settings, seed):
            say(f"Evaluation is done: the report is in {self.eval_folder}.")
            return earlier
        make_folder(self.eval_folder, "output")
        return evaluate(plan, self._target, workloads, settings, seed, self.eval_folder, prompts_from)


def _section(name: str, settings: Any, leaving_out: tuple[str, ...] = ()) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in asdict(settings).items() if key not in leaving_out}
