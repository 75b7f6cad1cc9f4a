"""What every GGUF of ours has: Llama-like layers under llama.cpp's names, rope, and the target's tokens."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from drafthead.formats.weights import Tensors
from drafthead.heads.shape import HeadShape
from drafthead.model.architecture import rope_parameters
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_hf_model
from drafthead.model.rotary import STATIC_ROPE_TYPES
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import atomic

ROPE_FACTORS = "rope_freqs.weight"
NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "fc": "fc",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_ROTATES_NEIGHBOURS = ("llama", "eagle3")  # where transformers, and the other architectures, rotate halves
_YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
_WHOLE_MODELS = ("llama", "qwen2", "qwen3")  # transformers and llama.cpp name these alike


def llama_cpp_name(name: str, names: Mapping[str, str]) -> str:
    module, _, ending = name.rpartition(".")
    if inner := re.fullmatch(r"(?:midlayer|layers\.(\d+))\.(.+)", module):
        return f"blk.{inner[1] or 0}.{names[inner[2]]}.{ending}"
    return f"{names[module]}.{ending}"


def regroup(name: str, tensor: Tensor, architecture: str, head_size: int, back: bool = False) -> Tensor:
    """Reorder the rows of a query or key projection for the way in which the architecture pairs up channels."""
    if architecture not in _ROTATES_NEIGHBOURS or not re.search(r"\.attn_[qk]\.", name):
        return tensor
    pairs = (head_size // 2, 2) if back else (2, head_size // 2)
    return torch.unflatten(tensor, 0, (-1, *pairs)).transpose(1, 2).flatten(0, 2)


@contextmanager
def new_gguf(path: Path, architecture: str, shape: HeadShape, layers: int, model_info: ModelInfo) -> Iterator[Any]:
    """Yields a writer that already has the sizes, the rope and the tokens."""
    with atomic(path) as scratch:
        writer = gguf.GGUFWriter(scratch, architecture)
        writer.add_block_count(layers)
        writer.add_context_length(shape.max_positions)
        writer.add_embedding_length(shape.hidden_size)
        writer.add_feed_forward_length(shape.intermediate_size)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.kv_heads)
        writer.add_key_length(shape.head_size)
        writer.add_value_length(shape.head_size)
        writer.add_layer_norm_rms_eps(shape.norm_eps)
        writer.add_vocab_size(shape.vocab_size)
        _add_rope(writer, shape)
        _add_tokens(writer, model_info)
        yield writer
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def add_weights(writer: Any, tensors: Tensors, names: Mapping[str, str], head_size: int, dtype: torch.dtype) -> None:
    """llama.cpp wants vectors in float32, whatever the matrices are."""
    kinds = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == torch.float32 else f"MOSTLY_{kinds[dtype]}"])
    for ours, tensor in tensors.items():
        name, own_type = llama_cpp_name(ours, names), dtype if tensor.dim() > 1 else torch.float32
        values = regroup(name, tensor.detach(), writer.arch, head_size).to(own_type).contiguous()
        writer.add_tensor(name, values.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType[kinds[own_type]])


def _add_rope(writer: Any, shape: HeadShape) -> None:
    rope = shape.rope
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", shape.max_positions))
        for ours, theirs in _YARN_KEYS.items():
            if rope.get(ours):
                writer.add_float32(f"{writer.arch}.rope.scaling.{theirs}", rope[ours])
        if "truncate" in rope:
            writer.add_bool(f"{writer.arch}.rope.scaling.yarn_truncate", bool(rope["truncate"]))
    if rope["rope_type"] == "llama3":  # stored as what each frequency is divided by
        plain, scaled = (
            LlamaRotaryEmbedding(
                LlamaConfig(head_dim=shape.head_size, max_position_embeddings=shape.max_positions, rope_parameters=each)
            ).inv_freq
            for each in ({"rope_type": "default", "rope_theta": rope["rope_theta"]}, dict(rope))
        )
        writer.add_tensor(ROPE_FACTORS, (plain / scaled).numpy())


def _add_tokens(writer: Any, model_info: ModelInfo) -> None:
    """Enough for llama.cpp to load the file and match it with the target's. It never cuts text into these tokens."""
    tokenizer = model_info.tokenizer
    texts = {index: text for text, index in tokenizer.get_vocab().items()}
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"] if hasattr(tokenizer, "backend_tokenizer") else {}
    added = {index: token.special for index, token in tokenizer.added_tokens_decoder.items()}

    def token_type(index: int) -> int:
        if index in added:
            return int(gguf.TokenType.CONTROL if added[index] else gguf.TokenType.USER_DEFINED)
        if index not in texts:
            return int(gguf.TokenType.UNUSED)
        return int(gguf.TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", texts[index]) else gguf.TokenType.NORMAL)

    indices = range(model_info.config.vocab_size)
    is_byte_level = model.get("merges") and not model.get("byte_fallback")
    writer.add_tokenizer_model("gpt2" if is_byte_level else "llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in indices])
    writer.add_token_types([token_type(index) for index in indices])
    if is_byte_level:
        writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]])
    first = tokenizer.bos_token_id
    for key, token in (("bos", first), ("eos", tokenizer.eos_token_id)):
        token = getattr(model_info.config, f"{key}_token_id", None) if token is None else token
        if isinstance(token, int) and token in indices:
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token)
    writer.add_add_bos_token(first is not None and tokenizer.encode("a")[:1] == [first])


def why_not_written(model_info: ModelInfo) -> str | None:
    """What keeps `write_model` from a model, which llama.cpp's own converter may well take."""
    config = model_info.config
    if config.model_type not in _WHOLE_MODELS:
        return f"it is a {config.model_type} model, and drafthead converts only {', '.join(_WHOLE_MODELS)}"
    if model_info.is_quantized or getattr(config, "use_sliding_window", False) or config.hidden_act != "silu":
        return "it is quantized, or has sliding windows or an unusual activation"
    if (rope := rope_parameters(config).get("rope_type", "default")) not in STATIC_ROPE_TYPES:
        return f"it has the rope type {rope}"
    return None


def write_model(model_info: ModelInfo, path: Path, dtype: torch.dtype) -> Tensors:
    """A whole Llama or Qwen model, to be fed token ids: as a draft model, or as the target of a check."""
    require(
        not why_not_written(model_info),
        f"{model_info.name} cannot be written as GGUF: {why_not_written(model_info)}. "
        "Use llama.cpp's convert_hf_to_gguf.py.",
    )
    model = load_hf_model(model_info, dtype, torch.device("cpu"))
    tensors = {name.removeprefix("model."): tensor for name, tensor in model.named_parameters()}  # tied ones once
    shape = HeadShape.like_target(model_info.config, model_info.config.vocab_size)
    with new_gguf(path, model_info.config.model_type, shape, shape.target_layers, model_info) as writer:
        add_weights(writer, tensors, NAMES, shape.head_size, dtype)
    return tensors


class GgufFile:
    """The way back: metadata by key, and tensors under our names."""

    def __init__(self, path: Path) -> None:
        try:
            self._reader = gguf.GGUFReader(path)
            self.architecture: str = self._reader.fields["general.architecture"].contents()
        except (ValueError, IndexError, KeyError, OSError) as error:
            raise InputError(f"The weights {path} are truncated or damaged. Export the head again.") from error

    def value(self, key: str, default: Any = None) -> Any:
        field = self._reader.fields.get(key) or self._reader.fields.get(f"{self.architecture}.{key}")
        return field.contents() if field else default

    def weights(self, names: Mapping[str, str], first_layer: str = "layers.0") -> Tensors:
        ours, found = {theirs: name for name, theirs in names.items()}, {}
        for stored in self._reader.tensors:
            is_integer = stored.tensor_type == gguf.GGMLQuantizationType.I64
            values = torch.tensor(stored.data if is_integer else gguf.dequantize(stored.data, stored.tensor_type))
            name = stored.name
            if parts := re.fullmatch(r"(?:blk\.(\d+)\.)?(.+)\.(weight|bias)", name):
                layer = {None: "", "0": f"{first_layer}."}.get(parts[1], f"layers.{parts[1]}.")
                name = f"{layer}{ours.get(parts[2], parts[2])}.{parts[3]}"
            found[name] = regroup(stored.name, values, self.architecture, self.value("attention.key_length"), back=True)
        found.pop(ROPE_FACTORS, None)
        return found
