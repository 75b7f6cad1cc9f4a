"""Atomic writes, which leave either the old file or the new one, and reads whose errors name the cause and the fix."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from drafthead.runtime.errors import InputError, RunError, first_line, require

STAGING_PREFIX = ".drafthead-unfinished-"
PRIVATE = 0o600  # the mode of every file that holds prompts or replies
_NETWORK_DELAY_SECONDS = 90


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError in the block, such as a full disk, into an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror or first_line(error)}. "
            "Make room or allow writing there, then run the same command to go on."
        ) from error


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """Yield an empty folder beside `path`, closed to other users, in which to prepare it.

    The folder's name is fixed, so that the next attempt clears what a killed one left.
    """
    folder = path.with_name(STAGING_PREFIX + path.name)
    with writing(path):
        try:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(mode=0o700, parents=True)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def atomic(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path for a file that becomes `path` once it is whole and on disk."""
    with staging(path) as folder:
        scratch = folder / path.name
        yield scratch
        if private:
            scratch.chmod(PRIVATE)
        sync(scratch)
        scratch.replace(path)


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def await_file(path: Path) -> None:
    """Wait for a file that another node has just written. A network filesystem may have cached its absence."""
    deadline = time.monotonic() + _NETWORK_DELAY_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        with suppress(OSError):
            os.scandir(path.parent).close()  # opening the folder makes the filesystem's client refresh its cache
        time.sleep(0.1)


def make_folder(path: Path, option: str) -> None:
    """Create an output folder now, so that a bad one is refused before any long work."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use {path} as a folder ({error.strerror}). Change {option}.") from error
    require(os.access(path, os.W_OK), f"The folder {path} is not writable. Change {option}.")


def write_text(path: Path, text: str, private: bool = False) -> None:
    with atomic(path, private) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any], private: bool = False) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n", private)


def user_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def is_valid_text(text: str) -> bool:
    """Whether the text can be encoded as UTF-8, which a lone surrogate prevents."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def read_bytes(path: Path, what: str, limit: int = -1) -> bytes:
    require(not path.is_dir(), f"The {what} {path} is a folder. Name a file.")
    require(not path.exists() or path.is_file(), f"The {what} {path} is not a regular file. Save it to one.")
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except FileNotFoundError:
        raise InputError(f"The {what} {path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error


def read_json(path: Path, what: str) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path, what))
    except (ValueError, RecursionError) as error:
        raise InputError(f"The {what} {path} is not valid JSON: {first_line(error)}.") from error
    if not isinstance(content, dict):
        raise InputError(f"The {what} {path} must hold a JSON object.")
    return content


def check_format(found: object, supported: int, path: Path) -> None:
    require(
        found == supported,
        f"{path} has format version {found}, and this drafthead reads version {supported}. Upgrade drafthead.",
    )
