"""`drafthead check`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from drafthead.cli.engine_options import EngineArgs, LlamaCppPlace, VllmPlace
from drafthead.cli.export import Head, Target
from drafthead.runtime import process
from drafthead.runtime.errors import RunError, require
from drafthead.runtime.progress import say

if TYPE_CHECKING:
    from drafthead.engine_check.agreement import Agreement

_SHOWN = 5  # how many differing replies, and how many differing drafts, are printed
# vLLM shows only its accepted drafts. A head that is never right would agree there with any other such head.
_FEWEST_ACCEPTED = 30
_LLAMA_CPP_PANEL, _VLLM_PANEL = "For llama.cpp", "For vLLM"


def check(
    head: Head,
    engine: Annotated[str, Option(help="llamacpp or vllm.")] = "llamacpp",
    llama_cpp: LlamaCppPlace = None,
    vllm: VllmPlace = None,
    engine_args: EngineArgs = None,
    target: Target = None,
    chain: Annotated[int | None, Option(help="Drafts per round; by default 3, or a block head's whole block.")] = None,
    data: Annotated[list[str] | None, Option(metavar="FILE...", help="Prompts; by default 20 built-in ones.")] = None,
    limit: Annotated[int, Option(help="Take the first N prompts of each file.")] = 20,
    max_new_tokens: Annotated[int, Option(help="The longest reply.")] = 64,
    target_gguf: Annotated[
        Path | None,
        Option(metavar="FILE", help="The target in float32; by default converted.", rich_help_panel=_LLAMA_CPP_PANEL),
    ] = None,
    head_gguf: Annotated[
        Path | None,
        Option(metavar="FILE", help="Serve this in place of a fresh export.", rich_help_panel=_LLAMA_CPP_PANEL),
    ] = None,
    exported: Annotated[
        Path | None, Option(metavar="DIR", help="Serve this in place of a fresh export.", rich_help_panel=_VLLM_PANEL)
    ] = None,
    dtype: Annotated[
        str, Option(help="Of both sides. auto is float32 on a CPU, and else the target's.", rich_help_panel=_VLLM_PANEL)
    ] = "auto",
    device: Annotated[
        str, Option(help="Where drafthead runs the target once vLLM has ended.", rich_help_panel=_VLLM_PANEL)
    ] = "auto",
) -> None:
    """Serve a head with llama.cpp or vLLM, and compare its drafts with ours round by round."""
    process.start(sys.stdout)
    from drafthead.eval.endpoint.installation import Vllm, find_installation

    require(limit >= 1 and max_new_tokens >= 3, "--limit must be 1 or more, and --max-new-tokens 3 or more.")
    for file in filter(None, (target_gguf, head_gguf)):
        require(file.is_file(), f"{file} is not a file. Check the path.")
    require(not exported or exported.is_dir(), f"{exported} is not a folder. Name the --out of `drafthead export`.")
    installation = find_installation(engine, vllm, llama_cpp, engine_args)
    title, is_vllm = installation.title, isinstance(installation, Vllm)
    if is_vllm:
        require(target_gguf is head_gguf is None, "--target-gguf and --head-gguf go with --engine llamacpp.")
    else:
        require(not exported and dtype == device == "auto", "--exported, --dtype and --device go with --engine vllm.")

    from drafthead.engine_check.llamacpp import check_llama_cpp
    from drafthead.engine_check.prompts import read_prompts
    from drafthead.engine_check.vllm import check_vllm
    from drafthead.formats.export import Export

    export = Export.open(head, target, installation.format, chain)
    require(export.head, f"{head} is a draft model, which has no layout to get wrong. check compares heads.")
    installation.check_serves(export.origin.name, export.origin.is_gguf)
    prompts = read_prompts(export, data or (), limit, max_new_tokens)
    if is_vllm:
        agreement = check_vllm(export, installation, prompts, max_new_tokens, dtype, device, exported)
    else:
        agreement = check_llama_cpp(export, installation, prompts, max_new_tokens, target_gguf, head_gguf)
    _show(agreement, title, export.origin.model_info.tokenizer, export.serving("").chain)
    if not agreement.replies_agree:
        advice = "Leave out any --engine-args that change it." if is_vllm else "Give the same model, in float32."
        raise RunError(f"{title}'s target writes other tokens than ours. {advice}")
    if agreement.incomplete:
        raise RunError(f"In {agreement.incomplete:,} places, {title} drafted fewer tokens than the chain has.")
    if not agreement.holds:
        raise RunError(f"{title}'s drafts differ from ours by more than rounding: it does not compute this head.")
    if is_vllm and (accepted := agreement.tokens - agreement.rounds) < _FEWEST_ACCEPTED:
        raise RunError(
            f"vLLM shows only the drafts that it accepts, and {accepted} are too few to tell: {_FEWEST_ACCEPTED} are "
            "needed. Raise --limit or --max-new-tokens, or give prompts like those that the head was trained on."
        )
    say(f"Passed: {title} drafts what drafthead drafts.")


def _show(agreement: "Agreement", title: str, tokenizer: Any, chain: int) -> None:
    beyond, (near_tie, outliers) = len(agreement.beyond_rounding(agreement.drafts)), agreement.tolerance
    say(
        f"{agreement.prompts} prompts, a chain of {chain}: {agreement.rounds - len(agreement.drafts):,} of "
        f"{agreement.rounds:,} rounds agree, {len(agreement.drafts) - beyond:,} differ at a near-tie, and "
        f"{beyond:,} differ otherwise."
    )
    if outliers:
        say(f"In 16 bits, a near-tie is a logit gap up to {near_tie}, and {outliers:.1%} of rounds may exceed it.")
    say(f"Acceptance length in {title}: {agreement.tokens / max(agreement.rounds, 1):.2f}")
    for differences in (agreement.replies, agreement.drafts):
        for each in sorted(agreement.beyond_rounding(differences), key=lambda difference: -difference.gap)[:_SHOWN]:
            theirs = "another" if each.theirs is None else repr(tokenizer.decode([each.theirs]))
            say(
                f"  Prompt {each.prompt}, {each.where}: ours {tokenizer.decode([each.ours])!r}, theirs {theirs}, "
                f"logit gap {each.gap:.2g}"
            )
