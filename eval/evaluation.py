"""One evaluation: decode workloads with a drafter and without one, or replay them, and write the report."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from drafthead.chat.chat import Chat
from drafthead.data.conversation import Conversation
from drafthead.data.overlap import trained_prompts
from drafthead.eval.costs import RoundCosts, measure_costs, with_half_reply
from drafthead.eval.journal import Journal
from drafthead.eval.metrics import Metrics, compute_metrics, prompt_counts
from drafthead.eval.output.document import ExampleReply
from drafthead.eval.own_module import has_rival_module, module_results, with_own_module
from drafthead.eval.recordings import Recorder
from drafthead.eval.records import ConversationRecord, ReplyRecord, token_parts
from drafthead.eval.report import REPORT_FORMAT, Report, environment, finish_report, write_report
from drafthead.eval.settings import EvalSettings
from drafthead.eval.sweep import ChainCounter, chain_configs
from drafthead.eval.timing import timed_run, warm_up
from drafthead.eval.workloads import RequestBuilder, Workloads, evenly_spaced, fingerprints, groups, reply_settings
from drafthead.formats.mtp_module import OWN_MODULE
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.engine import Engine
from drafthead.inference.policy import FixedPolicy, Policy, TreeConfig, fixed_tree
from drafthead.inference.replay import FeatureRecorder, Recording, RecordingTarget, Replay
from drafthead.inference.sequence import Request, SequenceState
from drafthead.model.identity import without_full_hash
from drafthead.model.mtp_layout import UnreadableModuleError
from drafthead.model.target import Target
from drafthead.runtime.distributed import SINGLE_PROCESS, Ranks
from drafthead.runtime.files import user_path
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import Progress, say, warn

Records = Mapping[str, Sequence[ConversationRecord]]  # by workload

_PROMPT_END_TOKENS = 16  # within which a chat template may open the reply's reasoning
_CHAIN_TIMINGS, _CHAIN_TIMING_PROMPTS = 4, 16
_EXAMPLES_PER_WORKLOAD, _MAX_EXAMPLE_GROUPS, _EXAMPLE_PROMPT_CHARACTERS = 3, 16, 600


def report_settings(plan: DecoderPlan, workloads: Workloads, settings: EvalSettings, seed: int) -> dict[str, Any]:
    """A report's `settings`: all that its metrics depend on, apart from the environment. It holds no path."""
    left_out = ("data", "response_format", "fail_under")  # the hashes of the workloads cover the first two
    options = {key: value for key, value in asdict(settings).items() if key not in left_out}
    return {
        "target": asdict(plan.model_info.identity),
        "drafter": plan.drafter.description,
        **options,
        **reply_settings(workloads, settings),
        "stop": list(settings.stop),
        "timing": settings.times_plain_decoding,
        "replay": bool(settings.replay),
        **_counted_tree(plan, settings).to_json(),
        "seed": seed,
        "template_args": plan.chat.template_args,
        "data": fingerprints(workloads, settings.by),
    }


def _counted_tree(plan: DecoderPlan, settings: EvalSettings) -> TreeConfig:
    """The tree of the acceptance metrics. It is fixed even if the plan is adaptive, so that they are free of noise."""
    if not plan.adaptive:
        return plan.tree_config
    tree = fixed_tree(depth=settings.depth)
    return tree.as_chain() if plan.chains_only else tree


class Evaluator:
    def __init__(self, plan: DecoderPlan, target: Target, settings: EvalSettings, seed: int) -> None:
        self._plan, self._target, self._settings, self._seed = plan, target, settings, seed
        self._requests = RequestBuilder(plan.chat, plan.model_info.context, settings, seed)
        self._tree = _counted_tree(plan, settings)
        self._policy: Policy | None = None
        self._warmed_up = self._plain_first = False
        self._replays = bool(settings.replay) or isinstance(target, RecordingTarget)
        self._reset_drafters()
        self._recorder = None
        if self._replays:
            folder = user_path(settings.replay) if settings.replay else None
            self._recorder = Recorder(target, self._timed.drafter.layers, settings.batch_size, folder)

    def evaluate(
        self,
        workloads: Workloads,
        skipped_rows: Mapping[str, int],
        folder: Path,
        prompts_from: str = "files",
        ranks: Ranks = SINGLE_PROCESS,
    ) -> Report:
        """Measure all workloads, sharing the work between `ranks`, and write the report into `folder`."""
        plan, where = self._plan, environment(self._target)
        settings = report_settings(plan, workloads, self._settings, self._seed)
        # The journal's name leaves out the threads, which change with the number of ranks.
        hashed = settings | {"target": without_full_hash(settings["target"])}
        hashed |= {"adaptive": True} if plan.adaptive else {}
        own_name = digest(hashed, where | {"threads": None}, plan.model_info.basic_output_hashes())
        name = ranks.on_main_process(lambda: own_name)
        journal = Journal(folder, name, ranks, plan.model_info.fingerprint)
        records = self._measure_all(workloads, journal, ranks)
        costs = self._chain_costs(workloads, records)
        journals, of_module, problem = [journal], None, None
        if has_rival_module(plan):
            try:
                rival = Evaluator(with_own_module(plan), self._target, self._settings, self._seed)
            except UnreadableModuleError as error:
                warn(problem := str(error))
            else:
                say("The target has an MTP module of its own, which is now measured on the same prompts.")
                journals.append(Journal(folder, digest(name, OWN_MODULE), ranks, plan.model_info.fingerprint))
                of_module = rival._results(workloads, rival._measure_all(workloads, journals[1], ranks), None)

        def write() -> Report:
            report = {"format": REPORT_FORMAT, "prompts_from": prompts_from, "settings": settings, "environment": where}
            report |= {"adaptive": plan.adaptive, **self._results(workloads, records, costs)}
            if of_module:
                report["own_module"] = module_results(report, of_module, plan.drafter.is_only_module)
            elif problem:
                report["own_module"] = dict.fromkeys(("overall", "workloads", "difference", "same_cost"))
            report = finish_report(report, skipped_rows)
            write_report(report, folder, _examples(workloads, records, plan.chat, self._settings.by))
            for each in journals:
                each.discard()
            return report

        return ranks.on_main_process(write)

    def _measure_all(self, workloads: Workloads, journal: Journal, ranks: Ranks) -> Records:
        """Measure this rank's share of the batches that the journal lacks, and return the records of all ranks."""
        drafter, size = self._plan.drafter, self._settings.batch_size
        batches = {
            name: {f"{name}/{start}": rows[start : start + size] for start in range(0, len(rows), size)}
            for name, rows in workloads.items()
        }
        # A job is one batch, or a whole workload for a drafter that learns from the earlier replies in it.
        jobs = list(batches.values())
        if not drafter.remembers_replies:
            jobs = [{key: batch} for job in jobs for key, batch in job.items()]
        own_jobs = ranks.partition([job for job in jobs if not job.keys() <= journal.earlier.keys()])
        pending = [conversation for job in own_jobs for batch in job.values() for conversation in batch]
        if self._recorder:
            self._recorder.check_disk_space(list(map(self._requests.first_request, pending)))
        with Progress("Evaluating", len(pending), "prompts") as progress:
            for job in own_jobs:
                if drafter.remembers_replies:
                    self._reset_drafters()
                for key, batch in job.items():
                    journal.add(key, [list(map(asdict, replies)) for replies in self.measure(batch)])
                    progress.advance(len(batch))

        entries = journal.gather()
        training_sets = [prompts for prompts in map(trained_prompts, drafter.folders) if prompts is not None]

        def record(conversation: Conversation, stored: list[dict[str, Any]]) -> ConversationRecord:
            trained_on = any(conversation in prompts for prompts in training_sets) if training_sets else None
            replies = list(map(ReplyRecord.from_json, stored))
            return ConversationRecord(conversation.id, replies, len(conversation.turns) - len(replies), trained_on)

        return {
            name: [each for key, batch in by_key.items() for each in map(record, batch, entries[key])]
            for name, by_key in batches.items()
        }

    def measure(self, conversations: Sequence[Conversation]) -> list[list[ReplyRecord]]:
        """Measure one batch. Both engines get the same prompts, in which earlier replies are the counted ones."""
        return self._requests.converse(conversations, self._replay if self._recorder else self._decode)

    def _reset_drafters(self) -> None:
        """Build the engines and the chain counter with drafters that have seen nothing.

        The timed engine also counts the rounds of a fixed tree. An adaptive one's rounds depend on timing, so then
        another engine counts those of the fixed tree: by replay of plain decoding's replies, if the drafter allows it.
        """
        plan, target, settings, size = self._plan, self._target, self._settings, self._settings.batch_size
        timed = self._timed = plan.engine(target, size, measuring=True)
        timed.policy = self._policy = self._policy or timed.policy  # it keeps what it has learnt, as in a server
        self._plain = Engine(target, batch_size=size) if settings.times_plain_decoding else None
        self._counter: Engine | None = None
        self._chains: ChainCounter | None = None
        self._features: FeatureRecorder | None = None
        # No serving engine merges drafters, and under the rejection rule the main metrics are a chain's already.
        kind = plan.drafter.description["type"]
        is_single = kind != "none" and "+" not in kind
        if settings.longest_chain and is_single and plan.drafter.replayable and not self._tree.sampled:
            self._chains = ChainCounter(plan.drafter, target, settings.longest_chain)
        if self._replays or plan.adaptive:
            engine_class = Replay if plan.drafter.replayable else Engine
            drafter = plan.drafter.build(target, measuring=True)
            self._counter = engine_class(target, drafter, FixedPolicy(self._tree), size)
        if self._plain and isinstance(self._counter, Replay):
            self._features = FeatureRecorder([target.last_layer, *timed.drafter.layers], on_host=False)
            self._plain = Engine(target, self._features, batch_size=size)
        elif self._chains:
            self._features = FeatureRecorder([target.last_layer], timed.drafter, on_host=False)
            self._timed = Engine(target, self._features, timed.policy, size)

    def _replay(self, requests: Sequence[Request]) -> list[ReplyRecord]:
        assert self._recorder and isinstance(self._counter, Replay)
        recordings = self._recorder.recordings(requests)
        return list(map(self._reply_record, self._counter.replay(recordings), recordings))

    def _decode(self, requests: Sequence[Request]) -> list[ReplyRecord]:
        if not self._warmed_up:
            self._warm_up(requests)
        self._plain_first = not self._plain_first  # so that neither always finds the machine as the other left it
        engines = [self._timed, *filter(None, [self._plain])]
        runs = {engine: timed_run(engine, requests) for engine in (engines[::-1] if self._plain_first else engines)}
        timed, timings = runs[self._timed]
        plain, plain_timings = runs[self._plain] if self._plain else ([], [])
        if isinstance(self._counter, Replay):
            recordings = self._recordings(plain)
            counted = self._counter.replay(recordings)
        else:
            recordings = self._recordings(timed)
            counted = self._counter.run(requests) if self._counter else timed
        records = list(map(self._reply_record, counted, recordings))
        for index, (record, request) in enumerate(zip(records, requests, strict=True)):
            record.timed = timings[index]
            if plain:
                record.plain = plain_timings[index]
                record.plain.seconds["observe"] = 0.0  # recording features is no part of plain decoding
                # The rejection rule keeps only the distribution of sampled replies.
                if not (self._tree.sampled and request.sampling_params.temperature):
                    record.differs = timed[index].tokens != plain[index].tokens
        return records

    def _warm_up(self, requests: Sequence[Request]) -> None:
        self._warmed_up = True
        for engine in filter(None, (self._timed, self._plain)):
            sequences = warm_up(engine, requests)
            if engine.drafter is self._features:
                self._recordings(sequences)  # frees their features
        if self._plan.drafter.remembers_replies:
            self._reset_drafters()

    def _recordings(self, sequences: Sequence[SequenceState]) -> list[Recording]:
        features = self._features
        return [
            Recording(each.request, each.tokens, (features and features.take(each.slot)) or {}) for each in sequences
        ]

    def _reply_record(self, sequence: SequenceState, recording: Recording) -> ReplyRecord:
        prompt, tokenizer = sequence.request.prompt, self._plan.chat.tokenizer
        chains = self._chains.count(recording) if self._chains else []
        record = ReplyRecord(len(prompt), sequence.tokens, sequence.accepted, sequence.rejected, [], chains)
        token_texts = tokenizer.batch_decode([[token] for token in sequence.tokens])
        parts = token_parts(tokenizer.decode(prompt[-_PROMPT_END_TOKENS:]), token_texts)
        return replace(record, parts=[parts[start] for start in record.round_starts])

    def _chain_costs(self, workloads: Workloads, records: Records) -> RoundCosts | None:
        """Time a few rounds with each chain length, from which the chains' speedups in our decoder are predicted."""
        settings = self._settings
        if not (settings.times_plain_decoding and self._chains):
            return None
        pairs = [pair for name in workloads for pair in zip(workloads[name], records[name], strict=True)]
        prompts = [
            with_half_reply(self._requests.first_request(conversation), record.replies[0].tokens)
            for conversation, record in evenly_spaced(pairs, _CHAIN_TIMING_PROMPTS)
        ]
        drafter, chains = self._plan.drafter.build(self._target, measuring=True), chain_configs(settings.longest_chain)
        batch_size = min(settings.batch_size, len(pairs))
        return measure_costs(self._target, drafter, prompts, chains, batch_size, _CHAIN_TIMINGS)

    def _results(self, workloads: Workloads, records: Records, costs: RoundCosts | None) -> dict[str, Any]:
        """The report's `overall`, `workloads` and `serving`."""
        plan, pooled = self._plan, [record for each in records.values() for record in each]
        accepted = (drafts for record in pooled for reply in record.replies for drafts in reply.accepted)
        depth = self._tree.depth if self._tree.chain else max(accepted, default=0)
        vocabulary = plan.drafter.vocabulary or (range(self._target.vocab_size) if plan.drafter.folders else None)

        def metrics(some: Sequence[ConversationRecord]) -> Metrics:
            return _with_best_chain(compute_metrics(some, depth, vocabulary), costs)

        overall, by_workload, serving = metrics(pooled) | {"groups": None}, {}, None
        for name, own in records.items():
            members = groups(workloads[name], self._settings.by)
            by_group = {group: metrics([own[index] for index in indices]) for group, indices in members.items()}
            by_workload[name] = metrics(own) | {"groups": by_group or None, "by_prompt": prompt_counts(own)}
        if chain := overall["best_chain"]:
            serving = plan.drafter.serving_commands(chain, plan.model_info)
        return {"overall": overall, "workloads": by_workload, "serving": serving}


def _with_best_chain(metrics: Metrics, costs: RoundCosts | None) -> Metrics:
    if not (costs and metrics["chains"]):
        return metrics | {"best_chain": None}
    for chain in metrics["chains"]:
        drafts = np.array(chain["drafted"] / chain["rounds"])
        cost = costs.draft_cost(drafts, drafts) + costs.verify_cost(drafts)
        chain["predicted_speedup"] = chain["acceptance_length"] / float(cost)
    return metrics | {"best_chain": max(metrics["chains"], key=lambda chain: chain["predicted_speedup"])["length"]}


def _examples(workloads: Workloads, records: Records, chat: Chat, by: str | None) -> list[ExampleReply]:
    """The first few replies of each workload, or the first of each group, so that none is cherry-picked."""
    examples = []
    for name, conversations in workloads.items():
        of_groups = [(f"{name}: {group}", indices[0]) for group, indices in groups(conversations, by).items()]
        first_few = [(name, index) for index in range(min(len(conversations), _EXAMPLES_PER_WORKLOAD))]
        for title, index in of_groups[:_MAX_EXAMPLE_GROUPS] or first_few:
            prompt = str(conversations[index].turns[0].messages[-1]["content"])
            if len(prompt) > _EXAMPLE_PROMPT_CHARACTERS:
                prompt = f"{prompt[:_EXAMPLE_PROMPT_CHARACTERS]} […]"
            examples.append(ExampleReply(title, prompt, accepted_spans(records[name][index].replies[0], chat)))
    return examples


def accepted_spans(reply: ReplyRecord, chat: Chat) -> list[tuple[str, bool]]:
    """Cut a reply's text into spans that were or were not accepted drafts. A character goes with its last token."""
    is_draft = [False, *(flag for drafts in reply.accepted for flag in (*[True] * drafts, False))]
    detokenizer = Detokenizer(chat)
    texts = [detokenizer.add(token) for token in reply.tokens]
    texts[-1] += detokenizer.flush()
    spans = groupby(zip(texts, is_draft, strict=True), key=lambda token: token[1])
    return [("".join(text for text, _ in span), accepted) for accepted, span in spans]
