"""Workloads are named lists of conversations to measure on. This reads them and turns them into requests."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from drafthead.chat.chat import Chat
from drafthead.chat.messages import field_name
from drafthead.chat.response_format import load_schema
from drafthead.chat.template import Inexpressible
from drafthead.data.columns import roots
from drafthead.data.conversation import Conversation, Dialogue, requests_by_turn
from drafthead.data.reader import Drops, read_conversations
from drafthead.data.sources.records import BadRow
from drafthead.data.sources.spec import Source, SourceSpec
from drafthead.eval.benchmarks import BENCHMARKS, DEFAULT_ROWS, fetch, find_benchmark
from drafthead.eval.records import ReplyRecord
from drafthead.eval.settings import EvalSettings
from drafthead.inference.grammar import Grammar, Grammars
from drafthead.inference.replay import Recording
from drafthead.inference.sequence import Request
from drafthead.runtime.errors import InputError, nearest, require
from drafthead.runtime.files import user_path
from drafthead.runtime.hashing import derive_seed, digest
from drafthead.runtime.progress import warn

Workloads = dict[str, list[Conversation]]
T = TypeVar("T")
Reply = TypeVar("Reply", ReplyRecord, Recording)

_DEFAULT_COLUMN, _NO_VALUE, _MAX_GROUPS = "category", "(none)", 100
# Timing is slow, and a run should end soon after its training. Yet it needs enough prompts for a verdict.
_HELD_OUT_PER_WORKLOAD, _HELD_OUT_IN_ALL = 4, 8


@dataclass(frozen=True)
class PromptCheck:
    """Raises BadRow unless the target can reply to a row's first turn."""

    chat: Chat
    context: int

    def __call__(self, conversation: Conversation) -> None:
        dialogue = Dialogue(conversation, self.chat)
        _grammar(dialogue, _prompt(dialogue, self.context))


def read_workloads(settings: EvalSettings, check: PromptCheck | None = None) -> Workloads:
    return read_and_count_skipped(settings, check)[0]


def read_and_count_skipped(
    settings: EvalSettings, check: PromptCheck | None = None
) -> tuple[Workloads, dict[str, int]]:
    """Read each data source as one workload under the source's name, fetching the benchmarks among them.

    Rows that cannot be read, or that fail the `check`, are skipped. The second result is their number by workload.
    """
    workloads: Workloads = {}
    skipped, schema = {}, load_schema(settings.response_format)
    if check and schema is not None:
        Grammars(check.chat).json_schema(schema)  # a fault in it is no reason to skip rows

    def as_asked(row: Conversation) -> Conversation:
        return row if settings.response_format is None else replace(row, schema=schema)

    check_row = check and (lambda row: check(as_asked(row)))
    for spec in settings.data:
        source, limit = _source(spec, settings.limit)
        require(
            source.name not in workloads,
            f"Two data sources are named {source.name}, and a workload takes its source's name. "
            "Rename one, or add ::name=OTHER to it.",
        )
        used_columns, drops = roots(settings.by) if settings.by else set(), Drops()
        read = source.for_target(check.chat.takes_images) if check else source
        rows = read_conversations(read, limit, check_row, used_columns=used_columns, drops=drops)
        workloads[source.name] = [_first_turns(as_asked(row), settings) for row in rows]
        skipped[source.name] = drops.total
    if settings.by and workloads:
        _check_group_column(workloads, settings.by)
    return workloads, skipped


def _prompt(dialogue: Dialogue, context: int) -> list[int]:
    """The current turn's prompt. Raises BadRow if the chat template or the context has no place for it."""
    try:
        prompt = dialogue.prompt(context)
    except InputError as error:
        raise BadRow(error.reason if isinstance(error, Inexpressible) else str(error).rstrip(".")) from None
    if not prompt:
        raise BadRow("its prompt is empty")
    if len(prompt) >= context:
        raise BadRow(f"its prompt leaves no room for a reply in the target's context of {context:,} tokens")
    return prompt


def _grammar(dialogue: Dialogue, prompt: Sequence[int]) -> Grammar | None:
    try:
        return dialogue.grammar_after(prompt)
    except InputError as error:
        raise BadRow(str(error).rstrip(".")) from None


def _source(spec: SourceSpec, limit: int | None) -> tuple[Source, int | None]:
    """The source to read and its row limit. A local path takes precedence over a benchmark of the same name."""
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
    """The indices of the rows with each value of the column `by`. The default is `category`, if its values vary."""
    column, indices = field_name(by or _DEFAULT_COLUMN), defaultdict(list)
    for index, row in enumerate(rows):
        indices[row.columns.get(column, "").strip() or _NO_VALUE].append(index)
    useful = indices.keys() != {_NO_VALUE} if by else 1 < len(indices) <= _MAX_GROUPS
    return dict(indices) if useful else {}


def _check_group_column(workloads: Workloads, by: str) -> None:
    found = {name: groups(rows, by) for name, rows in workloads.items()}
    columns = sorted({column for rows in workloads.values() for row in rows for column in row.columns})
    require(any(found.values()), f"No row has a value in the column {by}. Theirs are: {', '.join(columns) or 'none'}.")
    for name, values in found.items():
        require(
            len(values) <= _MAX_GROUPS,
            f"The column {by} of {name} has {len(values):,} values, and a breakdown shows at most {_MAX_GROUPS}. "
            "Name another.",
        )


def fingerprints(workloads: Workloads, by: str | None) -> dict[str, str]:
    """A hash of each workload's prompts, and of their grouping and their schemas if they have any."""

    def fingerprint(rows: Sequence[Conversation]) -> str:
        # A schema is hashed as text, because the order of its properties is that of the reply.
        schemas = {index: json.dumps(row.schema) for index, row in enumerate(rows) if row.schema is not None}
        return digest([row.id for row in rows], *filter(None, [groups(rows, by), schemas]))

    return {name: fingerprint(rows) for name, rows in workloads.items()}


def reply_settings(workloads: Workloads, settings: EvalSettings) -> dict[str, Any]:
    """A report's `temperature` and `max_new_tokens`: the value that all rows have, or else that of rows with none.

    If the rows differ, `logged` has the range of each, and a hash of every row's values.
    """
    rows = [row for each in workloads.values() for row in each]
    values: dict[str, list[float]] = {
        "temperature": [settings.sampling_params(0, row.temperature).temperature for row in rows],
        "max_new_tokens": [settings.reply_limit(row.max_new_tokens) for row in rows],
    }
    described = {"temperature": settings.sampling_params(0).temperature, "max_new_tokens": settings.reply_limit()}
    described |= {key: each[0] for key, each in values.items() if len(set(each)) == 1}
    ranges = {key: [min(each), max(each)] for key, each in values.items() if len(set(each)) > 1}
    return described | ({"logged": {**ranges, "hash": digest(values)}} if ranges else {})


def evenly_spaced(rows: Sequence[T], count: int) -> list[T]:
    """At most `count` rows from all over the list, since files tend to be sorted by category."""
    count = min(count, len(rows))
    return [rows[index * len(rows) // count] for index in range(count)]


def held_out_workloads(conversations: Iterable[Conversation], settings: EvalSettings) -> Workloads:
    """Group a training run's held-out conversations by workload, and keep the first few of each."""
    workloads: Workloads = {}
    for conversation in conversations:
        workloads.setdefault(conversation.workload, []).append(_first_turns(conversation, settings))
    limit = settings.limit or max(_HELD_OUT_PER_WORKLOAD, _HELD_OUT_IN_ALL // max(len(workloads), 1))
    return {name: rows[:limit] for name, rows in workloads.items()}


def _first_turns(conversation: Conversation, settings: EvalSettings) -> Conversation:
    return replace(conversation, turns=conversation.turns[: settings.turns])


def turn_seed(seed: int, conversation: Conversation, turn: int) -> int:
    """It depends only on the conversation's first turn, so that the `turns` setting does not change a reply."""
    return derive_seed(seed, "eval", conversation.turns[0].messages, turn)


@dataclass(frozen=True)
class RequestBuilder:
    """Turns conversations into the engine's requests, turn by turn."""

    chat: Chat
    context: int
    settings: EvalSettings
    seed: int

    def first_request(self, conversation: Conversation) -> Request:
        return self._request(Dialogue(conversation, self.chat))

    def converse(
        self, conversations: Sequence[Conversation], answer: Callable[[list[Request]], Sequence[Reply]]
    ) -> list[list[Reply]]:
        """Return each conversation's replies. `answer` gets a batch: the next turn of each unfinished conversation."""
        replies: dict[Dialogue, list[Reply]] = {Dialogue(each, self.chat): [] for each in conversations}
        for requests in requests_by_turn(list(replies), self._request_if_usable):
            for dialogue, reply in zip(requests, answer(list(requests.values())), strict=True):
                replies[dialogue].append(reply)
                dialogue.add_reply_tokens(reply.tokens)
        return list(replies.values())

    def _request_if_usable(self, dialogue: Dialogue) -> Request | None:
        try:
            return self._request(dialogue)
        except BadRow as reason:
            warn(f"{dialogue.conversation.origin} ends before turn {dialogue.turn + 1}: {reason}.")
            return None

    def _request(self, dialogue: Dialogue) -> Request:
        settings, row = self.settings, dialogue.conversation
        sampling_params = settings.sampling_params(turn_seed(self.seed, row, dialogue.turn), row.temperature)
        limit = settings.reply_limit(row.max_new_tokens)
        prompt = _prompt(dialogue, self.context)
        images, grammar = dialogue.images_in(prompt), _grammar(dialogue, prompt)
        return Request(prompt, limit, sampling_params, stop=settings.stop, images=images, grammar=grammar)
