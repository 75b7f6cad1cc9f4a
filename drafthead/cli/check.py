"""`drafthead check`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from drafthead.cli.export import Head, Target
from drafthead.formats.engines import find_engine
from drafthead.runtime import process
from drafthead.runtime.errors import RunError, require
from drafthead.runtime.progress import say

if TYPE_CHECKING:
    from drafthead.engine_check.agreement import Agreement

_SHOWN = 5  # how many differing replies, and how many differing drafts, are printed


def check(
    head: Head,
    engine: Annotated[str, Option(help="Only llamacpp can be run.")] = "llamacpp",
    llama_cpp: Annotated[str | None, Option(metavar="DIR", help="Where llama-server is, if not on PATH.")] = None,
    target: Target = None,
    chain: Annotated[int | None, Option(help="Drafts per round; by default 3, or a block head's whole block.")] = None,
    data: Annotated[list[str] | None, Option(metavar="FILE...", help="Prompts; by default 20 built-in ones.")] = None,
    limit: Annotated[int, Option(help="Take the first N prompts of each file.")] = 20,
    max_new_tokens: Annotated[int, Option(help="The longest reply.")] = 64,
    target_gguf: Annotated[
        Path | None, Option(metavar="FILE", help="The target in float32; by default it is converted.")
    ] = None,
    head_gguf: Annotated[Path | None, Option(metavar="FILE", help="Serve this in place of a fresh export.")] = None,
) -> None:
    """Serve a head with llama.cpp, and compare its drafts with ours round by round."""
    process.start(sys.stdout)
    from drafthead.engine_check.llama_server import find_server

    chosen = find_engine(engine)
    require(chosen.name == "llamacpp", f"check cannot run {chosen.title}. Use --engine llamacpp.")
    require(limit >= 1 and max_new_tokens >= 3, "--limit must be 1 or more, and --max-new-tokens 3 or more.")
    for file in filter(None, (target_gguf, head_gguf)):
        require(file.is_file(), f"{file} is not a file. Check the path.")
    program = find_server(llama_cpp)

    from drafthead.engine_check.llamacpp import check_llama_cpp, read_prompts
    from drafthead.formats.export import Export

    export = Export.open(head, target, chosen, chain)
    require(export.head, f"{head} is a draft model, which has no layout to get wrong. check compares heads.")
    prompts = read_prompts(export, data or (), limit, max_new_tokens)
    agreement = check_llama_cpp(export, program, prompts, max_new_tokens, target_gguf, head_gguf)
    _show(agreement, export.origin.model_info.tokenizer, export.serving("").chain)
    if not all(difference.is_near_tie for difference in agreement.replies):
        raise RunError("llama.cpp's target writes other tokens than ours. Give the same model, in float32.")
    if agreement.incomplete:
        raise RunError(f"In {agreement.incomplete:,} places, llama.cpp drafted fewer tokens than the chain has.")
    if not agreement.holds:
        raise RunError("llama.cpp's drafts differ from ours by more than rounding: it does not compute this head.")
    say("Passed: llama.cpp drafts what drafthead drafts.")


def _show(agreement: "Agreement", tokenizer: Any, chain: int) -> None:
    ties = sum(difference.is_near_tie for difference in agreement.drafts)
    say(
        f"{agreement.prompts} prompts, a chain of {chain}: {agreement.rounds - len(agreement.drafts):,} of "
        f"{agreement.rounds:,} rounds have identical drafts, {ties:,} differ at a near-tie, and "
        f"{len(agreement.drafts) - ties:,} differ otherwise."
    )
    say(f"Acceptance length in llama.cpp: {agreement.tokens / max(agreement.rounds, 1):.2f}")
    for differences in (agreement.replies, agreement.drafts):
        for each in sorted(differences, key=lambda difference: -difference.gap)[:_SHOWN]:
            ours, theirs = (tokenizer.decode([token]) for token in (each.ours, each.theirs))
            say(f"  Prompt {each.prompt}, {each.where}: ours {ours!r}, theirs {theirs!r}, logit gap {each.gap:.2g}")
