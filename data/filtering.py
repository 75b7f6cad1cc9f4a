"""Whether a conversation can be trained on with this target and these settings, and what of it will be."""

import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from drafthead.chat.chat import Chat
from drafthead.chat.template import Inexpressible
from drafthead.data.conversation import Conversation, Dialogue
from drafthead.data.exchanges import Exchange, kept_exchanges, prompt_within
from drafthead.data.reader import Drops
from drafthead.data.sources.records import MOST_LISTED, BadRow, listed
from drafthead.runtime.errors import InputError, require

Replies = Literal["generate", "keep", "given"]  # `given` keeps those that there are, and else shows the prompt


class TooLong(BadRow):
    """Dropped by the policy for over-long samples, and not because anything is wrong with it."""


class Screened(NamedTuple):
    exchanges: list[Exchange]  # one with no reply, if the target is to write them
    notes: list[str]


@dataclass(frozen=True)
class SampleFilter:
    chat: Chat
    max_length: int
    replies: Replies
    overlong: str = "cut"

    def __call__(self, conversation: Conversation) -> Screened:
        """Raises BadRow."""
        try:
            dialogue = Dialogue(conversation, self.chat)
            screened = self._kept(dialogue) if self._keeps(conversation) else self._asked(dialogue)
            if conversation.tools and not dialogue.chat.shows_tools:
                screened.notes.append("have tools that the chat template does not show")
            if any(_has_lookalikes(message["content"]) for turn in conversation.turns for message in turn.messages):
                screened.notes.append("have no-break spaces or decomposed accents, which are kept as typed")
            return screened
        except Inexpressible as error:
            raise BadRow(error.reason) from None
        except InputError as error:
            raise BadRow(str(error).rstrip(".")) from None

    def _keeps(self, conversation: Conversation) -> bool:
        if self.replies != "given":
            return self.replies == "keep"
        return not self.chat.has_template if conversation.kind == "text" else bool(conversation.turns[0].reply)

    def _asked(self, dialogue: Dialogue) -> Screened:
        if not (prompt := prompt_within(dialogue, self.max_length)):
            raise self._too_long("its prompt leaves no room for a reply in")
        return Screened([Exchange(prompt, [])], [])

    def _kept(self, dialogue: Dialogue) -> Screened:
        conversation = dialogue.conversation
        turns = conversation.turns
        exchanges = list(kept_exchanges(conversation, self.chat, self.max_length))
        if not exchanges:
            if turns[0].reply:
                self._asked(dialogue)
            raise BadRow("it has no reply to keep")
        notes = []
        if any(each.was_cut for each in exchanges) or (len(exchanges) < len(turns) and turns[len(exchanges)].reply):
            if self.overlong == "drop":
                raise self._too_long("it is longer than")
            notes.append(f"are cut at {self.max_length:,} tokens")
        elif any(turn.reply for turn in turns[len(exchanges) :]):
            notes.append("end early, at a turn with no reply")
        for turn, exchange in zip(turns, exchanges, strict=False):
            reasoning = (turn.reply or {}).get("reasoning_content", "").strip()
            if reasoning and reasoning[:20] not in self.chat.decode(exchange.reply):
                notes.append("have reasoning for which the chat template has no place, and keep only the answer")
                break
        return Screened(exchanges, notes)

    def _too_long(self, problem: str) -> TooLong:
        return TooLong(f"{problem} {self.max_length:,} tokens (data.max_length, or the target's context)")


def _has_lookalikes(text: str) -> bool:
    """Such text looks ordinary, but gets other tokens than the same words typed by hand."""
    return "\xa0" in text or not unicodedata.is_normalized("NFC", text)


_REMOVALS = {
    "unusable": "unusable",
    "too_long": "too long",
    "duplicates": "repeated",
    "overlap": "in the evaluation sets",
}


@dataclass
class Summary:
    """Its size is bounded by the length limit and the number of files, never by the number of rows."""

    kept: Counter[str] = field(default_factory=Counter)  # by source
    removed: Counter[str] = field(default_factory=Counter)
    shapes: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    unused_columns: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    prompt_lengths: Counter[int] = field(default_factory=Counter)
    reply_lengths: Counter[int] = field(default_factory=Counter)
    drops: Drops = field(default_factory=Drops)

    @property
    def read(self) -> int:
        return self.kept.total() + self.removed.total()

    def keep(self, source: str, conversation: Conversation, screened: Screened) -> None:
        self.kept[source] += 1
        self.shapes[conversation.shape] += 1
        for note in screened.notes:
            self.notes[note] += 1
        for name in conversation.unused_columns:
            if name in self.unused_columns or len(self.unused_columns) < MOST_LISTED:
                self.unused_columns[name] += 1
        for exchange in screened.exchanges:
            self.prompt_lengths[exchange.prompt_length] += 1
            if exchange.reply:
                self.reply_lengths[len(exchange.reply)] += 1

    def figures(self) -> dict[str, Any]:
        return {
            "read": self.read,
            "kept": self.kept.total(),
            "removed": {cause: self.removed[cause] for cause in _REMOVALS},
            "sources": dict(self.kept),
            "shapes": dict(self.shapes),
            "notes": dict(self.notes),
            "unused_columns": dict(self.unused_columns),
            "warnings": self.warnings,
            "lengths": {"prompt": _spread(self.prompt_lengths), "reply": _spread(self.reply_lengths)},
        }


def summary_lines(figures: dict[str, Any]) -> list[str]:
    removed = [f"{count:,} {_REMOVALS[cause]}" for cause, count in figures["removed"].items() if count]
    lines = [f"Read {figures['read']:,} rows: " + ", ".join([f"{figures['kept']:,} kept", *removed]) + "."]
    if len(figures["sources"]) > 1:
        lines.append(f"  Sources: {_counts(figures['sources'])}")
    if figures["shapes"]:
        lines.append(f"  Read as: {_counts(figures['shapes'])}")
    if figures["unused_columns"]:
        lines.append(
            f"  Unused columns: {listed(list(figures['unused_columns']))}. To join one to the prompt: ::input=NAME"
        )
    for part, spread in figures["lengths"].items():
        if spread:
            lines.append(
                f"  {part.capitalize()} tokens: median {spread['median']:,}, 95% up to {spread['p95']:,}, "
                f"longest {spread['max']:,}, {spread['total']:,} in all"
            )
    lines += [f"  {count:,} of the rows {note}." for note, count in figures["notes"].items()]
    return lines + [f"  {warning}" for warning in figures["warnings"]]


def check_usable(figures: dict[str, Any], max_unusable: float) -> None:
    unusable, read = figures["removed"]["unusable"], figures["read"]
    require(
        unusable <= max_unusable * read,
        f"{unusable:,} of {read:,} rows ({unusable / max(read, 1):.0%}) are unusable, more than the {max_unusable:.0%} "
        "that data.max_unusable allows. `drafthead inspect` lists them all: mend them, or raise data.max_unusable.",
    )


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items())


def _spread(lengths: Counter[int]) -> dict[str, int] | None:
    if not lengths:
        return None
    ordered = sorted(lengths)
    reached = list(zip(ordered, accumulate(lengths[length] for length in ordered), strict=True))

    def quantile(share: float) -> int:
        return next(length for length, count in reached if count >= share * lengths.total())

    total = sum(length * count for length, count in lengths.items())
    return {"min": ordered[0], "median": quantile(0.5), "p95": quantile(0.95), "max": ordered[-1], "total": total}
