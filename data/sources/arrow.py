"""Read Parquet files, Arrow files and Hub data sets through `datasets`, which is imported late since it is slow."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drafthead.data.sources import records
from drafthead.data.sources.records import TOO_DEEP, TOO_LARGE, BadRow, Record, is_too_deep
from drafthead.data.sources.spec import Source
from drafthead.runtime.errors import InputError, first_line, require

_BATCH_ROWS = 1000


def arrow_file_records(path: Path, kind: str) -> Iterator[Record]:
    with _using_datasets(f"Cannot read the data file {path}", f"Is it a whole {kind.capitalize()} file?") as datasets:
        files = [glob.escape(str(path.resolve()))]
        options = {"batch_size": _BATCH_ROWS} if kind == "parquet" else {}
        rows = datasets.load_dataset(kind, data_files=files, split="train", streaming=True, **options)
        yield from _records(rows, str(path))


def hub_records(source: Source) -> Iterator[Record]:
    problem = f"The data source {source.path} is not a file, and the Hugging Face Hub did not deliver it"
    advice = "Check the spelling and the connection; for a gated or private data set, log in with `hf auth login`."
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        advice = "HF_HUB_OFFLINE is set: run once with stages=[fetch] where there is a connection."
    with _using_datasets(problem, advice) as datasets:
        rows = datasets.load_dataset(
            source.hub_id, source.config, split=source.split, revision=source.revision, streaming=source.streaming
        )
        if source.split is None:
            require(
                "train" in rows or len(rows) == 1,
                f"{source.path} has the splits {', '.join(rows)}. Choose one, as in {source.path}::split={min(rows)}.",
            )
            rows = rows["train" if "train" in rows else min(rows)]
        yield from _records(rows, source.path)


@contextmanager
def _using_datasets(problem: str, advice: str) -> Iterator[Any]:
    """Yield a quiet `datasets` module, and turn any failure into an InputError: it has no error type for bad files."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # otherwise even a local file causes an HTTP request
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    try:
        yield datasets
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{problem} ({' '.join(str(error).split())[:300] or first_line(error)}). {advice}") from error


def _records(dataset: Any, name: str) -> Iterator[Record]:
    """The rows are read in the Arrow format, so that `datasets` never decodes an image or a sound."""
    rows = (row for batch in dataset.with_format("arrow").iter(_BATCH_ROWS) for row in batch.to_pylist())
    for number, row in enumerate(rows, start=1):
        if is_too_deep(row):
            yield Record(name, number, BadRow(TOO_DEEP))
        else:
            cells = {column: _without_nulls(value) for column, value in row.items()}
            yield Record(
                name, number, BadRow(TOO_LARGE) if _count_characters(row) > records.MAX_ROW_CHARACTERS else cells
            )


def _count_characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_count_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object all the keys that any of them has, and a template would print the nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
