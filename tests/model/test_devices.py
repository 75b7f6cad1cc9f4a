"""The same checks on every device that this machine has."""

import json
from itertools import product

import pytest
import torch
from helpers.doubles import Oracle
from helpers.tiny import random_tokens, reference_reply, save_decisive_model, save_model, stock_model

import drafthead
from drafthead.inference.engine import Engine
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available(), *["mps"] * torch.backends.mps.is_available()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["eagle3", "dflash"])
def test_a_run_trains_a_head_that_drafts_better_and_decodes_unchanged(family, device, run, jsonl, tmp_path):
    folder, prompt = save_decisive_model(tmp_path / "model"), "What is the sum?"
    settings = [f"target={folder}", f"device={device}", f"data.sources={jsonl([{'turns': [prompt]}])}"]
    settings += ["data.temperatures=[0]", "head.draft_vocab_size=320", "train.epochs=60", "train.learning_rate=0.01"]

    def acceptance_length(name, *more):
        assert run(*settings, f"output={tmp_path / name}", *more, recipe=family).status == 0
        decoder = drafthead.load(folder, tmp_path / name / "head", chain=3, device=device)
        return decoder.generate(prompt, max_new_tokens=24).acceptance_length

    untrained = acceptance_length("untrained", "train.max_steps=0", "stages=replies,train")
    assert acceptance_length("run", "eval.temperature=0.7", "eval.batch_size=2") > 2 * untrained
    report = json.loads((tmp_path / "run" / "eval" / "report.json").read_text())
    assert (report["environment"]["device"], report["overall"]["differing_replies"]) == (device, 0)


@pytest.mark.filterwarnings("ignore:A step of the draft model")
@pytest.mark.parametrize(("device", "draft_device"), list(product(DEVICES, repeat=2)))
def test_a_seed_gives_the_cpus_tokens_wherever_target_and_draft_model_run(device, draft_device, model_folder):
    folder, options = model_folder(), {"temperature": 0.8, "top_p": 0.9, "seed": 1, "max_new_tokens": 20}
    decoder = drafthead.load(folder, [folder, "lookahead"], device=device, draft_device=draft_device)
    reply, plain = decoder.generate("Hi", **options), drafthead.load(folder, device="cpu").generate("Hi", **options)
    assert reply.token_ids == plain.token_ids and reply.rounds < plain.rounds


@pytest.fixture
def bfloat16_checkpoint(tmp_path, monkeypatch):
    """On a CPU that is fast in bfloat16."""
    monkeypatch.setattr("drafthead.model.device.has_fast_bfloat16", lambda _: True)

    def save(name):
        folder = save_model(tmp_path / name, name)
        stock_model(folder).bfloat16().save_pretrained(folder)
        return folder

    return save


@pytest.mark.parametrize("name", ["llama", "phi", "lfm2"])
def test_by_default_a_cpu_gives_a_bfloat16_checkpoint_its_float32_tokens(name, bfloat16_checkpoint):
    folder = bfloat16_checkpoint(name)
    target, model = load_target(ModelInfo(str(folder)), device="cpu"), stock_model(folder)
    for prompt in (random_tokens(20, seed) for seed in range(3)):
        expected = reference_reply(model, prompt, 60)
        assert Engine(target, Oracle(prompt + expected, 0.8)).run([Request(prompt, 60)])[0].tokens == expected


def test_a_run_on_a_cpu_trains_in_bfloat16_and_evaluates_in_float32(bfloat16_checkpoint, run, tmp_path):
    overrides = f"target={bfloat16_checkpoint('llama')}", "train.max_steps=2"
    assert "target in float32" in run(*overrides, "--plan").out
    assert run(*overrides).status == 0
    stages = json.loads((tmp_path / "run" / "run.json").read_text())["stages"]
    report = json.loads((tmp_path / "run" / "eval" / "report.json").read_text())
    assert (stages["train"]["dtype"], report["environment"]["dtype"]) == ("bfloat16", "float32")
    assert "Evaluation is done" in run(*overrides).out
