"""One result as four files."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from drafthead.eval.output.document import Document
from drafthead.eval.output.page import page
from drafthead.eval.output.text import csv_text, markdown
from drafthead.runtime.files import write_json, write_text
from drafthead.runtime.progress import say

_READABLE = {".md": markdown, ".csv": csv_text, ".html": page}


def write_result(path: Path, result: Mapping[str, Any], document: Document) -> None:
    """`path` is the JSON file's, which is written last. An earlier result there is kept under a number."""
    texts = {suffix: render(document) for suffix, render in _READABLE.items()}
    if path.exists():
        kept = next(old for number in count(1) if not (old := path.with_suffix(f".{number}.json")).exists())
        for suffix in (*_READABLE, ".json"):
            if path.with_suffix(suffix).exists():
                path.with_suffix(suffix).rename(kept.with_suffix(suffix))
        say(f"The earlier {path.stem} is now {kept}.")
    for suffix, text in texts.items():
        write_text(path.with_suffix(suffix), text)
    write_json(path, result)


def say_where(path: Path) -> None:
    say(f"\nOpen {path.with_suffix('.html')} for all of it. The same folder has it as JSON, CSV and Markdown.")
