"""What all file readers share: the record that they yield, the limits on its size, and decoding bytes to lines."""

import codecs
import io
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import IO, Any, NamedTuple

from charset_normalizer import from_bytes

from drafthead.runtime.errors import require

MAX_ROW_CHARACTERS = 4_000_000
MAX_NESTING = 64
MAX_LINE_CHARACTERS = 100_000_000  # a longer line makes us refuse the file, so a compression bomb ends quickly
MAX_LISTED_NAMES = 100  # in one message
TOO_LARGE = f"it is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"

ROW_LISTS = ("data", "rows", "records", "items", "examples", "instances", "requests")  # keys that wrap a file's rows
CONVERSATION_ID = re.compile(r"(?:conversation|conv|chat|thread|session|dialog(?:ue)?|message_tree)(?:_?id)?")

# In cp1252, an accented letter before a quote, a dash, a no-break space or a sign can be valid UTF-8 by chance.
_CHANCE_UTF8 = re.compile(rb"[\xc4-\xf4][\x85\x91-\x99\xa0\xab\xae\xb4\xbb]+")
_BLOCK_BYTES, _BLOCKS_SEARCHED = 1 << 20, 32  # how much of a file is searched for a sample of its encoding

Notify = Callable[[str], object]  # is told about the files that were skipped and the guesses that were made

# Bytes that do not decode become a lone surrogate, so that only the row that holds them is dropped.
codecs.register_error("drafthead.mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class BadRow(Exception):
    """This row of a data file cannot be used, but the others still can. The message is the reason."""


class Record(NamedTuple):
    """One row of a data file, before its columns are interpreted."""

    file: str
    line: int  # the line on which the row starts, or the row's number in a format that has no lines
    value: Any  # the row as JSON data, or a BadRow if it could not be read


class KnownColumns(NamedTuple):
    """What a reader must know about column names to tell a header from data, or a row from a wrapper around rows."""

    primary: Collection[str]  # the columns that can hold a row's prompt; every usable row has one of them
    named: tuple[str, ...]  # the primary columns that the source's options name, as the user typed them
    matters: Callable[[str], bool]  # whether a column of this name could end up in the prompt or the reply


class _SpelledFloat(float):
    """A number that prints as the file spelled it, so that 1.50 in a prompt does not become 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


JSON = json.JSONDecoder(parse_float=_SpelledFloat, parse_constant=_SpelledFloat, strict=False)


def listed(names: Sequence[str]) -> str:
    """Join names that come from the data for a message, shortened and escaped so that a terminal can show them."""
    shown = ", ".join(name[:200] if name.isprintable() else ascii(name[:200]) for name in names[:MAX_LISTED_NAMES])
    return f"{shown} and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else shown


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return False
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return True


def check_line_length(characters: int, file: str, line: int) -> None:
    require(
        characters <= MAX_LINE_CHARACTERS,
        f"Line {line:,} of {file} is longer than {MAX_LINE_CHARACTERS:,} characters, and a row may have "
        f"{MAX_ROW_CHARACTERS:,}. Put each row on a line of its own.",
    )


def detect_encoding(stream: IO[bytes]) -> str:
    """Choose among UTF-8, UTF-16 and cp1252. When in doubt choose UTF-8, under which a wrong guess fails to decode."""
    # ASCII says nothing about the encoding, so the sample is the first block that holds anything else.
    blocks = (stream.read(_BLOCK_BYTES) for _ in range(_BLOCKS_SEARCHED))
    block = next((block for block in blocks if not block.isascii()), b"")
    end = len(block)
    while len(block) == _BLOCK_BYTES and end and not block[end - 2 : end].isascii():
        end -= 2  # a full block may end in the middle of a character
    sample = block[:end]
    # UTF-8 also decodes as cp1252, into garbage that can score as well. So text with true UTF-8 in it is never cp1252.
    is_valid = sample.decode(errors="ignore").encode() == sample
    legacy = [] if is_valid or not _CHANCE_UTF8.sub(b" ", sample).decode(errors="ignore").isascii() else ["cp1252"]
    match = from_bytes(sample, cp_isolation=["utf_8", "utf_16", *legacy]).best()
    return codecs.lookup(match.encoding if match else "utf_8").name


def decoded(stream: IO[bytes], encoding: str) -> IO[str]:
    return io.TextIOWrapper(stream, encoding, "drafthead.mark")


def numbered_lines(text: IO[str], file: str) -> Iterator[tuple[int, str]]:
    """Number the lines from 1. One that exceeds the row limit is truncated, to a length that still exceeds it."""
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 2):
        number += 1
        rest, length = line, len(line)
        while len(rest) > MAX_ROW_CHARACTERS and not rest.endswith("\n"):
            rest = text.readline(MAX_ROW_CHARACTERS + 2)
            check_line_length(length := length + len(rest), file, number)
        yield number, line.removeprefix("\ufeff")  # concatenated files have byte order marks in the middle
