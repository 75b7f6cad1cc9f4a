"""From the command line: drafting with a model's own MTP module, tuning it, and putting it back."""

import json
import shutil

import pytest
import torch
from helpers.common import TINY_BUDGET, weights
from helpers.mtp import add_tensors, all_tensors, drafted_logits, reference_logits, save_with_module
from helpers.tiny import random_tokens
from huggingface_hub import constants
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

import drafthead
from drafthead.cli.main import main
from drafthead.formats.stored import open_stored
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.runtime.progress import show_on
from drafthead.training.trainer import Trainer

TUNING = [*TINY_BUDGET, "train.replay_prompts=0", "train.max_steps=4", "train.warmup_steps=1", "eval.limit=1"]
TUNING += ["eval.longest_chain=3"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped") / "model"
    save_with_module(folder, "mellum", copying=True, max_shard_size="300KB")
    return folder


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    output = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr("drafthead.eval.output.render._image", lambda _: "")
        patch.setattr("drafthead.training.metrics.MetricsLog.plot", lambda _: None)
        main(["run", "mtp", f"target={model}", f"head.init={model}", f"output={output}", *TUNING])
    show_on(None)
    assert not ending.value.code
    return output


def assert_transformers_loads_the_tuned_module(folder, tuned, model):
    served = AutoModelForCausalLM.from_pretrained(folder).eval()
    model_info, tokens = ModelInfo(str(model)), random_tokens(24)
    head, target = open_stored(str(tuned)).load(model_info), load_target(model_info, "float32", "cpu")
    expected = torch.stack(reference_logits(served, MtpModel.from_pretrained(served).eval(), tokens, 20, 2))
    assert_close(drafted_logits(head, target, tokens, [20], 2)[20], expected, atol=2e-3, rtol=1e-3)


def test_an_export_is_the_model_with_only_its_module_changed(cli, model, tuned, tmp_path):
    before, out = contents(model), tmp_path / "out"
    for _ in range(2):  # the second replaces the first
        outcome = cli("export", tuned, "--format", "vllm", "--out", out)
        assert outcome.status == 0, outcome
    assert f'vllm serve {out} --speculative-config \'{{"method": "mtp"' in outcome.out
    assert contents(model) == before
    assert_transformers_loads_the_tuned_module(out, tuned, model)

    old, new = all_tensors(model), all_tensors(out)
    changed = {name for name in old if old[name].numpy().tobytes() != new[name].numpy().tobytes()}
    assert old.keys() == new.keys()
    assert changed == {name for name in old if name.startswith("mtp.")} - {"mtp.layers.0.mlp.gate.weight"}
    *untouched, last = sorted(path.name for path in model.glob("*.safetensors"))
    assert untouched and all((out / name).samefile(model / name) for name in untouched)
    assert {name for name, content in contents(out).items() if before.get(name) != content} == {last, "drafthead.json"}
    assert not (out / "config.json").samefile(model / "config.json")


@pytest.mark.thorough
def test_a_fine_tune_that_lost_its_module_gains_the_tuned_one(cli, model, tuned, tmp_path):
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(fine_tune := tmp_path / "fine-tune")
    for path in (*model.glob("tokenizer*"), *model.glob("*.jinja")):
        shutil.copy(path, fine_tune)
    cli("generate", "--target", fine_tune, "--drafter", "mtp", "--prompt", "a").refused("no MTP module", "head.init")
    outcome = cli("export", tuned, "--format", "sglang", "--target", fine_tune, "--out", tmp_path / "out")
    assert outcome.status == 0 and "NEXTN" in outcome.out, outcome
    assert_transformers_loads_the_tuned_module(tmp_path / "out", tuned, model)


def test_an_export_stays_out_of_what_is_not_its_own(cli, model, tuned, tmp_path, monkeypatch):
    def export(out, *more, head=tuned, engine="vllm"):
        return cli("export", head, "--format", engine, "--out", out, *more)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    (tmp_path / "link").symlink_to(model)
    export(tmp_path / "link").refused("the target's own folder")
    export(model / "inside").refused("the target's own folder")
    export(tmp_path / "hub" / "snapshot").refused("the Hub's cache")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "model.safetensors").write_text("another model")
    export(tmp_path / "mine").refused("model.safetensors", "did not write")
    export(tmp_path / "out", engine="llamacpp").refused("convert_hf_to_gguf.py")
    export(tmp_path / "out", "--target", model, head="mtp").refused("already", "vllm serve")
    add_tensors(other := shutil.copytree(model, tmp_path / "other"), {"mtp.fc.weight": torch.ones(64, 128).half()})
    export(tmp_path / "out", "--target", other).refused("other types")
    assert not (model / "inside").exists() and len(contents(tmp_path / "mine")) == 1


def test_the_report_sets_the_head_against_the_module(evaluate, model, tuned, jsonl):
    rows = jsonl([{"turns": [f"the cat sat on mat {n}"]} for n in range(3)])
    options = ["--target", model, "--data", rows, "--no-timing", "--nodes", 6, "--longest-chain", 2]
    alone, ours = (evaluate(*options, "--drafter", name, out=f"out{len(str(name))}") for name in ("mtp", "ngram"))
    assert "own_module" not in alone and alone["overall"]["acceptance_length"] > 1.1
    assert ours["own_module"]["overall"]["acceptance_length"] == alone["overall"]["acceptance_length"]
    assert "own MTP module" in ours["verdict"]
    report = json.loads((tuned / "eval" / "report.json").read_text())
    assert report["own_module"]["same_cost"] and "--format vllm" in report["serving"]["vLLM"]


def test_publishing_uploads_the_module_alone(cli, tuned):
    outcome = cli("publish", tuned, "someone/module", "--dry-run")
    assert outcome.status == 0, outcome
    assert "# Tuned MTP module" in outcome.out and "vllm serve head-vllm" in outcome.out
    assert str(tuned.parent) not in outcome.out
    cli("publish", tuned, "someone/module", "--format", "vllm", "--dry-run").refused("hf upload")


@pytest.mark.thorough
def test_interrupted_tuning_goes_on_to_the_same_weights(run, model, tuned, tmp_path, monkeypatch):
    settings = [f"target={model}", f"head.init={model}", *TUNING, f"data.replies={tuned}", "stages=train"]
    settings.append("train.checkpoint_every=2")
    original = Trainer._step

    def failing(self, batch, number, rate):
        if number == 3:
            raise KeyboardInterrupt
        return original(self, batch, number, rate)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", failing)
        assert run(*settings, recipe="mtp").status == 1
    outcome = run(*settings, recipe="mtp")
    assert "Resuming training after step 2" in outcome.out and weights(tmp_path / "run") == weights(tuned)


def test_the_plan_counts_the_module_without_reading_it(cli, model, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {name: each.numel() for name, each in all_tensors(model).items() if name.startswith("mtp.")}
    for experts in (True, False):
        settings = [
            f"target={bare}",
            f"head.init={bare}",
            f"head.train_experts={experts}",
            f"output={tmp_path / 'run'}",
        ]
        outcome = cli("run", "mtp", *settings, "--plan", "distributed.planned_gpus=1")
        trained = sum(
            size for name, size in sizes.items() if "gate." not in name and (experts or "experts" not in name)
        )
        assert f"{trained:,} parameters trained" in outcome.out, outcome
        assert "train.optimizer=adamw train.learning_rate=5e-05" in outcome.out


def test_a_folder_named_mtp_stays_reachable(model, tuned, finished_run, model_folder, tmp_path, monkeypatch):
    def weights_of(*arguments):
        return drafthead.load(*arguments)._plan.drafter.description["weights"]

    monkeypatch.chdir(tmp_path)
    shipped, folder = weights_of(model, "mtp"), shutil.copytree(tuned / "head", tmp_path / "mtp")
    assert weights_of(model, "mtp") == shipped != weights_of(model, folder)
    assert weights_of(model, "./mtp") == weights_of(model, folder.relative_to(tmp_path)) == weights_of(model, folder)
    shutil.rmtree(folder)
    shutil.copytree(finished_run / "head", folder)
    assert weights_of(model_folder(), "mtp") == weights_of(model_folder(), folder)  # this target has no module


@pytest.mark.thorough
def test_a_tuned_module_goes_on_as_its_run_grows_and_tune_takes_the_shipped_one(
    run, cli, model, tuned, jsonl, tmp_path
):
    shutil.copytree(tuned, tmp_path / "run")
    settings = [f"target={model}", f"head.init={model}", *TUNING, "train.epochs=3", "stages=train"]
    outcome = run(*settings, recipe="mtp")
    assert outcome.status == 0 and "Training on from" in outcome.out, outcome
    assert weights(tmp_path / "run") != weights(tuned)
    options = ["--data", jsonl([{"turns": ["the cat sat"]}]), "--max-new-tokens", 8, "--out", tmp_path / "tuning"]
    outcome = cli("tune", "--target", model, "--drafter", "mtp", *options)
    assert outcome.status == 0, outcome
