"""`drafthead eval`."""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated

from typer import Option

from drafthead.cli import options
from drafthead.inference.options import SamplingOptions, TreeOptions
from drafthead.runtime import process
from drafthead.runtime.errors import require
from drafthead.runtime.memory import memory_advice
from drafthead.runtime.tracking import WandbSettings, tracking

_ENDPOINT_PANEL = "In your own engine"
_NODES = Option(
    help="Candidate tokens per tree. By default 16 for acceptance, and as many as pay for speed.",
    rich_help_panel=options.DRAFTING,
)
_SAMPLING_PANEL = "Sampling"

# These two have no default value, because one that is given must win over a logged request's own.
ReplyLimit = Annotated[
    int | None,
    Option(help="The longest reply; by default a logged request's own, or 128.", rich_help_panel=_SAMPLING_PANEL),
]
Temperature = Annotated[
    float | None,
    Option(help="By default a logged request's own, or 0, which is greedy.", rich_help_panel=_SAMPLING_PANEL),
]
OtherSampling = Annotated[SamplingOptions, options.Flags(_SAMPLING_PANEL, temperature=None)]


@options.expand_flags
def evaluate(
    *,
    data: options.Data,
    out: options.Out,
    target: Annotated[str | None, Option(help="The model: a Hub id or a folder. By default the head's own.")] = None,
    limit: options.Limit = None,
    turns: options.Turns = None,
    image_hosts: options.ImageHosts = None,
    by: Annotated[str | None, Option(metavar="COLUMN", help="Break workloads down; by category by default.")] = None,
    batch_size: Annotated[int, Option(help="Prompts decoded together.")] = 1,
    timing: Annotated[bool, Option(help="Compare with plain decoding.")] = True,
    longest_chain: Annotated[int, Option(help="Also count chains up to this length; 0 counts none.")] = 6,
    replay: options.Replay = None,
    fail_under: Annotated[
        list[str] | None,
        Option(
            metavar="X",
            help="Exit with 1 if a workload's acceptance length is under X. Also speedup=X and end_to_end_speedup=X.",
        ),
    ] = None,
    wandb: Annotated[str | None, Option(metavar="PROJECT", help="Log the figures to Weights & Biases.")] = None,
    endpoint: Annotated[
        str | None, Option(metavar="URL", help="A server that runs the drafter.", rich_help_panel=_ENDPOINT_PANEL)
    ] = None,
    baseline_endpoint: Annotated[
        str | None, Option(metavar="URL", help="The same server without it.", rich_help_panel=_ENDPOINT_PANEL)
    ] = None,
    concurrency: Annotated[
        str | None, Option(metavar="N,...", help="Requests at once; 1 by default.", rich_help_panel=_ENDPOINT_PANEL)
    ] = None,
    drafters: options.Drafters = None,
    tree_options: Annotated[TreeOptions, options.Flags(options.DRAFTING, nodes=_NODES)],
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
    """Measure acceptance and speed per workload, here or in your own serving engine."""
    if endpoint is None:
        require(target is not None or drafters, "Give --target, a head as --drafter, or --endpoint, a server.")
        require(baseline_endpoint is concurrency is None, "--baseline-endpoint and --concurrency go with --endpoint.")
    else:
        local = (drafters, draft_device, replay, by)
        require(
            all(value is None for value in local) and (batch_size, tree_options) == (1, TreeOptions()),
            "With --endpoint the server does the drafting, so leave out --drafter, --nodes, --depth, --chain, --rule, "
            "--draft-device, --replay and --by. --concurrency takes the place of --batch-size.",
        )
    concurrencies, logging = options.parse_sizes(concurrency or "1", "--concurrency"), WandbSettings(wandb)
    logging.check()
    process.start(sys.stdout, shares_work=endpoint is None)
    from drafthead.eval import evaluation, report
    from drafthead.eval.endpoint.evaluation import EndpointEvaluation, connect
    from drafthead.eval.output.render import prepare_result_folder, print_location
    from drafthead.eval.settings import EvalSettings, check_thresholds, parse_thresholds
    from drafthead.eval.workloads import prompt_check, read_and_count_skipped
    from drafthead.inference.decoder import DecoderPlan
    from drafthead.model.device import pick_device
    from drafthead.model.loading import load_target
    from drafthead.runtime.distributed import init_distributed

    options.allow_image_hosts(image_hosts)
    settings = EvalSettings(
        data=tuple(data),
        limit=limit,
        turns=turns,
        batch_size=batch_size,
        timing=timing if endpoint is None else baseline_endpoint is not None,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        **{name: value for name, value in asdict(sampling_options).items() if name != "temperature"},
        stop=tuple(stop or ()),
        **asdict(tree_options),
        by=by,
        longest_chain=longest_chain,
        replay=replay,
        fail_under=tuple(fail_under or ()),
    )
    needs_rate = "acceptance_rate" in parse_thresholds(settings.fail_under)
    require(endpoint is None or not needs_rate, "No engine gives an acceptance_rate to fail under.")
    arguments = options.parse_template_args(template_args)
    with ExitStack() as stack:
        if endpoint is not None:
            workloads, skipped = read_and_count_skipped(settings)
            servers = stack.enter_context(connect(endpoint, baseline_endpoint, target))
            prepare_result_folder(out / report.REPORT_FILE)
            log = stack.enter_context(tracking(logging, out, {}))
            endpoints = EndpointEvaluation(servers, settings, seed or 0, arguments or {})
            result = endpoints.run(workloads, skipped, concurrencies, out)
        else:
            ranks = stack.enter_context(init_distributed(pick_device(device)))
            model_info = options.open_target(target, drafters)
            plan = DecoderPlan(
                model_info,
                drafters or (),
                tree_options,
                template_args=arguments,
                draft_device=draft_device,
                backend=backend,
                adaptive=settings.times_plain_decoding,
            )
            require(
                not replay or plan.drafter.replayable,
                "lookahead reads the target's choices off the accepted path, which no recording holds. "
                "Leave --replay out.",
            )
            workloads, skipped = read_and_count_skipped(settings, prompt_check(plan.chat, model_info.context))
            prepare_result_folder(out / report.REPORT_FILE)
            described = evaluation.report_settings(plan, workloads, settings, seed or 0)
            log = stack.enter_context(tracking(logging if ranks.is_main_process else WandbSettings(), out, described))
            loaded = load_target(model_info, dtype, str(ranks.device), backend)
            with memory_advice("evaluating", "Lower --batch-size or --nodes."):
                evaluator = evaluation.Evaluator(plan, loaded, settings, seed or 0)
                result = evaluator.evaluate(workloads, skipped, out, ranks=ranks)
        log(report.wandb_metrics(result))
    report.show_report(result)
    print_location(out / report.REPORT_FILE)
    check_thresholds(result["workloads"], settings.fail_under)
