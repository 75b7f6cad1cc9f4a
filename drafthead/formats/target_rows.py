"""The two matrices that heads borrow from their target, read without loading the rest of it."""

import torch
from safetensors import safe_open
from torch import Tensor

from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_hf_model

_EMBEDDING = ("embed_tokens.weight", "wte.weight", "embed_in.weight")
_OUTPUT = ("lm_head.weight", "embed_out.weight")
_SAMPLED_ROWS = 2048


def embedding_of(model_info: ModelInfo) -> Tensor:
    """[V, H], as stored."""
    found = _stored(model_info, _EMBEDDING)
    return _from_model(model_info, "get_input_embeddings") if found is None else found


def output_rows_of(model_info: ModelInfo) -> Tensor:
    """[V, H], as stored."""
    found = _stored(model_info, _OUTPUT)
    if found is None and getattr(model_info.config, "tie_word_embeddings", False):
        return embedding_of(model_info)
    return _from_model(model_info, "get_output_embeddings") if found is None else found


def _stored(model_info: ModelInfo, endings: tuple[str, ...]) -> Tensor | None:
    if model_info.adapter:  # which may change them
        return None
    wanted = [model_info.config.vocab_size, model_info.config.hidden_size]
    for path in model_info.weight_files:
        with model_info.reading("weights"), safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if name.endswith(endings) and file.get_slice(name).get_shape() == wanted:
                    tensor: Tensor = file.get_tensor(name)
                    return tensor if tensor.dtype.itemsize > 1 else None  # quantized rows need their scales
    return None


def _from_model(model_info: ModelInfo, getter: str) -> Tensor:
    model = load_hf_model(model_info, model_info.stored_dtype or torch.float32, torch.device("cpu"))
    weight: Tensor = getattr(model, getter)().weight
    return weight


def are_copies(ours: Tensor, theirs: Tensor, up_to_scale: bool = False) -> bool:
    """Apart from rounding to 16 bits, judged by a spread of rows."""
    step = max(len(ours) // _SAMPLED_ROWS, 1)
    ours, theirs = ours[::step].float(), theirs[::step].float()
    if up_to_scale:
        ours = ours * (theirs.norm() / ours.norm())
    return bool((ours - theirs).norm() <= 0.01 * theirs.norm())
