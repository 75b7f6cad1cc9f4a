"""The recipe: all settings of a run, validated key by key."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from drafthead.data.settings import DataSettings
from drafthead.eval.settings import EvalSettings
from drafthead.heads.base import HeadSettings
from drafthead.heads.families import family
from drafthead.model.device import DtypeName
from drafthead.model.loading import BackendName
from drafthead.pipeline.recipe_file import Entry, RecipeFile
from drafthead.publishing.publish import PublishSettings
from drafthead.runtime.errors import InputError, nearest, require
from drafthead.runtime.files import user_path
from drafthead.runtime.hashing import digest
from drafthead.runtime.http_client import KEY_VARIABLE, check_address
from drafthead.runtime.progress import warn
from drafthead.runtime.tracking import WandbSettings
from drafthead.training.settings import DistributedSettings, TrainSettings

RECIPE_FORMAT = 1
_KEY_VARIABLE = "data.endpoint_key_env"

Stage = Literal["fetch", "prompts", "replies", "train", "eval", "publish"]


@dataclass(frozen=True)
class Recipe:
    target: str
    head: HeadSettings
    format: int = RECIPE_FORMAT
    output: str | None = None
    seed: int = 0
    dtype: DtypeName = "auto"
    device: str = "auto"
    backend: BackendName = "auto"
    stages: tuple[Stage, ...] = get_args(Stage)
    data: DataSettings = field(default_factory=DataSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    distributed: DistributedSettings = field(default_factory=DistributedSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    publish: PublishSettings = field(default_factory=PublishSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def __post_init__(self) -> None:
        require(self.stages, f"stages is empty. Name some of: {', '.join(get_args(Stage))}.")

    @property
    def runs_target(self) -> bool:
        """Otherwise the stages need no GPU and no further ranks, as on a cluster's login node."""
        return not set(self.stages) <= {"fetch", "publish"}


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a path or a bundled recipe's name; `overrides` are `key=value` words."""
    file = RecipeFile(name)
    entries = file.entries(overrides)
    version = entries["format"].value(as_text=True) if "format" in entries else str(RECIPE_FORMAT)
    require(
        version == str(RECIPE_FORMAT),
        f"The recipe has format {version}, and this drafthead reads format {RECIPE_FORMAT}. Upgrade drafthead.",
    )
    entries.setdefault("head.type", Entry.from_command_line("eagle3"))
    head_settings = family(_convert("head.type", entries["head.type"], str)).Settings
    known = dict(_keys(Recipe, "", head_settings))
    values: dict[str, Any] = {}
    for key, entry in entries.items():
        if key not in known:
            raise InputError(f"Unknown key {key}{entry.where}. {_suggestion(key, list(known))}")
        values[key] = _convert(key, entry, known[key])
    values[_KEY_VARIABLE] = _key_variable(entries, values)
    recipe: Recipe = _build(Recipe, "", values, head_settings)
    return replace(recipe, output=recipe.output or _default_output(file.path.stem, recipe))


def _key_variable(entries: Mapping[str, Entry], values: Mapping[str, Any]) -> str | None:
    """A recipe may be a stranger's, so only the command line can have a key sent."""
    typed = {key for key, entry in entries.items() if not entry.from_file}
    named: str | None = values.get(_KEY_VARIABLE)
    if _KEY_VARIABLE in typed:
        return named
    used = KEY_VARIABLE if "data.endpoint" in typed else None
    if named and named != used and values.get("data.endpoint"):
        check_address(values["data.endpoint"], named)  # the message below must not repeat a key
        warn(
            f"The recipe's {_KEY_VARIABLE} is passed over, since a recipe file never gets a key sent. "
            f"To send that one, add {_KEY_VARIABLE}={named} to the command line."
        )
    return used


def _sections(kind: type, head_settings: type) -> dict[str, Any]:
    return {name: head_settings if hint is HeadSettings else hint for name, hint in get_type_hints(kind).items()}


def _keys(kind: type, prefix: str, head_settings: type) -> Iterator[tuple[str, Any]]:
    for name, hint in _sections(kind, head_settings).items():
        if isinstance(hint, type) and is_dataclass(hint):
            yield from _keys(hint, f"{prefix}{name}.", head_settings)
        else:
            yield prefix + name, hint


def _build(kind: type, prefix: str, values: dict[str, Any], head_settings: type) -> Any:
    arguments = {}
    hints = _sections(kind, head_settings)
    for each in fields(kind):
        key = prefix + each.name
        if is_dataclass(hints[each.name]):
            arguments[each.name] = _build(hints[each.name], f"{key}.", values, head_settings)
        elif key in values:
            arguments[each.name] = values[key]
        else:
            has_default = each.default is not MISSING or each.default_factory is not MISSING
            require(has_default, f"The recipe has no {key}. Add it, or pass {key}=... after the recipe's name.")
    return kind(**arguments)


def _suggestion(key: str, known: list[str]) -> str:
    if inside := [each for each in known if each.startswith(f"{key}.")]:
        return f"It is a section: set one of its keys, such as {inside[0]}."
    elsewhere = [each for each in known if each.rpartition(".")[2] == key.rpartition(".")[2]]
    guess = " or ".join(elsewhere) or nearest(key, known)
    return f"Did you mean {guess}?" if guess else f"The keys are: {', '.join(known)}."


def _convert(key: str, entry: Entry, hint: Any) -> Any:
    """Scalars arrive as the text that was typed, so `007` stays a name and `3e-3` becomes a number."""
    options = (hint, *get_args(hint))
    if get_origin(hint) is dict:
        value = entry.value(as_text=False) or {}
        try:
            return json.loads(json.dumps(value, default=str)) if isinstance(value, dict) else _refuse(key, entry)
        except TypeError:
            return _refuse(key, entry, "its keys should be text")
    value = entry.value(as_text=True)
    if any(get_origin(option) is tuple for option in options) and not isinstance(value, list):
        value = _listed(value) if value is not None or type(None) not in options else None
    elif get_origin(hint) is Literal and isinstance(value, str):
        value = value.lower()
    elif int in options and isinstance(value, str) and re.fullmatch(r"\d{1,9}(\.\d+)?[eE]\+?1?\d", value):
        value = float(value)
    try:
        return TypeAdapter(hint, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
    except ValidationError as error:
        return _refuse(key, entry, error.errors()[0]["msg"].partition(", unable")[0].replace("Input", "it", 1))


def _listed(value: Any) -> Any:
    if not isinstance(value, str):
        return [] if value is None else value
    return [value] if os.path.exists(value) else [item.strip() for item in value.split(",")]  # noqa: PTH110 (never raises)


def _refuse(key: str, entry: Entry, reason: str = "it should be a mapping") -> Any:
    raise InputError(f"Bad value {entry.value(as_text=True)!r} for {key}{entry.where}: {reason}.")


def _default_output(name: str, recipe: Recipe) -> str:
    """Another target than that of the family's bundled recipe gets another folder."""
    if recipe.target == RecipeFile.bundled(recipe.head.type).entries(())["target"].value(as_text=True):
        return f"runs/{name}"
    folder = user_path(recipe.target).resolve()
    model = f"{folder.name}-{digest(str(folder))[:6]}" if folder.is_dir() else recipe.target
    return f"runs/{name}-" + re.sub(r"[^\w.-]+", "-", model)
