"""The numbers of requests that a reply store's shards took."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from drafthead.runtime.files import check_format, read_json, write_json

_COUNTS_FORMAT = 1
_COUNTED = ("requests", "failed", "replies_as_ids", "replies_as_text")


def write_counts(store: Path, shard: str, counts: Counter[str]) -> None:
    """Save one shard's request counts in the reply store, so that the totals survive a resume."""
    write_json(_counts_path(store, shard), {"format": _COUNTS_FORMAT, **{name: counts[name] for name in _COUNTED}})


def total_counts(store: Path, shards: Iterable[str]) -> dict[str, int] | None:
    """Sum the request counts of `shards`. Returns None if none of them came from a server."""
    total: Counter[str] = Counter()
    for path in filter(Path.exists, (_counts_path(store, shard) for shard in shards)):
        counts = read_json(path, "count of requests")
        check_format(counts.pop("format", None), _COUNTS_FORMAT, path)
        total.update(counts)
    return dict(total) or None


def describe_counts(counts: dict[str, int]) -> str:
    return (
        f"The server gave {counts['replies_as_ids']:,} replies as token ids and {counts['replies_as_text']:,} as text. "
        f"Of {counts['requests']:,} requests, {counts['failed']:,} failed and were sent again."
    )


def _counts_path(store: Path, shard: str) -> Path:
    return store / "requests" / f"{shard}.json"
