"""`drafthead eval`."""

import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from drafthead.cli import options
from drafthead.cli.engine_options import PANEL, EngineArgs, LlamaCppPlace, VllmPlace
from drafthead.inference.drafters import BUILT_IN_DRAFTERS
from drafthead.inference.options import SamplingOptions, TreeOptions
from drafthead.runtime import process
from drafthead.runtime.errors import require
from drafthead.runtime.memory import memory_advice
from drafthead.runtime.progress import say
from drafthead.runtime.tracking import WandbSettings, tracking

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
    engine: Annotated[
        str | None,
        Option(help="vllm or llamacpp: start it with and without the drafter, and time both.", rich_help_panel=PANEL),
    ] = None,
    vllm: VllmPlace = None,
    llama_cpp: LlamaCppPlace = None,
    engine_args: EngineArgs = None,
    target_gguf: Annotated[
        Path | None,
        Option(metavar="FILE", help="The target for llamacpp; by default it is converted.", rich_help_panel=PANEL),
    ] = None,
    endpoint: Annotated[
        str | None, Option(metavar="URL", help="Or a running server with the drafter.", rich_help_panel=PANEL)
    ] = None,
    baseline_endpoint: Annotated[
        str | None, Option(metavar="URL", help="The same server without it.", rich_help_panel=PANEL)
    ] = None,
    concurrency: Annotated[
        str | None,
        Option(
            metavar="N,...",
            help="Requests at once; by default 1, or with --engine 1,8,32 on a GPU and 1,4 on a CPU.",
            rich_help_panel=PANEL,
        ),
    ] = None,
    drafters: options.Drafters = None,
    tree_options: Annotated[TreeOptions, options.Flags(options.DRAFTING, nodes=_NODES)],
    draft_device: options.DraftDevice = None,
    max_new_tokens: ReplyLimit = None,
    temperature: Temperature = None,
    sampling_options: OtherSampling,
    stop: options.Stop = None,
    response_format: options.ResponseFormat = None,
    seed: options.Seed = 0,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    template_args: options.TemplateArgs = None,
) -> None:
    """Measure acceptance and speed per workload, here or in your own serving engine."""
    is_local = engine is endpoint is None
    require(engine is None or endpoint is None, "Give --engine to start a server, or --endpoint for one that runs.")
    require(
        engine is not None or not any((vllm, llama_cpp, engine_args, target_gguf)),
        "--vllm, --llama-cpp, --engine-args and --target-gguf go with --engine.",
    )
    require(endpoint is not None or baseline_endpoint is None, "--baseline-endpoint goes with --endpoint.")
    if is_local:
        require(target is not None or drafters, "Give --target, a head as --drafter, or --endpoint, a server.")
        require(concurrency is None, "--concurrency goes with --engine or --endpoint. Here, use --batch-size.")
    else:
        require(
            draft_device is replay is by is None
            and (batch_size, replace(tree_options, chain=None)) == (1, TreeOptions()),
            "The server does the drafting, so leave out --nodes, --depth, --rule, --draft-device, --replay and --by. "
            "--concurrency takes the place of --batch-size.",
        )
    if endpoint is not None:
        require(
            drafters is None and tree_options.chain is None,
            "The server at --endpoint has its own drafter, so leave out --drafter and --chain.",
        )
    if engine is not None:
        require(
            drafters and len(drafters) == 1 and drafters[0] not in BUILT_IN_DRAFTERS,
            "--engine takes one --drafter: a head or a draft model.",
        )
        require(
            timing and dtype == device == backend == "auto",
            "With --engine, leave out --no-timing, --dtype, --device and --backend. The engine's own flags go in "
            "--engine-args.",
        )
        require(not target_gguf or target_gguf.is_file(), f"{target_gguf} is not a file. Check the path.")
    concurrencies = options.parse_sizes(concurrency, "--concurrency") if concurrency else None
    logging = WandbSettings(wandb)
    logging.check()
    process.start(sys.stdout, shares_work=is_local)
    from drafthead.eval.endpoint.installation import find_installation

    installation = None if engine is None else find_installation(engine, vllm, llama_cpp, engine_args)
    require(
        not (installation and target_gguf) or installation.format.reads_gguf,
        "--target-gguf goes with --engine llamacpp.",
    )
    from drafthead.eval import evaluation, report
    from drafthead.eval.endpoint.engine_evaluation import EngineEvaluation
    from drafthead.eval.endpoint.evaluation import EndpointEvaluation, connect
    from drafthead.eval.output.render import prepare_result_folder, print_location
    from drafthead.eval.settings import EvalSettings, check_thresholds, parse_thresholds
    from drafthead.eval.verdict import advice_on_command
    from drafthead.eval.workloads import PromptCheck, read_and_count_skipped
    from drafthead.formats.export import Export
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
        response_format=response_format,
        **asdict(tree_options),
        by=by,
        longest_chain=longest_chain,
        replay=replay,
        fail_under=tuple(fail_under or ()),
    )
    needs_rate = "acceptance_rate" in parse_thresholds(settings.fail_under)
    require(is_local or not needs_rate, "No engine gives an acceptance_rate to fail under.")
    arguments = options.parse_template_args(template_args)
    with ExitStack() as stack:
        if installation and drafters:
            export = Export.open(drafters[0], target, installation.format, tree_options.chain)
            in_engine = EngineEvaluation(
                installation, export, settings, concurrencies, seed or 0, arguments, target_gguf
            )
            prepare_result_folder(out / report.REPORT_FILE)
            log = stack.enter_context(tracking(logging, out, {}))
            result, command = in_engine.run(out)
        elif endpoint is not None:
            workloads, skipped = read_and_count_skipped(settings)
            servers = stack.enter_context(connect(endpoint, baseline_endpoint, target))
            prepare_result_folder(out / report.REPORT_FILE)
            log = stack.enter_context(tracking(logging, out, {}))
            endpoints = EndpointEvaluation(workloads, settings, concurrencies or [1], seed or 0, arguments or {})
            result = endpoints.run(servers, skipped, out)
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
            workloads, skipped = read_and_count_skipped(settings, PromptCheck(plan.chat, model_info.context))
            prepare_result_folder(out / report.REPORT_FILE)
            described = evaluation.report_settings(plan, workloads, settings, seed or 0)
            log = stack.enter_context(tracking(logging if ranks.is_main_process else WandbSettings(), out, described))
            # On a Mac, `auto` must come to the same device as in generate.
            loaded = load_target(
                model_info, dtype, device if ranks.device.type == "mps" else str(ranks.device), backend
            )
            with memory_advice("evaluating", "Lower --batch-size or --nodes."):
                evaluator = evaluation.Evaluator(plan, loaded, settings, seed or 0)
                result = evaluator.evaluate(workloads, skipped, out, ranks=ranks)
        log(report.wandb_metrics(result))
    report.show_report(result)
    if installation:
        say(f"\n{advice_on_command(result)}\n  {command}")
    print_location(out / report.REPORT_FILE)
    check_thresholds(result["workloads"], settings.fail_under)
