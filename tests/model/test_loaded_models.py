"""A target that the caller has loaded. The reference is that model's own `generate`."""

import copy
import gc
import weakref

import pytest
import torch
from accelerate import Accelerator
from helpers.doubles import saved_head
from helpers.tiny import make_tokenizer, random_tokens, reference_reply, save_model, stock_model
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import drafthead
from drafthead.model.info import ModelInfo
from drafthead.model.loaded_info import LoadedModelInfo
from drafthead.model.loading import load_target

PROMPT, LENGTH, TOKENIZER = random_tokens(12), 10, make_tokenizer()


@pytest.fixture(scope="module")
def head(target, tmp_path_factory):
    return saved_head(target, tmp_path_factory.mktemp("head"))


def load(model, drafter="ngram", **options):
    return drafthead.load(model, drafter, tokenizer=TOKENIZER, nodes=4, **options)


def tokens(decoder):
    return decoder.generate(PROMPT, max_new_tokens=LENGTH).token_ids


def backend(decoder):
    return decoder._engine.target.backend


def state(model):
    """All that a caller could notice of a change."""
    modules = [
        (name, type(m), m.training, sorted(vars(m)), list(m._forward_hooks), list(m._forward_pre_hooks))
        for name, m in model.named_modules()
    ]
    tensors = [
        (name, t.data_ptr(), t.dtype, t.requires_grad, t.tolist())
        for name, t in (*model.named_parameters(), *model.named_buffers())
    ]
    return modules, tensors, model.config.to_dict(), model.config._attn_implementation


@pytest.mark.filterwarnings("ignore:.*recurrent layers")
@pytest.mark.parametrize(("name", "expected"), [("llama", "fused"), ("gpt2", "transformers"), ("lfm2", "transformers")])
def test_a_model_in_training_decodes_as_it_would_itself_and_stays_as_it_is(name, expected, model_folder):
    model = AutoModelForCausalLM.from_pretrained(model_folder(name), attn_implementation="eager")
    own = reference_reply(model, PROMPT, LENGTH)
    model.train().enable_input_require_grads()  # GPT-2 now has dropout
    before, decoder = state(model), load(model)
    assert backend(decoder) == expected and tokens(decoder) == own and state(model) == before
    assert reference_reply(model.eval(), PROMPT, LENGTH) == own == tokens(decoder)
    model(torch.tensor([PROMPT])).logits.sum().backward()


def test_a_model_that_was_built_in_memory_brings_its_generation_config(model_folder):
    torch.manual_seed(3)
    config = AutoConfig.from_pretrained(model_folder())
    config.name_or_path = ""
    model = AutoModelForCausalLM.from_config(config).eval()
    free = reference_reply(model, PROMPT, LENGTH)
    model.generation_config.suppress_tokens = free[:1]
    assert tokens(load(torch.compile(model, backend="eager"))) == reference_reply(model, PROMPT, LENGTH) != free
    with pytest.raises(drafthead.InputError, match="tokenizer="):
        drafthead.load(model)
    model.generation_config.num_beams = 2
    with pytest.raises(drafthead.InputError, match="num_beams"):
        load(model)


@pytest.mark.parametrize("name", ["fused", "transformers"])
def test_no_weight_is_copied_on_the_path_that_a_gpu_runs(name, model_folder, no_kernels, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model = stock_model(model_folder("llama3"))
    decoder, first = load(model, backend=name), reference_reply(model, PROMPT, LENGTH)
    assert tokens(decoder) == first
    for parameter in model.parameters():
        parameter.data.mul_(1.5)  # PyTorch does not count a change through `data`
    decoder._engine.kv.prefix_cache.clear()
    assert tokens(decoder) == reference_reply(model, PROMPT, LENGTH) != first


def test_a_decoder_notices_training_and_does_not_keep_the_model_alive(model_folder):
    model = AutoModelForCausalLM.from_pretrained(model_folder())
    stale = load(model)
    model(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    with pytest.raises(drafthead.InputError, match="have changed"):
        tokens(stale)
    decoder, expected, alive = drafthead.load(model), reference_reply(model, PROMPT, LENGTH), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None and tokens(decoder) == expected


def test_a_model_that_was_cast_to_16_bits_runs_in_the_dtype_that_is_asked_for(model_folder):
    model = stock_model(model_folder()).bfloat16()
    exact = AutoModelForCausalLM.from_pretrained(model_folder(), dtype=torch.float32)
    exact.load_state_dict(model.state_dict())
    assert tokens(load(model)) == reference_reply(exact, PROMPT, LENGTH)
    assert load(model, dtype=model.dtype, device=model.device)._engine.target.dtype == model.dtype == torch.bfloat16


def test_a_model_that_accelerate_prepared_runs_without_mixed_precision(model_folder):
    expected = reference_reply(model := stock_model(model_folder()), PROMPT, LENGTH)
    assert tokens(load(Accelerator(cpu=True, mixed_precision="bf16").prepare(model))) == expected


def test_a_hook_steers_drafthead_as_it_steers_the_model(model_folder):
    model = stock_model(model_folder())
    plain = reference_reply(model, PROMPT, LENGTH)
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output + 3.0)
    assert tokens(load(model)) == reference_reply(model, PROMPT, LENGTH) != plain
    with pytest.raises(drafthead.InputError, match=r"layers\.1\.mlp has a forward hook"):
        load(model, backend="fused")


def test_an_attention_that_takes_no_tree_mask_is_replaced_for_drafthead_alone(model_folder):
    model = stock_model(model_folder("gemma3"))
    expected = reference_reply(model, PROMPT, LENGTH)
    model.config._attn_implementation = "flash_attention_2"
    assert tokens(load(model)) == expected and model.config._attn_implementation == "flash_attention_2"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("modules", [["q_proj", "down_proj"], ["v_proj", "lm_head"]])
def test_a_peft_model_is_merged_for_drafthead_alone(modules, model_folder, head):
    torch.manual_seed(0)
    plain = reference_reply(base := stock_model(model_folder()), PROMPT, LENGTH)
    model = get_peft_model(base, LoraConfig(r=4, target_modules=modules, init_lora_weights=False)).eval()
    before = state(model)
    with pytest.warns(UserWarning, match="may have other weights"):
        decoder = load(model, head)
    assert backend(decoder) == "fused" and state(model) == before
    assert tokens(decoder) == reference_reply(model, PROMPT, LENGTH) != plain
    with model.disable_adapter():
        assert tokens(load(model)) == plain


def test_an_adapter_that_transformers_injected_runs_unmerged(model_folder):
    torch.manual_seed(0)
    plain = reference_reply(model := stock_model(model_folder()), PROMPT, LENGTH)
    model.add_adapter(LoraConfig(r=4, target_modules=["down_proj"], init_lora_weights=False))
    assert tokens(load(model)) == reference_reply(model, PROMPT, LENGTH) != plain


@pytest.mark.parametrize("name", ["llama", "moe"])
def test_a_model_is_identified_like_its_checkpoint_until_it_changes(name, model_folder):
    stored = ModelInfo(str(model_folder(name))).identity
    cast = AutoModelForCausalLM.from_pretrained(model_folder(name), dtype=torch.bfloat16)
    unnamed = stock_model(model_folder(name))
    unnamed.name_or_path = ""
    for model in (cast, unnamed):
        identity = LoadedModelInfo(model, TOKENIZER).identity
        assert (identity.weights, identity.all_weights) == (stored.weights, stored.all_weights)
        model.model.layers[2].self_attn.o_proj.weight.data[5, 5] += 1
        assert not LoadedModelInfo(model, TOKENIZER).identity.has_weights_of(stored)


def test_a_head_is_checked_against_a_loaded_model(head, model_folder, tmp_path, recwarn):
    model = stock_model(model_folder())
    assert tokens(load(model, head)) == reference_reply(model, PROMPT, LENGTH) and not recwarn.list
    model.model.norm.weight[3] += 1
    with pytest.warns(UserWarning, match="has other weights"):
        assert tokens(load(model, head)) == reference_reply(model, PROMPT, LENGTH)
    with pytest.raises(drafthead.InputError, match="hidden size of 32"):
        load(stock_model(save_model(tmp_path, hidden_size=48)), head)
    other = copy.deepcopy(TOKENIZER)
    other.add_tokens(["<new>"])
    with pytest.raises(drafthead.InputError, match="another tokenizer"):
        drafthead.load(model, head, tokenizer=other)


def test_a_quantized_model_keeps_its_dtype(model_folder):
    model = stock_model(model_folder()).bfloat16()
    model.config.quantization_config = {"quant_method": "stand-in"}
    target = load_target(LoadedModelInfo(model, TOKENIZER))
    assert (target.backend, target.dtype) == ("transformers", torch.bfloat16)
    with pytest.raises(drafthead.InputError, match="quantized"):
        load(model, dtype=torch.float32)


def test_a_model_that_cannot_be_used_is_refused_with_the_reason(model_folder, tmp_path):
    offloaded, patched = stock_model(model_folder()), stock_model(model_folder())
    offloaded.model.layers[3].to("meta")
    patched.model.norm.forward = lambda x: x
    prompt_tuning = PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    for model, words in (
        (AutoModel.from_pretrained(model_folder()), "AutoModelForCausalLM"),
        (offloaded, "on cpu and meta"),
        (patched, r"forward of model\.norm"),
        (get_peft_model(stock_model(model_folder()), prompt_tuning), "num_virtual_tokens"),
        (stock_model(save_model(tmp_path, vocab_size=100)), "own tokenizer"),
        (torch.nn.Linear(2, 2), "target must be"),
    ):
        with pytest.raises(drafthead.InputError, match=words):
            load(model)
