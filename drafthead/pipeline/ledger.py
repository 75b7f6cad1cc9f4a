"""What each stage's results were made with, so that changed settings never reuse or overwrite them."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import PARTIAL_SUFFIX, check_format, read_json, write_json

LEDGER_FORMAT = 1

# In order: each stage's results are made from those of the ones before.
_FOLDERS = {"prompts": ("prompts",), "replies": ("replies",), "train": ("train", "head")}
# What a run did whose record is older than these keys.
_UNLESS_RECORDED: dict[str, Any] = {"head.copying": False, "head.mlp_share": 1.0, "head.middle_tap": 0.5}
_UNLESS_RECORDED |= {"train.momentum": 0.95, "train.muon_rows": None, "train.loss_tokens": None}


class Ledger:
    def __init__(self, output: Path) -> None:
        self._output, self._path = output, output / "run.json"
        self._stages: dict[str, Any] = {}
        if self._path.exists():
            content = read_json(self._path, "run's record")
            check_format(content.get("format"), LEDGER_FORMAT, self._path)
            self._stages = content["stages"]

    def record(self, wanted: Mapping[str, Mapping[str, Any]], target: Mapping[str, Any], may_redo: bool) -> None:
        """Write down what each stage depends on, unless it already has results that were made otherwise."""
        stages = json.loads(json.dumps(wanted))
        for stage, depends in stages.items():
            if self._folders_with_results(stage):
                self._check(stage, depends, may_redo)
                stages[stage] = self._stages[stage] | depends
        self._stages |= stages
        write_json(self._path, {"format": LEDGER_FORMAT, "target": target, "stages": self._stages})

    def _check(self, stage: str, depends: Mapping[str, Any], may_redo: bool) -> None:
        folder = self._folders_with_results(stage)[-1]
        require(stage in self._stages, f"{folder} holds files that this run did not write. Choose another output.")
        before = _UNLESS_RECORDED | self._stages[stage]
        # A key that one side lacks does not matter to it, or came later with a default that changes nothing.
        changed = [key for key in depends if key in before and before[key] != depends[key]]
        if not changed:
            return
        later = list(_FOLDERS)[list(_FOLDERS).index(stage) :]
        stale = " ".join(shlex.quote(str(path)) for each in later for path in self._folders_with_results(each))
        has_replies = stage == "train" and self._folders_with_results("replies")
        reuse = f" (data.replies={shlex.quote(str(self._output))} reuses the replies)" if has_replies else ""
        differences = "; ".join(
            f"{key} was {json.dumps(before[key])}, now {json.dumps(depends[key])}" for key in changed
        )
        fix = f"Set output to a new folder{reuse}, or delete {stale} to make it again."
        if not may_redo:
            fix = "Pass the settings that it was made with, or measure the head with `drafthead eval`."
        raise InputError(f"{folder} was made with other settings: {differences}. {fix}")

    def _folders_with_results(self, stage: str) -> list[Path]:
        folders = [self._output / name for name in _FOLDERS[stage]]
        return [
            folder
            for folder in folders
            if any(path.is_file() and path.suffix != PARTIAL_SUFFIX for path in folder.glob("*"))
        ]
