"""Removing private text from what gets published. Numbers are kept, and text only under keys known to be harmless."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_token

from drafthead.data.settings import SERVER_KEYS
from drafthead.data.sources.spec import Source
from drafthead.eval.report import HELD_OUT_ROWS, Report, verdict, without_prompt_fields
from drafthead.formats.head import holds_no_text, public_template_args
from drafthead.formats.origin import LOCAL_TARGET, is_on_hub, without_revisions
from drafthead.model import hub
from drafthead.runtime.errors import require
from drafthead.runtime.ownership import FILES

_RECIPE_SECTIONS = ("head", "data", "train", "distributed", "eval")
_PUBLIC_RECIPE_KEYS = {
    "head.type",
    "train.optimizer",
    "eval.rule",
    "data.overlong",
}  # each holds one of a few fixed words
_PUBLIC_REPORT_KEYS = {"prompts_from", "environment", "drafter", "rule", "target"}
_SHORTEST_SECRET = 12  # a shorter string could occur in any file by coincidence


def shared_recipe(recipe: Mapping[str, Any], template_args: Mapping[str, Any]) -> dict[str, Any]:
    """The public part of `asdict(recipe)`. Its key `withheld` lists the settings that were given but are private."""
    whole, withheld = deepcopy(dict(recipe)), []
    shared = {key: whole[key] for key in ("format", "seed", "dtype")}
    shared["target"] = recipe["target"] if is_on_hub(recipe["target"]) else LOCAL_TARGET
    whole["data"]["template_args"] = dict(template_args)
    if recipe["data"]["replies"] not in ("generate", "keep"):  # another run's replies, so no other data key applied
        whole["data"] = {key: whole["data"][key] for key in ("replies", "template_args")}
    endpoint = ["data.endpoint"] if whole["data"].get("endpoint") else []
    whole["data"] = {key: value for key, value in whole["data"].items() if key not in SERVER_KEYS}
    for section in _RECIPE_SECTIONS:
        shared[section] = {}
        for name, value in whole[section].items():
            key, value = f"{section}.{name}", list(value) if isinstance(value, tuple) else value
            kept = _shared_value(key, value)
            if value and (kept is None or (isinstance(value, list | dict) and len(kept) < len(value))):
                withheld.append(key)
            if kept is not None:
                shared[section][name] = kept
    return shared | {"withheld": withheld + endpoint}


def _shared_value(key: str, value: Any) -> Any:
    """The public part of a setting's value, or None if it has none."""
    if holds_no_text(value) or key in _PUBLIC_RECIPE_KEYS or (key == "data.replies" and value in ("generate", "keep")):
        return value
    if key == "head.init":
        return value if hub.is_id(value) else None
    if key == "data.sources":
        return [_shared_source(source) for source in map(Source.of, value) if source.hub_id] or None
    return public_template_args(value) if key == "data.template_args" else None


def _shared_source(source: Source) -> dict[str, Any]:
    """A Hub data set with all its options except `name`, which is the user's own text and changes no result."""
    options = {key: value for key, value in asdict(source).items() if value and key not in ("path", "name", "columns")}
    return {"path": source.hub_id, **options, **source.columns}


def shared_metadata(metadata: Mapping[str, Any], target: str) -> dict[str, Any]:
    """An export's metadata with its target renamed to `target`, which is a Hub id or `LOCAL_TARGET`."""
    return {**metadata, "target": _renamed(metadata["target"], target)} if "target" in metadata else dict(metadata)


def _renamed(identity: Mapping[str, Any], target: str) -> dict[str, Any]:
    is_same = without_revisions(identity["name"]) == target
    return {**identity, "name": target, "revision": identity["revision"] if is_same else None}


def shared_report(report: Report, target: str) -> Report:
    def without_text(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: inner if key in _PUBLIC_REPORT_KEYS else without_text(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [without_text(item) for item in value if not isinstance(item, str)]
        return None if isinstance(value, str) else value

    report = without_prompt_fields(report)
    names = _public_names(report)
    rows = {names[name]: without_text(row) for name, row in report["workloads"].items()}
    shared: Report = without_text(report) | {"workloads": rows}
    shared.pop(FILES, None)
    settings = report["settings"]
    shared["settings"] |= {
        "target": _renamed(settings["target"], target),
        "template_args": public_template_args(settings["template_args"]),
        "data": None,
    }
    return shared | {
        "verdict": verdict(shared)
    }  # it may name workloads, so it is written again with their public names


def _public_names(report: Report) -> dict[str, str]:
    """Held-out rows are grouped by the user's `workload` column, so those groups are numbered instead."""
    names = list(report["workloads"])
    if report["prompts_from"] != HELD_OUT_ROWS:
        return {name: name for name in names}
    return {name: f"held-out {number}" if len(names) > 1 else "held-out" for number, name in enumerate(names, start=1)}


def is_text_file(path: Path) -> bool:
    return path.suffix not in (".safetensors", ".gguf", ".png")


def check_holds_no_secret(files: Iterable[Path], folders: Iterable[Path]) -> None:
    """The last check before an upload: no text file may hold the Hub token, a mirror's URL or one of `folders`."""
    secrets = {get_token() or "": "your Hub token", **{str(folder.resolve()): "a local path" for folder in folders}}
    if "huggingface.co" not in constants.ENDPOINT:
        secrets[constants.ENDPOINT] = "the Hub's endpoint"
    for path in files:
        if is_text_file(path):
            text = path.read_text(encoding="utf-8", errors="replace")
            for secret, what in secrets.items():
                require(
                    len(secret) < _SHORTEST_SECRET or secret not in text,
                    f"{path.name} would hold {what}, so nothing was uploaded. Remove it from the head's own files.",
                )
