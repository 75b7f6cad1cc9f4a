"""Writes that leave the old file or the new one, never half of either, and reads that explain."""

import codecs
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from drafthead.runtime.errors import InputError, RunError, first_line, require

if TYPE_CHECKING:
    from torch import Tensor

PARTIAL_SUFFIX = ".partial"
_NETWORK_DELAY_SECONDS = 90


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror or first_line(error)}. "
            "Make room or allow writing there, then run the same command to go on."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, for a file or a folder, that becomes `path` once it is whole and on disk."""
    scratch = path.with_name(path.name + PARTIAL_SUFFIX)
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove(scratch)
            yield scratch
            if scratch.is_file():
                with scratch.open("rb+") as file:
                    os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            _remove(scratch)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def await_file(path: Path) -> None:
    """For what another node has just written: a network filesystem remembers for a while that it was absent."""
    deadline = time.monotonic() + _NETWORK_DELAY_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        with suppress(OSError):
            os.scandir(path.parent).close()  # opening the folder makes the client ask again
        time.sleep(0.1)


def make_folder(path: Path, option: str) -> None:
    """Create an output folder now, so that a bad one is refused before any long work."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use {path} as a folder ({error.strerror}). Change {option}.") from error
    require(os.access(path, os.W_OK), f"The folder {path} is not writable. Change {option}.")


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with atomic(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would leave the file readable by its owner only
        try:
            save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, scratch, metadata)
        except SafetensorError as error:
            raise OSError(first_line(error)) from error
        scratch.chmod(mode)


def is_whole_tensor_file(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt"):
            return True
    except (OSError, SafetensorError):
        return False


def user_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def open_text(path: Path, what: str) -> IO[str]:
    """Open a user's file as editors save it: UTF-8 with or without a BOM, UTF-16, any line ending.

    Bytes that do not decode become lone surrogates, so that one bad line can be told from the rest.
    """
    require(not path.is_dir(), f"The {what} {path} is a folder. Name a file.")
    require(not path.exists() or path.is_file(), f"The {what} {path} is not a regular file. Save it to one.")
    try:
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        if is_utf16:
            return path.open(encoding="utf-16", errors="surrogatepass")
        return path.open(encoding="utf-8-sig", errors="surrogateescape")
    except FileNotFoundError:
        raise InputError(f"The {what} {path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error


def is_valid_text(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def read_json(path: Path, what: str) -> dict[str, Any]:
    with open_text(path, what) as file:
        try:
            content = json.load(file)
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
