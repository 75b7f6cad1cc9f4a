"""Parquet and Arrow files and Hub data sets, through `datasets`, which is slow to import and so imported late."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drafthead.data.sources import records
from drafthead.data.sources.records import TOO_DEEP, TOO_LARGE, BadRow, Record, is_too_deep
from drafthead.data.sources.spec import Source
from drafthead.runtime.errors import InputError, first_line, require

_BATCH_ROWS = 1000
_FILE_OPTIONS: dict[str, dict[str, int]] = {"parquet": {"batch_size": _BATCH_ROWS}, "arrow": {}}


def arrow_file_records(path: Path, kind: str) -> Iterator[Record]:
    with _reading(f"Cannot read the data file {path}", f"Is it a whole {kind.capitalize()} file?") as datasets:
        files = [glob.escape(str(path.resolve()))]
        rows = datasets.load_dataset(kind, data_files=files, split="train", streaming=True, **_FILE_OPTIONS[kind])
        yield from _records(rows.with_format("arrow").iter(_BATCH_ROWS), str(path))


def hub_records(source: Source) -> Iterator[Record]:
    problem = f"The data source {source.path} is not a file, and the Hugging Face Hub did not deliver it"
    advice = "Check the spelling and the connection; for a gated or private data set, log in with `hf auth login`."
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        advice = "HF_HUB_OFFLINE is set: run once with stages=[fetch] where there is a connection."
    with _reading(problem, advice) as datasets:
        rows = datasets.load_dataset(
            source.hub_id, source.config, split=source.split, revision=source.revision, streaming=source.streaming
        )
        if source.split is None:
            require(
                "train" in rows or len(rows) == 1,
                f"{source.path} has the splits {', '.join(rows)}. Choose one, as in {source.path}::split={min(rows)}.",
            )
            rows = rows["train" if "train" in rows else min(rows)]
        yield from _records(rows.with_format("arrow").iter(_BATCH_ROWS), source.path)


@contextmanager
def _reading(problem: str, advice: str) -> Iterator[Any]:
    """`datasets` has no error type of its own for what it cannot read."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or even a local file would cost a request
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    try:
        yield datasets
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{problem} ({' '.join(str(error).split())[:300] or first_line(error)}). {advice}") from error


def _records(batches: Iterable[Any], name: str) -> Iterator[Record]:
    """Batches of Arrow, so that no image or sound is ever decoded."""
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, start=1):
        if is_too_deep(row):
            yield Record(name, number, BadRow(TOO_DEEP))
        else:
            cells = {column: _present(value) for column, value in row.items()}
            yield Record(name, number, BadRow(TOO_LARGE) if _size(row) > records.MAX_ROW_CHARACTERS else cells)


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _present(value: Any) -> Any:
    """Arrow gives every object all the keys that any of them has, and a template would print the nulls."""
    if isinstance(value, dict):
        return {key: _present(item) for key, item in value.items() if item is not None}
    return [_present(item) for item in value] if isinstance(value, list) else value
