"""Targets that are unlike a Llama. benchmarks/architectures.py tries every architecture in the same way."""

import json
from functools import wraps

import pytest
import torch
from helpers.common import by_default
from helpers.tiny import CHAT_TEMPLATE, VOCAB, random_tokens, reference_reply, save_model, stock_model
from helpers.unusual import UNUSUAL, save_unusual
from torch.testing import assert_close
from transformers import AutoConfig, LlamaForCausalLM, Mistral3ForConditionalGeneration

import drafthead
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target, load_wrapper
from drafthead.model.outer_layers import load_outer_layers
from drafthead.model.packed import PackedBatch
from drafthead.runtime.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*(cannot verify a tree|reads the whole text)")
TEXT = torch.tensor(random_tokens(30))
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def load(folder):
    return load_target(ModelInfo(str(folder)), "float32", "cpu")


def features(target, layers):
    return target.features(PackedBatch.of([(TEXT, TEXT > 0)], len(TEXT), target.device), layers)


def assert_decodes_like(model, folder, *heads):
    """`suffix` learns from the first reply, so that drafts are rejected the first time and accepted the second."""
    decoder, prompt = drafthead.load(folder, [*heads, "suffix"], device="cpu", nodes=6, depth=3), TEXT[:20].tolist()
    first, second = (decoder.generate(prompt, max_new_tokens=14) for _ in range(2))
    assert first.token_ids == second.token_ids == reference_reply(model, prompt, 14)
    assert second.acceptance_length > 1.5


@pytest.mark.parametrize("name", UNUSUAL)
def test_it_teaches_and_decodes_as_transformers_does(name, tmp_path):
    model, target = save_unusual(tmp_path, name), load(tmp_path)
    kinds = {"uncached": target.model_info.cache_obstacle, "chains": target.chains_only}
    kinds |= {"fused": target.backend == "fused", "trees": True}
    assert next(kind for kind, applies in kinds.items() if applies) == UNUSUAL[name][0]
    assert_close(target.output(features(target, [4])[4]), model(TEXT[None]).logits[0], **CLOSE)
    assert_decodes_like(model, tmp_path)


@pytest.mark.parametrize("name", by_default(UNUSUAL, "gemma4", "qwen4", "mistral3", "rwkv"))
def test_a_run_trains_and_measures_a_head(name, run, tmp_path):
    model = save_unusual(folder := tmp_path / "model", name)
    small = ["data.token_budget=30", "data.max_new_tokens=6", "data.held_out=4", "train.max_steps=1", "eval.limit=1"]
    outcome = run(f"target={folder}", *small, "eval.max_new_tokens=4")
    assert outcome.status == 0, outcome
    is_timed = json.loads((tmp_path / "run" / "eval" / "report.json").read_text())["settings"]["timing"]
    assert is_timed == (name != "rwkv") == ("This measures its speedup in vLLM" not in outcome.out)
    assert_decodes_like(model, folder, tmp_path / "run" / "head")


def test_streams_on_an_axis_are_averaged(tmp_path):
    streams = save_unusual(tmp_path, "deepseek_v4")(TEXT[None], output_hidden_states=True).hidden_states[2][0]
    assert streams.shape == (30, 4, 32)
    assert_close(features(load(tmp_path), [2])[2], streams.sum(1) / 4, **CLOSE)


def test_gated_streams_are_tapped_where_attention_reads_them(tmp_path):
    model, read = save_unusual(tmp_path, "qwen4"), []
    model.get_decoder().layers[2].linear_attn.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0]))
    model(TEXT[None])
    assert_close(features(load(tmp_path), [2])[2], read[0], **CLOSE)


@pytest.mark.parametrize("name", ["gemma4", "mistral3", "qwen3_vl", "hyperclovax", "minicpm3"])
def test_the_layers_around_a_served_target_give_its_logits(name, tmp_path):
    model, states = save_unusual(tmp_path, name), []
    model.get_decoder().layers[-1].register_forward_hook(lambda _module, _inputs, output: states.append(output))
    logits, outer = model(TEXT[None]).logits, load_outer_layers(ModelInfo(str(tmp_path)), torch.float32, TEXT.device)
    assert_close(outer.output(outer.norm(states[0])), logits, **CLOSE)


def change_logits(monkeypatch, model_class, change):
    stock = model_class.forward

    def forward(self, *arguments, **options):
        output = stock(self, *arguments, **options)
        output.logits = change(output.logits)
        return output

    monkeypatch.setattr(model_class, "forward", wraps(stock)(forward))


@pytest.mark.parametrize(
    "change",
    [lambda logits: logits[..., :100], lambda logits: logits.masked_fill(torch.arange(VOCAB) % 2 > 0, -torch.inf)],
)
def test_tokens_that_a_model_never_writes_stay_out(change, model_folder, monkeypatch):
    change_logits(monkeypatch, LlamaForCausalLM, change)
    with pytest.warns(UserWarning, match="runs on the slower transformers backend"):
        assert_decodes_like(stock_model(model_folder()), model_folder())


def test_a_wrapper_that_changes_the_logits_leaves_the_fused_backend(tmp_path, monkeypatch):
    change_logits(monkeypatch, Mistral3ForConditionalGeneration, lambda logits: 2 * logits)
    model = save_unusual(tmp_path, "mistral3")
    with pytest.warns(UserWarning, match="runs on the slower transformers backend"):
        target = load(tmp_path)
    assert_close(target.logits(features(target, [4])[4]), model(TEXT[None]).logits[0], **CLOSE)
    with pytest.raises(InputError, match="Use the backend auto"):
        load_target(target.model_info, backend="fused")


def test_a_model_that_is_not_causal_is_refused(tmp_path):
    with pytest.warns(UserWarning), pytest.raises(InputError, match="Drafts cannot be verified"):
        load(save_model(tmp_path, "gemma3", use_bidirectional_attention=True))


def test_an_encoder_decoder_is_refused_from_its_configuration(tmp_path):
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="encoder-decoder"):
        ModelInfo(str(tmp_path))


def test_a_window_under_another_name_does_not_end_the_context(tmp_path):
    AutoConfig.for_model("inkling_text", max_position_embeddings=4096).save_pretrained(tmp_path)
    assert ModelInfo(str(tmp_path)).context == 4096


def test_a_wrapper_gives_its_encoders_without_its_layers_and_its_template_from_the_processor(tmp_path):
    model = save_unusual(tmp_path, "mistral3")
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    wrapper = load_wrapper(target := load(tmp_path))
    assert target.model_info.tokenizer.chat_template == CHAT_TEMPLATE and not wrapper.get_decoder().layers
    assert_close(wrapper.model.vision_tower.state_dict(), model.model.vision_tower.state_dict())
