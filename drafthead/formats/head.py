"""Writing a head: config.json and model.safetensors, under its family's own tensor names."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch

from drafthead.formats.engines import ENGINES, GGUF_FILE
from drafthead.formats.weights import MEDUSA_WEIGHTS, WEIGHTS, Tensors
from drafthead.heads.base import Head
from drafthead.model.device import dtype_name
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import require
from drafthead.runtime.files import read_json, write_json
from drafthead.runtime.hashing import digest
from drafthead.runtime.ownership import FILES, checksums
from drafthead.runtime.tensor_files import write_tensors

HEAD_FORMAT = 1
CONFIG = "config.json"
SPECIAL_TOKENS = ("bos_token_id", "eos_token_id")


def head_metadata(
    head: Head, model_info: ModelInfo, template_args: Mapping[str, Any], training: Mapping[str, Any]
) -> dict[str, Any]:
    """The `drafthead` entry of config.json."""
    return {
        "format": HEAD_FORMAT,
        "type": head.settings.type,
        "target": asdict(model_info.identity),
        "template_args": dict(template_args),
        "sharpness": list(head.sharpness),
        "training": dict(training),
    }


def read_sharpness(metadata: Mapping[str, Any], name: str) -> list[float]:
    factors = metadata.get("sharpness", [1.0])
    require(
        isinstance(factors, list) and factors and all(isinstance(f, int | float) and 0.01 <= f <= 100 for f in factors),
        f"The sharpness of {name} must list numbers from 0.01 to 100, not {factors}. Copy the drafter again.",
    )
    return list(factors)


def save_head(
    head: Head,
    folder: Path,
    model_info: ModelInfo,
    template_args: Mapping[str, Any],
    training: Mapping[str, Any],
    **more: Any,
) -> None:
    """`more` joins the `drafthead` entry."""
    head.fold_scales()
    write_tensors(folder / WEIGHTS, head_tensors(head, torch.bfloat16), {"format": "pt"}, checksum=False)
    tokens = {key: getattr(model_info.config, key, None) for key in SPECIAL_TOKENS}
    metadata = head_metadata(head, model_info, template_args, training) | more
    write_json(folder / CONFIG, {**head_config(head, torch.bfloat16), **tokens, "drafthead": metadata})


def head_config(head: Head, dtype: torch.dtype) -> dict[str, Any]:
    return {**head.config(), **head.shape.to_config(), **dict.fromkeys(("dtype", "torch_dtype"), dtype_name(dtype))}


def head_tensors(head: Head, dtype: torch.dtype) -> Tensors:
    """`d2t` holds offsets, not ids. With a whole vocabulary it and `t2d` are left out: vLLM would refuse them."""
    tensors = {name: tensor.to(dtype) for name, tensor in head.state_dict().items()}
    if head.shape.draft_vocab_size == head.shape.vocab_size:
        return tensors
    vocabulary = head.vocabulary.cpu()
    kept = torch.zeros(head.shape.vocab_size, dtype=torch.bool).index_fill(0, vocabulary, True)
    return tensors | {"d2t": vocabulary - torch.arange(len(vocabulary)), "t2d": kept}


_LEVELS = {"low", "medium", "high", "minimal", "none", "auto", "on", "off"}


def holds_no_text(value: Any) -> bool:
    return all(map(holds_no_text, value)) if isinstance(value, list | tuple) else not isinstance(value, str | Mapping)


def public_template_args(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in arguments.items()
        if holds_no_text(value) or (type(value) is str and value in _LEVELS)
    }


FILES_OF_A_MODEL = (
    *("generation_config.json", "model*.safetensors", "model.safetensors.index.json", "tokenizer*"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja"),
)


def record_files(folder: Path) -> None:
    """Call it last: it records every file in `folder` as ours."""
    config = read_json(folder / CONFIG, "head's configuration")
    config["drafthead"][FILES] = checksums(folder, CONFIG) | {CONFIG: _own_checksum(config)}
    write_json(folder / CONFIG, config)


def recorded_files(config: Mapping[str, Any], present: Iterable[str], unrecorded: Iterable[str] = ()) -> dict[str, Any]:
    """Those of the `present` files that drafthead wrote, by `config`, each with its checksum if that is to be compared.

    A head without a list is taken to consist of its layout's weights and the `unrecorded` files. An engine's settings
    file is not among them, since people edit those.
    """
    metadata = config.get("drafthead")
    if not isinstance(metadata, dict):
        return {}
    if not isinstance(listed := metadata.get(FILES), dict):
        patterns = (CONFIG, *_weight_files(metadata), *unrecorded)
        return dict.fromkeys(name for name in present if any(fnmatch(name, pattern) for pattern in patterns))
    unchanged = {CONFIG: None} if listed.get(CONFIG) == _own_checksum(config) else {}
    return {name: str(listed[name]) for name in present if name in listed and name != CONFIG} | unchanged


def _own_checksum(config: Mapping[str, Any]) -> str:
    """A file cannot hold the hash of its own bytes, so this is of its content without the list."""
    return digest({**config, "drafthead": {**config["drafthead"], FILES: None}})


def _weight_files(metadata: Mapping[str, Any]) -> tuple[str, ...]:
    engine = ENGINES.get(str(metadata.get("layout")))
    if engine and engine.reads_gguf:
        return (GGUF_FILE,)
    if metadata.get("type") == "draft_model":
        return FILES_OF_A_MODEL
    return (MEDUSA_WEIGHTS if engine and engine.name == "tgi" else WEIGHTS,)
