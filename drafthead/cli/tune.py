"""`drafthead tune`."""

import shlex
import sys
from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from drafthead.cli import options
from drafthead.cli.eval import OtherSampling, ReplyLimit, Temperature
from drafthead.inference.options import TreeOptions
from drafthead.runtime import process
from drafthead.runtime.errors import require
from drafthead.runtime.memory import memory_advice
from drafthead.runtime.progress import say

_TREES_PANEL = "Trees to try"
_TREE_FLAGS = options.Flags(
    _TREES_PANEL,
    nodes=Option(help="The largest tree; 32 on a CPU and 64 elsewhere.", rich_help_panel=_TREES_PANEL),
    depth=Option(help="The deepest tree; 16 by default.", rich_help_panel=_TREES_PANEL),
    chain=Option(help="Instead of trees, every chain up to this length.", rich_help_panel=_TREES_PANEL),
    rule=None,
)
_DEFAULT_CPU_NODES, _DEFAULT_NODES = 32, 64


@options.expand_flags
def tune(
    *,
    data: options.Data,
    out: options.Out,
    target: options.OptionalTarget = None,
    drafters: options.Drafters = None,
    batch_sizes: Annotated[str, Option(metavar="N,...", help="The batch sizes to tune for.")] = "1,2,4,8,16,32",
    prompts: Annotated[int, Option(help="Rows to replay of each source, spread over it.")] = 16,
    limit: options.Limit = None,
    turns: options.Turns = None,
    image_hosts: options.ImageHosts = None,
    repeats: Annotated[int, Option(help="Timed rounds per tree size at batch size 1; fewer at larger ones.")] = 9,
    replay: options.Replay = None,
    tree_options: Annotated[TreeOptions, _TREE_FLAGS],
    draft_device: options.DraftDevice = None,
    max_new_tokens: ReplyLimit = None,
    temperature: Temperature = None,
    sampling_options: OtherSampling,
    stop: options.Stop = None,
    seed: options.Seed = 0,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    template_args: options.TemplateArgs = None,
) -> None:
    """Find the best tree for each workload and batch size on this device."""
    require(set(drafters or ()) - {"none"}, "Plain decoding has nothing to tune. Give --drafter.")
    require(min(prompts, repeats) >= 1, f"--prompts and --repeats must be 1 or more, not {min(prompts, repeats)}.")
    sizes = options.parse_sizes(batch_sizes, "--batch-sizes")
    process.start(sys.stdout)
    from drafthead.eval.output import render, tuning
    from drafthead.eval.settings import EvalSettings
    from drafthead.eval.tuner import Tuner, grid
    from drafthead.eval.workloads import PromptCheck, evenly_spaced, read_workloads
    from drafthead.inference.decoder import DecoderPlan
    from drafthead.inference.policy import TUNING_FILE
    from drafthead.model.device_trial import decoding_device
    from drafthead.model.loading import load_target

    settings = EvalSettings(
        data=tuple(data),
        limit=limit,
        turns=turns,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        **{name: value for name, value in asdict(sampling_options).items() if name != "temperature"},
        stop=tuple(stop or ()),
        replay=replay,
    )
    model_info, arguments = options.open_target(target, drafters), options.parse_template_args(template_args)
    if tree_options.nodes is None and tree_options.chain is None:
        nodes = _DEFAULT_CPU_NODES if decoding_device(model_info, device, dtype).type == "cpu" else _DEFAULT_NODES
        tree_options = replace(tree_options, nodes=nodes)
    plan = DecoderPlan(
        model_info, drafters or (), tree_options, template_args=arguments, draft_device=draft_device, backend=backend
    )
    tree_configs = grid(plan.tree_config)
    options.allow_image_hosts(image_hosts)
    usable = read_workloads(settings, PromptCheck(plan.chat, model_info.context))
    workloads = {name: evenly_spaced(rows, prompts) for name, rows in usable.items()}
    render.prepare_result_folder(out / TUNING_FILE)
    loaded = load_target(model_info, dtype, device, backend)
    with memory_advice("tuning", "Lower --batch-sizes or --nodes."):
        result = Tuner(plan, loaded, tree_configs, settings, seed or 0).tune(workloads, sizes, repeats)
    document = tuning.tuning_document(result)
    render.write_result(out / TUNING_FILE, result, document)
    render.show(document)
    render.print_location(out / TUNING_FILE)
    say(f"To decode with these settings, give generate or serve --tuned {shlex.quote(str(out))}")
