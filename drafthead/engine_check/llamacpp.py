"""Serve a head with llama.cpp in float32, and compare its drafts with ours round by round."""

import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from drafthead.engine_check.agreement import Agreement, Transcript, compare_drafts
from drafthead.engine_check.client import post
from drafthead.engine_check.prompts import context_for
from drafthead.eval.endpoint.installation import Installation
from drafthead.formats.engines import GGUF_FILE
from drafthead.formats.export import Export
from drafthead.formats.gguf_file import why_not_convertible, write_model
from drafthead.model.loading import load_target
from drafthead.runtime.engine_process import EngineProcess
from drafthead.runtime.errors import RunError, require
from drafthead.runtime.progress import Progress, say

# These keep everything in float32 on the CPU, never cut a chain short for being unlikely, and log every draft.
_FLAGS = (
    "-ctk f32 -ctv f32 -ctkd f32 -ctvd f32 -fa off -ngl 0 -ngld 0 --spec-draft-n-min 0 --spec-draft-p-min 0 -np 1 -v"
)
_REQUEST, _COUNTS = r"launch_slot_.*processing task", r"accepted +(\d+)/ *(\d+) draft tokens, new"
_LOG_LINE = re.compile(rf"(?P<request>{_REQUEST})|draft candidate +0, pos +(?P<at>\d+): +(?P<id>\d+)")


def complete(process: EngineProcess, prompt: Sequence[int], max_new_tokens: int) -> dict[str, Any]:
    """Greedy. The answer has `tokens` and `timings`."""
    options = {"temperature": 0, "repeat_penalty": 1.0, "cache_prompt": False, "return_tokens": True}
    return post(process, "/completion", {"prompt": [*prompt], "n_predict": max_new_tokens, **options})


def check_llama_cpp(
    export: Export,
    llama_cpp: Installation,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    target_gguf: Path | None = None,
    head_gguf: Path | None = None,
) -> Agreement:
    """A GGUF file that is not given is written temporarily."""
    model_info, head = export.origin.model_info, export.head
    assert head
    maker = "llama-quantize --allow-requantize FILE OUT F32"
    maker = maker if model_info.gguf else "llama.cpp's convert_hf_to_gguf.py with --outtype f32"
    require(
        target_gguf or not why_not_convertible(model_info),
        f"Give {model_info.name} as --target-gguf, from {maker}: {why_not_convertible(model_info)}.",
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not target_gguf:
            say("Writing the target as GGUF in float32.")
            write_model(model_info, target_gguf := folder / "target.gguf", torch.float32)
        serving = export.serving(name, str(target_gguf))
        if head_gguf:
            (folder / GGUF_FILE).symlink_to(head_gguf.resolve())
        else:
            replace(export, dtype=torch.float32).write(folder, serving)
        sizes = ["-c", str(context_for(export, prompts, max_new_tokens)), "-t", str(torch.get_num_threads())]
        replies = []
        with llama_cpp.serve(serving, [*shlex.split(_FLAGS), *sizes]) as process:
            with Progress("llama.cpp", len(prompts), "prompts") as progress:
                for prompt in prompts:
                    replies.append(complete(process, prompt, max_new_tokens)["tokens"])
                    progress.advance()
            process.stop()  # only then is its log complete
            log = process.log.read_text(errors="replace")
    drafts = logged if any(logged := read_drafts(log)) else _drafts_from_counts(log, replies)
    if len(drafts) != len(prompts) or not any(drafts):
        raise RunError(
            "llama.cpp drafted nothing, or logs its drafts in another form than release 0.7.0 does. "
            "Use that release, and a --max-new-tokens of 3 or more."
        )
    transcripts = [Transcript(*parts) for parts in zip(prompts, replies, drafts, strict=True)]
    # Both sides widen a GGUF target's weights, since each rounds the activations of a block format in its own way.
    target = load_target(model_info, "float32", "cpu", "transformers" if model_info.gguf else "auto")
    return compare_drafts(head, target, serving.chain, transcripts)


def _drafts_from_counts(log: str, replies: Sequence[list[int]]) -> list[Sequence[Sequence[int | None]]]:
    """For a head with a candidate selector, the log tells only how many of each round's drafts were accepted."""
    requests = []
    for reply, part in zip(replies, re.split(_REQUEST, log)[1:], strict=False):
        counts = re.findall(_COUNTS, part)
        accepted, drafted = ([int(pair[side]) for pair in counts] for side in (0, 1))
        last_round = len(reply) - 1 - sum(accepted) - len(accepted)  # the round that ends a reply is not logged
        if drafted and 0 < last_round <= max(drafted) + 1:
            accepted, drafted = [*accepted, last_round - 1], [*drafted, max(drafted)]
        requests.append(Transcript.from_counts([], reply, drafted, accepted).drafts)
    return requests


def read_drafts(log: str) -> list[list[list[int]]]:
    """Parse the drafted tokens, by request and round. A round starts where the logged position stops rising."""
    requests: list[list[list[int]]] = []
    previous = 0
    for event in _LOG_LINE.finditer(log):
        if event["request"]:
            requests.append([])
        elif requests:
            if int(event["at"]) <= previous or not requests[-1]:
                requests[-1].append([])
            requests[-1][-1].append(int(event["id"]))
            previous = int(event["at"])
    return requests
