"""One evaluation, from workloads to the report on disk."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from drafthead.data.conversation import Conversation
from drafthead.data.overlap import trained_prompts
from drafthead.eval.chains import chain_budgets
from drafthead.eval.costs import Costs, halfway, measure_costs
from drafthead.eval.environment import environment
from drafthead.eval.evaluator import Evaluator
from drafthead.eval.journal import Journal
from drafthead.eval.metrics import Figures, figures, prompt_counts
from drafthead.eval.outcome import Measured, ReplyRecord
from drafthead.eval.report import REPORT_FORMAT, Report, write_report
from drafthead.eval.samples import samples
from drafthead.eval.settings import EvalSettings
from drafthead.eval.workloads import Workloads, fingerprints, groups, spread
from drafthead.formats.families import serving_commands
from drafthead.inference.decoder import DecoderPlan
from drafthead.model.identity import without_full_hash
from drafthead.model.target import Target
from drafthead.runtime.distributed import SINGLE_PROCESS, Ranks
from drafthead.runtime.errors import require
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import Progress

_TIMINGS_PER_CHAIN, _PROMPTS_FOR_COSTS = 4, 16


def describe(plan: DecoderPlan, workloads: Workloads, settings: EvalSettings, seed: int) -> dict[str, Any]:
    """All that the figures depend on, apart from where the target runs. It holds no path."""
    options = {key: value for key, value in asdict(settings).items() if key not in ("data", "fail_under")}
    return {
        "target": asdict(plan.model_info.identity),
        "drafter": plan.drafter.description,
        **options,
        "stop": list(settings.stop),
        "timing": settings.times_plain_decoding,
        "replay": bool(settings.replay),
        **plan.tree_config.to_json(),
        "seed": seed,
        "template_args": plan.chat.template_args,
        "data": fingerprints(workloads, settings.by),
    }


def check_replayable(plan: DecoderPlan, settings: EvalSettings) -> None:
    require(
        not settings.replay or plan.drafter.replayable,
        "lookahead reads the target's choices off the accepted path, which no recording holds. Leave --replay out.",
    )


def evaluate(
    plan: DecoderPlan,
    target: Target,
    workloads: Workloads,
    settings: EvalSettings,
    seed: int,
    folder: Path,
    prompts_from: str = "files",
    ranks: Ranks = SINGLE_PROCESS,
) -> Report:
    setup = {"settings": describe(plan, workloads, settings, seed), "environment": environment(target)}
    journal = _journal(plan, setup["settings"], setup["environment"], folder, ranks)
    bench = Evaluator(plan, target, settings, seed)
    measured = _measure(bench, plan, workloads, settings.batch_size, journal, ranks)
    everything = [row for rows in measured.values() for row in rows]

    accepted = (drafts for row in everything for reply in row.replies for drafts in reply.accepted)
    depth = plan.tree_config.depth if plan.tree_config.chain else max(accepted, default=0)
    costs = None
    if settings.times_plain_decoding and any(reply.chains for row in everything for reply in row.replies):
        conversations = [row for rows in workloads.values() for row in rows]
        costs = _chain_costs(bench, plan, target, settings, list(zip(conversations, everything, strict=True)))

    vocabulary = plan.drafter.vocabulary or (range(target.vocab_size) if plan.drafter.folders else None)

    def figures_of(rows: Sequence[Measured]) -> Figures:
        return _with_best_chain(figures(rows, depth, vocabulary), costs)

    def write() -> Report:
        overall, by_workload = figures_of(everything) | {"groups": None}, {}
        for name, rows in measured.items():
            members = groups(workloads[name], settings.by)
            by_group = {group: figures_of([rows[at] for at in places]) for group, places in members.items()}
            by_workload[name] = figures_of(rows) | {"groups": by_group or None, "by_prompt": prompt_counts(rows)}
        report = {"format": REPORT_FORMAT, "prompts_from": prompts_from, **setup}
        report |= {"overall": overall, "workloads": by_workload, "serving": _serving(plan, overall["best_chain"])}
        write_report(report, folder, samples(workloads, measured, plan.chat, settings.by))
        journal.discard()
        return report

    return ranks.on_main_process(write)


def _journal(plan: DecoderPlan, settings: dict[str, Any], where: dict[str, Any], folder: Path, ranks: Ranks) -> Journal:
    """Its name leaves out the threads, which change with the number of workers."""
    settings = settings | {"target": without_full_hash(settings["target"])}
    name = digest(settings, where | {"threads": None}, plan.model_info.basic_behaviour())
    return Journal(folder, ranks.on_main_process(lambda: name), ranks, plan.model_info.fingerprint)


def _measure(
    bench: Evaluator, plan: DecoderPlan, workloads: Workloads, size: int, journal: Journal, ranks: Ranks
) -> dict[str, list[Measured]]:
    batches = {
        name: {f"{name}/{start}": rows[start : start + size] for start in range(0, len(rows), size)}
        for name, rows in workloads.items()
    }
    # A drafter that learns from earlier replies needs a whole workload on one worker, from its start.
    pieces = list(batches.values())
    if not plan.drafter.remembers_replies:
        pieces = [{key: batch} for piece in pieces for key, batch in piece.items()]
    mine = ranks.partition([piece for piece in pieces if not piece.keys() <= journal.earlier.keys()])
    todo = [row for piece in mine for batch in piece.values() for row in batch]
    if bench.recorder:
        bench.recorder.check_room(list(map(bench.asker.first_request, todo)))
    with Progress("Evaluating", len(todo), "prompts") as progress:
        for piece in mine:
            if plan.drafter.remembers_replies:
                bench.start_workload()
            for key, batch in piece.items():
                journal.add(key, [list(map(asdict, replies)) for replies in bench.measure(batch)])
                progress.advance(len(batch))

    entries = journal.of_all_workers()
    known = [prompts for prompts in map(trained_prompts, plan.drafter.folders) if prompts is not None]

    def measured(row: Conversation, stored: list[dict[str, Any]]) -> Measured:
        seen = any(row in prompts for prompts in known) if known else None
        return Measured(row.id, list(map(ReplyRecord.from_json, stored)), len(row.turns) - len(stored), seen)

    return {
        name: [each for key, batch in keyed.items() for each in map(measured, batch, entries[key])]
        for name, keyed in batches.items()
    }


def _chain_costs(
    bench: Evaluator,
    plan: DecoderPlan,
    target: Target,
    settings: EvalSettings,
    rows: list[tuple[Conversation, Measured]],
) -> Costs:
    some = spread(rows, _PROMPTS_FOR_COSTS)
    prompts = [halfway(bench.asker.first_request(row), measured.replies[0].tokens) for row, measured in some]
    drafter, budgets = plan.drafter.build(target, measuring=True), chain_budgets(settings.longest_chain)
    return measure_costs(target, drafter, prompts, budgets, min(settings.batch_size, len(rows)), _TIMINGS_PER_CHAIN)


def _with_best_chain(row: Figures, costs: Costs | None) -> Figures:
    if not (costs and row["chains"]):
        return row | {"best_chain": None}
    for chain in row["chains"]:
        drafts = np.array(chain["drafted"] / chain["rounds"])
        cost = costs.drafting(drafts, drafts) + costs.verifying(drafts)
        chain["predicted_speedup"] = chain["acceptance_length"] / float(cost)
    return row | {"best_chain": max(row["chains"], key=lambda chain: chain["predicted_speedup"])["length"]}


def _serving(plan: DecoderPlan, chain: int | None) -> dict[str, str] | None:
    if not chain:
        return None
    target = plan.model_info.name if plan.model_info.revision else "TARGET"
    return serving_commands(plan.drafter.description["type"], chain, target, taps=plan.drafter.taps)
