"""The published variants of DFlash. tests/engines compares them with speculators, the authors' code and llama.cpp."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers.doubles import saved_head
from helpers.layouts import LLAMA, dflash_shapes, random_tensors, write
from safetensors.torch import load_file

import drafthead
from drafthead.formats.engines import ENGINES
from drafthead.formats.export import Export
from drafthead.formats.stored import open_stored
from drafthead.model.attention import AttentionPattern

LAYERS = {**LLAMA, "model_type": "qwen3", "head_dim": 16, "num_hidden_layers": 2}
NESTED = {"block_size": 4, "target_layer_ids": [0, 1], "mask_token_id": 9}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
FULL, CAUSAL = AttentionPattern(), AttentionPattern(causal=True)
WINDOW, CAUSAL_WINDOW = AttentionPattern(9), AttentionPattern(9, causal=True)


def load(folder, target, top, nested, shapes=None):
    tensors = random_tensors(shapes or dflash_shapes(LAYERS, 2))
    write(folder, {**LAYERS, **top, "dflash_config": NESTED | nested}, tensors)
    return open_stored(str(folder)).load(target.model_info), tensors


def export(head, engine, target):
    made = Export.open(str(head), str(target.model_info.folder), ENGINES[engine])
    made.write(out := head.with_name(f"{head.name}-{engine}"), made.serving(str(out)))
    return out


@pytest.mark.parametrize(
    ("top", "nested", "patterns"),
    [
        ({"sliding_window": 9}, {}, [FULL, FULL]),
        (MIXED, {}, [CAUSAL_WINDOW, FULL]),
        (MIXED | {"is_causal": False}, {"causal": True}, [WINDOW, FULL]),
        (MIXED | {"sliding_window": 99}, {"causal": True, "swa_window_size": 9}, [CAUSAL_WINDOW, CAUSAL]),
        ({}, {"use_swa": True, "swa_window_size": 9}, [WINDOW, WINDOW]),
    ],
)
def test_the_keys_for_windows_and_causality_are_read_as_vllm_reads_them(top, nested, patterns, target, tmp_path):
    head, _ = load(tmp_path, target, top, nested)
    assert [layer.self_attn.pattern for layer in head.layers] == patterns


@pytest.mark.parametrize(
    ("top", "nested", "words"),
    [
        ({}, {"mtp_t1_residual": True}, "key mtp_t1_residual"),
        ({"use_gemma_norm": True}, {}, "use_gemma_norm"),
        ({}, {"projector_type": "domino"}, "projector_type domino"),
        ({"markov_head_type": "gated"}, {}, "markov_head_type gated"),
        ({}, {"conv_kernel_size": 2, "conv_group_size": 4}, "without a candidate selector"),
        ({"layer_types": ["linear_attention"] * 2}, {}, "linear_attention"),
        ({"layer_types": ["sliding_attention"] * 2}, {}, "lacks the key 'sliding_window'"),
        ({}, {"output_multiplier": "twice"}, "bad value"),
    ],
)
def test_a_key_that_may_change_the_arithmetic_is_refused(top, nested, words, target, tmp_path):
    with pytest.raises(drafthead.InputError, match=words):
        load(tmp_path, target, top, nested)


@pytest.mark.parametrize("width", [32, 38])
def test_a_confidence_head_is_kept_whether_or_not_it_reads_the_markov_head(width, target, tmp_path):
    shapes = dflash_shapes(LAYERS, 2, 6) | {"confidence_head.proj.weight": [1, width], "confidence_head.proj.bias": [1]}
    _, tensors = load(tmp_path / "head", target, {"markov_rank": 6}, {}, shapes)
    out = export(tmp_path / "head", "vllm", target)
    config, written = json.loads((out / "config.json").read_text()), load_file(out / "model.safetensors")
    assert config["enable_confidence_head"] and config["confidence_head_with_markov"]
    name = "confidence_head.proj.weight"
    assert torch.equal(written[name].half(), F.pad(tensors[name], (0, 38 - width)))


@pytest.mark.parametrize(
    ("name", "settings", "engines"),
    [
        ("dflash2", {"selector_top_k": 6}, "vllm sglang trtllm speculators"),
        ("dflash2", {"input_embedding_scale": 1.7, "output_multiplier": 0.3}, "vllm llamacpp"),
        ("dflash", {"final_logit_softcapping": 20.0}, "vllm sglang llamacpp"),
        ("dflash", {"sliding_window": 9, "sliding_layers": (1,), "causal": None}, "vllm sglang"),
        ("dflash", {"sliding_window": 9, "causal": None}, "vllm sglang llamacpp speculators"),
        ("dflash with markov", {"sliding_window": 9, "window_from_anchor": True}, "vllm sglang llamacpp speculators"),
    ],
)
def test_a_variant_is_exported_for_the_engines_that_compute_it(name, settings, engines, target, tmp_path):
    head = saved_head(target, tmp_path / "head", name, **settings)
    assert json.loads((head / "config.json").read_text())["drafthead"]["format"] == 2  # format 1 lacks these keys
    for engine in ENGINES:
        if engine in engines.split():
            assert open_stored(str(export(head, engine, target))).load(target.model_info).settings.patterns == (
                open_stored(str(head)).load(None).settings.patterns
            )
        else:
            with pytest.raises(drafthead.InputError, match=r"cannot (load|represent).* head\."):
                export(head, engine, target)
