"""`drafthead eval --engine`: export a drafter, serve the target with and without it, and time a few chain lengths."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from drafthead.data.conversation import Conversation, Dialogue
from drafthead.data.overlap import trained_prompts
from drafthead.eval.endpoint.chains import best_chain, next_chain
from drafthead.eval.endpoint.client import TimedEndpoint
from drafthead.eval.endpoint.evaluation import EndpointEvaluation, Results
from drafthead.eval.endpoint.installation import Installation, shareable
from drafthead.eval.endpoint.metrics import BASELINE, HEAD
from drafthead.eval.journal import Journal
from drafthead.eval.report import Report, finish_report, write_report
from drafthead.eval.settings import EvalSettings
from drafthead.eval.workloads import PromptCheck, Workloads, read_and_count_skipped
from drafthead.formats.engines import TARGET_GGUF, ServingConfig
from drafthead.formats.export import Export
from drafthead.formats.mtp_module import ShippedModule
from drafthead.model.info import ModelInfo
from drafthead.model.mtp_tensors import MtpTensors
from drafthead.runtime.errors import require
from drafthead.runtime.files import staging
from drafthead.runtime.hashing import digest
from drafthead.runtime.memory import available_memory
from drafthead.runtime.progress import say, warn

_GPU_CONCURRENCIES, _CPU_CONCURRENCIES = (1, 8, 32), (1, 4)
_SPARE_TOKENS = 256  # an engine may render a prompt a little differently, and stops drafting near its context's end
_ENGINE_BYTES = 6 << 30  # what an engine takes on a CPU besides the weights

Servers = dict[str, TimedEndpoint]  # by role


class EngineEvaluation:
    """This process never loads the target, except to convert it for llama.cpp."""

    def __init__(
        self,
        engine: Installation,
        export: Export,
        settings: EvalSettings,
        concurrencies: Sequence[int] | None,
        seed: int,
        template_args: Mapping[str, Any] | None,
        target_gguf: Path | None,
    ) -> None:
        """`settings.chain` is the only chain length to try. Without it, the search starts at the export's default."""
        require(not export.origin.is_adapter, "No engine drafts for an adapter. Merge it, and give that as --target.")
        engine.check_serves(export.origin.name, export.origin.is_gguf)
        self._engine, self._export, self._settings, self._target_gguf = engine, export, settings, target_gguf
        self._model_info = model_info = export.origin.model_info
        self._converts = engine.format.reads_gguf and not (target_gguf or model_info.gguf)
        if self._converts:
            _check_convertible(model_info)
        template_args = export.stored.template_args if template_args is None else template_args
        self._chat = model_info.chat(template_args)
        # vLLM refuses a request whose longest reply would not fit.
        check = PromptCheck(self._chat, model_info.context - settings.reply_limit())
        self._workloads, self._skipped = read_and_count_skipped(settings, check)
        rows = (row for each in self._workloads.values() for row in each)
        require(
            not any(settings.sampling_params(0, row.temperature).temperature for row in rows) or engine.samples_rightly,
            f"{engine.title} {engine.version} writes nonsense when it samples with a drafter. Give --temperature 0.",
        )
        require(
            not (engine.format.reads_gguf and any(row.images for each in self._workloads.values() for row in each)),
            f"{engine.title} is started without a vision tower here, so it takes no images. Use prompts without them.",
        )
        concurrencies = concurrencies or _default_concurrencies(engine, self._workloads)
        chat = self._chat if self._converts else None
        self._evaluation = EndpointEvaluation(self._workloads, settings, concurrencies, seed, template_args, chat)
        longest = max(self._longest_text(row) for rows in self._workloads.values() for row in rows)
        self._flags = engine.measuring_flags(max(concurrencies), min(longest + _SPARE_TOKENS, model_info.context))

    def run(self, folder: Path) -> tuple[Report, str]:
        """Write the export and the report into `folder`. The second result is the command to deploy on this machine."""
        engine, export, head_folder = self._engine, self._export, self._engine.format.folder
        given = self._target_gguf.resolve() if self._target_gguf else None
        serving = export.serving(str((folder / head_folder).resolve()), str(given) if given else None)
        export.write(folder / head_folder, serving)
        for warning in export.warnings():
            warn(warning)
        shared = export.serving(head_folder, given.name if given else None, shared=True)
        settings = self._evaluation.report_settings(dict.fromkeys((HEAD, BASELINE), shared.target))
        drafter = {"type": export.stored.head_type, "weights": export.stored.fingerprint()}
        versions = {engine.format.name: engine.version}
        # The journal's name is private, so it covers the paths and flags that the report withholds.
        command = engine.deploy_command(replace(serving, chain=1))
        journal = Journal(
            folder, digest(settings, drafter, versions, command, export.origin.name, self._model_info.revision)
        )
        together = self._fit_together()
        with self._with_target(serving, folder) as served:
            by_chain = self._try_chains(served, journal, together)

        levels = {chain: self._evaluation.levels(results) for chain, results in sorted(by_chain.items())}
        chain = best_chain(levels)
        settings["engine"] = {
            "title": engine.title,
            "drafter": drafter,
            "flags": self._flags,
            "arguments": shareable(engine.arguments),
            "in_turn": not together,
            "converted_target": self._converts,
        }
        if not isinstance(export.stored, ShippedModule) and MtpTensors.of_model(self._model_info):
            settings["engine"]["has_rival_module"] = True
        report = self._evaluation.report(by_chain[chain], settings)
        report["environment"]["versions"] |= versions
        report["environment"]["device"] = "cpu" if engine.on_cpu else "gpu"
        report["overall"] |= {
            "best_chain": chain,
            "by_chain": [{"chain": length, "by_concurrency": each} for length, each in levels.items()],
            "trained_on_prompts": self._count_trained_on(),
        }
        report["serving"] = {engine.title: engine.deploy_command(replace(shared, chain=chain), shared=True)}
        report = finish_report(report, self._skipped)
        write_report(report, folder)
        journal.discard()
        return report, engine.deploy_command(replace(serving, chain=chain))

    def _try_chains(self, serving: ServingConfig, journal: Journal, together: bool) -> dict[int, Results]:
        """An engine is started only for work that the journal does not hold."""
        evaluation, by_chain = self._evaluation, dict[int, Results]()

        def measure(
            role: str, chain: int, beside: Callable[[], Servers] = dict, baseline: Results | None = None
        ) -> Results:
            label = f"chain {chain}" if role == HEAD else role
            if evaluation.is_finished(journal, label):
                return evaluation.measure({}, journal, label)
            others = beside()
            with self._start(role, replace(serving, chain=chain)) as servers:
                return evaluation.measure(servers | others, journal, label, baseline)

        with ExitStack() as stack:
            baseline = None if together else measure(BASELINE, serving.chain)
            beside = cache(lambda: stack.enter_context(self._start(BASELINE, serving)) if together else {})
            chain: int | None = serving.chain
            while chain:
                by_chain[chain] = measure(HEAD, chain, beside, baseline)
                levels = {length: evaluation.levels(results) for length, results in by_chain.items()}
                chain = None if self._settings.chain else next_chain(levels, self._export.longest_chain)
        return by_chain

    @contextmanager
    def _start(self, role: str, serving: ServingConfig) -> Iterator[Servers]:
        flags = [*self._flags, *self._engine.revision_flags(self._model_info.revision)]
        with (
            self._engine.serve(serving, flags, drafts=role == HEAD) as process,
            closing(TimedEndpoint(process.url, "--engine-args", process.key)) as server,
        ):
            server.select_model(None)
            yield {role: server}

    def _fit_together(self) -> bool:
        """Two engines that are up together get alternate batches, so that a drift in the machine's speed cancels.

        On a GPU an engine takes all the memory that it finds, and with half of it, it would not run as deployed.
        """
        if not self._engine.on_cpu:
            return False
        files = [self._target_gguf] if self._target_gguf else self._model_info.weight_files
        weights = 2 * sum(file.stat().st_size for file in files)  # the engine may widen them to float32
        return 2 * (weights + _ENGINE_BYTES) < available_memory()

    @contextmanager
    def _with_target(self, serving: ServingConfig, folder: Path) -> Iterator[ServingConfig]:
        """A converted target has no chat template and too little of the tokenizer to deploy, so it is not kept."""
        if not self._converts:
            yield serving
            return
        from drafthead.formats.gguf_file import write_model  # only GGUF needs the gguf package

        say("Converting the target, unquantized. To measure the file that you deploy, give it as --target-gguf.")
        with staging(folder / TARGET_GGUF) as staged:
            write_model(self._model_info, staged / TARGET_GGUF, self._model_info.stored_dtype or torch.float32)
            yield replace(serving, target_gguf=str(staged / TARGET_GGUF))

    def _longest_text(self, conversation: Conversation) -> int:
        """An upper bound on the tokens of its last turn. A reply may take more tokens once it is sent back as text."""
        first = len(Dialogue(conversation, self._chat).prompt())
        later = [message for turn in conversation.turns[1:] for message in (turn.reply, *turn.messages) if message]
        replies = (2 * len(conversation.turns) - 1) * self._settings.reply_limit(conversation.max_new_tokens)
        return first + len(self._model_info.tokenizer.encode(str(later))) + replies

    def _count_trained_on(self) -> int | None:
        trained = trained_prompts(self._export.stored.folder)
        return sum(row in trained for rows in self._workloads.values() for row in rows) if trained else None


def _check_convertible(model_info: ModelInfo) -> None:
    from drafthead.formats.gguf_file import why_not_convertible

    reason = why_not_convertible(model_info)
    require(not reason, f"Give {model_info.name} as --target-gguf, from llama.cpp's convert_hf_to_gguf.py: {reason}.")


def _default_concurrencies(engine: Installation, workloads: Workloads) -> list[int]:
    """Only those that the prompts can fill."""
    usual, fewest = _CPU_CONCURRENCIES if engine.on_cpu else _GPU_CONCURRENCIES, min(map(len, workloads.values()))
    if left_out := [level for level in usual if level > fewest]:
        say(f"A workload has only {fewest:,} prompts, so a concurrency of {left_out[0]} or more is not measured.")
    return [level for level in usual if level <= fewest]
