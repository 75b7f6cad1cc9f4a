"""Decide whether each conversation can be trained on, and sum up what was kept and why the rest was dropped."""

import unicodedata
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from drafthead.chat.chat import Chat
from drafthead.chat.template import Inexpressible
from drafthead.data.conversation import Conversation, Dialogue
from drafthead.data.exchanges import Exchange, kept_exchanges, prompt_within
from drafthead.data.reader import Drops
from drafthead.data.sources.records import MAX_LISTED_NAMES, BadRow, listed
from drafthead.runtime.errors import InputError

Replies = Literal["generate", "keep", "given"]  # `given`, for `inspect`, keeps a row's replies if it has any

# The causes for which a row is removed, and the words for them in the printed summary.
_REMOVAL_CAUSES = {
    "unusable": "unusable",
    "too_long": "too long",
    "duplicates": "repeated",
    "overlap": "in the evaluation sets",
}


class TooLong(BadRow):
    """The row is valid, but is dropped by the policy for over-long samples."""


class FilterResult(NamedTuple):
    exchanges: list[Exchange]  # if the target is to write the replies, only the first prompt
    notes: list[str]  # what the row loses, as phrases that complete "12 of the rows ..."
    image_tokens: int = 0  # in the first prompt


@dataclass(frozen=True)
class SampleFilter:
    chat: Chat
    max_length: int
    replies: Replies
    overlong: str = "cut"

    def __call__(self, conversation: Conversation) -> FilterResult:
        """Tokenise the conversation as a run would. Raises BadRow if it cannot be used."""
        try:
            dialogue = Dialogue(conversation, self.chat)
            dialogue.chat.check_images(conversation.images)  # a later turn is not tokenised until its reply is due
            result = (
                self._with_dataset_replies(dialogue)
                if self._keeps_replies(conversation)
                else self._first_prompt(dialogue)
            )
            if conversation.tools and not dialogue.chat.shows_tools:
                result.notes.append("have tools that the chat template does not show")
            if any(
                _has_nbsp_or_non_nfc(message["content"]) for turn in conversation.turns for message in turn.messages
            ):
                result.notes.append("have no-break spaces or decomposed accents, which are kept as typed")
            placed = dialogue.images_in(result.exchanges[0].prompt)
            return result._replace(image_tokens=sum(each.end - each.start for each in placed))
        except Inexpressible as error:
            raise BadRow(error.reason) from None
        except InputError as error:
            raise BadRow(str(error).rstrip(".")) from None

    def _keeps_replies(self, conversation: Conversation) -> bool:
        if self.replies != "given":
            return self.replies == "keep"
        return not self.chat.has_template if conversation.kind == "text" else bool(conversation.turns[0].reply)

    def _first_prompt(self, dialogue: Dialogue) -> FilterResult:
        if not (prompt := prompt_within(dialogue, self.max_length)):
            raise self._too_long("its prompt leaves no room for a reply in")
        dialogue.grammar_after(prompt)
        return FilterResult([Exchange(prompt, [])], [])

    def _with_dataset_replies(self, dialogue: Dialogue) -> FilterResult:
        conversation = dialogue.conversation
        turns = conversation.turns
        exchanges = list(kept_exchanges(conversation, self.chat, self.max_length))
        if not exchanges:
            if turns[0].reply:
                self._first_prompt(dialogue)  # raises TooLong if the prompt is the cause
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
        return FilterResult(exchanges, notes)

    def _too_long(self, problem: str) -> TooLong:
        return TooLong(f"{problem} {self.max_length:,} tokens (data.max_length, or the target's context)")


def _has_nbsp_or_non_nfc(text: str) -> bool:
    """Whether the text looks ordinary, but gets other tokens than the same words typed by hand."""
    return "\xa0" in text or not unicodedata.is_normalized("NFC", text)


class RowStatistics(NamedTuple):
    """What the summary counts of a row that is kept."""

    shape: str
    unused_columns: tuple[str, ...]
    notes: list[str]
    lengths: list[tuple[int, int]]  # the tokens in each exchange's prompt and reply
    images: tuple[int, int] = (0, 0)  # their number, and their tokens in the first prompt

    @classmethod
    def of(cls, conversation: Conversation, result: FilterResult) -> "RowStatistics":
        lengths = [(exchange.prompt_length, len(exchange.reply)) for exchange in result.exchanges]
        images = len(conversation.images), result.image_tokens
        return cls(conversation.shape, conversation.unused_columns, result.notes, lengths, images)


@dataclass
class Summary:
    """Counts over all rows. Its size depends on the length limit and the number of files, never on the row count."""

    kept: Counter[str] = field(default_factory=Counter)  # by source
    removed: Counter[str] = field(default_factory=Counter)
    shapes: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    unused_columns: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    prompt_lengths: Counter[int] = field(default_factory=Counter)
    reply_lengths: Counter[int] = field(default_factory=Counter)
    images: Counter[str] = field(default_factory=Counter)
    drops: Drops = field(default_factory=Drops)

    def keep(self, source: str, row: RowStatistics) -> None:
        self.kept[source] += 1
        self.shapes[row.shape] += 1
        self.notes.update(row.notes)
        if row.images[0]:
            self.images.update(rows=1, images=row.images[0], tokens=row.images[1])
        for name in row.unused_columns:
            if name in self.unused_columns or len(self.unused_columns) < MAX_LISTED_NAMES:
                self.unused_columns[name] += 1
        for prompt_length, reply_length in row.lengths:
            self.prompt_lengths[prompt_length] += 1
            if reply_length:
                self.reply_lengths[reply_length] += 1

    def as_json(self) -> dict[str, Any]:
        return {
            "read": self.kept.total() + self.removed.total(),
            "kept": self.kept.total(),
            "removed": {cause: self.removed[cause] for cause in _REMOVAL_CAUSES},
            "sources": dict(self.kept),
            "shapes": dict(self.shapes),
            "notes": dict(self.notes),
            "unused_columns": dict(self.unused_columns),
            "warnings": self.warnings,
            **({"images": dict(self.images)} if self.images else {}),
            "lengths": {
                "prompt": _length_statistics(self.prompt_lengths),
                "reply": _length_statistics(self.reply_lengths),
            },
        }


def summary_lines(summary: dict[str, Any]) -> list[str]:
    """The lines that `inspect` and a run both print for `Summary.as_json()`."""
    removed = [f"{count:,} {_REMOVAL_CAUSES[cause]}" for cause, count in summary["removed"].items() if count]
    lines = [f"Read {summary['read']:,} rows: " + ", ".join([f"{summary['kept']:,} kept", *removed]) + "."]
    if len(summary["sources"]) > 1:
        lines.append(f"  Sources: {_format_counts(summary['sources'])}")
    if summary["shapes"]:
        lines.append(f"  Read as: {_format_counts(summary['shapes'])}")
    if images := summary.get("images"):
        lines.append(f"  Images: {images['images']:,} in {images['rows']:,} rows")
    if summary["unused_columns"]:
        lines.append(
            f"  Unused columns: {listed(list(summary['unused_columns']))}. To join one to the prompt: ::input=NAME"
        )
    for part, lengths in summary["lengths"].items():
        if lengths:
            lines.append(
                f"  {part.capitalize()} tokens: median {lengths['median']:,}, 95% up to {lengths['p95']:,}, "
                f"longest {lengths['max']:,}, {lengths['total']:,} in all"
            )
    lines += [f"  {count:,} of the rows {note}." for note, count in summary["notes"].items()]
    return lines + [f"  {warning}" for warning in summary["warnings"]]


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items())


def _length_statistics(lengths: Counter[int]) -> dict[str, int] | None:
    """The statistics of a histogram of lengths."""
    if not lengths:
        return None
    ordered = sorted(lengths)
    cumulative = list(accumulate(lengths[length] for length in ordered))
    median, p95 = (ordered[bisect_left(cumulative, share * lengths.total())] for share in (0.5, 0.95))
    total = sum(length * count for length, count in lengths.items())
    return {"min": ordered[0], "median": median, "p95": p95, "max": ordered[-1], "total": total}
