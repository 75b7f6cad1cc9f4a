"""The README.md beside a head's weights."""

import shlex

import yaml

from drafthead.eval.report import escape_markdown
from drafthead.heads.base import Head
from drafthead.model.source import TargetIdentity
from drafthead.training.trainer import Trained


def model_card(head: Head, target: TargetIdentity, trained: Trained, kept_replies: bool) -> str:
    kind, name = head.settings.type, escape_markdown(target.name)
    metadata = {
        "library_name": "drafthead",
        "pipeline_tag": "text-generation",
        "tags": ["speculative-decoding", "draft-model", kind],
        **({"base_model": target.name, "base_model_relation": "adapter"} if target.revision else {}),
    }
    accuracy = ", ".join(f"{share:.1%}" for share in trained.held_out_accuracy or [])
    authors = "as given in the data" if kept_replies else "written by the target"
    facts = {
        "Target": name + (f" at {target.revision}" if target.revision else ""),
        "Draft vocabulary": f"{head.shape.draft_vocab_size:,} of {head.shape.vocab_size:,} tokens",
        "Training data": f"{trained.reply_tokens:,} reply tokens, {authors}",
        "Training steps": f"{trained.steps:,}",
        "Longest sample": f"{trained.longest_sample:,} tokens",
        "Held-out accuracy by draft step": accuracy or "not measured",
    }
    command = f"drafthead generate --target {shlex.quote(target.name if target.revision else 'TARGET')}"
    lines = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        "",
        f"# {kind} draft head for {name}",
        "",
        "It guesses the target's next tokens, and the target checks them in one pass.",
        "",
        f'    {command} --drafter THIS_HEAD --prompt "Why is the sky blue?"',
        "",
        "| | |",
        "|---|---|",
        *(f"| {fact} | {value} |" for fact, value in facts.items()),
    ]
    return "\n".join(lines) + "\n"
