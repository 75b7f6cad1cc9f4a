"""`drafthead serve`: load the target and its drafters, and run the HTTP server."""

import os
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from drafthead.cli import options
from drafthead.inference.options import TreeOptions
from drafthead.inference.server.settings import KEY_VARIABLE, ServerSettings
from drafthead.runtime import process
from drafthead.runtime.errors import require
from drafthead.runtime.files import user_path
from drafthead.runtime.memory import memory_advice

_EXTRA = ("fastapi", "uvicorn")
_SERVING = "Serving"

# Where an option has two flags, the second is vLLM's name for it.
_TARGET = Option("--target", "--model", help=options.TARGET_HELP, show_default=False)
_DRAFTERS = Option("--drafter", "--speculative-model", help=options.DRAFTERS_HELP, rich_help_panel=options.DRAFTING)
_CHAIN = Option(
    "--chain", "--num-speculative-tokens", help="Draft a chain of this many tokens.", rich_help_panel=options.DRAFTING
)
_LOG_REQUESTS = Option(help="Append conversations, to train on.", metavar="FILE", rich_help_panel=_SERVING)
_RELOAD_FROM = Option(
    help="Let POST /v1/drafter/reload swap in this run's newest head.", metavar="RUN", rich_help_panel=_SERVING
)
_SHARE = Option("--share-suffix-index", help="Let suffix draft from other requests' replies.", rich_help_panel=_SERVING)


@options.expand_flags
def serve(
    *,
    target: Annotated[str | None, _TARGET] = None,
    settings: Annotated[ServerSettings, options.Flags(_SERVING)],
    log_requests: Annotated[str | None, _LOG_REQUESTS] = None,
    reload_from: Annotated[str | None, _RELOAD_FROM] = None,
    share_suffix_index: Annotated[bool, _SHARE] = False,
    drafters: Annotated[list[str] | None, _DRAFTERS] = None,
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
    missing = " ".join(name for name in _EXTRA if not find_spec(name))
    require(not missing, f"The server needs the extra `serve`. Install what is missing with: pip install {missing}")
    process.start(sys.stderr)
    with process.importing():  # a full collection of these objects would also stall every stream
        from drafthead.formats.origin import without_revisions
        from drafthead.inference.decoder import DecoderPlan
        from drafthead.inference.drafters import BUILT_IN_DRAFTERS
        from drafthead.inference.scheduler import Limits
        from drafthead.inference.server.http_server import HttpServer, bind, kv_cache_bytes, limit_onednn_cache
        from drafthead.inference.server.reload import HeadReloader, head_of
        from drafthead.inference.server.request_log import RequestLog
        from drafthead.model.loading import load_target

    limit_onednn_cache()
    api_key = os.environ.get(KEY_VARIABLE) if settings.api_key is None else settings.api_key
    settings = replace(settings, api_key=api_key)
    names = ["ngram" if name == "[ngram]" else name for name in drafters or ()]  # vLLM's old spelling
    require("suffix" in names or not share_suffix_index, "--share-suffix-index needs --drafter suffix.")
    run = None if reload_from is None else user_path(reload_from)
    if run:
        require(
            not (run / "config.json").exists() and not run.is_file(),
            f"--reload-from takes a run's folder, which holds head/, and {run} is not one.",
        )
        if all(name in BUILT_IN_DRAFTERS for name in names):
            require(head_of(run).is_dir(), f"{run} has no head yet. Give the one to start with as --drafter.")
            names.insert(0, str(head_of(run)))
    arguments = options.parse_template_args(template_args)
    model_info = options.open_target(target, names)
    served_name = settings.served_model_name or target or without_revisions(model_info.name)
    settings = replace(settings, served_model_name=served_name)
    require(
        (settings.max_length or 0) <= model_info.context,
        f"--max-length {settings.max_length} is beyond the target's context of {model_info.context:,}. Lower it.",
    )
    plan = DecoderPlan(
        model_info,
        names,
        tree_options,
        template_args=arguments,
        draft_device=draft_device,
        backend=backend,
        adaptive=True,
        tuned=tuned,
        workload=workload,
    )
    with ExitStack() as stack, memory_advice("starting the server", "Lower --cache-gb or --max-batch."):
        listener = stack.enter_context(bind(settings))
        log = None if log_requests is None else stack.enter_context(closing(RequestLog(user_path(log_requests))))
        loaded = load_target(model_info, dtype, device, backend)
        plan.drafter.build(loaded)  # a draft model's weights must be loaded before the cache is sized
        limits = Limits(kv_cache_bytes(settings, loaded.device), settings.prefill_chunk)
        engine = plan.engine(loaded, settings.max_batch, limits=limits, share_replies=share_suffix_index)
        reloader = HeadReloader(run, names, plan.drafter, share_suffix_index) if run else None
        HttpServer(engine, plan.chat, settings, log, reloader).run(listener)
