"""The list in a head's config.json of the files that were written with it, in a folder or in a Hub repository."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from drafthead.formats.engines import ENGINES, GGUF_FILE
from drafthead.formats.head import CONFIG
from drafthead.formats.weights import MEDUSA_WEIGHTS, WEIGHTS
from drafthead.runtime.files import read_json, write_json
from drafthead.runtime.hashing import digest
from drafthead.runtime.ownership import FILES, checksums

FILES_OF_A_MODEL = (
    *("generation_config.json", "model*.safetensors", "model.safetensors.index.json", "tokenizer*"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja"),
)


def list_files(folder: Path) -> None:
    """Call it last: it records every file in `folder` as ours."""
    config = read_json(folder / CONFIG, "head's configuration")
    config["drafthead"][FILES] = checksums(folder, CONFIG) | {CONFIG: _own_checksum(config)}
    write_json(folder / CONFIG, config)


def listed_files(config: Mapping[str, Any], present: Iterable[str], unrecorded: Iterable[str] = ()) -> dict[str, Any]:
    """Those of the `present` files that drafthead wrote, by `config`, each with its checksum if that is to be compared.

    A head without a list is taken to consist of its layout's weights and the `unrecorded` files. An engine's settings
    file is not among them, since people edit those.
    """
    about = config.get("drafthead")
    if not isinstance(about, dict):
        return {}
    if not isinstance(listed := about.get(FILES), dict):
        patterns = (CONFIG, *_weight_files(about), *unrecorded)
        return dict.fromkeys(name for name in present if any(fnmatch(name, pattern) for pattern in patterns))
    unchanged = {CONFIG: None} if listed.get(CONFIG) == _own_checksum(config) else {}
    return {name: str(listed[name]) for name in present if name in listed and name != CONFIG} | unchanged


def _own_checksum(config: Mapping[str, Any]) -> str:
    """A file cannot hold the hash of its own bytes, so this is of its content without the list."""
    return digest({**config, "drafthead": {**config["drafthead"], FILES: None}})


def _weight_files(about: Mapping[str, Any]) -> tuple[str, ...]:
    engine = ENGINES.get(str(about.get("layout")))
    if engine and engine.reads_gguf:
        return (GGUF_FILE,)
    if about.get("type") == "draft_model":
        return FILES_OF_A_MODEL
    return (MEDUSA_WEIGHTS if engine and engine.name == "tgi" else WEIGHTS,)
