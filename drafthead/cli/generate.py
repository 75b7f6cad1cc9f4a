"""`drafthead generate`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from drafthead.cli import options
from drafthead.kernels.build import start_building
from drafthead.runtime import process
from drafthead.runtime.memory import memory_advice
from drafthead.runtime.progress import say


@options.expand_flags
def generate(
    *,
    target: options.OptionalTarget = None,
    prompt: Annotated[str, Option(help="The user's turn.", show_default=False)],
    images: Annotated[
        list[str] | None, Option("--image", metavar="FILE", help="Goes before the prompt's text. Repeatable.")
    ] = None,
    image_hosts: options.ImageHosts = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object instead of streaming.")] = False,
    drafters: options.Drafters = None,
    tree_options: options.Tree,
    tuned: options.Tuned = None,
    workload: options.Workload = None,
    draft_device: options.DraftDevice = None,
    max_new_tokens: options.MaxNewTokens = 256,
    sampling_options: options.Sampling,
    stop: options.Stop = None,
    response_format: options.ResponseFormat = None,
    seed: options.Seed = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    backend: options.Backend = "auto",
    template_args: options.TemplateArgs = None,
) -> None:
    """Stream one reply to one user turn."""
    process.start(sys.stderr)
    if device in ("auto", "cpu"):
        start_building()  # on first use, the CPU kernels compile while PyTorch is being imported
    with process.importing():  # opening the target imports its parts of transformers
        from drafthead.chat.images import ImageReader
        from drafthead.chat.response_format import load_schema
        from drafthead.data.row_images import URL_ADVICE, allowed_hosts
        from drafthead.inference.decoder import DecoderPlan, Stream
        from drafthead.model.loading import load_target

        options.allow_image_hosts(image_hosts)
        arguments, schema = options.parse_template_args(template_args), load_schema(response_format)
        plan = DecoderPlan(
            options.open_target(target, drafters),
            drafters or (),
            tree_options,
            template_args=arguments,
            draft_device=draft_device,
            backend=backend,
            adaptive=True,
            tuned=tuned,
            workload=workload,
        )
    reader = ImageReader(Path(), hosts=allowed_hosts(), url_advice=URL_ADVICE)
    sampling = asdict(sampling_options)
    request = plan.request(prompt, max_new_tokens, seed, stop or (), None, images, reader, schema, **sampling)
    loaded = load_target(plan.model_info, dtype, device, backend)
    with memory_advice("decoding", "Shorten the prompt, or lower --nodes or --max-new-tokens."):
        stream = Stream(plan.engine(loaded), plan.chat, request)
        for piece in stream:
            if not as_json:
                print(piece, end="", flush=True)
    reply = stream.reply
    assert reply
    print(json.dumps(asdict(reply)) if as_json else "", flush=True)
    if reply.rounds and not as_json:
        speed = (len(reply.token_ids) - 1) / reply.seconds
        ending = ", cut off by the length limit" if reply.finish_reason == "length" else ""
        sampled = f", seed {reply.seed}" if sampling_options.temperature else ""
        say(f"[{len(reply.token_ids)} tokens, {reply.acceptance_length:.2f} per pass, {speed:.1f}/s{sampled}{ending}]")
