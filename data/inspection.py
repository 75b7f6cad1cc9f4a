"""The report of `drafthead inspect`. It makes the same reading pass as a run, into an index that is thrown away."""

import json
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from rich.text import Text

from drafthead.data.conversation import Dialogue
from drafthead.data.exchanges import join_exchanges, rendered_prompt
from drafthead.data.filtering import SampleFilter, summary_lines
from drafthead.data.index import connect, fill_index, limit_stream, select_conversations
from drafthead.data.sources.spec import Source
from drafthead.runtime.progress import say

_STREAMED_ROWS = 1000
_LONGEST_SPAN = 1200  # characters of a prompt or a reply that are shown on the terminal
_SUPERVISED_STYLE = "bold green"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _DecodedSample(NamedTuple):
    origin: str
    prompt: str  # the rendered text before the sample's last reply
    length: int
    spans: list[tuple[str, bool]]  # the sample's text in spans, and whether each carries loss


def inspect_sources(
    sources: Sequence[Source], sample_filter: SampleFilter, eval_keys: Set[int], rows: int, as_json: bool
) -> dict[str, Any]:
    """Print and return the summary. Also print the dropped rows, and the samples of the first `rows` kept rows."""
    sources = [limit_stream(source, _STREAMED_ROWS) for source in sources]
    with TemporaryDirectory() as folder, connect(Path(folder) / "index.sqlite", writing=True) as database:
        summary = fill_index(database, sources, sample_filter, 0, eval_keys, allow_all_dropped=True).as_json()
        (_print_json if as_json else _print_text)(database, summary, _samples(database, sample_filter, rows))
    return summary


def _samples(database: sqlite3.Connection, sample_filter: SampleFilter, rows: int) -> Iterator[_DecodedSample]:
    query = "SELECT number FROM rows WHERE NOT overlaps ORDER BY number LIMIT ?"
    for conversation in select_conversations(database, query, rows):
        dialogue, exchanges = Dialogue(conversation, sample_filter.chat), sample_filter(conversation).exchanges
        chat = dialogue.chat
        for tokens, supervised, last in join_exchanges(exchanges):
            exchange = exchanges[last]
            prompt = rendered_prompt(exchanges[: last + 1]) if exchange.reply else chat.render_prompt(dialogue.messages)
            if not (prompt and chat.has_template):
                prompt = chat.decode(tokens[: exchange.prompt_length])
            spans = [(chat.decode(span), carries_loss) for span, carries_loss in _spans(tokens, supervised)]
            yield _DecodedSample(conversation.origin, prompt, len(tokens), spans)


def _spans(tokens: list[int], supervised: list[bool]) -> Iterator[tuple[list[int], bool]]:
    """Split the tokens wherever the loss mask changes. Searching bytes is faster than `groupby` on long samples."""
    mask, start = bytes(supervised), 0
    while start < len(tokens):
        change = mask.find(not supervised[start], start)
        end = len(tokens) if change < 0 else change
        yield tokens[start:end], supervised[start]
        start = end


def _print_json(database: sqlite3.Connection, summary: dict[str, Any], samples: Iterable[_DecodedSample]) -> None:
    """The dropped rows are printed one at a time, since there may be millions."""
    shown = [
        {"origin": origin, "prompt": prompt, "supervised": [text for text, loss in spans if loss], "tokens": length}
        for origin, prompt, length, spans in samples
    ]
    print(json.dumps({**summary, "samples": shown}).removesuffix("}"), '"dropped": [', sep=", ", end="")
    for count, (file, line, reason) in enumerate(database.execute("SELECT * FROM drops ORDER BY rowid")):
        print(", " * bool(count), json.dumps({"file": file, "line": line, "reason": reason}), sep="", end="")
    print("]}")


def _print_text(database: sqlite3.Connection, summary: dict[str, Any], samples: Iterable[_DecodedSample]) -> None:
    for line in summary_lines(summary):
        say(_printable(line))
    all_drops = database.execute("SELECT file, reason, line FROM drops ORDER BY file, reason, rowid")
    for (file, reason), drops in groupby(all_drops, lambda drop: drop[:2]):
        lines = ", ".join(_ranges(line for _, _, line in drops))
        say(_printable(f"  Dropped {file}, line{'s' * (not lines.isdigit())} {lines}: {reason}"))
    for count, sample in enumerate(samples):
        if not count:
            say(Text.assemble("\nThe tokens that carry loss are ", ("[[marked like this]]", _SUPERVISED_STYLE), "."))
        say(Text(_printable(f"\n{sample.origin}: {sample.length:,} tokens"), "bold underline"))
        text = Text()
        for span, carries_loss in sample.spans:
            shown = _printable(_shortened(span))
            text.append(*((f"[[{shown}]]", _SUPERVISED_STYLE) if carries_loss else (shown, "dim")))
        if not any(carries_loss for _, carries_loss in sample.spans):
            text.append("[[the reply that the target will write]]", f"{_SUPERVISED_STYLE} italic")
        say(text)


def _ranges(lines: Iterable[int]) -> Iterator[str]:
    """Write each run of consecutive line numbers as one range, such as 3-7."""
    for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0]):
        numbers = (line for _, line in run)
        first = next(numbers)
        last = max(numbers, default=first)
        yield str(first) if first == last else f"{first}-{last}"


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_SPAN:
        return text
    half = _LONGEST_SPAN // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} more ...] {text[-half:]}"


def _printable(text: str) -> str:
    """Escape control characters, so that escape codes in the data do not reach the terminal."""
    return _CONTROL_CHARACTER.sub(lambda found: repr(found.group())[1:-1], text)
