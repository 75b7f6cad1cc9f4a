"""The recipe, which holds all settings of a run.

pydantic checks the types. The sections are plain dataclasses that check their own ranges, so that training and
decoding run without pydantic.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Any, Generic, Literal, get_args

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypeVar

from drafthead.data.settings import DataSettings
from drafthead.eval.settings import EvalSettings
from drafthead.heads.base import HeadSettings
from drafthead.heads.families import FAMILIES, family
from drafthead.model.device import DtypeName
from drafthead.model.loading import BackendName
from drafthead.pipeline.recipe_file import BUNDLED, SECTIONS, TEMPLATE_ARGS, Entry, find_recipe, read_entries
from drafthead.publishing.publish import PublishSettings
from drafthead.runtime.errors import InputError, nearest, require
from drafthead.runtime.files import user_path
from drafthead.runtime.hashing import digest
from drafthead.runtime.http_client import KEY_VARIABLE, check_key_variable
from drafthead.runtime.progress import warn
from drafthead.runtime.tracking import WandbSettings
from drafthead.training.settings import DistributedSettings, TrainSettings

RECIPE_FORMAT = 1
_NOT_KEYS = ("given", "overridden", "other_heads")  # fields of a recipe that loading it fills in
_KEY_ENV = "data.endpoint_key_env"
_RUN_PROGRAMS = ("data.engine_path", "data.engine_args")

Stage = Literal["fetch", "prompts", "replies", "train", "eval", "publish"]
FamilySettings = TypeVar("FamilySettings", bound=HeadSettings, default=HeadSettings)


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass(frozen=True)
class Recipe(Generic[FamilySettings]):
    target: str
    head: FamilySettings  # the settings class of the family that `head.type` names
    format: int = RECIPE_FORMAT
    output: str | None = None
    hours: float | None = None  # the time for the whole run, which sets the token budget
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
    # The keys that the file or the command line set. Some of the others are chosen for the job, in sizing.py.
    given: tuple[str, ...] = field(default=(), compare=False)
    overridden: tuple[str, ...] = field(default=(), compare=False)  # those that the command line set
    other_heads: tuple[Any, ...] = ()  # the settings of the further families that `head.type` lists

    def __post_init__(self) -> None:
        require(self.stages, f"stages is empty. Name some of: {', '.join(get_args(Stage))}.")
        require(self.hours is None or 0 < self.hours <= 1e5, f"hours must be above 0, up to 100,000, not {self.hours}.")

    @property
    def heads(self) -> tuple[HeadSettings, ...]:
        return self.head, *self.other_heads

    def settings(self) -> dict[str, Any]:
        """The value of every key, by section."""
        return {name: value for name, value in asdict(self).items() if name not in _NOT_KEYS}

    @property
    def runs_target(self) -> bool:
        """Whether any stage runs the target. If none does, as on a login node, one CPU process is enough."""
        return not set(self.stages) <= {"fetch", "publish"}


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a path or a bundled recipe's name; `overrides` are `key=value` words."""
    path = find_recipe(name)
    entries = read_entries(path, overrides)
    version = entries["format"].as_text() if "format" in entries else str(RECIPE_FORMAT)
    require(
        version == str(RECIPE_FORMAT),
        f"The recipe has format {version}, and this drafthead reads format {RECIPE_FORMAT}. Upgrade drafthead.",
    )
    # Scalars go to pydantic as the text that was typed, so `007` stays a name and `3e-3` becomes a number.
    values = {"head.type": "eagle3"} | {key: entry.as_text() for key, entry in entries.items()}
    families = _families(values["head.type"])
    if "head.type" in entries and not entries["head.type"].from_file:
        # The file's own family may have keys that the one on the command line lacks.
        foreign = {key for each in FAMILIES.values() for key in _head_keys(each.Settings)}
        foreign -= {key for each in families.values() for key in _head_keys(each)}
        entries = {key: entry for key, entry in entries.items() if not (key in foreign and entry.from_file)}
    _refuse_unknown_keys(entries, families.values())
    for key in _RUN_PROGRAMS:
        require(
            not (values.get(key) and entries[key].from_file),
            f"A recipe file cannot set {key}, since that decides which code runs. Give it on the command line.",
        )
    if TEMPLATE_ARGS in entries:
        values[TEMPLATE_ARGS] = _template_args(entries[TEMPLATE_ARGS])
    if _KEY_ENV not in entries or entries[_KEY_ENV].from_file:
        values[_KEY_ENV] = _implied_key_variable(entries, values)
    recipe, *further = (_for_family(name, settings, values, entries) for name, settings in families.items())
    require(
        not further or not (recipe.head.init or recipe.publish.repo_id),
        "head.init and publish.repo_id are for one head, and head.type lists several. Remove them, or name one type.",
    )
    output = recipe.output or _default_output(path.stem, recipe)
    overridden = tuple(key for key, entry in entries.items() if not entry.from_file)
    return replace(
        recipe,
        output=output,
        given=tuple(entries),
        overridden=overridden,
        other_heads=tuple(each.head for each in further),
    )


def _families(types: Any) -> dict[str, type[HeadSettings]]:
    names = types if isinstance(types, list) else str(types).split(",")
    require(names, f"head.type is empty. Name one or more of: {', '.join(FAMILIES)}.")
    return {name: family(name).Settings for name in (str(each).strip() for each in names)}


def _head_keys(settings: type[HeadSettings]) -> list[str]:
    return [f"head.{each.name}" for each in fields(settings)]


def _for_family(
    name: str, settings: type[HeadSettings], values: dict[str, Any], entries: Mapping[str, Entry]
) -> Recipe:
    """The recipe for one family, which takes those `head` keys that it has."""
    own = {key: value for key, value in values.items() if not key.startswith("head.") or key in _head_keys(settings)}
    return _validate(TypeAdapter(Recipe[settings]), own | {"head.type": name}, entries)  # type: ignore[valid-type]


def _refuse_unknown_keys(entries: Mapping[str, Entry], families: Iterable[type[HeadSettings]]) -> None:
    known = list(dict.fromkeys(key for settings in families for key in _head_keys(settings)))
    for section in fields(Recipe):
        if is_dataclass(section.type):
            known += [f"{section.name}.{each.name}" for each in fields(section.type)]
        elif section.name not in ("head", *_NOT_KEYS):
            known.append(section.name)
    for key, entry in entries.items():
        if key not in known:
            raise InputError(f"Unknown key {key}{entry.location}. {_suggestion(key, known)}")


def _suggestion(key: str, known: list[str]) -> str:
    if inside := [each for each in known if each.startswith(f"{key}.")]:
        return f"It is a section: set one of its keys, such as {inside[0]}."
    elsewhere = [each for each in known if each.rpartition(".")[2] == key.rpartition(".")[2]]
    guess = " or ".join(elsewhere) or nearest(key, known)
    return f"Did you mean {guess}?" if guess else f"The keys are: {', '.join(known)}."


def _template_args(entry: Entry) -> Any:
    """No schema gives these a type, so YAML does. They pass through JSON because a head stores them as JSON."""
    try:
        return json.loads(json.dumps(entry.as_yaml() or {}, default=str))
    except TypeError:
        raise _bad_value(TEMPLATE_ARGS, entry, "its keys should be text") from None


def _implied_key_variable(entries: Mapping[str, Entry], values: Mapping[str, Any]) -> str | None:
    """The environment variable that holds the endpoint's API key, if the command line names none.

    A recipe file may be a stranger's, so a key is sent only to an endpoint that was typed on the command line.
    """
    endpoint, named = values.get("data.endpoint"), values.get(_KEY_ENV)
    used = KEY_VARIABLE if "data.endpoint" in entries and not entries["data.endpoint"].from_file else None
    if endpoint and named and named != used:
        check_key_variable(str(named))  # if `named` is the key itself, the warning must not print it
        warn(
            f"The recipe's {_KEY_ENV} is passed over, since a recipe file never gets a key sent. "
            f"To send that one, add {_KEY_ENV}={named} to the command line."
        )
    return used


def _validate(adapter: TypeAdapter[Recipe], values: dict[str, Any], entries: Mapping[str, Entry]) -> Recipe:
    """Build the recipe from values by dotted key. A value that pydantic rejects is tried again in its long form."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return adapter.validate_python(nested)
    except ValidationError as error:
        problem = error.errors()[0]
    key = str(problem["loc"][0])
    key += f".{problem['loc'][1]}" if key in SECTIONS else ""
    require(key in values, f"The recipe has no {key}. Add it, or pass {key}=... after the recipe's name.")
    if (expanded := _expand_shorthand(values[key], problem["type"])) != values[key]:
        return _validate(adapter, values | {key: expanded}, entries)
    reason = problem["msg"].partition(", unable")[0].replace("Input", "it", 1).replace("valid dictionary", "mapping")
    raise _bad_value(key, entries[key], reason)


def _expand_shorthand(value: Any, error_type: str) -> Any:
    """Recipes may have `a,b` or nothing for a list, a choice in capitals, and `3e5` for an integer."""
    match error_type, value:
        case "tuple_type", None:
            return []
        case "tuple_type", str():  # a file's name may hold a comma
            return [value] if os.path.exists(value) else [item.strip() for item in value.split(",")]  # noqa: PTH110 (never raises)
        case "literal_error", str():
            return value.lower()
        case "int_parsing", str() if re.fullmatch(r"\d{1,9}(\.\d+)?[eE]\+?1?\d", value):
            return float(value)
    return value


def _bad_value(key: str, entry: Entry, reason: str) -> InputError:
    return InputError(f"Bad value {entry.as_text()!r} for {key}{entry.location}: {reason}.")


def _default_output(name: str, recipe: Recipe) -> str:
    """`runs/NAME`, with the target's name added unless it is the target of the family's bundled recipe."""
    if recipe.target == read_entries(BUNDLED / f"{recipe.head.type}.yaml")["target"].as_text():
        return f"runs/{name}"
    folder = user_path(recipe.target).resolve()
    name_given = user_path(recipe.target).stem if folder.is_file() else folder.name
    model = f"{name_given}-{digest(str(folder))[:6]}" if folder.exists() else recipe.target
    return f"runs/{name}-" + re.sub(r"[^\w.-]+", "-", model)
