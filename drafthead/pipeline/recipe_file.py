"""Reads a recipe's YAML and the command line's overrides into one flat map of dotted keys, such as `train.epochs`."""

import ast
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from drafthead.runtime.errors import InputError, first_line, nearest, require
from drafthead.runtime.files import read_bytes, read_json, user_path
from drafthead.runtime.progress import warn

MAX_RECIPE_BYTES = 200_000
MAX_DEPTH = 32  # levels of lists and mappings
MAX_NODES = 10_000  # keys and values
MAX_KEY_CHARACTERS = 200  # with the names of the sections around the key
_MAX_NUMBER_CHARACTERS = 1000
BUNDLED = Path(str(files("drafthead.recipes")))
SECTIONS = ("head", "data", "train", "distributed", "eval", "publish", "wandb")
TEMPLATE_ARGS = "data.template_args"  # it is not flattened, because its keys belong to the chat template
_PASTING_MISTAKES = {
    "\t": "Indent with spaces, not tabs.",
    "\u00a0": "It holds no-break spaces, as text copied from a page does: type ordinary ones.",
    "```": "Remove the lines with ``` around it.",
}
_NULL_TAG = "tag:yaml.org,2002:null"
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")


@dataclass(frozen=True)
class Entry:
    """One key's value, kept as a YAML node so that the key's type can decide how the text is read."""

    node: yaml.Node
    location: str = ""  # " (FILE, line N)" for messages, and empty for a value from the command line

    @classmethod
    def from_command_line(cls, text: str) -> "Entry":
        if text.startswith(("[", "{")):
            return cls(_compose(text, f"The value {_shortened(text)}"))
        resolver: Any = yaml.resolver.Resolver()  # only the newest stubs have types for it
        tag = resolver.resolve(yaml.ScalarNode, text, (True, False))
        return cls(yaml.ScalarNode(tag, text))

    @property
    def from_file(self) -> bool:
        return bool(self.location)

    def as_text(self) -> Any:
        """The value with every scalar as the string that was typed, or None if it is null."""
        return None if self.node.tag == _NULL_TAG else self._construct(yaml.constructor.BaseConstructor())

    def as_yaml(self) -> Any:
        """The value with scalars in the types that YAML gives them."""
        return self._construct(yaml.constructor.SafeConstructor())

    def _construct(self, constructor: yaml.constructor.BaseConstructor) -> Any:
        try:
            return constructor.construct_object(self.node, deep=True)
        except Exception as error:  # PyYAML lets any error through when a value does not fit its tag
            raise InputError(f"Cannot read a value{self.location}: {first_line(error)}.") from error


def read_entries(path: Path, overrides: Sequence[str] = ()) -> dict[str, Entry]:
    content = read_bytes(path, "recipe", MAX_RECIPE_BYTES + 1)
    require(len(content) <= MAX_RECIPE_BYTES, f"{path} is larger than {MAX_RECIPE_BYTES:,} bytes. Is it a recipe?")
    root = _compose(content, f"The recipe {path}")
    require(isinstance(root, yaml.MappingNode), f"The recipe {path} must hold `key: value` lines.")
    entries: dict[str, Entry] = {}
    for key, entry in _flatten(root, "", path):
        require(key not in entries, f"The key {key} is set twice{entry.location}. Remove one.")
        entries[key] = entry
    if entries.pop("launch", None) and not _is_launchable(content):
        warn(
            f"`accelerate launch {path}` would not run this recipe: save it as UTF-8, and keep its `launch` "
            "line first and its `drafthead.launch` line last, with no three quotes in a row between them."
        )
    for override in overrides:
        key, equals, text = override.partition("=")
        require(equals and key, f"Settings after the recipe have the form key=value, not {override!r}.")
        entry = Entry.from_command_line(text)
        if key.startswith(f"{TEMPLATE_ARGS}."):  # add this one argument to those set so far
            name = Entry.from_command_line(key.removeprefix(f"{TEMPLATE_ARGS}."))
            earlier = entries[TEMPLATE_ARGS].node.value if TEMPLATE_ARGS in entries else []
            pairs = [*(earlier if isinstance(earlier, list) else []), (name.node, entry.node)]
            key, entry = TEMPLATE_ARGS, Entry(yaml.MappingNode("tag:yaml.org,2002:map", pairs))
        entries[_normalise(key)] = entry
    return entries


def _flatten(mapping: yaml.Node, prefix: str, path: Path) -> Iterator[tuple[str, Entry]]:
    for name, node in mapping.value:
        key = prefix + _normalise(name.value if isinstance(name, yaml.ScalarNode) else "?")
        location = f" ({path}, line {name.start_mark.line + 1})"
        require(
            len(key) <= MAX_KEY_CHARACTERS,
            f"The key {_shortened(key)}{location} is longer than {MAX_KEY_CHARACTERS} characters. Check its name.",
        )
        if isinstance(node, yaml.MappingNode) and key != TEMPLATE_ARGS and node.value:
            yield from _flatten(node, f"{key}.", path)
        elif key not in SECTIONS or (node.value and node.tag != _NULL_TAG):  # an empty section is fine
            yield key, Entry(node, location)


def _normalise(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _shortened(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:60]}..."


class _Loader(yaml.SafeLoader):
    """Refuses, as soon as it meets them, the forms of YAML that make a short text expensive to read."""

    def __init__(self, content: str | bytes, name: str) -> None:
        super().__init__(content)
        self._name, self._depth, self._nodes = name, 0, 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        # An alias can make a short text stand for an enormous value, and recipes have no use for one.
        if self.check_event(yaml.AliasEvent):
            raise InputError(f"{self._name} uses a YAML alias (*name). Write the value out.")
        self._check_depth(self._depth)
        self._nodes += 1
        require(self._nodes <= MAX_NODES, f"{self._name} has more than {MAX_NODES:,} keys and values. Shorten it.")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        # YAML reads 1:2:3 as a number in base 60, in time that is quadratic in its length.
        if node.tag in _NUMBER_TAGS and len(node.value) > _MAX_NUMBER_CHARACTERS:
            raise InputError(
                f"{self._name} has a number of more than {_MAX_NUMBER_CHARACTERS:,} characters on line "
                f"{node.start_mark.line + 1}. Put it in quotes if it is text."
            )
        return node

    def fetch_flow_collection_start(self, token_class: type) -> None:
        # The scanner runs ahead of the composer, and looks at every open bracket again for each token.
        self._check_depth(self.flow_level)
        super().fetch_flow_collection_start(token_class)

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InputError(
                f"{self._name} is nested more than {MAX_DEPTH} levels deep on line {self.line + 1}. "
                "Check its brackets and indentation."
            )


def _compose(content: str | bytes, name: str) -> Any:
    """Parse YAML into its tree of nodes. `name` names the text in messages."""
    try:
        return _Loader(content, name).get_single_node()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line, text = (f", line {mark.line + 1}", mark.buffer or "") if mark else ("", "")
        hint = next((f" {fix}" for sign, fix in _PASTING_MISTAKES.items() if sign in text), "")
        raise InputError(f"{name} is not valid YAML{line}: {error.problem}.{hint}") from error
    except yaml.YAMLError as error:
        if isinstance(error.__context__, UnicodeDecodeError):
            raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
        raise InputError(f"{name} is not valid YAML: {first_line(error)}.") from error


def find_recipe(name: str) -> Path:
    """The file of that name, or else the bundled recipe of that name."""
    if (path := user_path(name)).is_file():
        return path
    bundled = {
        recipe.relative_to(BUNDLED).as_posix().removesuffix(".yaml"): recipe
        for recipe in (*sorted(BUNDLED.glob("*.yaml")), *sorted(BUNDLED.glob("*/*.yaml")))
    }
    if name.removesuffix(".yaml") in bundled:
        return bundled[name.removesuffix(".yaml")]
    guess = nearest(name.removesuffix(".yaml").removeprefix("recipes/"), bundled) or nearest(path.stem, bundled)
    raise InputError(
        f"The recipe {name} is neither a file nor a bundled recipe. "
        + (f"Did you mean {guess}?" if guess else f"The bundled ones are: {', '.join(bundled)}.")
    )


def bundled_target(name: str) -> Path | None:
    """The bundled folder that holds this model's config.json, so that `--plan` needs no access to a gated model."""
    configs = BUNDLED.glob("*/config.json")
    return next((path.parent for path in configs if read_json(path, "configuration")["_name_or_path"] == name), None)


def _is_launchable(content: bytes) -> bool:
    """Whether the recipe, read as Python, is one string, an import and a call. It is parsed here, never run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(content).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two for very deep expressions
        return False
    shape = [type(statement) for statement in statements]
    return shape == [ast.AnnAssign, ast.Import, ast.Expr] and isinstance(
        getattr(statements[0], "annotation", None), ast.Constant
    )
