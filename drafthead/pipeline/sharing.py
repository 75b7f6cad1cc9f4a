"""What of a run may leave the machine. Numbers may; text only where it is known to be nobody's own."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_token

from drafthead.data.sources.spec import Source
from drafthead.eval.report import Report, shareable
from drafthead.formats.origin import LOCAL_TARGET, is_on_hub, without_revisions
from drafthead.model import hub
from drafthead.pipeline.recipe import Recipe
from drafthead.runtime.errors import require
from drafthead.runtime.progress import warn

_RECIPE_SECTIONS = ("head", "data", "train", "distributed", "eval")
_RECIPE_WORDS = {"head.type", "train.optimizer", "eval.rule", "data.overlong"}  # each is one of a few choices
_REPORT_WORDS = {"prompts_from", "environment", "drafter", "rule", "target"}
_TEMPLATE_WORDS = {"low", "medium", "high", "minimal", "none", "auto", "on", "off"}
_SHORTEST_SECRET = 12  # a shorter one could stand in any file by chance


def _is_wordless(value: Any) -> bool:
    return all(map(_is_wordless, value)) if isinstance(value, list | tuple) else not isinstance(value, str | Mapping)


def shared_recipe(recipe: Recipe, template_args: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as a recipe, and under `withheld` the keys that were set but cannot be shown."""
    whole, withheld = asdict(recipe), []
    shared = {key: whole[key] for key in ("format", "seed", "dtype")}
    shared["target"] = recipe.target if is_on_hub(recipe.target) else LOCAL_TARGET
    whole["data"]["template_args"] = dict(template_args)
    if recipe.data.borrows_replies:  # the other data keys had no effect
        whole["data"] = {key: whole["data"][key] for key in ("replies", "template_args")}
    served = ["data.endpoint"] if whole["data"].get("endpoint") else []
    whole["data"] = {key: value for key, value in whole["data"].items() if not key.startswith("endpoint")}
    for section in _RECIPE_SECTIONS:
        shared[section] = {}
        for name, value in whole[section].items():
            key, value = f"{section}.{name}", list(value) if isinstance(value, tuple) else value
            kept = _shared_value(key, value)
            if value and (kept is None or (isinstance(value, list | dict) and len(kept) < len(value))):
                withheld.append(key)
            if kept is not None:
                shared[section][name] = kept
    return shared | {"withheld": withheld + served}


def _shared_value(key: str, value: Any) -> Any:
    if _is_wordless(value) or key in _RECIPE_WORDS or (key == "data.replies" and value in ("generate", "keep")):
        return value
    if key == "head.init":
        return value if hub.is_id(value) else None
    if key == "data.sources":
        return [_shared_source(source) for source in map(Source.of, value) if source.hub_id] or None
    return _shared_template_args(value) if key == "data.template_args" else None


def _shared_source(source: Source) -> dict[str, Any]:
    options = {key: getattr(source, key) for key in ("config", "split", "revision", "streaming", "limit", "weight")}
    return {"path": source.hub_id, **{key: value for key, value in options.items() if value}, **source.columns}


def _shared_template_args(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in arguments.items()
        if _is_wordless(value) or (isinstance(value, str) and value in _TEMPLATE_WORDS)
    }


def shared_about(about: Mapping[str, Any], target: str) -> dict[str, Any]:
    """A head's `drafthead` entry. `target` is a Hub id, or `LOCAL_TARGET`."""
    shared = dict(about)
    if "target" in about:
        shared["target"] = _named(about["target"], target)
    arguments = about.get("template_args", {})
    shared["template_args"] = _shared_template_args(arguments)
    if withheld := sorted(arguments.keys() - shared["template_args"].keys()):
        warn(
            f"The template arguments {', '.join(withheld)} hold text, so they are not published. "
            "Whoever uses the head must give them with --template-args."
        )
        shared["withheld_template_args"] = withheld
    return shared


def _named(identity: Mapping[str, Any], target: str) -> dict[str, Any]:
    is_same = without_revisions(identity["name"]) == target
    return {**identity, "name": target, "revision": identity["revision"] if is_same else None}


def shared_report(report: Report, target: str) -> Report:
    def without_text(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: inner if key in _REPORT_WORDS else without_text(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [without_text(item) for item in value if not isinstance(item, str)]
        return None if isinstance(value, str) else value

    report = shareable(report)
    rows = {name: without_text(row) for name, row in report["workloads"].items()}  # whose names are not keys of ours
    shared: Report = without_text(report) | {"workloads": rows}
    settings = report["settings"]
    shared["settings"] |= {
        "target": _named(settings["target"], target),
        "template_args": _shared_template_args(settings["template_args"]),
        "data": None,
    }
    return shared


def check_holds_no_secret(files: Iterable[Path], folders: Iterable[Path]) -> None:
    """A last look at the text files, for what must not be in them whichever way it came."""
    secrets = {get_token() or "": "your Hub token", **{str(folder.resolve()): "a local path" for folder in folders}}
    if "huggingface.co" not in constants.ENDPOINT:
        secrets[constants.ENDPOINT] = "the Hub's endpoint"
    for path in files:
        if path.suffix not in (".safetensors", ".gguf", ".png"):
            text = path.read_text(encoding="utf-8", errors="replace")
            for secret, what in secrets.items():
                require(
                    len(secret) < _SHORTEST_SECRET or secret not in text,
                    f"{path.name} would hold {what}, so nothing was uploaded. Remove it from the head's own files.",
                )
