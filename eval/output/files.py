"""One result as four files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drafthead.eval.output.document import Document
from drafthead.eval.output.page import page
from drafthead.eval.output.text import csv_text, markdown
from drafthead.runtime.files import make_folder, staging, write_json, write_text
from drafthead.runtime.ownership import FILES, checksums, free_number, move_in, read_index, refuse_foreign
from drafthead.runtime.progress import say

_READABLE = {".md": markdown, ".csv": csv_text, ".html": page}
_SUFFIXES = (*_READABLE, ".json")
# A report or a tuning has the first set of keys, and a comparison the second.
_KEYS_OF_A_RESULT = ({"format", "settings", "overall", "workloads"}, {"format", "baseline", "comparisons"})


def prepare_result(path: Path) -> None:
    """Before any long work, make sure that a result can go to `path`, which is its JSON file's."""
    check_result(path, "--out")
    make_folder(path.parent, "--out")


def check_result(path: Path, option: str) -> None:
    """Refuse if the user has a file under one of the four names."""
    paths, earlier = [path.with_suffix(suffix) for suffix in _SUFFIXES], read_index(path)
    listed: dict[str, str | None] = {}
    if any(keys <= earlier.keys() for keys in _KEYS_OF_A_RESULT):
        recorded = earlier.get(FILES)
        listed = recorded if isinstance(recorded, dict) else dict.fromkeys(each.name for each in paths)
        listed[path.name] = None
    refuse_foreign(paths, listed, option)


def write_result(path: Path, result: Mapping[str, Any], document: Document) -> None:
    """An earlier result there is kept under a number."""
    with staging(path) as staged:
        for suffix, render in _READABLE.items():
            is_private = suffix == ".html" and any(section.samples for section in document.sections)
            write_text(staged / path.with_suffix(suffix).name, render(document), is_private)
        write_json(staged / path.name, {**result, FILES: checksums(staged, path.name)})
        check_result(path, "the folder")
        if path.exists():
            number = free_number(path.parent, (f"{path.stem}.{{}}{suffix}" for suffix in _SUFFIXES))
            for earlier in filter(Path.exists, map(path.with_suffix, _SUFFIXES)):
                earlier.rename(path.with_suffix(f".{number}{earlier.suffix}"))
            say(f"The earlier {path.stem} is now {path.with_suffix(f'.{number}.json')}.")
        move_in(staged, path.parent, path.name)


def say_where(path: Path) -> None:
    say(f"\nOpen {path.with_suffix('.html')} for all of it. The same folder has it as JSON, CSV and Markdown.")
