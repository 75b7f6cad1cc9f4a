"""Bytes to text."""

import codecs
import io
from typing import IO

from charset_normalizer import from_bytes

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
