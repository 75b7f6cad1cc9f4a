"""`drafthead serve`."""

import os
import sys
from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Option

from drafthead.cli import options
from drafthead.inference.options import TreeOptions
from drafthead.runtime import process
from drafthead.runtime.errors import require
from drafthead.runtime.files import user_path
from drafthead.runtime.memory import memory_advice

_KEY_VARIABLE = "DRAFTHEAD_API_KEY"
_EXTRA = ("fastapi", "uvicorn", "prometheus_client")


def _serving(*names: str, help: str, metavar: str | None = None) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel="Serving")


def _limit(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Limits")


def _drafting(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel=options.DRAFTING)


_CHAIN = _drafting("--chain", "--num-speculative-tokens", help="Draft a chain of this many tokens.")


# The second name of an option is vLLM's.
@options.expand_flags
def serve(
    *,
    target: Annotated[str, Option("--target", "--model", help="The model: a Hub id or a folder.", show_default=False)],
    host: Annotated[str, _serving(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, _serving(help="0 takes any free one.")] = 8000,
    api_key: Annotated[str | None, _serving(help=f"Clients must send it. Also read from {_KEY_VARIABLE}.")] = None,
    served_model_name: Annotated[str | None, _serving(help="What clients ask for; by default the target.")] = None,
    log_requests: Annotated[str | None, _serving(help="Append conversations, to train on.", metavar="FILE")] = None,
    share_suffix_index: Annotated[
        bool, _serving("--share-suffix-index", help="Let suffix draft from other requests' replies.")
    ] = False,
    drain_seconds: Annotated[float, _serving(help="How long open requests get after SIGTERM.")] = 30.0,
    max_batch: Annotated[int, _limit("--max-batch", "--max-num-seqs", help="Replies decoded at once.")] = 32,
    max_queue: Annotated[int, _limit(help="Replies that may wait; more get a 429.")] = 256,
    max_length: Annotated[
        int | None, _limit("--max-length", "--max-model-len", help="Tokens of prompt and reply; more get a 400.")
    ] = None,
    max_body_mb: Annotated[float, _limit(help="A larger request gets a 413.")] = 4.0,
    prefill_chunk: Annotated[int, _limit(help="Prompt tokens read between two rounds.")] = 256,
    cache_gb: Annotated[float | None, _limit(help="By default at most half of the free memory.")] = None,
    gpu_memory_utilization: Annotated[
        float | None, _limit(help="Instead: the share of the device's memory for weights and cache.")
    ] = None,
    drafters: Annotated[
        list[str] | None, _drafting("--drafter", "--speculative-model", help=options.DRAFTERS_HELP)
    ] = None,
    tree_options: Annotated[TreeOptions, options.Flags(options.DRAFTING, chain=_CHAIN)],
    tuned: options.Tuned = None,
    workload: options.Workload = None,
    draft_device: options.DraftDevice = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    template_args: options.TemplateArgs = None,
) -> None:
    """Serve OpenAI's chat and completion APIs, with speculation that adapts to the load."""
    missing = " ".join(name.replace("_", "-") for name in _EXTRA if not find_spec(name))
    require(not missing, f"The server needs the extra `serve`. Install what is missing with: pip install {missing}")
    process.start(sys.stderr)
    from drafthead.inference.decoder import DecoderPlan
    from drafthead.inference.scheduler import Limits
    from drafthead.inference.server.request_log import RequestLog
    from drafthead.inference.server.running import HttpServer, bind
    from drafthead.inference.server.settings import ServerSettings, keep_few_kernels
    from drafthead.model.info import ModelInfo
    from drafthead.model.loading import load_target

    keep_few_kernels()
    settings = ServerSettings(
        model_name=served_model_name or target,
        host=host,
        port=port,
        api_key=os.environ.get(_KEY_VARIABLE) if api_key is None else api_key,
        max_batch=max_batch,
        max_queue=max_queue,
        max_length=max_length,
        max_body_mb=max_body_mb,
        prefill_chunk=prefill_chunk,
        cache_gb=cache_gb,
        memory_utilization=gpu_memory_utilization,
        drain_seconds=drain_seconds,
    )
    names = ["ngram" if name == "[ngram]" else name for name in drafters or ()]  # as vLLM wrote it
    require("suffix" in names or not share_suffix_index, "--share-suffix-index needs --drafter suffix.")
    arguments = options.parse_template_args(template_args)
    model_info = ModelInfo(target)
    require(
        (max_length or 0) <= model_info.context,
        f"--max-length {max_length} is beyond the target's context of {model_info.context:,}. Lower it.",
    )
    plan = DecoderPlan(
        model_info,
        names,
        tree_options,
        template_args=arguments,
        draft_device=draft_device,
        adaptive=True,
        tuned=tuned,
        workload=workload,
    )
    with ExitStack() as stack, memory_advice("starting the server", "Lower --cache-gb or --max-batch."):
        listener = stack.enter_context(bind(settings))
        log = None if log_requests is None else stack.enter_context(closing(RequestLog(user_path(log_requests))))
        loaded = load_target(model_info, dtype, device, backend)
        plan.drafter.build(loaded)  # a draft model's weights come before the cache
        limits = Limits(settings.cache_bytes(loaded.device), prefill_chunk)
        engine = plan.engine(loaded, max_batch, limits=limits, share_replies=share_suffix_index)
        HttpServer(engine, plan.chat, settings, log).run(listener)
