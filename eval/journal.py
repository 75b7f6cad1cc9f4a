"""Finished batches of an evaluation, kept so that an interrupted one goes on from there."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from drafthead.eval.tally import Tally

JOURNAL_FORMAT = 1


class Journal:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        self._path = folder / f"unfinished-{fingerprint}.jsonl"
        self.tallies: dict[str, Tally] = {}
        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            with suppress(ValueError):  # a line that a kill cut short
                entry = json.loads(line)
                if entry["format"] == JOURNAL_FORMAT:
                    self.tallies[entry["key"]] = Tally(**entry["tally"])

    def add(self, key: str, tally: Tally) -> None:
        self.tallies[key] = tally
        with self._path.open("a") as file:
            file.write("\n" + json.dumps({"format": JOURNAL_FORMAT, "key": key, "tally": asdict(tally)}))

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
