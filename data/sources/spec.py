"""Parse the name of a data source: `PATH::option=value::...`, or a mapping with `path` and the same options."""

import codecs
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from drafthead.runtime.errors import InputError, nearest, require
from drafthead.runtime.files import user_path

SourceSpec = str | dict[str, Any]

COLUMN_OPTIONS = ("prompt", "input", "reply", "system", "messages", "turns", "text", "tools", "rows", "image")
NO_COLUMN = "none"  # ::image=none reads no column as images
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    ".txt": "lines",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_FORMATS = ("json", "csv", "lines", "paragraphs", "document", "xlsx", "parquet", "arrow")
_HUB_OPTIONS = ("config", "split", "revision", "streaming")
_UNSET = (None, "", "null", "~")  # a recipe passes values as typed, so YAML's nulls arrive as text
_HUB_PREFIX = re.compile(r"hf:(//datasets/)?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    path: str
    name: str
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    streaming: bool = False
    limit: int | None = None  # the number of rows to read, usable or not
    weight: float | None = None
    format: str | None = None
    encoding: str | None = None
    quoting: bool | None = None  # whether a table's quotes enclose cells; None assumes so, but refuses in doubt
    sheet: str | None = None
    image_folder: str | None = None  # where the relative paths of images start; by default the data file's folder
    logged: bool = False  # read every row as a logged request, whatever it looks like
    columns: Mapping[str, str] = field(default_factory=dict)  # from each of COLUMN_OPTIONS to the column it names

    @classmethod
    def of(cls, spec: "Source | SourceSpec | Path") -> "Source":
        if isinstance(spec, Source):
            return spec
        options = _parse_options(spec)
        path = options.pop("path", "")
        require(path.strip(), "A data source has no path. Name a file, a folder, a pattern or a Hub data set.")
        columns = {key: options.pop(key) for key in COLUMN_OPTIONS if key in options}
        values = {key: _convert(path, key, text) for key, text in options.items()}
        return cls(path, **{"name": _default_name(path, options.get("config")), **values}, columns=columns)

    @property
    def hub_id(self) -> str | None:
        """None for local files. `owner/name` is a Hub id unless it exists or has a data suffix; `hf:name` always is."""
        if prefix := _HUB_PREFIX.match(self.path):
            return self.path[prefix.end() :]
        is_local = os.path.lexists(user_path(self.path)) or _stem(self.path) != Path(self.path).name
        return self.path if _HUB_ID.fullmatch(self.path) and not is_local else None

    def for_target(self, takes_images: bool) -> "Source":
        """For a target that reads only text, no column is guessed to hold the prompt's images."""
        return self if takes_images else replace(self, columns={"image": NO_COLUMN, **self.columns})

    @property
    def has_hub_options(self) -> bool:
        return any(getattr(self, option) for option in _HUB_OPTIONS)


def _parse_options(spec: SourceSpec | Path) -> dict[str, str]:
    if isinstance(spec, dict):
        nested = [key for key, value in spec.items() if isinstance(value, dict | list)]
        require(not nested, f"A data source's options are single values, such as prompt: question. Mend {nested}.")
        return {str(key).strip().lower(): str(value) for key, value in spec.items() if value not in _UNSET}
    if isinstance(spec, Path) or os.path.lexists(spec):
        return {"path": str(spec)}
    path, *pairs = spec.split("::")
    options = {"path": path}
    for pair in pairs:
        key, _, value = pair.partition("=")
        require(value, f"The options after {path} have the form ::name=value, not ::{pair}.")
        options[key.strip().lower()] = value.strip()
    return options


def _parse_positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _parse_flag(text: str) -> bool:
    return {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}[text.lower()]


def _parse_format(text: str) -> str:
    return text.lower() if text.lower() in _FORMATS else FORMAT_OF_SUFFIX[f".{text.lower()}"]


def _parse_encoding(text: str) -> str:
    "".encode(text)  # raises for codecs that are not text encodings, such as base64
    return codecs.lookup(text).name


# For each option: the function that parses its value, and what the error message says was expected.
_CONVERTERS: dict[str, tuple[Callable[[str], Any], str]] = {
    **dict.fromkeys(("name", "config", "split", "revision", "sheet", "image_folder"), (str, "text")),
    **dict.fromkeys(("streaming", "logged", "quoting"), (_parse_flag, "true or false")),
    "limit": (lambda text: int(_parse_positive(str(int(text)))), "a whole number above 0"),
    "weight": (_parse_positive, "a number above 0"),
    "format": (_parse_format, f"one of {', '.join(_FORMATS)}"),
    "encoding": (_parse_encoding, "an encoding such as cp1252"),
}


def _convert(path: str, key: str, text: str) -> Any:
    if key not in _CONVERTERS:
        known = [*_CONVERTERS, *COLUMN_OPTIONS]
        guess = nearest(key, known)
        advice = f"Did you mean {guess}?" if guess else f"The options are: {', '.join(known)}."
        raise InputError(f"The data source {path} has an unknown option, {key}. {advice}")
    convert, expected = _CONVERTERS[key]
    try:
        return convert(text)
    except (ValueError, LookupError, OverflowError):
        raise InputError(f"The {key} of the data source {path} must be {expected}, not {text!r}.") from None


def split_suffixes(name: str) -> tuple[str | None, str | None]:
    """Return a file's format and its compression suffix, each None if the name does not tell it."""
    path = Path(name.lower())
    if path.suffix in COMPRESSIONS:
        return FORMAT_OF_SUFFIX.get(Path(path.stem).suffix), path.suffix
    return FORMAT_OF_SUFFIX.get(path.suffix), None


def _stem(path: str) -> str:
    name = Path(path).name
    for _ in filter(None, split_suffixes(name)):
        name = Path(name).stem
    return name


def _default_name(path: str, config: str | None) -> str:
    """A file's stem, or for a folder or a pattern the last part of its path that is more than wildcards."""
    local = user_path(path)
    if os.path.isfile(local):  # noqa: PTH113 (never raises)
        return Path(local.stem).stem if all(split_suffixes(local.name)) else local.stem
    parts = [*Path(os.path.abspath(local)).parent.parts, _stem(os.path.abspath(local))]  # noqa: PTH100 (keeps links)
    names = (re.sub(r"[*?]|\[.*?\]", "", part).strip("-_./") for part in reversed(parts))
    name = next(filter(None, names), "data")
    return f"{name}-{config}" if config else name
