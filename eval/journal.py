"""Finished batches of an evaluation, kept so that an interrupted one goes on from there."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from drafthead.eval.tally import Tally
from drafthead.runtime.workers import Workers

JOURNAL_FORMAT = 1


class Journal:
    """Each worker appends to a file of its own, and any number of workers can go on from them."""

    def __init__(self, folder: Path, fingerprint: str, workers: Workers) -> None:
        self._folder, self._stem, self._workers = folder, f"unfinished-{fingerprint}", workers
        self.tallies = workers.by_leader(self._read)
        self._added: dict[str, Tally] = {}

    def add(self, key: str, tally: Tally) -> None:
        self._added[key] = tally
        if self._workers.writes:
            with (self._folder / f"{self._stem}-{self._workers.shard}.jsonl").open("a") as file:
                file.write("\n" + json.dumps({"format": JOURNAL_FORMAT, "key": key, "tally": asdict(tally)}))

    def of_all_workers(self) -> dict[str, Tally]:
        return self.tallies | {
            key: tally for added in self._workers.gather(self._added) for key, tally in added.items()
        }

    def discard(self) -> None:
        for path in self._files():
            path.unlink()

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"{self._stem}*.jsonl"))

    def _read(self) -> dict[str, Tally]:
        tallies = {}
        for line in (line for path in self._files() for line in path.read_text().splitlines()):
            with suppress(ValueError):  # a line that a kill cut short
                entry = json.loads(line)
                if entry["format"] == JOURNAL_FORMAT:
                    tallies[entry["key"]] = Tally(**entry["tally"])
        return tallies
