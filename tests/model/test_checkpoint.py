"""A checkpoint that transformers has loaded once is read without it, to the same bits and under the same probe."""

import json

import pytest
import torch
from helpers.fake_cuda import FakeCuda
from helpers.tiny import FUSED, random_tokens, save_model, stock_model
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

from drafthead.model import loading, rotary
from drafthead.model.info import ModelInfo
from drafthead.model.tree import ForwardBatch

TOKENS = random_tokens(20)


@pytest.fixture
def stock_loads(tmp_path, monkeypatch):
    """Remembering is on, as in a command's own process. This lists the loads that transformers made."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("drafthead.model.stock_code._code_version", lambda: "this code")
    monkeypatch.setattr("drafthead.runtime.hashing._SETTLED_SECONDS", -1)
    loads, original = [], loading._from_pretrained
    monkeypatch.setattr(loading, "_from_pretrained", lambda *given, **more: loads.append(1) or original(*given, **more))
    return loads


def load(folder, dtype="float32", device="cpu"):
    return loading.load_target(ModelInfo(str(folder)), dtype, device)


@torch.no_grad()
def logits(target):
    batch, last = ForwardBatch.of_spans([0], [TOKENS], target.device), target.last_layer
    return target.logits(target.extend(batch, target.new_cache(), [last])[last])


def assert_is_stock(target, folder):
    torch.testing.assert_close(logits(target), stock_model(folder)(torch.tensor([TOKENS])).logits, atol=2e-4, rtol=0)


def in_bfloat16(folder):
    stock_model(folder).bfloat16().save_pretrained(folder, max_shard_size="30KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    return folder


@pytest.mark.parametrize(("name", "dtype"), [*((name, "float32") for name in FUSED), ("llama", "bfloat16")])
def test_the_second_load_needs_no_transformers_and_gives_the_same_bits(name, dtype, stock_loads, tmp_path):
    folder = in_bfloat16(save_model(tmp_path / "model", name))
    first, second = load(folder, dtype), load(folder, dtype)
    assert len(stock_loads) == 1 and torch.equal(logits(first), logits(second))
    assert torch.equal(first.output.weight, second.output.weight)


def test_so_it_is_on_a_gpu(stock_loads, tmp_path):
    folder = in_bfloat16(save_model(tmp_path / "model"))
    with FakeCuda():
        first, second = (logits(load(folder, "bfloat16", "cuda")) for _ in range(2))
        assert len(stock_loads) == 1 and second.is_cuda and torch.equal(first, second)


@pytest.mark.parametrize("change", ["weights", "configuration", "code"])
def test_nothing_is_reused_after_a_change(change, stock_loads, tmp_path, monkeypatch):
    load(folder := save_model(tmp_path / "model"))
    if change == "weights":  # too little for the probe to notice
        tensors = load_file(folder / "model.safetensors")
        tensors["model.norm.weight"] += 1e-6
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    elif change == "configuration":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 2e-6}))
    else:
        monkeypatch.setattr("drafthead.model.stock_code._code_version", lambda: "other code")
    load(folder)
    assert len(stock_loads) == 2


@pytest.mark.parametrize("kind", ["experts", "untied", "renamed"])
def test_a_checkpoint_that_transformers_converts_always_goes_through_it(kind, stock_loads, tmp_path):
    folder = save_model(tmp_path / "model", "moe" if kind == "experts" else "llama")
    tensors = load_file(folder / "model.safetensors")
    if kind == "untied":  # its configuration says tied, and the probe would not see so small a difference
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * 1.0005
    if kind == "renamed":
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    load(folder)
    assert_is_stock(load(folder), folder)
    assert len(stock_loads) == 2


def test_the_second_load_is_probed_too(stock_loads, tmp_path, monkeypatch):
    folder = save_model(tmp_path / "model")
    assert load(folder).backend == "fused"
    monkeypatch.setattr(rotary, "rope_frequencies", lambda _, size, __: (torch.ones(size // 2), 1.0))
    with pytest.warns(UserWarning, match="On the fused backend"):
        target = load(folder)
    assert target.backend == "transformers"
    assert_is_stock(target, folder)


@pytest.mark.parametrize(("name", "dtype"), [("llama", "float32"), ("qwen3", "float32"), ("llama", "bfloat16")])
def test_a_loaded_target_outlasts_its_files(name, dtype, stock_loads, tmp_path):
    load(folder := in_bfloat16(save_model(tmp_path / "model", name)), dtype)
    before = logits(target := load(folder, dtype))
    for path in folder.glob("*.safetensors"):
        with path.open("rb+") as file:
            file.write(bytes(path.stat().st_size))
    assert torch.equal(logits(target), before) and target.output.weight.any()


def test_a_run_gives_the_same_head_on_either_load(stock_loads, run, tmp_path):
    folder = in_bfloat16(save_model(tmp_path / "model"))
    for output in ("first", "second"):
        words = [f"target={folder}", f"output={tmp_path / output}", "dtype=float32", "stages=[prompts,replies,train]"]
        assert run(*words, "train.max_steps=4").status == 0
    first, second = ((tmp_path / each / "head/model.safetensors").read_bytes() for each in ("first", "second"))
    assert len(stock_loads) == 1 and first == second


@pytest.mark.parametrize("name", ["llama", "llama3", "qwen3"])
def test_the_rope_frequencies_are_those_of_transformers(name):
    parameters = FUSED[name][1].get("rope_parameters", {"rope_type": "default", "rope_theta": 100000})
    stock = LlamaRotaryEmbedding(LlamaConfig(head_dim=96, max_position_embeddings=256, rope_parameters={**parameters}))
    frequencies, factor = rotary.rope_frequencies(parameters, 96, 256)
    assert torch.equal(frequencies, stock.inv_freq) and factor == stock.attention_scaling
