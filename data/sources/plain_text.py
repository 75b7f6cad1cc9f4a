"""Plain text, with a row for each line, each paragraph or the whole file."""

from collections.abc import Iterator
from itertools import groupby
from typing import IO

from drafthead.data.sources import records
from drafthead.data.sources.records import TOO_LARGE, BadRow, Record, numbered_lines


def text_records(file: IO[str], name: str, unit: str) -> Iterator[Record]:
    def row_of(numbered: tuple[int, str]) -> int:
        number, line = numbered
        return {"lines": number, "paragraphs": bool(line.strip()), "document": 0}[unit]

    for _, lines in groupby(numbered_lines(file, name), row_of):
        start, size, kept = 0, 0, []
        for number, line in lines:
            start, size = start or number, size + len(line)
            if size <= records.MAX_ROW_CHARACTERS:
                kept.append(line)
        if size > records.MAX_ROW_CHARACTERS:
            yield Record(name, start, BadRow(TOO_LARGE))
        elif (text := "".join(kept).strip("\n")).strip():
            yield Record(name, start, {"text": text})
