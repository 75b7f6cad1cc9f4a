"""`drafthead eval`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from drafthead.cli import options, process
from drafthead.runtime.files import make_folder
from drafthead.runtime.memory import memory_advice
from drafthead.runtime.progress import say


def evaluate(
    target: options.Target,
    data: Annotated[list[str], Option(metavar="FILE...", help="JSONL files: one workload each.", show_default=False)],
    out: Annotated[Path, Option(metavar="DIR", help="Where the reports go.", show_default=False)],
    limit: Annotated[int | None, Option(help="Take the first N rows of each file.")] = None,
    turns: Annotated[int | None, Option(help="Take the first N turns of each row.")] = None,
    batch_size: Annotated[int, Option(help="Prompts decoded together.")] = 1,
    timing: Annotated[bool, Option(help="Compare with plain decoding.")] = True,
    drafters: options.Drafters = None,
    nodes: options.Nodes = None,
    depth: options.Depth = None,
    chain: options.Chain = None,
    rule: options.Rule = "keyed",
    draft_device: options.DraftDevice = None,
    max_new_tokens: options.MaxNewTokens = 128,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    min_p: options.MinP = 0.0,
    repetition_penalty: options.RepetitionPenalty = None,
    stop: options.Stop = None,
    seed: options.Seed = 0,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    template_args: options.TemplateArgs = None,
) -> None:
    """Measure acceptance and speed per workload."""
    process.start(sys.stdout)
    from drafthead.eval import evaluation
    from drafthead.eval.report import show_report
    from drafthead.eval.settings import EvalSettings
    from drafthead.eval.workloads import check_prompts, read_workloads
    from drafthead.inference.decoder import DecoderPlan
    from drafthead.model.loading import load_target
    from drafthead.model.source import TargetSource

    settings = EvalSettings(
        data=tuple(data),
        limit=limit,
        turns=turns,
        batch_size=batch_size,
        timing=timing,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        stop=tuple(stop or ()),
        rule=rule,
    )
    workloads, arguments = read_workloads(settings), options.parse_template_args(template_args)
    plan = DecoderPlan(TargetSource(target), drafters or (), nodes, depth, chain, arguments, rule, draft_device)
    check_prompts(workloads, plan.chat, plan.source.context)
    make_folder(out, "--out")
    loaded = load_target(plan.source, dtype, device, backend)
    with memory_advice("evaluating", "Lower --batch-size or --nodes."):
        show_report(evaluation.evaluate(plan, loaded, workloads, settings, seed or 0, out))
    say(f"Reports: {out / 'report.json'} and {out / 'report.md'}")
