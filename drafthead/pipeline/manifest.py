"""A run's manifest, run.json: which names in its folder the run owns, and what each stage's results were made with."""

import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from drafthead.heads.families import FAMILIES
from drafthead.pipeline.recipe import Recipe
from drafthead.pipeline.sizing import BUDGET
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import check_format, read_bytes, write_json
from drafthead.runtime.ownership import FILES, in_the_way, read_index

MANIFEST_FORMAT = 1

MayChange = Mapping[str, Callable[[Any, Any], bool]]  # by key: whether a run can grow from one value to another

# What each stage may write. Reports and exports are not here, since they list their own files.
_WRITTEN_BY = {
    "fetch": ("data/index.sqlite", "data/kept-out.json"),
    "prompts": ("prompts",),
    "replies": ("prompts", "replies", "trained-prompts.safetensors"),
    "train": ("train", "head", "metrics.jsonl", "metrics.png", "target.json"),
    "eval": ("prompts",),
    "publish": (),
}
_OPENINGS = {
    "metrics.jsonl": rb'{"format": \d+, "step": ',
    "metrics.png": rb"\x89PNG.*Matplotlib",
    "target.json": rb'{\s+"format": \d+,\s+"target": ',
}
# The folders with each stage's results. A stage's results are made from those of the stages before it.
_RESULT_FOLDERS = {"prompts": ("prompts",), "replies": ("replies",), "train": ("train", "head")}

# A run keeps these when a later command leaves them out. Some of what it chose is valid only with the Markov head.
_REMEMBERED = (BUDGET, "train.epochs", "head.markov_rank")


class RunManifest:
    def __init__(self, output: Path) -> None:
        self._output, self._path = output, output / "run.json"
        self._content: dict[str, Any] = {"format": MANIFEST_FORMAT, FILES: [], "stages": {}}
        if os.path.lexists(self._path):
            content = read_index(self._path)
            if "format" not in content or not isinstance(content.get("stages"), dict):
                raise in_the_way([self._path], "choose another output")
            check_format(content["format"], MANIFEST_FORMAT, self._path)
            # The first release wrote no list, and owned every name.
            self._content = {FILES: _names(_WRITTEN_BY)} | content
        self._stages: dict[str, Any] = self._content["stages"]

    def check_free(self, stages: Collection[str]) -> None:
        """Refuse if the user has anything under a name that these stages write."""
        paths = {name: self._output / name for name in _names(["fetch", *stages])}
        taken = [
            path
            for name, path in paths.items()
            if _holds_anything(path) and not (name in self._content[FILES] and _has_our_content(path))
        ]
        if taken:
            raise in_the_way(taken, "choose another output")

    def claim(self, stages: Collection[str]) -> None:
        """Record the names that these stages write as the run's own. Call it before anything is written under them."""
        self.check_free(stages)
        self._content[FILES] = sorted({*self._content[FILES], *_names(["fetch", *stages])})
        write_json(self._path, self._content)

    def hours(self, recipe: Recipe) -> float | None:
        """The time that the recorded token budget was worked out for.

        The first release had no `hours`, and its recipes for GPUs have gained them. They must not change its runs.
        """
        of_file = None if "hours" in recipe.overridden else recipe.hours
        hours: float | None = self._content.get("hours", of_file if self._stages else None)
        return hours

    def made_with(self, stage: str) -> dict[str, Any]:
        return dict(self._stages.get(stage, {}))

    def chosen(self, keys: Collection[str], recipe: Recipe) -> dict[str, Any]:
        """The values that the run chose for `keys`, if it has any results. A few that the user set count as chosen.

        The first release recorded no choices, so all values that its results were made with count.
        """
        if not any(map(self._folders_with_results, _RESULT_FOLDERS)):
            return {}
        made_with = self.made_with("replies") | self.made_with("train")
        remembered = {key: made_with[key] for key in _REMEMBERED if key in made_with}
        chosen = remembered | self._content.get("chosen", made_with)
        other_budget = BUDGET in recipe.given and recipe.data.token_budget != made_with.get(BUDGET)
        is_resized = other_budget or recipe.hours not in (None, self.hours(recipe))
        is_same_head = not recipe.other_heads and _is_same_head(recipe, made_with)
        # A head that has not begun to train is sized anew for another amount of data.
        keeps_head = is_same_head and (self._folders_with_results("train") or not is_resized)
        sections = ("data.", "head.", "train.") if keeps_head else ("data.",)
        return {key: value for key, value in chosen.items() if key in keys and key.startswith(sections)}

    def choices_for_head(self) -> dict[str, Any]:
        """All that was chosen for the head in this folder, if there is one."""
        chosen = self._content.get("chosen", self.made_with("train"))
        return {key: value for key, value in chosen.items() if key.startswith(("head.", "train."))}

    def record(
        self, dependencies: Mapping[str, Mapping[str, Any]], may_change: MayChange, may_redo: bool, **more: Any
    ) -> None:
        """Record `more`, and the settings that each stage depends on. Refuse if its results were made with others.

        `may_redo` says whether this run has stages that make results, and only chooses the advice in the message.
        """
        stages = json.loads(json.dumps(dependencies))
        for stage, depends in stages.items():
            if self._folders_with_results(stage):
                self._check(stage, depends, may_change, may_redo)
                stages[stage] = self._stages[stage] | depends
        self._stages |= stages
        self._content |= more
        write_json(self._path, self._content)

    def _check(self, stage: str, depends: Mapping[str, Any], may_change: MayChange, may_redo: bool) -> None:
        folder = self._folders_with_results(stage)[-1]
        require(stage in self._stages, f"{folder} holds files that this run did not write. Choose another output.")
        before = _head_defaults(self._stages[stage]) | self._stages[stage]
        # A key may be on one side only: a login node records no dtype, and releases add keys with harmless defaults.
        changed = [key for key in depends if key in before and before[key] != depends[key]]
        changed = [key for key in changed if not (key in may_change and may_change[key](before[key], depends[key]))]
        if not changed:
            return
        later = list(_RESULT_FOLDERS)[list(_RESULT_FOLDERS).index(stage) :]
        folders = [path for each in later for path in self._folders_with_results(each)]
        if stage != "train":  # the heads of a list in `head.type` are made from these results too
            heads = (self._output / name for name in FAMILIES if (self._output / name / self._path.name).is_file())
            folders += [path for head in heads for path in RunManifest(head)._folders_with_results("train")]
        stale = " ".join(shlex.quote(str(path)) for path in folders)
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
        folders = [self._output / name for name in _RESULT_FOLDERS[stage]]
        return [folder for folder in folders if any(path.is_file() for path in folder.glob("*"))]


def _is_same_head(recipe: Recipe, made_with: Mapping[str, Any]) -> bool:
    """What was chosen for one head may be wrong for another, as DSpark's confidence head is for plain DFlash."""
    settings = json.loads(json.dumps(asdict(recipe.head)))
    # The record of a head from `head.init` holds that head's own settings, whatever the user gave.
    given = [] if recipe.head.init else [name for name in settings if f"head.{name}" in recipe.given]
    is_unchanged = all(made_with.get(f"head.{name}", settings[name]) == settings[name] for name in given)
    return is_unchanged and made_with.get("head.type") == recipe.head.type


def _head_defaults(made_with: Mapping[str, Any]) -> dict[str, Any]:
    """A head that is older than one of its family's keys has that key's default, unless `head.init` decided it."""
    if made_with.get("head.init") or (name := made_with.get("head.type")) not in FAMILIES:
        return {}
    return {f"head.{key}": value for key, value in asdict(FAMILIES[name].Settings(type=name)).items()}


def _names(stages: Collection[str]) -> list[str]:
    return sorted({name for stage in stages for name in _WRITTEN_BY[stage]})


def _has_our_content(path: Path) -> bool:
    """These files outlive the results that they belong to, so a claim alone does not show that they are still ours."""
    if path.name not in _OPENINGS:
        return True
    opening = read_bytes(path, "run's file", 100)
    return not opening or re.match(_OPENINGS[path.name], opening, re.DOTALL) is not None


def _holds_anything(path: Path) -> bool:
    """An empty folder counts as free, so that a link to one on a larger disk can be made beforehand."""
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)
