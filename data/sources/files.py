"""Find the files that a source names, unpack and decode them, and hand each to the reader of its format."""

import glob
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO

from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem

from drafthead.data.sources import records
from drafthead.data.sources.arrow import arrow_file_records
from drafthead.data.sources.json_records import json_records
from drafthead.data.sources.records import BadRow, KnownColumns, Notify, Record, decoded, detect_encoding, listed
from drafthead.data.sources.spec import FORMAT_OF_SUFFIX, Source, split_suffixes
from drafthead.data.sources.tables import csv_records, workbook_records
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import user_path

# The files that lie beside the data in a downloaded or saved data set.
_NOT_DATA = re.compile(r"(readme|licen[sc]e)(\.(txt|md|rst))?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_HIDDEN_PREFIXES = (".", "__MACOSX", "~$")  # the last marks Excel's lock file for an open workbook
_JSON_OPENING = re.compile(r'\[?\s*\{\s*"')
_READ_ERRORS = (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, NotImplementedError)

_OpenBytes = Callable[[], AbstractContextManager[IO[bytes]]]


def find_files(source: Source) -> tuple[list[Path], list[str]]:
    """Return the source's data files and, if it is a folder, the relative names of everything else in it."""
    path = user_path(source.path)
    require(
        not source.has_hub_options,
        f"config, split, revision and streaming are for Hub data sets, and {path} is read from disk. Name its files.",
    )
    if path.is_dir():
        return _walk_folder(path, source)
    if path.exists():
        require(path.is_file(), f"The data file {path} is not a regular file. Save it to one.")
        return [path], []
    # fsspec's glob would also match hidden files, such as the ._name.jsonl that macOS leaves beside a file.
    files = [Path(each) for each in glob.glob(str(path), recursive=True) if Path(each).is_file()]  # noqa: PTH207
    problem = "matches no file" if set("*?[") & set(source.path) else "does not exist"
    require(files, f"The data file {path} {problem}. Check the path.")
    return sorted(files), []


def _walk_folder(folder: Path, source: Source) -> tuple[list[Path], list[str]]:
    files, others = list[Path](), list[Path]()
    for parent, folders, names in os.walk(folder, onerror=lambda error: others.append(Path(error.filename))):
        not_entered = {name for name in folders if name.startswith(_HIDDEN_PREFIXES) or Path(parent, name).is_symlink()}
        folders[:] = [name for name in folders if name not in not_entered]
        for path in (Path(parent, name) for name in (*names, *not_entered)):
            (files if _is_data(Path(path.name), source) and path.is_file() else others).append(path)
    skipped = [str(path.relative_to(folder)) for path in sorted(others)]
    advice = f" It holds {listed(skipped)}; ::format= reads such files." if skipped else ""
    require(files, f"The folder {folder} holds no data file ({', '.join(FORMAT_OF_SUFFIX)}).{advice}")
    return sorted(files), skipped


def _is_data(relative: Path, source: Source) -> bool:
    if any(part.startswith(_HIDDEN_PREFIXES) for part in relative.parts) or _NOT_DATA.fullmatch(relative.name):
        return False
    return bool(source.format or any(split_suffixes(relative.name)))


def local_records(source: Source, known: KnownColumns, notify: Notify) -> Iterator[Record]:
    files, skipped = find_files(source)
    if skipped:
        notify(f"Passed over in {source.path}: {listed(skipped)}.")
    for path in files:
        kind, compression = split_suffixes(path.name)
        kind = source.format or kind
        try:
            if compression == ".zip":
                yield from _archive_records(path, source, known, notify)
            elif kind == "xlsx":
                require(not compression, f"{path} cannot be read while it is compressed. Unpack it first.")
                yield from workbook_records(path, known, notify, source.sheet)
            elif kind in ("parquet", "arrow"):
                yield from arrow_file_records(path, kind)
            else:
                yield from _text_records(partial(_open_decompressed, path), str(path), kind, source, known, notify)
        except _READ_ERRORS as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise InputError(f"Cannot read the data file {path}: {cause}.") from error


def _open_decompressed(path: Path) -> AbstractContextManager[IO[bytes]]:
    if path.suffix.lower() == ".zst":  # fsspec needs one more package for Zstandard, and pyarrow has it built in
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))
    # `fsspec.open` would take a file's name for a pattern or a chain of URLs, if it had [ or :: in it.
    file: AbstractContextManager[IO[bytes]] = OpenFile(LocalFileSystem(), str(path.absolute()), compression="infer")
    return file


def _archive_records(path: Path, source: Source, known: KnownColumns, notify: Notify) -> Iterator[Record]:
    """Read all data files in a zip archive. As a compression, fsspec would read only its first member."""
    with zipfile.ZipFile(path) as archive:
        members = sorted((each for each in archive.infolist() if not each.is_dir()), key=lambda each: each.filename)
        if skipped := [each.filename for each in members if not _is_data(Path(each.filename), source)]:
            notify(f"Passed over in {path}: {listed(skipped)}.")
        for member in (each for each in members if _is_data(Path(each.filename), source)):
            name, (kind, compression) = f"{path}/{member.filename}", split_suffixes(member.filename)
            is_encrypted = member.flag_bits & 1
            is_plain_text = not (compression or is_encrypted or kind in ("parquet", "arrow", "xlsx"))
            require(is_plain_text, f"{name} cannot be read inside its archive. Unpack it first.")
            yield from _text_records(partial(archive.open, member), name, source.format or kind, source, known, notify)


def _text_records(
    open_bytes: _OpenBytes, name: str, kind: str | None, source: Source, known: KnownColumns, notify: Notify
) -> Iterator[Record]:
    """Read JSON, CSV or plain text. Not every stream can seek, so the file is opened anew for each pass."""
    with open_bytes() as stream:
        encoding = source.encoding or detect_encoding(stream)
    with open_bytes() as stream, decoded(stream, encoding) as text:
        opening = text.read(64).lstrip("\ufeff \t\n")
    require(
        opening[:32].count("\0") < 2,
        f"{name} is not text in {encoding}. Save it as JSONL or CSV, or name its encoding, as in ::encoding=utf-16-le.",
    )
    if kind in (None, "lines") and not source.format and _JSON_OPENING.match(opening):
        kind = "json"
    require(
        kind or not opening,
        f"Cannot tell the format of {name} from its name. Add one, as in {name}::format=json (or csv, or lines).",
    )
    if encoding == "cp1252" and not source.encoding:  # other code pages look the same, so this is only a guess
        notify(f"{name} is not UTF-8, and is read as cp1252. If its letters look wrong, set ::encoding.")
    with open_bytes() as stream, decoded(stream, encoding) as text:
        if kind == "csv":
            yield from csv_records(text, name, known, notify, source.quoting)
        elif kind == "json":
            yield from json_records(text, name, known, notify)
        else:
            yield from _plain_text_records(text, name, kind or "lines")


def _plain_text_records(file: IO[str], name: str, unit: str) -> Iterator[Record]:
    """Make a row of each line, each paragraph or the whole document."""

    def group_key(numbered: tuple[int, str]) -> int:
        number, line = numbered
        return {"lines": number, "paragraphs": bool(line.strip()), "document": 0}[unit]

    for _, lines in groupby(records.numbered_lines(file, name), group_key):
        start, size, kept = 0, 0, []
        for number, line in lines:
            start, size = start or number, size + len(line)
            if size <= records.MAX_ROW_CHARACTERS:
                kept.append(line)
        if size > records.MAX_ROW_CHARACTERS:
            yield Record(name, start, BadRow(records.TOO_LARGE))
        elif (text := "".join(kept).strip("\n")).strip():
            yield Record(name, start, {"text": text})
