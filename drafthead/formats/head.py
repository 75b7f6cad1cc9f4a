"""Writing a head: config.json and model.safetensors, under its family's own tensor names."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from drafthead.formats.weights import WEIGHTS, Tensors
from drafthead.heads.base import Head
from drafthead.model.device import dtype_name
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import require
from drafthead.runtime.files import write_json
from drafthead.runtime.tensor_files import write_tensors

HEAD_FORMAT = 1
CONFIG = "config.json"
SPECIAL_TOKENS = ("bos_token_id", "eos_token_id")


def about_head(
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


def read_sharpness(about: Mapping[str, Any], name: str) -> list[float]:
    factors = about.get("sharpness", [1.0])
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
    about = about_head(head, model_info, template_args, training) | more
    write_json(folder / CONFIG, {**head_config(head, torch.bfloat16), **tokens, "drafthead": about})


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
