import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers.doubles import HEADS, random_head
from helpers.tiny import VOCAB, make_tokenizer, random_tokens, save_model, stock_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

import drafthead
from drafthead.formats.head import save_head
from drafthead.formats.stored import open_stored
from drafthead.model.info import ModelInfo
from drafthead.model.packed import PackedBatch
from drafthead.runtime.errors import InputError


@pytest.fixture
def saved(target, tmp_path):
    save_head(random_head(target), tmp_path / "head", target.model_info, {}, {})
    return tmp_path / "head"


def test_the_layout_is_the_portable_one(target_of, tmp_path):
    target = target_of("qwen3")  # heads x head size is not its width, and its rope is scaled
    head = random_head(target, taps=(1, 3, 4), copying=False, mlp_share=1.0)
    save_head(head, tmp_path, target.model_info, {"enable_thinking": False}, {})
    config, tensors = json.loads((tmp_path / "config.json").read_text()), load_file(tmp_path / "model.safetensors")
    assert {name: list(tensor.shape) for name, tensor in tensors.items()} == {
        "fc.weight": [32, 96],
        "midlayer.input_layernorm.weight": [32],
        "midlayer.hidden_norm.weight": [32],
        "midlayer.post_attention_layernorm.weight": [32],
        "midlayer.self_attn.q_proj.weight": [64, 64],
        "midlayer.self_attn.k_proj.weight": [32, 64],
        "midlayer.self_attn.v_proj.weight": [32, 64],
        "midlayer.self_attn.o_proj.weight": [32, 64],
        "midlayer.mlp.gate_proj.weight": [64, 32],
        "midlayer.mlp.up_proj.weight": [64, 32],
        "midlayer.mlp.down_proj.weight": [32, 64],
        "norm.weight": [32],
        "lm_head.weight": [200, 32],
        "d2t": [200],
        "t2d": [VOCAB],
    }
    assert (tensors.pop("d2t") + torch.arange(200)).tolist() == head.vocabulary.tolist()
    assert torch.arange(VOCAB)[tensors.pop("t2d")].tolist() == head.vocabulary.tolist()
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    expected = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "head_dim": 16,
        "vocab_size": VOCAB,
        "draft_vocab_size": 200,
        "tie_word_embeddings": False,
        "max_position_embeddings": 256,
        "rope_theta": 1e6,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        "rope_parameters": target.model_info.config.rope_parameters,
        "eagle_aux_hidden_state_layer_ids": [1, 3, 4],
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 3]},
    }
    assert {key: config[key] for key in expected} == expected
    assert config["drafthead"]["format"] == 1 and config["drafthead"]["target"]["name"] == "qwen3"
    assert str(tmp_path.parent) not in json.dumps(config)
    assert open_stored(str(tmp_path)).template_args == {"enable_thinking": False}


def test_a_whole_vocabulary_has_no_maps(target, tmp_path):
    save_head(random_head(target, draft_vocab_size=8192), tmp_path, target.model_info, {}, {})
    assert not {"d2t", "t2d"} & load_file(tmp_path / "model.safetensors").keys()
    assert open_stored(str(tmp_path)).load(target.model_info).vocabulary.tolist() == list(range(VOCAB))


def engine_logits(folder, model, tokens, root, steps):
    """The computation that serving engines do with these files, from transformers' parts and no cache."""
    config = AutoConfig.from_pretrained(folder)
    w = {name.removeprefix("midlayer."): t.float() for name, t in load_file(folder / "model.safetensors").items()}

    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + config.rms_norm_eps).rsqrt() * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T

    states = model(torch.tensor([tokens[:root]]), output_hidden_states=True).hidden_states
    g = linear(torch.cat([states[tap] for tap in config.eagle_aux_hidden_state_layer_ids], -1), "fc")
    for _ in range(steps):
        e = model.get_input_embeddings()(torch.tensor([tokens[1 : g.shape[1] + 1]]))
        z = torch.cat([norm(e, "input_layernorm"), norm(g, "hidden_norm")], -1)
        q, k, v = (linear(z, f"self_attn.{x}_proj").unflatten(-1, (-1, config.head_dim)).transpose(1, 2) for x in "qkv")
        q, k = apply_rotary_pos_emb(q, k, *LlamaRotaryEmbedding(config)(z, torch.arange(g.shape[1])[None]))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        r = g + linear(attended.transpose(1, 2).flatten(2), "self_attn.o_proj")
        x = norm(r, "post_attention_layernorm")
        h = r + linear(F.silu(linear(x, "mlp.gate_proj")) * linear(x, "mlp.up_proj"), "mlp.down_proj")
        yield linear(norm(h, "norm"), "lm_head")[0, -1]
        g = torch.cat([g, h[:, -1:]], 1)


@pytest.mark.parametrize("name", ["llama", "llama3", "qwen3"])
@torch.no_grad()
def test_the_files_compute_what_was_trained(name, target_of, model_folder, tmp_path):
    target, tokens, root = target_of(name), random_tokens(50), 40
    head = random_head(target)
    for parameter in head.parameters():
        parameter.copy_(parameter.bfloat16())  # so that saving rounds nothing, the tap scales included
    packed = PackedBatch.of([(torch.tensor(tokens), torch.arange(50) > root)], 64, target.device)
    features = target.features(packed, head.taps)
    trained = head(packed, features, target.embed)
    save_head(head, tmp_path, target.model_info, {}, {})
    for step, logits in enumerate(engine_logits(tmp_path, stock_model(model_folder(name)), tokens, root, 3)):
        row = trained.label_positions[step].tolist().index(root + 1 + step)
        assert_close(head.lm_head(trained.hidden[step, row]), logits, atol=2e-4, rtol=1e-4)
    loaded = open_stored(str(tmp_path)).load(target.model_info)
    assert_close(loaded(packed, features, target.embed).hidden, trained.hidden)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": 48}, "hidden size of 32.*has 48"),
        ({"num_hidden_layers": 6}, "layer count of 4.*has 6"),
        ({"vocab_size": 400}, "vocabulary size of 320.*has 400"),
    ],
)
def test_a_target_of_another_shape_is_refused_by_name(change, words, saved, tmp_path):
    with pytest.raises(InputError, match=f"{words}.*trained on, llama"):
        open_stored(str(saved)).load(ModelInfo(str(save_model(tmp_path / "other", **change))))


def test_another_tokenizer_is_refused_and_other_weights_get_a_warning(saved, tmp_path):
    other = save_model(tmp_path / "other", seed=9)
    with pytest.warns(UserWarning, match="other weights"):
        drafthead.load(other, saved)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    with pytest.raises(InputError, match="another tokenizer"):
        open_stored(str(saved)).load(ModelInfo(str(other)))


@pytest.mark.filterwarnings("error")
def test_the_same_target_in_another_folder_is_the_same_target(saved, model_folder, tmp_path):
    decoder = drafthead.load(shutil.copytree(model_folder(), tmp_path / "moved"), saved)
    assert decoder.generate("Hello", max_new_tokens=3).token_ids


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda tensors, config: tensors.pop("norm.weight"), "norm.weight should be .32. but is missing"),
        (lambda tensors, config: tensors.update(extra=torch.ones(1)), "extra should be absent"),
        (lambda tensors, config: tensors["d2t"].add_(VOCAB), "draft vocabulary"),
        (lambda tensors, config: tensors["fc.weight"].fill_(torch.nan), "fc.weight does not hold finite"),
        (lambda tensors, config: config.update(eagle_aux_hidden_state_layer_ids=[1, 2, 4]), "taps disagree"),
        (lambda tensors, config: config.update(intermediate_size=10**12), "does not match"),
        (lambda tensors, config: config.update(head_dim="wide"), "bad value"),
        (lambda tensors, config: config.pop("head_dim"), "lacks the key 'head_dim'"),
        (lambda tensors, config: config["drafthead"].update(sharpness=[-1]), "sharpness"),
        (lambda tensors, config: config["drafthead"].update(format=3), "format version 3"),
    ],
)
def test_a_damaged_head_is_refused(damage, words, saved, target):
    tensors = {name: tensor.clone() for name, tensor in load_file(saved / "model.safetensors").items()}
    config = json.loads((saved / "config.json").read_text())
    damage(tensors, config)
    save_file(tensors, saved / "model.safetensors")
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=words):
        open_stored(str(saved)).load(target.model_info)


def test_a_truncated_head_is_refused(saved, target):
    weights = saved / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        open_stored(str(saved)).load(target.model_info)


@pytest.mark.parametrize("kind", HEADS)
@torch.no_grad()
def test_every_family_loads_as_it_was_saved(kind, target, tmp_path):
    head = random_head(target, kind, **({"steps": 2} if kind in ("medusa", "dflash") else {}))
    head.sharpness = [1.2, 1.4]
    for parameter in head.parameters():
        parameter.copy_(parameter.bfloat16())
    packed = PackedBatch.of([(torch.tensor(random_tokens(30)), torch.arange(30) > 4)], 64, target.device)
    features = target.features(packed, head.taps)
    trained = head(packed, features, target.embed).hidden
    save_head(head, tmp_path, target.model_info, {}, {})
    loaded = open_stored(str(tmp_path)).load(target.model_info).eval()
    assert_close(loaded(packed, features, target.embed).hidden, trained, atol=1e-4, rtol=1e-4)
    assert_close(loaded.output(torch.float32).weight, head.output(torch.float32).weight)
    assert loaded.sharpness == [1.2, 1.4] and torch.equal(loaded.vocabulary, head.vocabulary)
