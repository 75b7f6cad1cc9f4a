"""One evaluation, from workloads to the report on disk."""

import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from drafthead.eval.journal import Journal
from drafthead.eval.measure import Bench
from drafthead.eval.report import REPORT_FORMAT, Report, write_report
from drafthead.eval.settings import EvalSettings
from drafthead.eval.tally import Tally
from drafthead.eval.workloads import Workloads
from drafthead.inference.decoder import DecoderPlan
from drafthead.model.device import dtype_name
from drafthead.model.target import Target
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import Progress, say
from drafthead.runtime.workers import ALONE, Workers


def describe(plan: DecoderPlan, workloads: Workloads, settings: EvalSettings, seed: int) -> dict[str, Any]:
    """All that the figures depend on, apart from where the target runs."""
    options = {key: value for key, value in asdict(settings).items() if key != "data"}
    return {
        "target": asdict(plan.source.identity),
        "drafter": plan.drafter.description,
        **options,
        "stop": list(settings.stop),
        **asdict(plan.budget),
        "seed": seed,
        "template_args": plan.chat.template_args,
        "data": {name: digest([row.id for row in rows]) for name, rows in workloads.items()},
    }


def evaluate(
    plan: DecoderPlan,
    target: Target,
    workloads: Workloads,
    settings: EvalSettings,
    seed: int,
    folder: Path,
    prompts_from: str = "files",
    workers: Workers = ALONE,
) -> Report:
    size = settings.batch_size
    setup = {"settings": describe(plan, workloads, settings, seed), "environment": environment(target)}
    journal, bench = Journal(folder, digest(setup), workers), Bench(plan, target, settings, seed)
    if journal.tallies:
        say("Going on with an interrupted evaluation.")
    batches = {
        name: {f"{name}/{start}": rows[start : start + size] for start in range(0, len(rows), size)}
        for name, rows in workloads.items()
    }
    # A drafter that learns from earlier replies needs a whole workload on one worker, from its start.
    pieces = list(batches.values())
    if not plan.drafter.remembers_replies:
        pieces = [{key: batch} for piece in pieces for key, batch in piece.items()]
    mine = workers.mine([piece for piece in pieces if not piece.keys() <= journal.tallies.keys()])
    with Progress("Evaluating", sum(len(batch) for piece in mine for batch in piece.values()), "prompts") as progress:
        for piece in mine:
            if plan.drafter.remembers_replies:
                bench.start_workload()
            for key, batch in piece.items():
                journal.add(key, bench.measure(batch))
                progress.advance(len(batch))

    tallies = journal.of_all_workers()
    pooled = {name: Tally.pooled(tallies[key] for key in keys) for name, keys in batches.items()}
    overall = Tally.pooled(pooled.values())
    depth = plan.budget.depth if plan.budget.chain else max(overall.accepted, default=0)
    report = {
        "format": REPORT_FORMAT,
        "prompts_from": prompts_from,
        **setup,
        "overall": overall.figures(depth, settings.replies_should_match),
        "workloads": {name: tally.figures(depth, settings.replies_should_match) for name, tally in pooled.items()},
    }
    workers.by_leader(lambda: write_report(report, folder))
    workers.by_leader(journal.discard)
    return report


def environment(target: Target) -> dict[str, Any]:
    on_gpu = target.device.type == "cuda"
    return {
        "backend": target.backend,
        "dtype": dtype_name(target.dtype),
        "device": target.device.type,
        "hardware": torch.cuda.get_device_name(target.device) if on_gpu else _processor(),
        "threads": torch.get_num_threads(),
        "versions": {package: version(package) for package in ("drafthead", "torch", "transformers")},
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
