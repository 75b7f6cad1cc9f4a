"""Records which rows of the sources each shard answers, so that none is answered twice when they gain rows."""

from collections.abc import Collection, Sequence
from pathlib import Path

from drafthead.runtime.files import check_format, read_json, write_json

_FORMAT = 1


class ShardRows:
    """One small file for each shard, with the keys of its rows. It is written before the shard is."""

    def __init__(self, folder: Path, may_write: bool) -> None:
        """All ranks work out the same rows for a shard, and only the one that `may_write` records them."""
        self._folder, self._may_write = folder, may_write

    def read(self) -> dict[str, list[str]]:
        """The keys of the rows, by shard."""
        rows = {}
        for path in sorted(self._folder.glob("[!.]*.json")):  # a name with a dot first is still being written
            stored = read_json(path, "list of a shard's rows")
            check_format(stored.get("format"), _FORMAT, path)
            rows[path.stem] = stored["rows"]
        return rows

    def write(self, shard: str, keys: Sequence[str]) -> None:
        if self._may_write:
            write_json(self._folder / f"{shard}.json", {"format": _FORMAT, "rows": list(keys)}, private=True)

    def keep_only(self, shards: Collection[str]) -> None:
        """Free the rows of the shards that were never written, or were dropped."""
        for shard in self.read().keys() - set(shards):
            (self._folder / f"{shard}.json").unlink()
