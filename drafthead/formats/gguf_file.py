"""Writing heads and Llama-like models as GGUF files for llama.cpp, and reading them back."""

import json
import re
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from drafthead.formats.families import family_format
from drafthead.formats.layouts import Config, GgufNaming, Layout
from drafthead.formats.weights import Tensors
from drafthead.heads.shape import HeadShape
from drafthead.model.architecture import rope_parameters
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_hf_model
from drafthead.model.rotary import STATIC_ROPE_TYPES, rope_frequencies
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import atomic

_ROPE_FACTORS = "rope_freqs.weight"
_MODULE_NAMES = {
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
_SIZE_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "vocab_size": "vocab_size",
}
_TYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
_ADDERS = {bool: "add_bool", int: "add_uint32", float: "add_float32", list: "add_array"}
_YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
_MODEL_TYPES = ("llama", "qwen2", "qwen3")  # transformers and llama.cpp give these architectures the same names


def write_model(model_info: ModelInfo, path: Path, dtype: torch.dtype) -> Tensors:
    """Write a whole Llama or Qwen model, as a draft model or as the target of a check, and return its tensors."""
    check_convertible(model_info)
    config = model_info.config
    model = load_hf_model(model_info, dtype, torch.device("cpu"))
    tensors = {name.removeprefix("model."): tensor for name, tensor in model.named_parameters()}  # tied weights once
    sizes = HeadShape.like_target(config, config.vocab_size).to_config()
    layout = Layout({**sizes, "num_hidden_layers": config.num_hidden_layers}, tensors)
    write_gguf(path, config.model_type, layout, model_info, dtype)
    return tensors


def write_gguf(path: Path, architecture: str, ours: Layout, model_info: ModelInfo, dtype: torch.dtype) -> None:
    """Write `ours` with the tokenizer of `model_info`. For a head, llama.cpp's `architecture` is its `head.type`."""
    shape = HeadShape.from_config(ours.config, model_info.config.num_hidden_layers)
    sizes = {f"{architecture}.{key}": ours.config[size] for size, key in _SIZE_KEYS.items()}
    with atomic(path) as scratch, closing(gguf.GGUFWriter(scratch, architecture)) as writer:
        for key, value in (sizes | family_format(architecture).gguf_metadata(ours.config)).items():
            getattr(writer, _ADDERS[type(value)])(key, value)
        writer.add_context_length(shape.max_positions)
        writer.add_value_length(shape.head_size)
        writer.add_layer_norm_rms_eps(shape.norm_eps)
        _add_rope(writer, shape)
        _add_tokens(writer, model_info)
        _add_tensors(writer, ours.tensors, shape.head_size, dtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _naming(architecture: str) -> GgufNaming:
    naming = GgufNaming({}, interleaved_rope=True) if architecture == "llama" else family_format(architecture).gguf
    return naming._replace(modules={**_MODULE_NAMES, **naming.modules})


def _permute_for_rope(name: str, tensor: Tensor, naming: GgufNaming, head_size: int, inverse: bool = False) -> Tensor:
    """Reorder the rows of a query or key projection from RoPE over halves to interleaved RoPE, or back."""
    if not naming.interleaved_rope or not re.search(r"\.attn_[qk]\.", name):
        return tensor
    pairs = (head_size // 2, 2) if inverse else (2, head_size // 2)
    return torch.unflatten(tensor, 0, (-1, *pairs)).transpose(1, 2).flatten(0, 2)


def _add_tensors(writer: Any, tensors: Tensors, head_size: int, dtype: torch.dtype) -> None:
    naming = _naming(writer.arch)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == torch.float32 else f"MOSTLY_{_TYPE_NAMES[dtype]}"])
    for our_name, tensor in tensors.items():
        parts = re.fullmatch(r"(?:(midlayer|layers\.(\d+))\.)?(.+?)(\.weight|\.bias|)", our_name)
        if parts and tensor.is_floating_point():
            layer = f"blk.{parts[2] or 0}." if parts[1] else ""
            name = f"{layer}{naming.modules[parts[3]]}{parts[4]}"
            stored_type = dtype if tensor.dim() == 2 else torch.float32  # llama.cpp wants all but matrices in float32
            values = _permute_for_rope(name, tensor.detach(), naming, head_size).to(stored_type).contiguous()
            raw_dtype = gguf.GGMLQuantizationType[_TYPE_NAMES[stored_type]]
            writer.add_tensor(name, values.view(torch.uint8).numpy(), raw_dtype=raw_dtype)
    if "d2t" in tensors:  # it holds token ids here, and offsets in every other layout
        writer.add_tensor("d2t", (tensors["d2t"] + torch.arange(len(tensors["d2t"]))).numpy())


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
    if rope["rope_type"] == "llama3":  # llama.cpp wants the divisor of each frequency
        plain, scaled = (
            rope_frequencies(each, shape.head_size, shape.max_positions)[0]
            for each in ({"rope_type": "default", "rope_theta": rope["rope_theta"]}, dict(rope))
        )
        writer.add_tensor(_ROPE_FACTORS, (plain / scaled).numpy())


def _add_tokens(writer: Any, model_info: ModelInfo) -> None:
    """Write enough of the tokenizer for llama.cpp to match the file with the target's. It never tokenizes with it."""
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


def check_convertible(model_info: ModelInfo) -> None:
    reason = why_not_convertible(model_info)
    require(
        not reason, f"{model_info.name} cannot be written as GGUF: {reason}. Use llama.cpp's convert_hf_to_gguf.py."
    )


def why_not_convertible(model_info: ModelInfo) -> str | None:
    """The reason why `write_model` cannot convert a model, or None. llama.cpp's own converter may still take it."""
    config = model_info.config
    if (model_type := model_info.full_config.model_type) not in _MODEL_TYPES:
        return f"it is a {model_type} model, and drafthead converts only {', '.join(_MODEL_TYPES)}"
    if (
        (model_info.is_quantized and not model_info.gguf)
        or getattr(config, "use_sliding_window", False)
        or config.hidden_act != "silu"
    ):
        return "it is quantized, or has sliding windows or an unusual activation"
    if (rope := rope_parameters(config).get("rope_type", "default")) not in STATIC_ROPE_TYPES:
        return f"it has the rope type {rope}"
    return None


class GgufFile:
    """Reads back a file that this module wrote."""

    def __init__(self, path: Path) -> None:
        try:
            self._reader = gguf.GGUFReader(path)
            self.architecture: str = self._reader.fields["general.architecture"].contents()
        except (ValueError, IndexError, KeyError, OSError) as error:
            raise InputError(f"The weights {path} are truncated or damaged. Export the head again.") from error

    def value(self, key: str, default: Any = None) -> Any:
        field = self._reader.fields.get(key) or self._reader.fields.get(f"{self.architecture}.{key}")
        return field.contents() if field else default

    def head_config(self, config: Config) -> tuple[str, Config]:
        """The head's type, and the `config` from beside the file, overridden by what llama.cpp reads in the file."""
        sizes = {size: self.value(key) for size, key in _SIZE_KEYS.items()}
        rope = {**config["rope_parameters"], "rope_theta": self.value("rope.freq_base")}
        family_keys = family_format(self.architecture).config_from_gguf(self.value)
        return self.architecture, {**config, **sizes, "rope_parameters": rope, **family_keys}

    def tensors(self) -> Tensors:
        """The tensors in our layout, with the weights in float32."""
        naming, head_size, found = _naming(self.architecture), self.value("attention.key_length"), {}
        our_names = {theirs: ours for ours, theirs in naming.modules.items()}
        for stored in self._reader.tensors:
            is_integer = stored.tensor_type == gguf.GGMLQuantizationType.I64
            values = torch.tensor(stored.data if is_integer else gguf.dequantize(stored.data, stored.tensor_type))
            name = stored.name
            if parts := re.fullmatch(r"(?:blk\.(\d+)\.)?(.+?)(\.weight|\.bias|)", name):
                layer = {None: "", "0": f"{naming.first_layer}."}.get(parts[1], f"layers.{parts[1]}.")
                name = f"{layer}{our_names.get(parts[2], parts[2])}{parts[3]}"
            found[name] = _permute_for_rope(stored.name, values, naming, head_size, inverse=True)
        found.pop(_ROPE_FACTORS, None)
        if "d2t" in found:
            found["d2t"] -= torch.arange(len(found["d2t"]))
        return found
