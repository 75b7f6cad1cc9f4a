"""The stages that take the saved head: `eval` measures it, and `publish` uploads or exports it."""

import json
from dataclasses import replace
from pathlib import Path

from drafthead.data.conversation import Conversation
from drafthead.eval.evaluation import Evaluator, report_settings
from drafthead.eval.output.render import check_result_files
from drafthead.eval.own_module import has_rival_module
from drafthead.eval.report import (
    REPORT_FILE,
    RUN_REPORT_FOLDER,
    Report,
    differing_settings,
    report_if_readable,
    wandb_metrics,
)
from drafthead.eval.settings import check_thresholds
from drafthead.eval.workloads import PromptCheck, held_out_workloads, read_and_count_skipped
from drafthead.formats.export import Export
from drafthead.formats.families import family_format
from drafthead.formats.model_folder import check_destination
from drafthead.formats.mtp_export import check_engine, check_publishable
from drafthead.formats.portability import check_method, check_output_layer, check_portable, vocabulary_warning
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.replay import NO_IMAGES_IN_SERVERS
from drafthead.model.device import dtype_name
from drafthead.pipeline.context import RunContext
from drafthead.pipeline.data_stages import DataStages
from drafthead.pipeline.estimate import REPLAYED_BATCH_SIZE
from drafthead.pipeline.train_stage import TrainStage
from drafthead.publishing.local_card import update_local_card
from drafthead.publishing.measured import with_run_chain
from drafthead.publishing.publish import Repository, publish
from drafthead.runtime.errors import require
from drafthead.runtime.files import make_folder
from drafthead.runtime.progress import say, warn
from drafthead.runtime.tracking import Log

_TEMPLATE_TOKENS = 512  # more than a chat template adds, with its default system prompt


class EvalStage:
    def __init__(self, context: RunContext, data: DataStages) -> None:
        """Reading the workloads here also downloads them, so that the later stages need no network."""
        self._context, self._data, self.folder = context, data, context.output / RUN_REPORT_FOLDER
        require(
            not context.recipe.eval.replay or context.ranks.tp_size == 1,
            "eval.replay cannot record a target that is sharded over processes. Remove it, or use drafthead eval.",
        )
        check = PromptCheck(data.chat, context.model_info.context)
        self._workloads, self._skipped_rows = read_and_count_skipped(context.recipe.eval, check)
        has_images = any(row.images for rows in self._workloads.values() for row in rows)
        require(not (has_images and context.recipe.data.serves_features), NO_IMAGES_IN_SERVERS)

    @property
    def needs_replies(self) -> bool:
        """Without `eval.data`, the head is measured on the reply store's held-out prompts."""
        return not self._workloads

    def longest_text(self, longest_sample: int) -> int:
        """A bound on the tokens of a measured conversation. Held-out ones begin as a sample of the store does."""
        settings, tokenizer = self._context.recipe.eval, self._data.chat.tokenizer

        def length(row: Conversation) -> int:
            text = json.dumps(row.as_row(), ensure_ascii=False)
            replies = len(row.turns) * settings.reply_limit(row.max_new_tokens)
            return len(tokenizer.encode(text, verbose=False)) + _TEMPLATE_TOKENS + replies

        rows = (row for workload in self._workloads.values() for row in workload)
        return max(map(length, rows), default=longest_sample + settings.reply_limit())

    def check_folder(self) -> None:
        check_result_files(self.folder / REPORT_FILE, "output")

    def evaluate(self, head: Path, log: Log) -> Report:
        """A head that falls short of `eval.fail_under` stops the run here, so that it is not published."""
        report = self._report(head, log)
        self._context.ranks.on_main_process(lambda: update_local_card(head, report))
        check_thresholds(report["workloads"], self._context.recipe.eval.fail_under)
        return report

    def _report(self, head: Path, log: Log) -> Report:
        context = self._context
        settings, seed = context.recipe.eval, context.recipe.seed
        if context.recipe.data.serves_features:
            # The server's replies are replayed. Its samples lack the noise that our drafters share, so they are greedy.
            batch_size = settings.batch_size if "eval.batch_size" in context.recipe.given else REPLAYED_BATCH_SIZE
            settings = replace(settings, timing=False, batch_size=batch_size, temperature=0.0)
        elif context.model_info.cache_obstacle:  # a speedup over decoding without a cache would mean nothing
            settings = replace(settings, timing=False)
        workloads, prompts_from = self._workloads, "files"
        if not workloads:
            held_out, prompts_from = self._data.held_out()
            workloads = held_out_workloads(held_out, settings)
        # The ranks that share a target must make the same calls to it, so their trees cannot depend on timing.
        adaptive = settings.times_plain_decoding and context.ranks.tp_size == 1
        plan = DecoderPlan(context.model_info, [str(head)], settings, backend=context.backend, adaptive=adaptive)
        earlier = context.ranks.on_main_process(lambda: report_if_readable(self.folder))
        environment = {
            "backend": context.backend,
            "device": context.ranks.device.type,
            "dtype": dtype_name(context.eval_dtype),
        }
        same_environment = earlier and environment.items() <= earlier.get("environment", {}).items()
        if (
            earlier
            and same_environment
            and ("own_module" in earlier or not has_rival_module(plan))
            and not differing_settings(earlier["settings"], report_settings(plan, workloads, settings, seed))
        ):
            say(f"Evaluation is done: the report is in {self.folder}.")
            return earlier
        context.ranks.on_main_process(self.check_folder)
        make_folder(self.folder, "output")
        evaluator = Evaluator(plan, context.eval_target(), settings, seed)
        report = evaluator.evaluate(workloads, self._skipped_rows, self.folder, prompts_from, context.ranks)
        log(wandb_metrics(report))
        return report


class PublishStage:
    def __init__(self, context: RunContext, training: TrainStage) -> None:
        """Refuses a head that the recipe's engine could not serve, whichever stages are to run."""
        self._context, self._training, self._settings = context, training, context.recipe.publish
        engine, settings, shape = self._settings.engine, training.head_settings, training.head_shape
        if engine and training.tunes_own_module:
            check_engine(engine)
            if self._settings.repo_id:
                check_publishable(engine)
            else:
                check_destination(context.output, context.model_info, "output")
            return
        if engine:
            check_method(engine, settings.type)
        if engine and shape:
            served = family_format(settings.type).settings_in(engine.name, settings)
            check_portable(engine, served, shape, context.model_info.config.model_type)
            if training.is_imported:
                check_output_layer(engine, training.initial_head(), context.model_info)
            if warning := vocabulary_warning(engine, settings, shape):
                warn(warning)

    def check_access(self) -> None:
        """Rank 0 calls this before any long work, so that a missing token is not found only at the end."""
        if self._settings.repo_id:
            Repository(self._settings.repo_id, self._settings.public).open()

    def publish(self) -> None:
        """Upload the head if the recipe names a repository, or else export it if it names an engine. Rank 0 only."""
        head, engine = str(self._training.head_folder), self._settings.engine
        if self._settings.repo_id:
            publish(head, self._settings)
        elif engine and self._training.has_saved_head:
            out = self._context.output / engine.name
            export = with_run_chain(Export.open(head, self._context.recipe.target, engine))
            serving = export.serving(str(out.resolve()))
            export.write(out, serving)
            say(f"Exported for {engine.title}. Serve it with:\n  {engine.command(serving)}")
