"""The two matrices that heads borrow from their target, read without loading the rest of it."""

import torch
from safetensors import safe_open
from torch import Tensor

from drafthead.model.info import TargetSource
from drafthead.model.loading import load_stock_model

_EMBEDDING = ("embed_tokens.weight", "wte.weight", "embed_in.weight")
_OUTPUT = ("lm_head.weight", "embed_out.weight")
_SAMPLED_ROWS = 2048


def embedding_of(source: TargetSource) -> Tensor:
    """[V, H], as stored."""
    found = _stored(source, _EMBEDDING)
    return _from_model(source, "get_input_embeddings") if found is None else found


def output_rows_of(source: TargetSource) -> Tensor:
    """[V, H], as stored."""
    found = _stored(source, _OUTPUT)
    if found is None and getattr(source.config, "tie_word_embeddings", False):
        return embedding_of(source)
    return _from_model(source, "get_output_embeddings") if found is None else found


def _stored(source: TargetSource, endings: tuple[str, ...]) -> Tensor | None:
    if source.adapter:  # which may change them
        return None
    wanted = [source.config.vocab_size, source.config.hidden_size]
    for path in source.weight_files:
        with source.reading("weights"), safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if name.endswith(endings) and file.get_slice(name).get_shape() == wanted:
                    tensor: Tensor = file.get_tensor(name)
                    return tensor if tensor.dtype.itemsize > 1 else None  # quantized rows need their scales
    return None


def _from_model(source: TargetSource, getter: str) -> Tensor:
    model = load_stock_model(source, source.stored_dtype or torch.float32, torch.device("cpu"))
    weight: Tensor = getattr(model, getter)().weight
    return weight


def are_copies(ours: Tensor, theirs: Tensor, up_to_scale: bool = False) -> bool:
    """Apart from rounding to 16 bits, judged by a spread of rows."""
    step = max(len(ours) // _SAMPLED_ROWS, 1)
    ours, theirs = ours[::step].float(), theirs[::step].float()
    if up_to_scale:
        ours = ours * (theirs.norm() / ours.norm())
    return bool((ours - theirs).norm() <= 0.01 * theirs.norm())
