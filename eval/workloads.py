"""Named sets of conversations to measure on."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from drafthead.chat.chat import Chat
from drafthead.chat.messages import field_name
from drafthead.data.columns import roots
from drafthead.data.conversation import Conversation, Dialogue
from drafthead.data.reader import read_conversations
from drafthead.data.sources.spec import Source, SourceSpec
from drafthead.eval.benchmarks import BENCHMARKS, DEFAULT_ROWS, fetch, find_benchmark
from drafthead.eval.settings import EvalSettings
from drafthead.inference.sequence import Request
from drafthead.runtime.errors import InputError, nearest, require
from drafthead.runtime.files import user_path
from drafthead.runtime.hashing import digest

Workloads = dict[str, list[Conversation]]
T = TypeVar("T")

_DEFAULT_COLUMN, _NO_VALUE, _MOST_GROUPS = "category", "(none)", 100
_HELD_OUT_PER_WORKLOAD = 4  # timing is slow, and a run should end soon after its training


def read_workloads(settings: EvalSettings) -> Workloads:
    """One workload per source, under the source's name. Benchmarks that are named are fetched."""
    workloads: Workloads = {}
    for spec in settings.data:
        source, limit = _source(spec, settings.limit)
        require(
            source.name not in workloads,
            f"Two data sources are named {source.name}, and a workload takes its source's name. "
            "Rename one, or add ::name=OTHER to it.",
        )
        rows = read_conversations(source, limit, used_columns=roots(settings.by) if settings.by else ())
        workloads[source.name] = [_first_turns(row, settings) for row in rows]
    if settings.by and workloads:
        _check_column(workloads, settings.by)
    return workloads


def _source(spec: SourceSpec, limit: int | None) -> tuple[Source, int | None]:
    """What is on disk under the same name wins over a benchmark."""
    source = Source.of(spec)
    if os.path.lexists(user_path(source.path)):
        return source, limit
    if benchmark := find_benchmark(source.path):
        require(
            not source.has_hub_options and not source.columns,
            f"The benchmark {benchmark.name} takes only limit and name. For others, name its data set, "
            f"{benchmark.dataset}.",
        )
        name = benchmark.name if source.name == Source.of(source.path).name else source.name
        limit = min(filter(None, (limit, source.limit)), default=DEFAULT_ROWS)
        return Source(str(fetch(benchmark, limit)), name), limit
    guess = nearest(source.path.lower(), [each.name for each in BENCHMARKS])
    require(
        not guess or not re.fullmatch(r"[\w -]+", source.path),
        f"{source.path} is neither a file nor a benchmark. Did you mean {guess}?",
    )
    return source, limit


def groups(rows: Sequence[Conversation], by: str | None) -> dict[str, list[int]]:
    """The places of the rows under each value of a column; by default of `category`, if that tells rows apart."""
    column, places = field_name(by or _DEFAULT_COLUMN), defaultdict(list)
    for place, row in enumerate(rows):
        places[row.columns.get(column, "").strip() or _NO_VALUE].append(place)
    useful = places.keys() != {_NO_VALUE} if by else 1 < len(places) <= _MOST_GROUPS
    return dict(places) if useful else {}


def _check_column(workloads: Workloads, by: str) -> None:
    found = {name: groups(rows, by) for name, rows in workloads.items()}
    columns = sorted({column for rows in workloads.values() for row in rows for column in row.columns})
    require(any(found.values()), f"No row has a value in the column {by}. Theirs are: {', '.join(columns) or 'none'}.")
    for name, values in found.items():
        require(
            len(values) <= _MOST_GROUPS,
            f"The column {by} of {name} has {len(values):,} values, and a breakdown shows at most {_MOST_GROUPS}. "
            "Name another.",
        )


def fingerprints(workloads: Workloads, by: str | None) -> dict[str, str]:
    return {
        name: digest([row.id for row in rows], *filter(None, [groups(rows, by)])) for name, rows in workloads.items()
    }


def spread(rows: Sequence[T], count: int) -> list[T]:
    """At most `count`, from all over, since files tend to be sorted by category."""
    count = min(count, len(rows))
    return [rows[index * len(rows) // count] for index in range(count)]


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
                    dialogue.add_reply_tokens([])  # the shortest that its history can be
            except InputError as error:
                raise InputError(f"{conversation.origin}: {error}") from error
