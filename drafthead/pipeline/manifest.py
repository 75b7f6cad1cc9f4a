"""A run's record: which files in its folder are its own, and what each stage's results were made with."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import check_format, write_json
from drafthead.runtime.ownership import FILES, in_the_way, read_index

MANIFEST_FORMAT = 1

# What each stage may write. Reports and exports are not here, since they list their own files.
_WRITTEN_BY = {
    "fetch": ("data/index.sqlite", "data/kept-out.json"),
    "prompts": ("prompts",),
    "replies": ("prompts", "replies", "trained-prompts.safetensors"),
    "train": ("train", "head", "metrics.jsonl", "metrics.png", "target.json"),
    "eval": ("prompts",),
    "publish": (),
}
# In order: each stage's results are made from those of the ones before.
_FOLDERS = {"prompts": ("prompts",), "replies": ("replies",), "train": ("train", "head")}


class RunManifest:
    def __init__(self, output: Path) -> None:
        self._output, self._path = output, output / "run.json"
        self._content: dict[str, Any] = {"format": MANIFEST_FORMAT, FILES: [], "stages": {}}
        if os.path.lexists(self._path):
            content = read_index(self._path)
            if "format" not in content or not isinstance(content.get("stages"), dict):
                raise in_the_way([self._path], "choose another output")
            check_format(content["format"], MANIFEST_FORMAT, self._path)
            self._content = {FILES: _names(_WRITTEN_BY)} | content  # a record without the list claims them all
        self._stages: dict[str, Any] = self._content["stages"]

    def check_free(self, stages: Iterable[str]) -> None:
        """Refuse if the user has anything under a name that these stages write and the run has not claimed."""
        unclaimed = (self._output / name for name in _names(["fetch", *stages]) if name not in self._content[FILES])
        if taken := [path for path in unclaimed if _holds_anything(path)]:
            raise in_the_way(taken, "choose another output")

    def claim(self, stages: Iterable[str]) -> None:
        """Record those names as the run's own, before anything is written under them."""
        stages = list(stages)
        self.check_free(stages)
        self._content[FILES] = sorted({*self._content[FILES], *_names(["fetch", *stages])})
        write_json(self._path, self._content)

    def record(self, wanted: Mapping[str, Mapping[str, Any]], target: Mapping[str, Any], may_redo: bool) -> None:
        """Write down what each stage depends on, unless it already has results that were made otherwise."""
        stages = json.loads(json.dumps(wanted))
        for stage, depends in stages.items():
            if self._folders_with_results(stage):
                self._check(stage, depends, may_redo)
                stages[stage] = self._stages[stage] | depends
        self._stages |= stages
        write_json(self._path, self._content | {"target": target})

    def _check(self, stage: str, depends: Mapping[str, Any], may_redo: bool) -> None:
        folder = self._folders_with_results(stage)[-1]
        require(stage in self._stages, f"{folder} holds files that this run did not write. Choose another output.")
        before = self._stages[stage]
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
        return [folder for folder in folders if any(path.is_file() for path in folder.glob("*"))]


def _names(stages: Iterable[str]) -> list[str]:
    return sorted({name for stage in stages for name in _WRITTEN_BY[stage]})


def _holds_anything(path: Path) -> bool:
    """An empty folder does not, so a link to one on a larger disk can be made beforehand."""
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)
