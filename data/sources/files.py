"""The files that a source names, and the records in each."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from drafthead.data.sources.arrow import arrow_file_records
from drafthead.data.sources.json_records import json_records
from drafthead.data.sources.records import KnownColumns, Notice, Record, decoded, detect_encoding, listed, text_records
from drafthead.data.sources.spec import FORMAT_OF_SUFFIX, Source, split_suffixes
from drafthead.data.sources.tables import table_records, workbook_records
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import user_path

# What lies beside the data in a downloaded or saved data set.
_NOT_DATA = re.compile(r"(readme|licen[sc]e)(\.(txt|md|rst))?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_HIDDEN = (".", "__MACOSX", "~$")  # the last is Excel's lock on an open workbook
_BINARY_FORMATS = ("parquet", "arrow", "xlsx")
_JSON_OPENING = re.compile(r'\[?\s*\{\s*"')
_DAMAGED = (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, NotImplementedError)


def _open_zstandard(path: Path) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


_OPENERS: dict[str | None, Callable[[Path], Any]] = {
    None: lambda path: path.open("rb"),
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


class Found(NamedTuple):
    files: list[Path]
    passed_over: list[str]  # the rest of a folder, relative to it


def find_files(source: Source) -> Found:
    path = user_path(source.path)
    require(
        not source.has_hub_options,
        f"config, split, revision and streaming are for Hub data sets, and {path} is read from disk. Name its files.",
    )
    if path.is_dir():
        found = _folder_files(path, source)
        others = f" It holds {listed(found.passed_over)}; ::format= reads such files." if found.passed_over else ""
        require(found.files, f"The folder {path} holds no data file ({', '.join(FORMAT_OF_SUFFIX)}).{others}")
        return found
    if path.exists():
        require(path.is_file(), f"The data file {path} is not a regular file. Save it to one.")
        return Found([path], [])
    files = [Path(each) for each in glob.glob(str(path), recursive=True) if Path(each).is_file()]  # noqa: PTH207
    problem = "matches no file" if set("*?[") & set(source.path) else "does not exist"
    require(files, f"The data file {path} {problem}. Check the path.")
    return Found(sorted(files), [])


def _folder_files(folder: Path, source: Source) -> Found:
    files, others = list[Path](), list[Path]()
    for parent, folders, names in os.walk(folder, onerror=lambda error: others.append(Path(error.filename))):
        closed = {name for name in folders if name.startswith(_HIDDEN) or Path(parent, name).is_symlink()}
        folders[:] = [name for name in folders if name not in closed]
        for path in (Path(parent, name) for name in (*names, *closed)):
            (files if _is_data(Path(path.name), source) and path.is_file() else others).append(path)
    return Found(sorted(files), [str(path.relative_to(folder)) for path in sorted(others)])


def _is_data(inside: Path, source: Source) -> bool:
    hidden = any(part.startswith(_HIDDEN) for part in inside.parts)
    return (
        not hidden and not _NOT_DATA.fullmatch(inside.name) and bool(source.format or any(split_suffixes(inside.name)))
    )


def local_records(source: Source, known: KnownColumns) -> Iterator[Record | Notice]:
    found = find_files(source)
    yield from _passed_over(source.path, found.passed_over)
    for path in found.files:
        yield from _file_records(path, source, known)


def _passed_over(place: str, names: list[str]) -> Iterator[Notice]:
    if names:
        yield Notice(f"Passed over in {place}: {listed(names)}.")


def _file_records(path: Path, source: Source, known: KnownColumns) -> Iterator[Record | Notice]:
    kind, compression = split_suffixes(path.name)
    kind = source.format or kind
    try:
        if compression == ".zip":
            yield from _archive_records(path, source, known)
        elif kind == "xlsx":
            require(not compression, f"{path} cannot be read while it is compressed. Unpack it first.")
            yield from workbook_records(path, source.sheet, known)
        elif kind in ("parquet", "arrow"):
            yield from arrow_file_records(path, kind)
        else:
            yield from _text_records(partial(_OPENERS[compression], path), str(path), kind, source, known)
    except _DAMAGED as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read the data file {path}: {cause}.") from error


def _archive_records(path: Path, source: Source, known: KnownColumns) -> Iterator[Record | Notice]:
    with zipfile.ZipFile(path) as archive:
        members = sorted((each for each in archive.infolist() if not each.is_dir()), key=lambda each: each.filename)
        others = [each.filename for each in members if not _is_data(Path(each.filename), source)]
        yield from _passed_over(str(path), others)
        for member in (each for each in members if _is_data(Path(each.filename), source)):
            name, (kind, compression) = f"{path}/{member.filename}", split_suffixes(member.filename)
            is_plain = not compression and kind not in _BINARY_FORMATS and not member.flag_bits & 1
            require(is_plain, f"{name} cannot be read inside its archive. Unpack it first.")
            yield from _text_records(partial(archive.open, member), name, source.format or kind, source, known)


def _text_records(
    open_bytes: Callable[[], IO[bytes]], name: str, kind: str | None, source: Source, known: KnownColumns
) -> Iterator[Record | Notice]:
    with open_bytes() as stream:
        encoding = source.encoding or detect_encoding(stream)
    with decoded(open_bytes(), encoding) as text:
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
        yield Notice(f"{name} is not UTF-8, and is read as cp1252. If its letters look wrong, set ::encoding.")
    with decoded(open_bytes(), encoding) as text:
        if kind == "csv":
            yield from table_records(text, name, known, source.quoting)
        else:
            yield from json_records(text, name, known) if kind == "json" else text_records(text, name, kind or "lines")
