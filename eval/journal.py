"""The finished batches of an evaluation, kept on disk so that an interrupted one can resume."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from drafthead.runtime.distributed import SINGLE_PROCESS, Ranks
from drafthead.runtime.files import PRIVATE
from drafthead.runtime.progress import say

JOURNAL_FORMAT = 2

Entries = dict[str, Any]


class Journal:
    """Each rank appends to a file of its own, and any number of ranks can resume from those files."""

    def __init__(self, folder: Path, name: str, ranks: Ranks = SINGLE_PROCESS, target: str | None = None) -> None:
        """`name` is a hash of the settings. Stored lines with another `target` fingerprint are ignored."""
        self._folder, self._stem, self._ranks, self._target = folder, f"unfinished-{name}", ranks, target
        self.earlier = ranks.on_main_process(self._read)
        self._added: Entries = {}
        if self.earlier:
            say("Going on from where an interrupted run stopped.")

    def add(self, key: str, entry: Any) -> None:
        self._added[key] = entry
        if self._ranks.is_group_main:
            path = self._folder / f"{self._stem}-{self._ranks.dp_rank}.jsonl"
            path.touch(PRIVATE)  # it holds replies
            line = {"format": JOURNAL_FORMAT, "target": self._target, "key": key, "entry": entry}
            with path.open("a") as file:
                file.write("\n" + json.dumps(line))

    def gather(self) -> Entries:
        """The entries of earlier runs and of all ranks."""
        by_rank = self._ranks.gather_from_groups(self._added)
        return self.earlier | {key: entry for added in by_rank for key, entry in added.items()}

    def discard(self) -> None:
        for path in self._files():
            path.unlink()

    def _files(self) -> list[Path]:
        found = self._folder.glob(f"{self._stem}-*.jsonl")
        return sorted(path for path in found if path.stem.removeprefix(f"{self._stem}-").isdecimal())

    def _read(self) -> Entries:
        entries = {}
        for line in (line for path in self._files() for line in path.read_bytes().splitlines()):
            with suppress(ValueError):  # a line that a kill cut short
                stored = json.loads(line)
                if stored["format"] == JOURNAL_FORMAT and stored.get("target", self._target) == self._target:
                    entries[stored["key"]] = stored["entry"]
        return entries
