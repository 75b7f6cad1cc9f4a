"""Shrink the default configuration of any architecture in transformers to a model that runs in milliseconds."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    PreTrainedTokenizerFast,
)

AUTO_CLASSES = (AutoModelForCausalLM, AutoModelForMultimodalLM, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq)
VOCABULARY, LAYERS, END = 320, 4, 2
_MOST_PARAMETERS = 1.2e8
_TEMPLATE = "{% for m in messages %}<turn>{{ m.content }}<end>{% endfor %}{{ '<turn>' if add_generation_prompt }}"
_LAYER_COUNTS = ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks", "depth"]
_LAYER_COUNTS += ["decoder_layers", "encoder_layers", "num_decoder_layers"]
# Windows and budgets are shorter than the texts, and scales differ from 1, so that leaving any of them out shows.
# An indexer has many heads, so that no two keys tie with a score of zero.
_SIZES = {
    64: """hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size intermediate_size ffn_dim d_ff
        decoder_ffn_dim encoder_ffn_dim dense_intermediate_size intermediate_size_mlp ffn_hidden_size lru_width dff
        d_inner dim_ff feed_forward_size out_hidden_size projection_dim attention_hidden_size projector_hidden_size
        text_hidden_size output_dim mlp_dim codebook_dim adapter_in_dim adapter_out_dim adapter_input_size
        adapter_output_size audio_hidden_size""",
    32: "word_embed_proj_dim input_embedding_size output_embedding_size index_head_dim indexer_head_dim qk_head_dim",
    16: """head_dim d_kv dim_head d_head swa_head_dim global_head_dim kv_channels moe_intermediate_size kv_lora_rank
        shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size q_lora_rank o_lora_rank
        qk_rope_head_dim qk_nope_head_dim v_head_dim mamba_d_head mamba_head_dim moe_shared_expert_intermediate_size
        sliding_window sliding_window_size window_size attention_chunk_size attention_window_size index_topk
        indexer_budget linear_head_dim index_n_heads indexer_n_heads""",
    8: """rotary_dim hidden_size_per_layer_input num_experts num_local_experts n_routed_experts moe_num_experts
        mamba_n_heads mamba_num_heads mamba_d_state mamba_chunk_size ssm_state_size state_size chunk_size hc_lowrank
        linear_key_head_dim linear_value_head_dim laurel_rank""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads linear_num_heads
        num_key_value_heads kv_n_heads linear_num_value_heads swa_num_attention_heads swa_num_key_value_heads""",
    2: """num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k zero_expert_num linear_num_key_heads
        o_groups top_k_experts""",
    1: "n_group topk_group num_expert_group n_groups n_shared_experts first_k_dense_replace",
    0: "num_kv_shared_layers",
    128: "mamba_d_ssm",
    256: "max_position_embeddings n_positions",
    VOCABULARY: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size",
    VOCABULARY - 20: "unpadded_vocab_size output_vocab_size",
    0.2: "initializer_range init_std",
    0.5: "logit_scale lm_head_multiplier output_multiplier",
    3.0: "logits_scaling",
}
_SHRUNK = {key: value for value, keys in _SIZES.items() for key in keys.split()}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": END}
# Some defaults leave these open, and then give no model.
_FILLED = ["head_dim", "num_key_value_heads", "num_experts_per_tok", "n_group", "topk_group", "moe_intermediate_size"]
_FILLED += ["n_routed_experts", "n_shared_experts", "num_experts", "top_k_experts"]
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16}
# What a configuration needs beyond the rules above, by its model type.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [2]},
    "blenderbot": {"encoder_layers": 2, "decoder_layers": 2},
    "chameleon": {"vocabulary_map": {"<image>": 310, "IMGIMGAZ": 311, "IMGIMGBZ": 312}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "dots3_note_text": {"per_layer_config": {1: {"head_dim": 32}, 2: {"head_dim": 32}}, "head_dim": 32},
    "emu3": {"vocabulary_map": {"<image>": 310}},
    "ernie4_5_vl_moe_text": {"rope_parameters": _ROPE, "moe_intermediate_size": [16, 16]},
    "granite4_vision": {"deepstack_layer_map": [[0, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"index_layers": None, "index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "mistral4": {"head_dim": 32, "rope_parameters": {"rope_theta": 1e4, **_YARN, "llama_4_scaling_beta": 0.1}},
    "mistral_large4_text": {"kv_source_layers": None},
    "molmo2_adapter": {"vision_feature_layer": [1, 2]},
    "molmo3_adapter": {"vision_feature_layer": [1, 2]},
    "moshi": {"sliding_window": 64},  # its context ends there
    "mllama_text_model": {"cross_attention_layers": [1]},
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 400},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 400},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "step3p5": {"sliding_window": 16},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {"attention_head_dim": 32, "attention_hidden_size": 128, "num_query_groups": 4, "mamba_headdim": 16},
}


def registered() -> dict[str, list[Any]]:
    """The auto classes of each architecture that generates text."""
    found = defaultdict(list)
    for auto in AUTO_CLASSES:
        for name in auto._model_mapping._model_mapping:
            found[name].append(auto)
    return dict(found)


def candidates(name: str) -> Iterator[Any]:
    """Small models with random weights, or the errors of building them. The plainest way to shrink comes first."""
    classes = registered()[name]
    auto = AutoModelForMultimodalLM if AutoModelForMultimodalLM in classes else classes[0]  # as checkpoints are stored
    for fills, cuts in ((False, True), (True, True), (False, False)):
        try:
            default = AutoConfig.for_model(name)
            config = type(default).from_dict(_shrunk(default.to_dict(), fills, cuts))
            with torch.device("meta"):
                parameters = auto.from_config(copy.deepcopy(config)).num_parameters()
            if parameters > _MOST_PARAMETERS:
                raise ValueError(f"it still has {parameters:,} parameters")
            torch.manual_seed(0)
            model = auto.from_config(config, dtype=torch.float32).requires_grad_(False)
            for parameter in model.parameters():
                if parameter.is_floating_point():  # ones and zeros would hide their own omission
                    parameter += 0.1 * torch.randn_like(parameter) * (parameter if parameter.any() else 1)
            yield model
        except Exception as error:
            yield error


def _shrunk(settings: dict[str, Any], fills: bool, cuts: bool) -> dict[str, Any]:
    count = next((settings[key] for key in _LAYER_COUNTS if isinstance(settings.get(key), int)), 0)
    by_layer = [value for value in settings.values() if isinstance(value, list | tuple) and len(value) == count]
    kept = _kept_layers(count, by_layer) if cuts else list(range(count))
    result = {}
    for key, value in settings.items():
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if key == "per_layer_config" and value:
            layers = {int(index): each for index, each in value.items()}
            value = {new: _shrunk(layers[old], fills, cuts) for new, old in enumerate(kept) if old in layers}
        elif isinstance(value, dict):
            value = _shrunk(value, fills, cuts or "text" not in key)
        elif key in _LAYER_COUNTS and is_number:
            value = len(kept) if value == count else min(value, LAYERS)
        elif key in _SHRUNK and ((is_number and value > 0) or (fills and value is None and key in _FILLED)):
            value = _SHRUNK[key]
        elif key in _TOKEN_IDS:
            value = _TOKEN_IDS[key]
        elif isinstance(value, list | tuple) and len(value) == count > LAYERS:
            value = [_SHRUNK.get(key, value[index]) for index in kept]
        result[key] = value
    if result.get("is_decoder") is False and not result.get("is_encoder_decoder") and "vocab_size" in result:
        result["is_decoder"] = True
    rope = result.get("rope_parameters") or {}
    if "mrope_section" in rope or (fills and "rope_theta" in rope):
        half = int(8 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [half - 2 * (half // 3), half // 3, half // 3]
    return result | _EXCEPTIONS.get(result.get("model_type", ""), {})


def _kept_layers(count: int, by_layer: list[Any]) -> list[int]:
    """The first layer of each kind, the last layer, and then the earliest ones."""
    kinds = [str([each[index] for each in by_layer if isinstance(each[index], str)]) for index in range(count)]
    kept = {kinds.index(kind) for kind in kinds} | set(range(count)[-1:])
    for index in range(count):
        if len(kept) < LAYERS:
            kept.add(index)
    return sorted(kept)


def save_tokenizer(folder: Path) -> None:
    """One token for each byte."""
    tokens = ["<pad>", "<turn>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<turn>", "eos_token": "<end>", "unk_token": "<pad>"}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **special).save_pretrained(folder)
