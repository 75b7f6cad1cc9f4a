"""A row as its file holds it, and the limits on one."""

import codecs
import io
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby
from typing import IO, Any, NamedTuple, Self

from charset_normalizer import from_bytes

from drafthead.runtime.errors import require

MAX_ROW_CHARACTERS = 4_000_000
MAX_NESTING = 64
MAX_LINE_CHARACTERS = 100_000_000  # a longer line is not even skipped, so a compression bomb ends quickly

TOO_LARGE = f"it is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"
MOST_LISTED = 100  # names in one message


class BadRow(Exception):
    """This row cannot be used; the others still can. The message is the reason."""


class Record(NamedTuple):
    file: str
    line: int  # where the row starts; its number, where there are no lines
    value: Any  # a BadRow if it could not be read


class Notice(NamedTuple):
    """Something that the user should know about how a file was read."""

    text: str


class KnownColumns(NamedTuple):
    """What a reader must know of the columns to tell a header from data, or a row from a wrapper around rows."""

    leading: Collection[str]  # a row has one of these
    named: tuple[str, ...]  # those of them that the user named, as typed
    matters: Callable[[str], bool]  # whether a column may reach the prompt or the reply


class _Typed(float):
    """A number that still knows its spelling, so that 1.50 in a prompt does not become 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


JSON = json.JSONDecoder(parse_float=_Typed, parse_constant=_Typed, strict=False)


def listed(names: Sequence[str]) -> str:
    """Names that come from the data, made safe for a terminal."""
    shown = ", ".join(name[:200] if name.isprintable() else ascii(name[:200]) for name in names[:MOST_LISTED])
    return f"{shown} and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else shown


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return False
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return True


def check_skipped(characters: int, file: str, line: int) -> None:
    require(
        characters <= MAX_LINE_CHARACTERS,
        f"Line {line:,} of {file} is longer than {MAX_LINE_CHARACTERS:,} characters, and a row may have "
        f"{MAX_ROW_CHARACTERS:,}. Put each row on a line of its own.",
    )


def numbered_lines(text: IO[str], file: str) -> Iterator[tuple[int, str]]:
    """A line past the limit comes cut short, though still past the limit."""
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 2):
        number += 1
        rest, skipped = line, len(line)
        while len(rest) > MAX_ROW_CHARACTERS and not rest.endswith("\n"):
            rest = text.readline(MAX_ROW_CHARACTERS + 2)
            check_skipped(skipped := skipped + len(rest), file, number)
        yield number, line.removeprefix("\ufeff")  # joining files leaves their BOMs inside


_BLOCK_BYTES = 1 << 20
_BLOCKS_SEARCHED = 32

# Bytes that do not decode become a lone surrogate, so that the row that holds them can be told from the rest.
codecs.register_error("drafthead.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def detect_encoding(stream: IO[bytes]) -> str:
    """UTF-8, UTF-16 or cp1252. Where the library has no answer it is UTF-8, in which a wrong guess cannot pass."""
    sample = _sample(stream)
    # UTF-8 also decodes as cp1252, into garbage that can score as well. So text with any UTF-8 in it is never cp1252.
    legacy = ["cp1252"] if sample.decode(errors="ignore").isascii() else []
    match = from_bytes(sample, cp_isolation=["utf_8", "utf_16", *legacy]).best()
    return codecs.lookup(match.encoding if match else "utf_8").name


def decoded(stream: IO[bytes], encoding: str) -> IO[str]:
    return io.TextIOWrapper(stream, encoding, "drafthead.mark")


def _sample(stream: IO[bytes]) -> bytes:
    """The first block that is not plain ASCII, which says nothing about the encoding. It ends on a whole character."""
    blocks = (stream.read(_BLOCK_BYTES) for _ in range(_BLOCKS_SEARCHED))
    block = next((block for block in blocks if not block.isascii()), b"")
    end = len(block)
    while len(block) == _BLOCK_BYTES and end and not block[end - 2 : end].isascii():
        end -= 2
    return block[:end]


def text_records(file: IO[str], name: str, unit: str) -> Iterator[Record]:
    def row_of(numbered: tuple[int, str]) -> int:
        number, line = numbered
        return {"lines": number, "paragraphs": bool(line.strip()), "document": 0}[unit]

    for _, lines in groupby(numbered_lines(file, name), row_of):
        start, size, kept = 0, 0, []
        for number, line in lines:
            start, size = start or number, size + len(line)
            if size <= MAX_ROW_CHARACTERS:
                kept.append(line)
        if size > MAX_ROW_CHARACTERS:
            yield Record(name, start, BadRow(TOO_LARGE))
        elif (text := "".join(kept).strip("\n")).strip():
            yield Record(name, start, {"text": text})
