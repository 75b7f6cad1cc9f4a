"""Tiny models of architectures that differ from a Llama in more than their layers' arithmetic."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

from helpers.tiny import BOS, END, VOCAB, WINDOW, make_tokenizer

_TOKENS = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": END, "pad_token_id": END}
_BASE = {**_TOKENS, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "initializer_range": 0.2}
_TEXT = {**_BASE, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256}
_EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
# The indexers choose fewer keys than a text has. With many heads, no two keys tie.
_INDEXED = {**_BASE, **_EXPERTS, "q_lora_rank": 16, "index_topk": WINDOW, "index_head_dim": 16, "index_n_heads": 16}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_MULTI_AXIS = {"rope_type": "default", "rope_theta": 1e5, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_GEMMA4 = {
    **_TEXT,
    **{"global_head_dim": 32, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{"num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 4},
    "final_logit_softcapping": 5.0,
}
_QWEN4 = {
    **_TEXT,
    **{"hc_lowrank": 4, "indexer_n_heads": 8, "indexer_head_dim": 16, "indexer_budget": 16},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "rope_parameters": _MULTI_AXIS | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_LATENT = {"kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 4}
_COMPRESSED = {"head_dim": 16, "partial_rotary_factor": 0.5, "o_groups": 2, "o_lora_rank": 8, "sliding_window": WINDOW}

# model type: (how it decodes, its configuration)
UNUSUAL = {
    "gemma4": ("trees", {"text_config": _GEMMA4}),
    "mistral3": (
        "fused",
        {"text_config": _TEXT | {"model_type": "mistral"}, "vision_config": _VISION | {"head_dim": 8}},
    ),
    "qwen3_vl": ("trees", {"text_config": _TEXT | {"rope_parameters": _MULTI_AXIS}, "vision_config": _QWEN_VISION}),
    "qwen4": ("chains", {"text_config": _QWEN4, "vision_config": _QWEN_VISION}),
    "glm_moe_dsa": ("chains", {**_INDEXED, **_LATENT, "intermediate_size": 48, "first_k_dense_replace": 1}),
    "deepseek_v4": ("chains", {**_INDEXED, **_COMPRESSED}),
    "bloom": ("chains", _BASE),  # ALiBi
    "rwkv": ("uncached", _TOKENS | {"hidden_size": 32, "num_hidden_layers": 4}),
    "hyperclovax": ("trees", _TEXT | {"logits_scaling": 3.0}),  # it multiplies by what others divide by
    "minicpm3": ("trees", {**_BASE, **_LATENT, "q_lora_rank": 16, "intermediate_size": 48}),  # it scales the state
    "bert": ("trees", _BASE | {"intermediate_size": 48, "is_decoder": True}),  # it transforms the state
    "opt": ("trees", _BASE | {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2}),  # a narrow embedding
}


def save_unusual(folder, name):
    """Returns the model, with all its encoders."""
    settings = UNUSUAL[name][1]
    torch.manual_seed(0)
    auto = AutoModelForMultimodalLM if "text_config" in settings else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(name, **settings)).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return model
