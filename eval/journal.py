"""Finished pieces of an evaluation, kept so that an interrupted one goes on from there."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from drafthead.runtime.progress import say
from drafthead.runtime.workers import ALONE, Workers

JOURNAL_FORMAT = 2

Entries = dict[str, Any]


class Journal:
    """Each worker appends to a file of its own, and any number of workers can go on from them."""

    def __init__(self, folder: Path, fingerprint: str, workers: Workers = ALONE) -> None:
        self._folder, self._stem, self._workers = folder, f"unfinished-{fingerprint}", workers
        self.earlier = workers.by_leader(self._read)
        self._added: Entries = {}
        if self.earlier:
            say("Going on from where an interrupted run stopped.")

    def add(self, key: str, entry: Any) -> None:
        self._added[key] = entry
        if self._workers.writes:
            with (self._folder / f"{self._stem}-{self._workers.shard}.jsonl").open("a") as file:
                file.write("\n" + json.dumps({"format": JOURNAL_FORMAT, "key": key, "entry": entry}))

    def of_all_workers(self) -> Entries:
        return self.earlier | {key: each for added in self._workers.gather(self._added) for key, each in added.items()}

    def discard(self) -> None:
        for path in self._files():
            path.unlink()

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"{self._stem}*.jsonl"))

    def _read(self) -> Entries:
        entries = {}
        for line in (line for path in self._files() for line in path.read_bytes().splitlines()):
            with suppress(ValueError):  # a line that a kill cut short
                stored = json.loads(line)
                if stored["format"] == JOURNAL_FORMAT:
                    entries[stored["key"]] = stored["entry"]
        return entries
