"""A stored result is used only if it is undamaged and was made with this very target."""

import json
import shutil

import pytest
import torch
from helpers.common import EVAL_ROWS, weights, zero_second_half
from helpers.tiny import save_model
from safetensors.torch import load_file, save_file

from drafthead.eval.journal import Journal
from drafthead.model import identity
from drafthead.model.info import ModelInfo
from drafthead.runtime import hashing


def train_later_rows(folder):
    """As when only added tokens are trained: no tensor's first row changes."""
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][100:] *= -1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def change_rope(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 50.0
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def copy(model_folder, tmp_path):
    return shutil.copytree(model_folder(), tmp_path / "llama")


@pytest.mark.parametrize("spoil", ["target", "recordings"])
def test_replay_gives_what_live_decoding_gives(spoil, evaluate, copy, finished_run, jsonl, tmp_path):
    options = ["--target", copy, "--drafter", finished_run, "--drafter", "ngram", "--data", jsonl(EVAL_ROWS[:3])]

    def rounds(*more):
        report = evaluate(*options, "--no-timing", *more)
        return report["overall"]["rounds_by_accepted_drafts"], report["overall"]["vocabulary_coverage"]

    before = rounds("--replay", tmp_path / "replay")
    if spoil == "target":
        train_later_rows(copy)
    else:
        list(map(zero_second_half, (tmp_path / "replay").iterdir()))
    assert rounds("--replay", tmp_path / "replay") == (live := rounds())
    assert (live != before) == (spoil == "target")


def test_an_unfinished_evaluation_goes_on_only_with_the_same_target(cli, tiny_options, copy, jsonl, monkeypatch):
    monkeypatch.setattr(Journal, "discard", lambda _: None)
    monkeypatch.setattr("drafthead.eval.evaluation.write_report", lambda *_: None)
    command = ["eval", *tiny_options, "--target", copy, "--data", jsonl(EVAL_ROWS[:1]), "--out", copy.parent / "out"]
    assert "Going on" not in cli(*command).out and "Going on" in cli(*command).out
    train_later_rows(copy)
    assert "Going on" not in cli(*command).out


def test_a_run_and_a_head_notice_weights_that_changed_past_the_first_row(run, cli, copy, finished_run, tmp_path):
    shutil.copytree(finished_run, tmp_path / "run")
    generate = ["generate", "--target", copy, "--drafter", finished_run, "--prompt", "Hi", "--max-new-tokens", 2]
    assert "other weights" not in cli(*generate).err and run(f"target={copy}", "stages=train").status == 0
    train_later_rows(copy)
    assert "other weights" in cli(*generate).err
    run(f"target={copy}").refused("weights in full")


def test_a_run_notices_other_generation_settings(run, copy, finished_run, tmp_path):
    shutil.copytree(finished_run, tmp_path / "run")
    settings = json.loads((copy / "generation_config.json").read_text())
    (copy / "generation_config.json").write_text(json.dumps(settings | {"suppress_tokens": [7]}))
    run(f"target={copy}").refused("generation settings")


def test_the_hash_follows_the_values_and_not_the_files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(identity, "_SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr(hashing, "_SETTLED_SECONDS", -1)
    folder = save_model(tmp_path / "model")

    def full_hash():
        return ModelInfo(str(folder)).identity.all_weights

    first = full_hash()
    with monkeypatch.context() as patch:
        patch.setattr(identity, "tensor_hashes", lambda _: pytest.fail("the cache was not used"))
        assert full_hash() == first
    train_later_rows(folder)
    assert (second := full_hash()) != first
    tensors = list(load_file(folder / "model.safetensors").items())
    save_file(dict(tensors[:5]), folder / "model-1.safetensors")
    save_file(dict(tensors[5:]), folder / "model-2.safetensors")
    (folder / "model.safetensors").unlink()
    assert full_hash() == second


@pytest.fixture
def train_on(run, tmp_path):
    def call(store, name, *more):
        outcome = run(f"data.replies={store}", "stages=train", "train.max_steps=4", f"output={tmp_path / name}", *more)
        assert outcome.status == 0, outcome
        return weights(tmp_path / name)

    return call


@pytest.mark.parametrize("spoil", ["rope", "weights", "half zeroed", "zeroed without a checksum"])
def test_features_that_are_stale_or_damaged_are_computed_again(spoil, train_on, copy, finished_run, tmp_path):
    store = shutil.copytree(finished_run / "replies", tmp_path / "store")
    {"rope": change_rope, "weights": train_later_rows}.get(spoil, lambda _: None)(copy)
    for path in (store / "features").iterdir():
        if spoil == "half zeroed":
            zero_second_half(path)
        elif spoil == "zeroed without a checksum":
            save_file({name: torch.zeros_like(states) for name, states in load_file(path).items()}, path)
    found = train_on(store, "found", f"target={copy}")
    shutil.rmtree(store / "features")
    assert found == train_on(store, "recomputed", f"target={copy}")


def test_a_half_zeroed_checkpoint_and_shard_are_made_again(run, tmp_path):
    settings, out = ["stages=replies,train", "train.max_steps=6", "train.checkpoint_every=3"], tmp_path / "run"
    assert run(*settings).status == 0
    head, shard = weights(out), (out / "replies/00001.safetensors").read_bytes()
    shutil.rmtree(out / "head")
    for name in ("train/step-00000006", "replies/00001"):
        zero_second_half(out / f"{name}.safetensors")
    assert "after step 3 " in run(*settings).out
    assert weights(out) == head and (out / "replies/00001.safetensors").read_bytes() == shard


def test_a_half_zeroed_head_is_not_exported(cli, tiny_options, finished_run, tmp_path):
    head = shutil.copytree(finished_run / "head", tmp_path / "head")
    content = (head / "model.safetensors").read_bytes()
    (head / "model.safetensors").write_bytes(content[:-9000] + bytes(4000) + content[-5000:])
    cli("export", head, "--format", "vllm", "--out", tmp_path / "out").refused("model.safetensors is damaged")
    assert "is damaged" in cli("generate", *tiny_options, "--drafter", head, "--prompt", "Hi").err
