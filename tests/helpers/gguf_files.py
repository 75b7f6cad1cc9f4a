"""Tiny GGUF files, written with the gguf package as llama.cpp's converter would, and the models that they stand for."""

import json
import re
from contextlib import closing

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from tokenizers import Tokenizer, models, trainers

from helpers.tiny import save_model, stock_model

_MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _MIXTURE | {"shared_expert_intermediate_size": 64}
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
_LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
# name: (llama.cpp's architecture, a model of helpers.tiny, what is changed in it)
MODELS = {
    "llama": ("llama", "llama", {}),
    "llama3": ("llama", "llama3", {"head_dim": 32}),
    "mistral": ("llama", "mistral", {"sliding_window": None, "rope_parameters": _LINEAR}),
    "mistral3": ("mistral3", "mistral", {"sliding_window": None}),
    "mixtral": ("llama", "llama", {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", "qwen2", _NO_WINDOW),
    "qwen2moe": ("qwen2moe", "moe", {"model_type": "qwen2_moe", **_SHARED}),
    "qwen3": ("qwen3", "qwen3", {}),
    "qwen3moe": ("qwen3moe", "moe", {"norm_topk_prob": True, "head_dim": 16, **_MIXTURE}),
    "qwen35": ("qwen35", "qwen3_5", {}),
    "qwen35moe": ("qwen35moe", "qwen3_5", {"model_type": "qwen3_5_moe_text", **_SHARED}),
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
TEXTS = [
    "Hello, world! It's 2026; they'RE here, we'Ve 1234567 items costing $3.50 (or €3,25).",
    "def f(x):\n\tif x:\r\n        return  x**2   # note\n\n\n  \n                        pass ",
    "  naïve café e\u0301 Straße ÀÉÎõü CamelCaseHTMLParser a/b//c\n/d",
    "你好，世界。こんにちは 한국어 Привет, МИР! مرحبا नमस्ते ١٢٣ ½",  # noqa: RUF001
    "🦙🚀 😶\u200d🌫️ \u00a0 \u2003x\x0b\x0c\x04 a▁b",
    "<s> one<|end|>two <|turn|> <think>x</think> </s><|end|><|end|> <s",
    " ",
    "\n",
]


def write_gguf(path, metadata, tensors, parts=1):
    """`tensors` are pairs of stored data and type. A key whose value is None is left out."""
    split = {"split_max_tensors": -(-len(tensors) // parts)} if parts > 1 else {}
    with closing(gguf.GGUFWriter(path, metadata["general.architecture"], **split)) as writer:
        adders = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}
        for key, value in metadata.items():
            if value is not None and key != "general.architecture":
                getattr(writer, f"add_{adders[type(value)]}")(key, value)
        for name, (data, kind) in tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path.with_name(f"{path.stem}-00001-of-{parts:05}.gguf") if parts > 1 else path


def vocabulary_of(folder, rows):
    stored = json.loads((folder / "tokenizer.json").read_text())
    texts, control = {i: t for t, i in stored["model"]["vocab"].items()}, {t["id"] for t in stored["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [texts.get(token, f"[PAD{token}]") for token in range(rows)],
        "tokenizer.ggml.token_type": [3 if token in control else 1 if token in texts else 5 for token in range(rows)],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in stored["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(),
    }


def trained_vocabulary(pre, rows):
    """Its merges cross words, so any other way to split a text gives other tokens. No `pre` means SentencePiece."""
    spelling = gguf.vocab.bytes_to_unicode()
    marked, alphabet = ["<unk>", "<s>", "<|end|>", "<|turn|>", "<think>", "</think>"], sorted(spelling.values())
    spelled = ["".join(spelling[b] for b in text.encode()) if pre else text.replace(" ", "▁") for text in TEXTS[:4]]
    core = Tokenizer(models.BPE())
    alphabet = [each for each in alphabet if each != spelling[4]] if pre else []  # SmolLM lacks some bytes too
    options = {"initial_alphabet": alphabet, "max_token_length": 6, "show_progress": False}
    core.train_from_iterator(spelled, trainers.BpeTrainer(vocab_size=rows - (20 if pre else 290), **options))
    learnt = sorted(core.get_vocab(), key=core.token_to_id)
    blanks = [] if pre else ["▁" * count for count in range(2, 17)]
    bytes_ = [] if pre else [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = list(dict.fromkeys([*marked, *bytes_, *learnt, *blanks, "</s>", "Hello"]))
    types = [2, 3, 3, 3, 4, 4, *[6] * len(bytes_)]
    types += [1] * (len(tokens) - len(types)) + [5] * (rows - len(tokens))
    tokens += [f"[PAD{token}]" for token in range(len(tokens), rows)]
    merges = [" ".join(merge) for merge in json.loads(core.to_str())["model"]["merges"]]
    scores = [-1e9 if not text.strip("▁") else -float(token) for token, text in enumerate(tokens)]
    found = {"model": "gpt2" if pre else "llama", "pre": pre, "tokens": tokens, "token_type": types}
    found |= {"merges": merges if pre else None, "scores": None if pre else scores}
    found |= {"bos_token_id": 1, "eos_token_id": 2, "add_bos_token": None}
    found["normalizer.nfc"] = True if pre and "qwen" in pre else None  # as the converter writes it
    return {f"tokenizer.ggml.{key}": value for key, value in found.items()}


class Converted:
    """`model` has exactly the numbers that `tensors` stand for, and `folder` holds the original checkpoint."""

    def __init__(self, folder, name="llama", kinds=(Kind.Q8_0,), **changes):
        """The matrices take the types in `kinds` in turn."""
        architecture, base, own = MODELS[name]
        self.folder, self.model = folder, stock_model(save_model(folder, base, **own | changes))
        self._config = config = self.model.config
        self.metadata = {"general.architecture": architecture, **vocabulary_of(folder, config.vocab_size)}
        self.metadata |= {f"{architecture}.{key}": value for key, value in self._sizes().items()}
        known = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == architecture)
        names, self.tensors = gguf.get_tensor_name_map(known, config.num_hidden_layers), {}
        for ours, parameter in self.model.named_parameters():
            parts = {ours: parameter}
            if ours.endswith("gate_up_proj"):
                halves = zip(("gate", "up"), parameter.chunk(2, 1), strict=True)
                parts = {ours.replace("gate_up", half): values for half, values in halves}
            for part, values in parts.items():
                part = re.sub(r"_proj$", "_proj.weight", part).replace("dt_bias", "dt_proj.bias")
                theirs = names.get_name(part, (".weight", ".bias"))
                theirs = theirs.replace("ffn_norm", "post_attention_norm") if "35" in architecture else theirs
                is_matrix = values.dim() > 1 and not re.search("gate_inp|conv1d", theirs)
                self._store(theirs, values, kinds[len(self.tensors) % len(kinds)] if is_matrix else Kind.F32)
        if config.rope_parameters["rope_type"] == "llama3":
            plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
            self.tensors["rope_freqs.weight"] = (plain / self.model.model.rotary_emb.inv_freq).numpy(), Kind.F32

    def _sizes(self):
        config, rope = self._config, self._config.rope_parameters
        sizes = {key: getattr(config, name, None) for key, name in _KEYS.items()}
        sizes["expert_count"] = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
        sizes["rope.freq_base"] = float(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            sizes |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
            sizes["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
        if heads := sizes["ssm.time_step_rank"]:
            sizes["ssm.inner_size"] = heads * config.linear_value_head_dim
            sizes["rope.dimension_sections"] = [11, 11, 10, 0]
            sizes["rope.dimension_count"] = int(config.head_dim * rope["partial_rotary_factor"])
        return sizes

    def _store(self, name, values, kind):
        places = self._rearranged(name, torch.arange(values.numel()).view(values.shape)).squeeze()
        stored = values.flatten()[places]
        if name.endswith("ssm_a"):
            stored = -stored.exp()
        elif "35" in self.metadata["general.architecture"] and re.search(r"(?<!ssm_)norm\.weight", name):
            stored = stored + 1
        self.tensors[name] = (data := gguf.quantize(stored.numpy(), kind)), kind
        if kind != Kind.F32:
            rounded = torch.empty(values.numel())
            rounded[places] = torch.tensor(gguf.dequantize(data, kind))
            values.copy_(rounded.view(values.shape))

    def _rearranged(self, name, x):
        config = self._config
        if self.metadata["general.architecture"] in ("llama", "mistral3") and re.search(r"attn_[qk]\.", name):
            heads = config.num_attention_heads if "attn_q" in name else config.num_key_value_heads
            return x.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(x.shape)
        if not re.search(r"attn_qkv|attn_gate|ssm_(?!norm)", name):
            return x

        def dealt(values):
            runs = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads
            return values.unflatten(0, (*runs, -1)).transpose(0, 1).reshape(values.shape)

        keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim if re.search("qkv|conv", name) else 0
        return dealt(x.T).T if "ssm_out" in name else torch.cat([x[:keys], dealt(x[keys:])])

    def write(self, path, metadata=None, tensors=None, parts=1):
        """`metadata` and `tensors` are changes, in which None removes an entry."""
        kept = {name: each for name, each in (self.tensors | (tensors or {})).items() if each is not None}
        return write_gguf(path, self.metadata | (metadata or {}), kept, parts)
