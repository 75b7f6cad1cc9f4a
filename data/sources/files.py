"""The files that a source names, and the records in each."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from drafthead.data.sources.arrow import arrow_file_records
from drafthead.data.sources.json_records import json_records
from drafthead.data.sources.plain_text import text_records
from drafthead.data.sources.records import Record
from drafthead.data.sources.spec import FORMAT_OF_SUFFIX, Source, split_suffixes
from drafthead.data.sources.tables import table_records
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import user_path

# What lies beside the data in a downloaded or saved data set.
_NOT_DATA = re.compile(r"(readme|licen[sc]e)(\.(txt|md|rst))?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_JSON_OPENING = re.compile(r'\[?\s*\{\s*"')
_DAMAGED = (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, NotImplementedError)


def _open_zstandard(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(str(path), compression="zstd")


_OPENERS: dict[str | None, Callable[[Path], Any]] = {
    None: lambda path: path.open("rb"),
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def find_files(source: Source) -> list[Path]:
    path = user_path(source.path)
    require(
        not source.has_hub_options,
        f"config, split, revision and streaming are for Hub data sets, and {path} is read from disk. Name its files.",
    )
    if path.is_dir():
        found = [each for each in path.rglob("*") if _is_data(each.relative_to(path), source) and each.is_file()]
        require(found, f"The folder {path} holds no data file ({', '.join(FORMAT_OF_SUFFIX)}).")
    elif path.exists():
        require(path.is_file(), f"The data file {path} is not a regular file. Save it to one.")
        found = [path]
    else:
        found = [Path(each) for each in glob.glob(str(path), recursive=True) if Path(each).is_file()]  # noqa: PTH207
        problem = "matches no file" if set("*?[") & set(source.path) else "does not exist"
        require(found, f"The data file {path} {problem}. Check the path.")
    return sorted(found)


def _is_data(inside: Path, source: Source) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in inside.parts)
    return (
        not hidden and not _NOT_DATA.fullmatch(inside.name) and bool(source.format or any(split_suffixes(inside.name)))
    )


def file_records(path: Path, source: Source, known_columns: Collection[str]) -> Iterator[Record]:
    kind, compression = split_suffixes(path.name)
    kind = source.format or kind
    try:
        if compression == ".zip":
            yield from _archive_records(path, source, known_columns)
        elif kind in ("parquet", "arrow"):
            yield from arrow_file_records(path, kind)
        else:
            with _OPENERS[compression](path) as stream:
                yield from _stream_records(stream, str(path), kind, source, known_columns)
    except _DAMAGED as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read the data file {path}: {cause}.") from error


def _archive_records(path: Path, source: Source, known_columns: Collection[str]) -> Iterator[Record]:
    with zipfile.ZipFile(path) as archive:
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            if member.is_dir() or not _is_data(Path(member.filename), source):
                continue
            name, (kind, compression) = f"{path}/{member.filename}", split_suffixes(member.filename)
            is_plain = not compression and kind not in ("parquet", "arrow") and not member.flag_bits & 1
            require(is_plain, f"{name} cannot be read inside its archive. Unpack it first.")
            with archive.open(member) as stream:
                yield from _stream_records(stream, name, source.format or kind, source, known_columns)


def _stream_records(
    stream: Any, name: str, kind: str | None, source: Source, known_columns: Collection[str]
) -> Iterator[Record]:
    buffered = io.BufferedReader(stream)
    start = buffered.peek(64)[:64]
    is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = source.encoding or ("utf-16" if is_utf16 else "utf-8-sig")
    opening = start.decode(encoding, "ignore").lstrip()
    require("\0" not in opening[:16], f"{name} is not text. Save it as JSONL or CSV, in UTF-8.")
    if kind in (None, "lines") and not source.format and _JSON_OPENING.match(opening):
        kind = "json"
    require(
        kind or not opening,
        f"Cannot tell the format of {name} from its name. Add one, as in {name}::format=json (or csv, or lines).",
    )
    # Bytes that do not decode become lone surrogates, so that one bad row can be told from the rest.
    with io.TextIOWrapper(buffered, encoding, "surrogatepass" if is_utf16 else "surrogateescape") as text:
        if kind == "csv":
            yield from table_records(text, name, known_columns)
        else:
            yield from json_records(text, name) if kind == "json" else text_records(text, name, kind or "lines")
