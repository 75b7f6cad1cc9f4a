"""A model's own MTP module computes what transformers' `MtpModel` does, in drafting and in training."""

import json
from functools import cache

import pytest
import torch
from helpers.common import by_default
from helpers.fake_cuda import FakeCuda
from helpers.mtp import DEEPSEEK, MODELS, add_tensors, all_tensors, drafted_logits, reference_logits, save_with_module
from helpers.tiny import random_tokens, reference_reply
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import drafthead
from drafthead.formats.mtp_module import ShippedModule
from drafthead.heads.mtp import MtpSettings
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.packed import PackedBatch
from drafthead.runtime.errors import InputError

CLOSE = {"atol": 2e-3, "rtol": 1e-3}
STEPS = 3


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("mtp") / name
        return folder, *save_with_module(folder, name, max_shard_size="300KB")

    return make


@pytest.mark.parametrize("name", by_default(MODELS, "qwen3_5_moe", "deepseek_v3", "mellum", "mimo", "mimo_v2_flash"))
@torch.no_grad()
def test_drafting_and_training_give_the_logits_of_transformers(name, shipped):
    folder, model, module = shipped(name)
    model_info = ModelInfo(str(folder))
    target, stored = load_target(model_info, "float32", "cpu"), ShippedModule(model_info)
    # Texts outgrow the sliding windows, but not the 16 keys that sparse attention keeps here.
    tokens, roots = random_tokens(30), (6, 13) if name in ("deepseek_v32", "glm_moe_dsa") else (6, 9, 26)
    expected = {root: torch.stack(reference_logits(model, module, tokens, root, STEPS)) for root in roots}
    assert_close(drafted_logits(stored.load(model_info), target, tokens, roots, STEPS), expected, **CLOSE)

    if name == "mimo_v2_flash":
        with pytest.raises(InputError, match="attention sinks"):
            stored.load(model_info, MtpSettings("mtp"))
        return
    head = stored.load(model_info, MtpSettings("mtp"))
    samples = [(torch.tensor(each), torch.arange(len(each)) >= 4) for each in (random_tokens(11, seed=1), tokens)]
    packed = PackedBatch.of(samples, 64, target.device)
    predictions = head(packed, target.features(packed, head.taps), target.embed)
    for root in roots:
        row = predictions.label_positions[0].tolist().index(11 + root + 1)
        assert_close(head.lm_head(predictions.hidden[:, row]), expected[root], **CLOSE)

    # What was read can be written back under the same names, whatever transformers' rules made of it.
    original, written = all_tensors(folder), stored.layout(model_info).to_stored(head.state_dict())
    assert all(torch.equal(tensor, original[key]) for key, tensor in written.items())


def test_a_chain_of_one_takes_the_rounds_of_generate_with_use_mtp(tmp_path):
    """transformers finds the module in the files itself here."""
    save_with_module(tmp_path, "mellum", copying=True)
    model, passes, accepted = AutoModelForCausalLM.from_pretrained(tmp_path), [], 0
    model.model.register_forward_hook(lambda *_: passes.append(None))
    decoder = drafthead.load(tmp_path, "mtp", chain=1, dtype="float32")
    for seed in range(4):
        passes.clear()
        theirs = reference_reply(model, prompt := random_tokens(12, seed), 12, use_mtp=True)
        ours = decoder.generate(prompt, max_new_tokens=12)
        assert (ours.token_ids, ours.rounds) == (theirs, len(passes) - 1)
        accepted += len(theirs) - len(passes)
    assert accepted >= 4


@pytest.mark.parametrize("name", by_default(["qwen3_5_moe", "deepseek_v3", "mimo_v2_flash"], "deepseek_v3"))
def test_the_output_is_unchanged_alone_and_merged_and_for_a_loaded_model(name, shipped):
    folder, model, _ = shipped(name)
    prompt = random_tokens(20)
    expected = reference_reply(model, prompt, 12)
    for target, drafters in ((folder, "mtp"), (type(model).from_pretrained(folder), ["mtp", "suffix"])):
        decoder = drafthead.load(target, drafters, nodes=8, dtype="float32")
        assert decoder.generate(prompt, max_new_tokens=12).token_ids == expected


def test_a_quantized_module_drafts_with_its_values_and_keeps_them_in_training(tmp_path):
    save_with_module(tmp_path, "deepseek_v3")
    tensors, prefix = all_tensors(tmp_path), DEEPSEEK[""]
    quantized, plain = {}, {}
    for key, tensor in tensors.items():
        if key.startswith(prefix) and key.endswith("_proj.weight") and "eh_proj" not in key:
            blocks = tensor.unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            codes = (blocks / scales).to(torch.float8_e4m3fn)
            quantized |= {key: codes.view(tensor.shape), f"{key}_scale_inv": scales[:, 0, :, 0].contiguous()}
            plain[key] = (codes.float() * scales).view(tensor.shape)

    def head_of(changed):
        add_tensors(tmp_path, changed)
        model_info = ModelInfo(str(tmp_path))
        return ShippedModule(model_info).load(model_info, MtpSettings("mtp"))

    expected = head_of(plain)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = head_of(quantized)
    assert_close(found.state_dict(), expected.state_dict())
    trained = {key for key, each in found.named_parameters() if each.requires_grad and each.dim() > 1}
    assert trained == {"eh_proj.weight", "block.layer.self_attn.kv_a_proj_with_mqa.weight"}


def test_of_several_modules_the_first_drafts(tmp_path, capsys):
    model, module = save_with_module(tmp_path, "glm4_moe")
    first = {key: each for key, each in all_tensors(tmp_path).items() if key.startswith(DEEPSEEK[""])}
    copies = {"embed_tokens.weight": model.lm_head.weight + 1, "shared_head.head.weight": model.lm_head.weight + 1}
    add_tensors(tmp_path, {DEEPSEEK[""] + key: each for key, each in copies.items()})
    add_tensors(tmp_path, {key.replace("layers.4.", "layers.5."): -each for key, each in first.items()})
    model_info, tokens = ModelInfo(str(tmp_path)), random_tokens(12)
    stored = ShippedModule(model_info)
    found = drafted_logits(stored.load(model_info), load_target(model_info, "float32", "cpu"), tokens, [8], 2)
    assert_close(found[8], torch.stack(reference_logits(model, module, tokens, 8, 2)), **CLOSE)
    assert stored.modules == 2


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"mtp.layers.0.conv.weight": torch.ones(3)}, "such as in having conv.weight"),
        ({"mtp.fc.weight": torch.ones(3, 3)}, r"eh_proj.weight is \[3, 3\], not \[64, 128\]"),
        ({"mtp.norm.weight": torch.full((64,), torch.nan)}, "not finite"),
    ],
)
def test_a_module_that_is_not_understood_is_refused(changed, words, tmp_path):
    save_with_module(tmp_path, "mellum")
    add_tensors(tmp_path, changed)
    with pytest.raises(InputError, match=words):
        drafthead.load(tmp_path, "mtp")


@pytest.mark.parametrize("name", by_default(["qwen3_5", "qwen3_5_moe", "deepseek_v3"], "qwen3_5"))
def test_drafts_replay_from_a_graph_in_bfloat16(name, tmp_path):
    save_with_module(tmp_path, name, torch.bfloat16)
    with FakeCuda() as cuda:
        decoder = drafthead.load(tmp_path, "mtp", nodes=4)
        cuda.reset()
        assert decoder.generate(random_tokens(9), max_new_tokens=8).token_ids
        assert cuda.counts["replays"]
