"""Writing a head in drafthead's own layout, and the metadata in the `drafthead` entry of its config.json."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch

from drafthead.formats.engines import ENGINES, WEIGHTS
from drafthead.formats.layouts import Layout
from drafthead.formats.target_cache import TargetCache
from drafthead.heads.base import Head
from drafthead.model.device import dtype_name
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import require
from drafthead.runtime.files import read_json, write_json
from drafthead.runtime.hashing import digest, file_digest
from drafthead.runtime.ownership import FILES, checksums
from drafthead.runtime.tensor_files import write_tensors

# A head gets the later format only if it has one of these keys, which readers of the first would pass over.
HEAD_FORMAT, LATEST_HEAD_FORMAT = 1, 2
_LATER_KEYS = {"sliding_window", "is_causal", "final_logit_softcapping", "input_embedding_scale", "output_multiplier"}
_LATER_KEYS |= {"trained_output", "selector_rank"}
CONFIG = "config.json"
TARGET_NORMS, TARGET_FILE = "target_norms", "target_gguf"
SPECIAL_TOKENS = ("bos_token_id", "eos_token_id")
DRAFT_MODEL_FILES = (
    *("generation_config.json", "model*.safetensors", "model.safetensors.index.json", "tokenizer*"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja"),
)
_PUBLIC_WORDS = {"low", "medium", "high", "minimal", "none", "auto", "on", "off"}  # such as a reasoning effort


def save_head(
    head: Head,
    folder: Path,
    model_info: ModelInfo,
    template_args: Mapping[str, Any],
    training: Mapping[str, Any],
    **more: Any,
) -> None:
    """Write config.json and the weights in bfloat16. `more` is added to the metadata."""
    head.fold_scales()
    layout = head_layout(head, torch.bfloat16)
    write_tensors(folder / WEIGHTS, layout.tensors, {"format": "pt"}, checksum=False)
    tokens = {key: getattr(model_info.config, key, None) for key in SPECIAL_TOKENS}
    metadata = head_metadata(head, model_info, template_args, training) | more
    write_json(folder / CONFIG, {**layout.config, **tokens, "drafthead": metadata})


def head_layout(head: Head, dtype: torch.dtype) -> Layout:
    """Draft token i is the target's token i + d2t[i], and `t2d` marks the target's tokens in the draft vocabulary."""
    config = {**head.config(), **head.shape.to_config(), **dict.fromkeys(("dtype", "torch_dtype"), dtype_name(dtype))}
    tensors = {name: tensor.to(dtype) for name, tensor in head.state_dict().items()}
    if head.shape.draft_vocab_size < head.shape.vocab_size:  # vLLM refuses the two maps for a whole vocabulary
        vocabulary = head.vocabulary.cpu()
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
        tensors["t2d"] = torch.zeros(head.shape.vocab_size, dtype=torch.bool).index_fill(0, vocabulary, True)
    return Layout(config, tensors)


def head_metadata(
    head: Head, model_info: ModelInfo, template_args: Mapping[str, Any], training: Mapping[str, Any]
) -> dict[str, Any]:
    return {
        "format": _format_of(head),
        "type": head.settings.type,
        "target": asdict(model_info.identity),
        TARGET_NORMS: model_info.norms_hash,
        **({TARGET_FILE: model_info.gguf.public_name} if model_info.gguf else {}),
        "target_cache": asdict(TargetCache.of(model_info.config)),
        "template_args": dict(template_args),
        "sharpness": list(head.sharpness),
        "training": dict(training),
    }


def _format_of(head: Head) -> int:
    config = head.config() | head.shape.to_config()
    nested = (key for section in config.values() if isinstance(section, dict) for key in section)
    return HEAD_FORMAT if _LATER_KEYS.isdisjoint({*config, *nested}) else LATEST_HEAD_FORMAT


def read_sharpness(metadata: Mapping[str, Any], name: str) -> list[float]:
    factors = metadata.get("sharpness", [1.0])
    require(
        isinstance(factors, list) and factors and all(isinstance(f, int | float) and 0.01 <= f <= 100 for f in factors),
        f"The sharpness of {name} must list numbers from 0.01 to 100, not {factors}. Copy the drafter again.",
    )
    return list(factors)


def holds_no_text(value: Any) -> bool:
    return all(map(holds_no_text, value)) if isinstance(value, list | tuple) else not isinstance(value, str | Mapping)


def public_template_args(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The chat-template arguments that may leave a run's folder. Free text, such as a system prompt, is private."""
    return {
        key: value
        for key, value in arguments.items()
        if holds_no_text(value) or (type(value) is str and value in _PUBLIC_WORDS)
    }


def record_files(folder: Path) -> None:
    """List every file in `folder` with its checksum in the metadata, as written by drafthead. Call this last."""
    config = read_json(folder / CONFIG, "head's configuration")
    config["drafthead"][FILES] = checksums(folder, CONFIG) | {CONFIG: _config_checksum(config)}
    write_json(folder / CONFIG, config)


def recorded_files(config: Mapping[str, Any], present: Iterable[str], unrecorded: Iterable[str] = ()) -> dict[str, Any]:
    """Those `present` files that `config` says drafthead wrote, each with the checksum to compare it to, or None.

    Earlier heads have no list of files. They are taken to consist of config.json, their weights and the `unrecorded`
    files. An engine's settings file is not among those, since people edit it.
    """
    metadata = config.get("drafthead")
    if not isinstance(metadata, dict):
        return {}
    if not isinstance(listed := metadata.get(FILES), dict):
        patterns = (CONFIG, *_weight_patterns(metadata), *unrecorded)
        return dict.fromkeys(name for name in present if any(fnmatch(name, pattern) for pattern in patterns))
    unchanged = {CONFIG: None} if listed.get(CONFIG) == _config_checksum(config) else {}
    return {name: str(listed[name]) for name in present if name in listed and name != CONFIG} | unchanged


def changed_weights(folder: Path, metadata: Mapping[str, Any]) -> Path | None:
    """A weights file in `folder` that no longer has the checksum that the metadata lists for it."""
    listed = metadata[FILES] if isinstance(metadata.get(FILES), dict) else {}
    weights = (path for path in folder.glob("*") if path.name in listed and path.suffix in (".safetensors", ".gguf"))
    return next((path for path in weights if file_digest(path) != listed[path.name]), None)


def _config_checksum(config: Mapping[str, Any]) -> str:
    """A file cannot hold the hash of its own bytes, so this hashes its content without the list of files."""
    return digest({**config, "drafthead": {**config["drafthead"], FILES: None}})


def _weight_patterns(metadata: Mapping[str, Any]) -> tuple[str, ...]:
    engine = ENGINES.get(str(metadata.get("layout")))
    weights = engine.weights_file if engine else WEIGHTS
    return DRAFT_MODEL_FILES if weights == WEIGHTS and metadata.get("type") == "draft_model" else (weights,)
