"""drafthead replaces or deletes only files that it can prove that it wrote.

A result of several files has one JSON file, its index, which lists the others with their checksums. A file that is not
listed there, or that has changed since, is the user's.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from drafthead.runtime.errors import InputError
from drafthead.runtime.files import read_json, sync
from drafthead.runtime.hashing import file_digest

FILES = "files"  # the key of that list in an index

# Checksums by file name. None stands for a file that is known to be ours, but whose content was not recorded.
Checksums = Mapping[str, str | None]


def read_index(path: Path) -> dict[str, Any]:
    """The JSON object at `path`, or an empty one. The caller tells from its keys whether drafthead wrote it."""
    with suppress(InputError):
        return {} if path.is_symlink() else read_json(path, "index")
    return {}


def checksums(folder: Path, index: str) -> dict[str, str]:
    return {path.name: file_digest(path) for path in sorted(folder.iterdir()) if path.is_file() and path.name != index}


def is_ours(path: Path, listed: Checksums) -> bool:
    if path.name not in listed or path.is_symlink() or not path.is_file():
        return False
    return listed[path.name] is None or listed[path.name] == file_digest(path)


def refuse_foreign(paths: Iterable[Path], listed: Checksums, option: str) -> None:
    """Refuse to write to `paths` if any of them is taken by a file of the user's."""
    if taken := [path for path in paths if os.path.lexists(path) and not is_ours(path, listed)]:
        raise in_the_way(taken, f"change {option}")


def in_the_way(files: Iterable[object], alternative: str) -> InputError:
    """The error for files of the user's that have names which a command needs."""
    names = [str(file) for file in files]
    them = "them" if len(names) > 1 else "it"
    return InputError(
        f"This would replace {', '.join(names)}, which drafthead did not write, or which changed since it did. "
        f"Move {them} away, or {alternative}."
    )


def free_number(folder: Path, patterns: Iterable[str]) -> int:
    """The lowest number that gives an unused name in every pattern, such as `report.{}.json`."""
    patterns = list(patterns)
    return next(n for n in count(1) if not any(os.path.lexists(folder / each.format(n)) for each in patterns))


def move_in(staged: Path, folder: Path, index: str) -> list[Path]:
    """Move a finished result into `folder`. The index goes first, so a kill leaves no file that it does not list."""
    files = sorted(staged.iterdir(), key=lambda path: path.name != index)
    for path in files:
        sync(path)
    return sorted(path.replace(folder / path.name) for path in files)
