"""Serve a head with vLLM, and compare the drafts that it accepts with ours round by round.

vLLM keeps its drafts on the device, but tells for each round of a request how many it made and accepted.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from drafthead.engine_check.agreement import Agreement, Transcript, compare_drafts
from drafthead.engine_check.client import post
from drafthead.engine_check.prompts import context_for
from drafthead.eval.endpoint.installation import Installation
from drafthead.formats.export import Export
from drafthead.heads.own_mtp import OwnMtp
from drafthead.model.device import dtype_name, pick_device, pick_dtype
from drafthead.model.loading import load_target
from drafthead.runtime.engine_process import EngineProcess
from drafthead.runtime.errors import RunError, require
from drafthead.runtime.progress import Progress, say, warn

# The target's generation_config.json may name a penalty, which our side of the comparison does not apply.
_FLAGS = ("--per-request-spec-decode-metrics", "detailed", "--generation-config", "vllm")


def check_vllm(
    export: Export,
    vllm: Installation,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    dtype: str = "auto",
    device: str = "auto",
    exported: Path | None = None,
) -> Agreement:
    """vLLM serves the folder `exported`, or else a fresh export. It has ended before we load the target ourselves."""
    model_info = export.origin.model_info
    require(not export.origin.is_adapter, "vLLM cannot draft for an adapter. Merge it, and give that as --target.")
    require(
        not any(word.startswith("--dtype") for word in vllm.arguments),
        "Both sides must compute in one type, so give --dtype to drafthead, and not in --engine-args.",
    )
    pick_device(device, "--device")  # a bad one is refused before vLLM starts
    common_dtype = dtype_name(_common_dtype(dtype, vllm, model_info.stored_dtype))
    context = min(context_for(export, prompts, max_new_tokens), model_info.context)
    flags = [*_FLAGS, "--dtype", common_dtype, *vllm.measuring_flags(1, context)]
    flags += vllm.revision_flags(model_info.revision)
    for warning in export.warnings():
        warn(warning)
    with tempfile.TemporaryDirectory() as folder:
        serving = export.serving(str(exported.resolve()) if exported else folder)
        if not (exported and export.method.in_target):  # a whole model is not written only to be read back
            export.write(Path(folder), serving)
        # For some families vLLM scores the target's whole vocabulary. The export, read back, does the same.
        head = export.head if export.method.in_target else Export.open(folder, model_info.name).head
        assert head
        head = head.compute_as_vllm() if isinstance(head, OwnMtp) else head
        transcripts = []
        with vllm.serve(serving, flags) as process, Progress("vLLM", len(prompts), "prompts") as progress:
            for prompt in prompts:
                transcripts.append(_transcript(process, prompt, max_new_tokens))
                progress.advance()
    if not any(each.drafts for each in transcripts):
        raise RunError(
            f"vLLM {vllm.version} drafted nothing, or reports its rounds in another form than release 0.32 does. "
            "Use prompts that get longer replies, or that release."
        )
    say(f"vLLM {vllm.version} has ended. Drafting the same rounds here, in {common_dtype}.")
    return compare_drafts(head, load_target(model_info, common_dtype, device), serving.chain, transcripts)


def _common_dtype(name: str, vllm: Installation, stored: torch.dtype | None) -> torch.dtype:
    """A GPU's attention kernels take only 16 bits, and a large target fits in no more."""
    if name == "auto" and not vllm.on_cpu:
        return torch.float16 if stored == torch.float16 else torch.bfloat16
    return pick_dtype(name, torch.device("cpu"), stored)


def _transcript(process: EngineProcess, prompt: list[int], max_new_tokens: int) -> Transcript:
    body = {"prompt": prompt, "max_tokens": max_new_tokens, "temperature": 0, "return_token_ids": True}
    answer = post(process, "/v1/completions", body)
    rounds = (answer.get("metrics") or {}).get("speculative_decoding") or {}
    drafted, accepted = (rounds.get(f"per_step_{what}") or [] for what in ("drafted", "accepted"))
    return Transcript.from_counts(prompt, answer["choices"][0]["token_ids"], drafted, accepted)
