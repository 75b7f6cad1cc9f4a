"""Heads that other projects wrote. The verifier hides a misread head, so these tests compare logits."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from helpers.doubles import draft_logits
from helpers.layouts import (
    LLAMA,
    SIZES,
    TAPS,
    Reference,
    dflash_shapes,
    eagle3_shapes,
    eagle_shapes,
    medusa_shapes,
    random_tensors,
    write,
)
from helpers.tiny import VOCAB, random_tokens, save_model, stock_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import GenerationConfig, Qwen3Config

import drafthead
from drafthead.formats.families import convert_from
from drafthead.formats.stored import open_stored
from drafthead.heads.families import family
from drafthead.heads.shape import HeadShape
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target

TOKENS, ROOT = random_tokens(40), 30
EAGLE3 = {**LLAMA, "architectures": ["LlamaForCausalLM"], "draft_vocab_size": 100}
QWEN = {**LLAMA, "model_type": "qwen3", "head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
BLOCKS = {**QWEN, "num_hidden_layers": 2, "num_target_layers": 8, "block_size": 4}
MIXED = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"], "sliding_window": 9}
DEEP = {**EAGLE3, **MIXED, "attention_bias": True, "mlp_bias": True, "logit_scale": 0.7, "final_logit_softcapping": 3.0}
QWEN2 = {**LLAMA, **MIXED, "model_type": "qwen2", "qkv_bias": True, "logit_scale": 3}


def case(config, shapes, computes, file="model.safetensors", theta=1e4, layer=None):
    return config, shapes, computes, file, theta, {**config, **(layer or {})}


def speculators(kind, layer, **keys):
    return {"speculators_model_type": kind, "transformer_layer_config": layer, "target_hidden_size": None, **keys}


CASES = {
    "EAGLE-3, the authors'": case(EAGLE3, eagle3_shapes(EAGLE3), lambda r: r.eagle3([2, 4, 5]), "pytorch_model.bin"),
    "SpecForge, sharded": case(
        {**EAGLE3, "architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {TAPS: [0, 2, 6]}},
        eagle3_shapes(EAGLE3),
        lambda r: r.eagle3([1, 3, 7]),
        "model.safetensors.index.json",
    ),
    "AngelSlim": case(
        {**EAGLE3, "head_dim": 16, "rope_theta": 1e6, "rope_scaling": None, "tie_word_embeddings": True},
        eagle3_shapes({**EAGLE3, "head_dim": 16}),
        lambda r: r.eagle3([2, 4, 5]),
        "pytorch_model.bin.index.json",
        1e6,
    ),
    "speculators EAGLE-3": case(
        speculators(
            "eagle3", QWEN, draft_vocab_size=100, norm_before_residual=True, norm_before_fc=True, **{TAPS: [1, 3, 6]}
        ),
        eagle3_shapes({**QWEN, "draft_vocab_size": 100}, "layers.0.", qk_norm=True) | {"input_norm.weight": [96]},
        lambda r: r.eagle3([1, 3, 6]),
        theta=1e6,
        layer=QWEN,
    ),
    "EAGLE, the authors'": case(LLAMA, eagle_shapes(LLAMA), lambda r: r.eagle(), "pytorch_model.bin"),
    "EAGLE-3 with all that vLLM reads": case(DEEP, eagle3_shapes(DEEP), lambda r: r.eagle3([2, 4, 5])),
    "EAGLE-3 of two layers for SGLang": case(
        EAGLE3 | {"num_hidden_layers": 2},
        eagle3_shapes(EAGLE3 | {"num_hidden_layers": 2}, "layers.0.", later_norm="hidden_norm"),
        lambda r: r.eagle3([2, 4, 5]),
    ),
    "EAGLE of two Qwen2 layers": case(QWEN2, eagle_shapes(QWEN2), lambda r: r.eagle()),
    "DFlash": case(
        {
            **BLOCKS,
            "architectures": ["DFlashDraftModel"],
            "dflash_config": {"target_layer_ids": [0, 5], "mask_token_id": 9},
        },
        dflash_shapes(BLOCKS, 2),
        lambda r: r.dflash([1, 6], 4, 9),
        theta=1e6,
    ),
    "DSpark": case(
        {
            **BLOCKS,
            "architectures": ["Qwen3DSparkModel"],
            "target_layer_ids": [0, 5],
            "mask_token_id": 9,
            "markov_rank": 6,
        },
        dflash_shapes(BLOCKS, 2, 6) | {"confidence_head.proj.weight": [1, 38], "confidence_head.proj.bias": [1]},
        lambda r: r.dflash([1, 6], 4, 9, from_anchor=True),
        theta=1e6,
    ),
    "speculators DFlash": case(
        speculators("dflash", BLOCKS, block_size=3, aux_hidden_state_layer_ids=[2, 3, 7], mask_token_id=0),
        dflash_shapes(BLOCKS, 3),
        lambda r: r.dflash([2, 3, 7], 3, 0),
        theta=1e6,
        layer=BLOCKS,
    ),
    "Medusa, the authors'": case(
        {"medusa_num_heads": 2, "medusa_num_layers": 2},
        medusa_shapes(5, 2),
        lambda r: r.medusa(5, 2),
        "medusa_lm_head.pt",
    ),
    "Medusa for TGI": case(
        {"medusa_num_heads": 3, "medusa_num_layers": 1},
        medusa_shapes(3, outputs=False),
        lambda r: r.medusa(3),
        "medusa_lm_head.safetensors",
    ),
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Deep enough for the usual taps, and with another rope base than any head's."""
    folder = save_model(tmp_path_factory.mktemp("deep"), "qwen3", num_hidden_layers=8)
    return load_target(ModelInfo(str(folder)), "float32", "cpu"), stock_model(folder)


def assert_computes(folder, expected, target):
    head = open_stored(str(folder)).load(target.model_info)
    assert_close(draft_logits(head, target, TOKENS, ROOT), torch.stack(list(expected)), atol=5e-4, rtol=1e-4)
    return head


@pytest.mark.parametrize("name", CASES)
def test_an_imported_head_computes_what_its_layout_says(name, deep, tmp_path):
    (config, shapes, computes, file, theta, layer), (target, model) = CASES[name], deep
    tensors = random_tensors(shapes)
    write(tmp_path, config, tensors, file)
    assert_computes(tmp_path, computes(Reference(model, layer, tensors, TOKENS, ROOT, theta)), target)


SOME = ("SpecForge, sharded", "EAGLE, the authors'", "Medusa for TGI")
SOME_CASES = [pytest.param(name, marks=() if name in SOME else pytest.mark.thorough) for name in CASES]


@pytest.mark.parametrize("name", SOME_CASES)
def test_a_missing_or_unknown_tensor_is_refused_by_name(name, deep, tmp_path):
    (config, shapes, _, file, *_), model_info = CASES[name], deep[0].model_info
    tensors = random_tensors(shapes)
    for missing in shapes.keys() - {"t2d", "fc.bias"} - {name for name in shapes if "confidence" in name}:
        write(tmp_path, config, {name: tensor for name, tensor in tensors.items() if name != missing}, file)
        with pytest.raises(drafthead.InputError, match=r"missing|should be absent|has no fc"):
            open_stored(str(tmp_path)).load(model_info)
    write(tmp_path, config, tensors | {"gate.weight": torch.ones(2)}, file)
    with pytest.raises(drafthead.InputError, match=r"architecture that drafthead does not have.*gate\.weight"):
        open_stored(str(tmp_path)).load(model_info)


@pytest.mark.parametrize("name", SOME_CASES)
def test_a_truncated_file_and_another_target_are_refused(name, deep, tmp_path, wide_source):
    config, shapes, _, file, *_ = CASES[name]
    write(tmp_path, config, random_tensors(shapes), file)
    with pytest.raises(drafthead.InputError, match=r"hidden size of 32, but .* has 48"):
        open_stored(str(tmp_path)).load(wide_source)
    weights = max((path for path in tmp_path.iterdir() if path.suffix != ".json"), key=str)
    weights.write_bytes(weights.read_bytes()[:-200])
    with pytest.raises(drafthead.InputError, match=f"{weights.name} are (truncated or )?damaged"):
        open_stored(str(tmp_path)).load(deep[0].model_info)


@pytest.fixture(scope="module")
def wide_source(tmp_path_factory):
    return ModelInfo(str(save_model(tmp_path_factory.mktemp("wide"), hidden_size=48)))


def test_an_embedding_is_dropped_if_it_is_the_targets_and_used_if_it_is_not(deep, tmp_path):
    (target, model), tensors = deep, random_tensors(eagle3_shapes(EAGLE3))

    def load(embedding):
        write(tmp_path, EAGLE3, stored := tensors | {"embed_tokens.weight": embedding})
        return assert_computes(tmp_path, Reference(model, EAGLE3, stored, TOKENS, ROOT).eagle3([2, 4, 5]), target)

    assert load(model.get_input_embeddings().weight.clone()).embed_tokens is None
    with pytest.warns(UserWarning, match="another embedding"):
        load(torch.randn(VOCAB, 32))
    with pytest.raises(drafthead.InputError, match="all zeros"):
        load(torch.zeros(VOCAB, 32))


def test_a_draft_vocabulary_may_be_in_any_order_but_not_outside_the_targets(deep, tmp_path):
    (target, model), tensors, rows = deep, random_tensors(eagle3_shapes(EAGLE3)), torch.arange(100)
    tensors["d2t"] = (tensors["d2t"] + rows).flip(0) - rows
    write(tmp_path, EAGLE3, tensors)
    assert_computes(tmp_path, Reference(model, EAGLE3, tensors, TOKENS, ROOT).eagle3([2, 4, 5]), target)
    for offsets, words in (
        (rows + 200, "outside the target's 320 tokens, to 398"),
        (-rows, "twice"),
        (rows - 1, "to -1"),
    ):
        write(tmp_path, EAGLE3, tensors | {"d2t": offsets})
        with pytest.raises(drafthead.InputError, match=f"draft vocabulary.*{words}"):
            open_stored(str(tmp_path)).load(target.model_info)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_hidden_layers": 2}, "layers.1.* is missing"),
        ({"attn_logit_softcapping": 50.0}, "key attn_logit_softcapping in its config.json"),
        ({"use_rope": False}, "key use_rope"),
        ({"eagle_config": {"gate": 2}}, "key gate in the eagle_config"),
        ({"eagle_config": {"use_last_layernorm": False}}, "use_last_layernorm False"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "key full_attention in the rope_parameters"),
        ({"residual_multiplier": 0.22}, "residual_multiplier 0.22"),
        ({"logit_scale": -1}, "logit_scale -1"),
        ({"model_type": "gemma3_text", "architectures": ["Gemma3Eagle3"]}, "gemma3_text layers"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope type dynamic"),
        ({"layer_types": ["linear_attention"]}, "layer_types"),
        ({"target_layer_ids": [1, 2, 3]}, "DeepSpec"),
        ({"speculators_model_type": "peagle"}, "type peagle"),
        ({TAPS: [1, 2, 30]}, "reads layer 30"),
        ({TAPS: [1, 2, 3], "eagle_config": {TAPS: [1, 2, 3]}}, "taps disagree"),
        ({"vocab_size": 999}, "vocabulary size of 999"),
        ({"num_attention_heads": 0}, "bad value"),
    ],
)
def test_what_would_be_misread_is_refused(change, words, deep, tmp_path):
    write(tmp_path, EAGLE3 | change, random_tensors(eagle3_shapes(EAGLE3)))
    with pytest.raises(drafthead.InputError, match=words):
        open_stored(str(tmp_path)).load(deep[0].model_info)


def test_all_that_transformers_writes_is_harmless(deep, tmp_path):
    config = Qwen3Config(**SIZES, num_hidden_layers=1, vocab_size=VOCAB, head_dim=8, pad_token_id=0).to_dict()
    generation = GenerationConfig._get_default_generation_params()  # which transformers 4 wrote here too
    config |= {key: value for key, value in generation.items() if "assistant" not in key and "lookbehind" not in key}
    write(tmp_path, config | {"draft_vocab_size": 100}, random_tensors(eagle3_shapes(EAGLE3)))
    assert open_stored(str(tmp_path)).load(deep[0].model_info).settings.sliding_window is None


def test_other_engines_names_for_the_norms_of_eagle_3_1_are_read(deep, tmp_path):
    norms = {f"aux_norm_{name}.weight": [32] for name in ("low", "mid", "high")}
    config = {**EAGLE3, "use_aux_norm": True, "eagle_config": {"return_hidden_post_norm": True}}
    write(tmp_path, config, tensors := random_tensors(eagle3_shapes(EAGLE3) | norms))
    head = open_stored(str(tmp_path)).load(deep[0].model_info)
    assert head.settings.norm_output and torch.equal(head.fc_norm[2].weight.half(), tensors["aux_norm_high.weight"])


def test_vllms_medusa_may_lack_biases_and_share_some_rows_of_one_output_layer(deep, tmp_path):
    (target, model), ids = deep, torch.arange(300, 0, -3)
    tensors = random_tensors(
        {"0.0.linear.weight": [32, 32], "1.0.linear.weight": [32, 32], "lm_head.weight": [VOCAB, 32]}
    )
    config = {"model_type": "medusa", "num_heads": 2, "vocab_size": VOCAB, "original_lm_head": True, "logit_scale": 2}
    write(tmp_path, config | {"truncated_vocab_size": 100}, tensors | {"token_map": ids})
    outside = torch.full([VOCAB], -torch.inf).index_fill(0, ids, 0)
    whole = Reference(model, config, tensors, TOKENS, ROOT).medusa(2)
    assert_computes(tmp_path, (2 * logits + outside for logits in whole), target)


def test_a_head_of_another_architecture_is_told_so(tmp_path):
    config = {"model_type": "mlp_speculator", "architectures": ["MLPSpeculatorPreTrainedModel"]}
    write(tmp_path, config, random_tensors({"proj.0.weight": [32, 32]}))
    with pytest.raises(drafthead.InputError, match=r"architecture that drafthead does not have \(MLPSpeculator"):
        open_stored(str(tmp_path))


def test_a_pickle_that_holds_code_is_not_run(cli, model_folder, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = write(tmp_path / "head", EAGLE3, {}, "pytorch_model.bin")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Code(), protocol=2))
    cli("generate", "--target", model_folder(), "--drafter", folder, "--prompt", "Hi").refused("can run code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "kind"), [("EAGLE, the authors'", "eagle"), ("Medusa, the authors'", "medusa")])
def test_an_imported_head_drafts_and_trains_on(name, kind, run, finished_run, model_folder, tmp_path):
    config, shapes, _, file, *_ = CASES[name]
    folder = write(tmp_path / "theirs", config, random_tensors(shapes), file)
    options = [f"head.init={folder}", f"data.replies={finished_run}", "stages=train", "train.max_steps=2"]
    assert run(*options, recipe=kind).status == 0
    before, after = open_stored(str(folder)).tensors(), load_file(tmp_path / "run/head/model.safetensors")
    for key, tensor in before.items():
        assert_close(after[key].float(), tensor.float(), atol=0.1, rtol=0)
    replies = [
        drafthead.load(model_folder(), drafter, device="cpu").generate("Hello", max_new_tokens=8).token_ids
        for drafter in ("none", folder, tmp_path / "run")
    ]
    assert replies[0] == replies[1] == replies[2]


PUBLISHED = sorted(Path(folder).glob("*.json")) if (folder := os.environ.get("DRAFTHEAD_HEAD_CONFIGS")) else [None]


@pytest.mark.skipif(PUBLISHED == [None], reason="set DRAFTHEAD_HEAD_CONFIGS to a folder of EAGLE heads' config files")
@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path and path.stem)
def test_a_published_configuration_builds_a_head_of_its_shapes(path, deep, tmp_path):
    config = json.loads(path.read_text())
    kind, shapes_of = ("eagle3", eagle3_shapes) if "draft_vocab_size" in config else ("eagle", eagle_shapes)
    shapes = shapes_of(config)
    head_type, ours = convert_from(path.stem, config, shapes)
    settings = family(head_type).Settings(type=head_type, **family(head_type).stored_settings(ours))
    with torch.device("meta"):
        head = family(head_type)(settings, HeadShape.from_config(ours, target_layers=32))
    built = {name: list(tensor.shape) for name, tensor in head.state_dict().items()}
    shapes.setdefault("lm_head.weight", [config["vocab_size"], config["hidden_size"]])
    assert head_type == kind and built == {name: shape for name, shape in shapes.items() if "." in name}
    assert head.shape.rope["rope_theta"] == config.get("rope_theta", 10000)

    small = {**LLAMA, "head_dim": 16, "draft_vocab_size": 100, "eagle_config": {TAPS: [1, 3, 4]}}
    config |= {key: value for key, value in small.items() if key in config and key != "rms_norm_eps"}
    write(tmp_path, config, tensors := random_tensors(shapes_of(config)))
    reference = Reference(deep[1], config, tensors, TOKENS, ROOT, config.get("rope_theta", 1e4))
    assert_computes(tmp_path, reference.eagle3([2, 4, 5]) if kind == "eagle3" else reference.eagle(), deep[0])
