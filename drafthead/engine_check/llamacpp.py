"""Serve a head with llama.cpp in float32, and compare its drafts with ours round by round."""

import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from drafthead.data.conversation import Dialogue
from drafthead.data.reader import read_conversations
from drafthead.engine_check.agreement import Agreement, Transcript, compare_drafts
from drafthead.engine_check.llama_server import llama_server
from drafthead.formats.export import Export
from drafthead.formats.gguf_file import why_not_convertible, write_model
from drafthead.model.loading import load_target
from drafthead.runtime.errors import RunError, require
from drafthead.runtime.progress import Progress, say

PROMPTS = (
    *("Why is the sky blue?", "Explain photosynthesis to a child.", "Write a short poem about rain."),
    *("Give me three tips for sleeping better.", "What causes the seasons?", "Describe how to make pancakes."),
    *("Write an email that asks for a day off.", "Compare trains and planes for a long trip."),
    *("Tell a story about a lost key.", "What is the difference between a virus and a bacterium?"),
    *("Write a Python function that reverses a string.", "Write a SQL query that counts orders per customer."),
    *("What does a hash table do?", "Write a shell command that finds large files.", "Implement binary search in C."),
    *("A shirt costs $20 and is 15% off. What does it cost now?", "Solve 3x + 7 = 22 step by step."),
    *("A car goes 180 km in 2.5 hours. How fast is it?", "Translate into French: the meeting starts at noon."),
    "List the planets in order, as JSON.",
)
# These keep everything in float32 on the CPU, never cut a chain short for being unlikely, and log every draft.
_FLAGS = (
    "-ctk f32 -ctv f32 -ctkd f32 -ctvd f32 -fa off -ngl 0 -ngld 0 --spec-draft-n-min 0 --spec-draft-p-min 0 -np 1 -v"
)
_LOG_LINE = re.compile(r"(?P<request>launch_slot_.*processing task)|draft candidate +0, pos +(?P<at>\d+): +(?P<id>\d+)")


def read_prompts(export: Export, files: Sequence[str], limit: int, max_new_tokens: int) -> list[list[int]]:
    """The token ids of the first `limit` prompts of each file, or of the built-in prompts."""
    model_info = export.origin.model_info
    chat = model_info.chat(export.stored.template_args)
    rows = [row for name in files for row in read_conversations(name, limit)]
    require(not any(row.images for row in rows), "The check sends token ids, which hold no images. Use text prompts.")
    prompts = [Dialogue(row, chat).prompt() for row in rows]
    prompts = prompts or [chat.encode_prompt([{"role": "user", "content": text}]) for text in PROMPTS[:limit]]
    longest = max(map(len, prompts))
    require(
        longest + max_new_tokens < model_info.context,
        f"A prompt of {longest:,} tokens and its reply do not fit the target's context of {model_info.context:,}. "
        "Lower --max-new-tokens, or use shorter prompts.",
    )
    return prompts


def check_llama_cpp(
    export: Export,
    program: str,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    target_gguf: Path | None = None,
    head_gguf: Path | None = None,
) -> Agreement:
    """Run the llama-server `program` on the prompts. A GGUF file that is not given is written temporarily."""
    model_info, engine, head = export.origin.model_info, export.engine, export.head
    assert engine and head
    require(
        target_gguf or not why_not_convertible(model_info),
        f"Give {model_info.name} as --target-gguf, from llama.cpp's convert_hf_to_gguf.py with --outtype f32: "
        f"{why_not_convertible(model_info)}.",
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not target_gguf:
            say("Writing the target as GGUF in float32.")
            write_model(model_info, target_gguf := folder / "target.gguf", torch.float32)
        serving = export.serving(name, str(target_gguf))
        command = [program, *engine.arguments(serving)[1:], *shlex.split(_FLAGS)]
        if head_gguf:
            command[command.index("-md") + 1] = str(head_gguf)
        else:
            replace(export, dtype=torch.float32).write(folder, serving)
        context = max(map(len, prompts)) + max_new_tokens + serving.chain + 8
        command += ["-c", str(context), "-t", str(torch.get_num_threads())]
        replies = []
        with (
            llama_server(command, folder / "log") as server,
            Progress("llama.cpp", len(prompts), "prompts") as progress,
        ):
            for prompt in prompts:
                replies.append(server.complete(prompt, max_new_tokens)["tokens"])
                progress.advance()
        drafts = read_drafts((folder / "log").read_text(errors="replace"))
    if len(drafts) != len(prompts) or not any(drafts):
        raise RunError(
            "llama.cpp drafted nothing, or logs its drafts in another form than release 0.7.0 does. "
            "Use that release, and a --max-new-tokens of 3 or more."
        )
    transcripts = [Transcript(*parts) for parts in zip(prompts, replies, drafts, strict=True)]
    return compare_drafts(head, load_target(model_info, "float32", "cpu"), serving.chain, transcripts)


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
