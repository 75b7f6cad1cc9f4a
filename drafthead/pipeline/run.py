"""A run: fetch > prompts > replies > train > eval > publish. The same command again goes on where it stopped."""

from contextlib import ExitStack
from dataclasses import asdict

import torch

from drafthead.eval.report import Report
from drafthead.model.device import dtype_name
from drafthead.pipeline.data_stage import DataStage
from drafthead.pipeline.eval_stage import EvalStage
from drafthead.pipeline.head_stage import HeadStage
from drafthead.pipeline.ledger import Ledger, claim
from drafthead.pipeline.publish_stage import PublishStage
from drafthead.pipeline.recipe import Recipe
from drafthead.pipeline.setup import Setup, section
from drafthead.runtime.errors import require
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.memory import memory_advice
from drafthead.runtime.progress import say
from drafthead.runtime.ranks import Ranks
from drafthead.runtime.tracking import Log
from drafthead.training.trainer import Trainer


class Run:
    def __init__(self, recipe: Recipe, ranks: Ranks) -> None:
        """Refuses here all that can be refused before any long work."""
        self.recipe, self._ranks = recipe, ranks
        self._setup = setup = Setup(recipe, ranks)
        self.output = setup.output
        self.head = HeadStage(setup)
        self._publishing = PublishStage(setup, self.head)
        self._data = DataStage(setup)
        self.evaluation = EvalStage(setup, self._data)

    def execute(self) -> Report | None:
        stages, ranks, report = self.recipe.stages, self._ranks, None
        with ExitStack() as held:
            if ranks.leads:
                held.enter_context(claim(self.output))
            ranks.by_leader(self._begin)

            def log(_: object) -> None:
                pass

            if "prompts" in stages:
                with memory_advice("writing prompts", "Lower data.batch_size."):
                    self._data.write_prompts()
            if "replies" in stages:
                with memory_advice("writing replies", "Lower data.batch_size."):
                    self._data.write_replies(self.head.layers)
            if "train" in stages:
                with memory_advice("training", "Lower train.batch_tokens."):
                    self._train(log)
            if "eval" in stages:
                with memory_advice("evaluating", "Lower eval.batch_size or eval.nodes."):
                    report = self.evaluation.evaluate(self.head.folder, log)
            if "publish" in stages:
                ranks.by_leader(self._publishing.publish)
        return report

    def _begin(self) -> None:
        setup, stages = self._setup, self.recipe.stages
        self._check_inputs_of_stages()
        if "publish" in stages:
            self._publishing.check_access()
        where = f"{dtype_name(setup.dtype)} on {self._ranks.device}"
        say(f"Target {setup.source.name}, {where}. Results go to {self.output}.")
        # Naming the weights fetches them, so every stage begins with `fetch`.
        depends = self._data.dependencies()
        training = section("train", self.recipe.train, leaving_out=("checkpoint_every", "validate_every"))
        depends["train"] = depends["replies"] | self.head.dependencies() | training
        Ledger(self.output).record(depends, asdict(setup.source.identity), not set(stages) <= {"eval", "publish"})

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

    def _train(self, log: Log) -> None:
        if self.head.is_saved:
            say(f"Training is done: the head is in {self.head.folder}.")
            return
        recipe, target = self.recipe, self._setup.target
        torch.manual_seed(derive_seed(recipe.seed, "weights"))
        head = self.head.initial()
        trained = Trainer(head, target, self._data.store, recipe.train, recipe.seed, self.output / "train").train()
        self.head.save(head, trained, self._data)
