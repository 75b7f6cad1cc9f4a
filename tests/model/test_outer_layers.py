"""A target's embedding, final norm and output layer, read alone. The reference is the whole model in transformers."""

import json
import shutil

import pytest
import torch
from helpers.tiny import ARCHITECTURES, RECURRENT, VOCAB, random_tokens, stock_model
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import Transpose, WeightConverter
from transformers.models.llama.modeling_llama import LlamaModel

from drafthead.formats.weights import target_embedding, target_output_weight
from drafthead.model import module_loader
from drafthead.model.info import ModelInfo
from drafthead.model.outer_layers import load_outer_layers
from drafthead.pipeline.job import TargetSize
from drafthead.runtime.errors import InputError

EMBEDDING, NORM, OUTPUT = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def load(folder, dtype=torch.float32):
    return load_outer_layers(ModelInfo(str(folder)), dtype, torch.device("cpu"))


def assert_matches(outer, model):
    layers = next(each for name, each in model.get_decoder().named_modules() if name in ("layers", "h", "model.layers"))
    seen, tokens = [], torch.tensor([random_tokens(12)])
    layers[-1].register_forward_hook(lambda _module, _inputs, out: seen.append(out if torch.is_tensor(out) else out[0]))
    expected = model(input_ids=tokens, output_hidden_states=True, use_cache=False)
    assert torch.equal(outer.embed(tokens), model.get_input_embeddings()(tokens))
    assert torch.equal(outer.norm(seen[0]), expected.hidden_states[-1])
    torch.testing.assert_close(outer.output(outer.norm(seen[0])), expected.logits)


def save(folder, model_type, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def edited(model_folder, tmp_path):
    """A copy of a tiny model, with `change` applied to its tensors and `settings` added to its configuration."""

    def edit(name, change, **settings):
        folder = shutil.copytree(model_folder(name), tmp_path / "edited", dirs_exist_ok=True)
        tensors = change(load_file(model_folder(name) / "model.safetensors"))
        save_file(
            {key: each.clone() for key, each in tensors.items() if each is not None}, folder / "model.safetensors"
        )
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))
        return folder

    return edit


@pytest.mark.parametrize("name", ARCHITECTURES | RECURRENT)
def test_they_compute_what_the_whole_model_does(name, model_folder):
    outer, model = load(model_folder(name)), stock_model(model_folder(name))
    assert_matches(outer, model)
    assert (outer.output.weight is outer.embed.weight) == model.config.tie_word_embeddings
    assert not outer.output.weight.requires_grad


def test_in_bfloat16_they_round_as_the_whole_model_does(model_folder):
    folder = model_folder("gemma3")  # whose embedding scale is not a bfloat16 number
    assert_matches(load(folder, torch.bfloat16), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16))


def test_a_language_model_inside_a_wrapper_is_found(tmp_path):
    text = SIZES | {"intermediate_size": 32, "head_dim": 8}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    save(tmp_path, "gemma3", text_config=text, vision_config=vision)
    assert "language_model.model.norm.weight" in load_file(tmp_path / "model.safetensors")
    assert_matches(load(tmp_path), stock_model(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt_neox", {"intermediate_size": 32}),  # stores its output layer under another name
        ("llama4_text", {"intermediate_size": 32, "intermediate_size_mlp": 32, "num_key_value_heads": 2}),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 16}),  # projects after its norm
    ],
)
def test_other_names_and_modules_are_found(model_type, settings, tmp_path):
    assert_matches(load(save(tmp_path, model_type, **SIZES, **settings)), stock_model(tmp_path))


def test_only_their_tensors_are_read_from_the_shards(model_folder, tmp_path, monkeypatch):
    model, read = stock_model(model_folder("phi")), []
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 4

    class Watched:
        def __init__(self, *arguments):
            self.file = safe_open(*arguments)
            self.keys = self.file.keys

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def get_tensor(self, name):
            read.append(name)
            return self.file.get_tensor(name)

    monkeypatch.setattr(module_loader, "safe_open", Watched)
    assert_matches(load(tmp_path), model)
    norm = ["model.final_layernorm.weight", "model.final_layernorm.bias"]
    assert sorted(read) == sorted([EMBEDDING, *norm, OUTPUT, "lm_head.bias"])


def test_layers_too_large_for_any_machine_are_neither_allocated_nor_needed(edited, model_folder):
    folder = edited("llama", lambda old: {name: old[name] for name in (EMBEDDING, NORM)}, intermediate_size=2**45)
    assert_matches(load(folder), stock_model(model_folder()))


def padded(matrix):
    return torch.cat([matrix, torch.ones(64, 32)])


SAME_MODEL = {
    "no base prefix": ("llama", lambda old: {name.removeprefix("model."): each for name, each in old.items()}),
    "tied under the other name": ("llama", lambda old: old | {OUTPUT: old[EMBEDDING], EMBEDDING: None}),
    "tied under both names": ("llama", lambda old: old | {OUTPUT: old[EMBEDDING]}),
    "a padded vocabulary": ("qwen3", lambda old: old | {name: padded(old[name]) for name in (EMBEDDING, OUTPUT)}),
    "a bias of zeros": ("qwen3", lambda old: old | {"lm_head.bias": torch.zeros(VOCAB)}),
    "an MTP module": (
        "llama",
        lambda old: (
            old
            | {f"{part}.norm.weight": -old[NORM] for part in ("mtp", "model.layers.4.shared_head")}
            | {f"{part}.weight": -old[EMBEDDING] for part in ("mtp.lm_head", "model.layers.4.embed_tokens")}
        ),
    ),
}


@pytest.mark.parametrize(("name", "change"), SAME_MODEL.values(), ids=SAME_MODEL)
def test_a_model_may_be_stored_in_other_ways(name, change, edited, model_folder):
    outer = load(edited(name, change))
    assert_matches(outer, stock_model(model_folder(name)))
    assert (outer.output.weight is outer.embed.weight) == (name == "llama")


def test_tied_tensors_that_differ_are_untied_as_in_transformers(edited):
    folder = edited("llama", lambda old: old | {OUTPUT: -old[EMBEDDING]})
    assert_matches(load(folder), stock_model(folder))


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (lambda old: old | {OUTPUT: None}, {}, "lacks the tensor lm_head.weight"),
        (lambda old: old | {"norm.weight": -old[NORM]}, {}, "both model.norm.weight and norm.weight"),
        (lambda old: old | {OUTPUT: old[OUTPUT][:-1]}, {}, r"shape \[319, 32\]"),
        (lambda old: old, {"vocab_size": 300}, r"calls for \[300, 32\]"),  # the further rows have tokens
        (lambda old: old | {"lm_head.bias": torch.ones(VOCAB)}, {}, "stores lm_head in a form"),
        (lambda old: old | {OUTPUT: old[OUTPUT].to(torch.float8_e4m3fn)}, {}, "stores lm_head in a form"),
    ],
)
def test_missing_or_ambiguous_tensors_are_refused(change, settings, words, edited):
    with pytest.raises(InputError, match=words):
        load(edited("qwen3", change, **settings))


def test_a_tensor_in_two_files_must_be_the_same_in_both(edited):
    folder = edited("llama", dict)
    norm = load_file(folder / "model.safetensors")[NORM]
    save_file({NORM: norm}, folder / "model-00002.safetensors")
    assert torch.equal(load(folder).norm[0].weight, norm)
    save_file({NORM: -norm}, folder / "model-00002.safetensors")
    with pytest.raises(InputError, match="older checkpoint"):
        load(folder)


def test_a_model_that_transforms_its_last_hidden_state_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"does more than a norm.*data\.features=local"):
        load(save(tmp_path, "bert", **SIZES, intermediate_size=32, is_decoder=True))


def test_arithmetic_outside_any_module_is_noticed(model_folder, monkeypatch):
    folder, stock_forward = model_folder(), LlamaModel.forward

    def forward(self, *arguments, **options):
        out = stock_forward(self, *arguments, **options)
        out.last_hidden_state = out.last_hidden_state * 1.01
        return out

    monkeypatch.setattr(LlamaModel, "forward", forward)
    with pytest.raises(InputError, match="does more than a norm"):
        load(folder)


def test_an_adapter_is_refused(model_folder, tmp_path):
    get_peft_model(stock_model(model_folder()), LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="merge_and_unload"):
        load(tmp_path)


def in_fp8(old):
    """Both matrices with a scale for each row, and a layer with every type that quantized checkpoints hold."""
    new = {
        "model.layers.0.mlp.up_proj.input_scale": torch.tensor(0.5),
        "model.layers.0.mlp.up_proj.g_idx": torch.ones(0, 2),
    }
    for dtype in (torch.uint8, torch.float8_e8m0fnu, torch.float8_e5m2, torch.float4_e2m1fn_x2):
        new[f"model.layers.0.mlp.up_proj.{dtype}"] = torch.ones(4, 4, dtype=torch.uint8).view(dtype)
    for name in (EMBEDDING, OUTPUT):
        scales = old[name].abs().amax(1, keepdim=True).clamp(min=0.01) / 448
        new |= {name: (old[name] / scales).to(torch.float8_e4m3fn), f"{name}_scale": scales}
    return old | new


@pytest.mark.parametrize("method", ["fp8", "modelopt", "mxfp4", "compressed-tensors", "hf_quant_config.json"])
def test_a_quantized_checkpoint_is_described_loaded_and_exported(method, edited, model_folder):
    in_file = method.endswith(".json")
    folder = edited("qwen3", in_fp8, quantization_config=None if in_file else {"quant_method": method})
    if in_file:
        (folder / method).write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    model_info, outer, stored = ModelInfo(str(folder)), load(folder), load_file(folder / "model.safetensors")
    embedding, output = (stored[name].float() * stored[f"{name}_scale"] for name in (EMBEDDING, OUTPUT))
    assert torch.equal(outer.embed.weight, embedding) and torch.equal(target_embedding(model_info), embedding)
    assert torch.equal(outer.output.weight, output) and torch.equal(target_output_weight(model_info), output)
    plain = ModelInfo(str(model_folder("qwen3")))
    assert model_info.is_quantized and not model_info.identity.has_weights_of(plain.identity)
    assert TargetSize.of(model_info).parameters == TargetSize.of(plain).parameters


def test_a_packed_output_layer_is_found_under_another_name(tmp_path):
    save(tmp_path, "gpt_neox", **SIZES, intermediate_size=32)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["embed_out.weight"]
    tensors["embed_out.weight_packed"] = torch.full((VOCAB, 16), 0x72, dtype=torch.uint8)  # 1 and 6 in FP4
    tensors["embed_out.weight_scale"] = torch.full((VOCAB, 1), 128, dtype=torch.uint8)  # 2 in E8M0
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    assert torch.equal(load(tmp_path).output.weight, torch.tensor([2.0, 12.0]).repeat(VOCAB, 16))


def test_an_export_takes_the_matrix_in_its_stored_type(edited):
    folder = edited("llama", lambda old: {name: each.half() for name, each in old.items()})
    weight = target_output_weight(ModelInfo(str(folder)))
    assert weight.dtype == torch.float16 and torch.equal(weight, load_file(folder / "model.safetensors")[EMBEDDING])


def test_a_tensor_is_converted_as_transformers_would(model_folder, edited, monkeypatch):
    folder = edited("qwen3", lambda old: old | {OUTPUT: old[OUTPUT].T.contiguous()})
    expected, converter = stock_model(model_folder("qwen3")), WeightConverter(OUTPUT, OUTPUT, [Transpose(0, 1)])
    monkeypatch.setattr(module_loader, "get_model_conversion_mapping", lambda _model: [converter])
    assert_matches(load(folder), expected)
