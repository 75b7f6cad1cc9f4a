"""With --target-configs: any published configuration, with only its sizes cut down, trains a head and decodes."""

import json

import torch
from helpers.tiny import BOS, END, VOCAB, WINDOW, make_tokenizer, reference_reply
from transformers import AutoConfig, AutoModelForCausalLM

import drafthead

SMALLER = {
    **{"hidden_size": 32, "intermediate_size": 64, "moe_intermediate_size": 16, "head_dim": 16, "vocab_size": VOCAB},
    **{"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": WINDOW},
    **{"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "experts_per_token": 2},
}


def test_a_real_configuration_trains_a_head_and_decodes_losslessly(real_config, run, tmp_path):
    settings = json.loads(real_config.read_text())
    settings |= {key: value for key, value in SMALLER.items() if settings.get(key)}
    settings |= {"layer_types": settings["layer_types"][:4]} if "layer_types" in settings else {}
    settings |= {"bos_token_id": BOS, "eos_token_id": END, "pad_token_id": END, "initializer_range": 0.2}
    settings.pop("quantization_config", None)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.float32).eval()
    model.save_pretrained(tmp_path / "model")
    (tokenizer := make_tokenizer()).save_pretrained(tmp_path / "model")
    assert run(f"target={tmp_path / 'model'}", "train.max_steps=3", "stages=[replies,train]").status == 0

    messages = [{"role": "user", "content": "the cat sat on the mat " * 3}]
    expected = reference_reply(
        model, tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"], 30
    )
    decoder = drafthead.load(tmp_path / "model", [tmp_path / "run" / "head", "suffix", "lookahead"], device="cpu")
    assert decoder.generate(messages, max_new_tokens=30).token_ids == expected
