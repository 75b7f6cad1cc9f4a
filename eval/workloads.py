"""Named sets of conversations to measure on."""

from collections.abc import Iterable
from dataclasses import replace

from drafthead.data.conversation import Conversation, Dialogue
from drafthead.data.reader import read_conversations
from drafthead.eval.settings import EvalSettings
from drafthead.inference.request import Request
from drafthead.model.chat import Chat
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import user_path

Workloads = dict[str, list[Conversation]]

_HELD_OUT_PER_WORKLOAD = 8  # timing is slow, and a run should end soon after its training


def read_workloads(settings: EvalSettings) -> Workloads:
    """One workload per file, named by the file's stem."""
    workloads: Workloads = {}
    for name in settings.data:
        path = user_path(name)
        require(
            path.stem not in workloads,
            f"Two data files are named {path.stem}, and a workload takes its file's name. Rename one.",
        )
        workloads[path.stem] = [_first_turns(row, settings) for row in read_conversations(path, settings.limit)]
    return workloads


def held_out_workloads(conversations: Iterable[Conversation], settings: EvalSettings) -> Workloads:
    workloads: Workloads = {}
    for conversation in conversations:
        workloads.setdefault(conversation.workload, []).append(_first_turns(conversation, settings))
    return {name: rows[: settings.limit or _HELD_OUT_PER_WORKLOAD] for name, rows in workloads.items()}


def _first_turns(conversation: Conversation, settings: EvalSettings) -> Conversation:
    return replace(conversation, turns=conversation.turns[: settings.turns])


def check_prompts(workloads: Workloads, chat: Chat, context: int) -> None:
    """Leaving a long prompt out would change what is measured, so it is refused instead."""
    for conversations in workloads.values():
        for conversation in conversations:
            try:
                dialogue = Dialogue(conversation, chat)
                while not dialogue.finished:
                    Request(dialogue.prompt(), 1).check(context)
                    dialogue.answer([])  # the shortest that its history can be
            except InputError as error:
                raise InputError(f"{conversation.origin}: {error}") from error
