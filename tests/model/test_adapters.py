"""A target that is a peft adapter. The reference is peft's own model, with the adapter not merged."""

import json

import pytest
import torch
from helpers.common import weights
from helpers.tiny import make_tokenizer, reference_reply, save_model, stock_model
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model

from drafthead.model.info import ModelInfo


def save_adapter(folder, base, seed=0, **options):
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, **options})
    model = get_peft_model(stock_model(base), config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "modules_to_save" in name:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def generate(cli, target):
    return cli(
        "generate", "--target", target, "--prompt", "the sum?", "--max-new-tokens", 16, "--json", "--device", "cpu"
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"target_modules": ["v_proj", "lm_head"]}, {"modules_to_save": ["embed_tokens"]}],
)
def test_an_adapter_decodes_as_peft_does(options, cli, model_folder, tmp_path):
    base = model_folder()  # with tied embeddings
    adapter = save_adapter(tmp_path / "adapter", base, **options)
    prompt = ModelInfo(str(base)).chat().encode_prompt([{"role": "user", "content": "the sum?"}])
    expected = reference_reply(PeftModel.from_pretrained(stock_model(base), adapter).get_base_model(), prompt, 16)
    assert expected != reference_reply(stock_model(base), prompt, 16)
    for name in (adapter, f"{base}+{adapter}"):
        assert json.loads(generate(cli, name).out)["token_ids"] == expected


def test_a_head_is_adapted_to_a_fine_tuned_target(run, cli, finished_run, model_folder, tmp_path):
    adapter = save_adapter(tmp_path / "tuned", model_folder())
    settings = [f"target={adapter}", f"head.init={finished_run}", "train.max_steps=3", "data.token_budget=100"]
    settings += ["train.replay_prompts=0"]
    outcome = run(*settings)
    assert (
        outcome.status == 0 and "Step 0: held-out" in outcome.out and weights(tmp_path / "run") != weights(finished_run)
    )
    assert json.loads((tmp_path / "run" / "head" / "config.json").read_text())["drafthead"]["target"]["name"] == "tuned"
    save_adapter(adapter, model_folder(), seed=1)
    run(*settings).refused("the target's weights")


def test_a_template_saved_beside_the_adapter_wins(model_folder, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", model_folder())
    make_tokenizer("Q: {{ messages[0].content }}").save_pretrained(adapter)
    chat = ModelInfo(str(adapter)).chat()
    assert chat.decode_text(chat.encode_prompt([{"role": "user", "content": "why"}])) == "Q: why"


def test_an_adapter_that_cannot_be_used_is_refused_with_the_reason(cli, run, model_folder, tmp_path):
    base, shallow = model_folder(), save_model(tmp_path / "shallow", num_hidden_layers=2)
    adapter, orphan = save_adapter(tmp_path / "adapter", base), save_adapter(tmp_path / "orphan", shallow)
    generate(cli, f"{shallow}+{adapter}").refused("does not fit the base model")
    generate(cli, f"{base}+{orphan}").refused("does not fit the base model")
    generate(cli, f"{base}+{shallow}").refused("adapter_config.json")
    run("--plan", f"target={adapter}", "distributed.planned_gpus=2", "distributed.target_parallel=2").refused("adapter")
    shallow.rename(tmp_path / "moved")
    generate(cli, orphan).refused("base model", f"BASE+{orphan}")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    generate(cli, adapter).refused("Pickled weights are not read")
    PromptTuningConfig(num_virtual_tokens=2, base_model_name_or_path=str(base)).save_pretrained(tmp_path / "prompt")
    generate(cli, tmp_path / "prompt").refused("cannot be merged")
