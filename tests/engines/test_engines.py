"""Against the engines' own code. Each needs a program or an environment of its own: see docs/engines/README.md."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from helpers.doubles import draft_logits, saved_head
from helpers.tiny import VOCAB, random_tokens, reference_reply, stock_model
from torch.testing import assert_close

from drafthead.engine_check.llamacpp import complete
from drafthead.formats.gguf_file import write_model
from drafthead.formats.stored import open_stored
from drafthead.runtime.engine_process import LLAMA_CPP, EngineProcess

pytestmark = pytest.mark.engine

TOKENS, ROOT = random_tokens(40), 30


def setting(variable, meaning):
    return os.environ.get(variable) or pytest.skip(f"set {variable} to {meaning}")


def run_in(python, script, job):
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1", "PYTHONPATH": ""}
    command = [python, Path(__file__).with_name(script), json.dumps(job)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith(("[{", '{"'))))


@pytest.fixture
def exported(cli):
    def export(head, engine, target, *options):
        out = head.with_name(f"{head.name}-{engine}")
        outcome = cli("export", head, "--format", engine, "--out", out, "--target", target.model_info.folder, *options)
        assert outcome.status == 0, outcome
        return out, shlex.split(outcome.out.partition("Serve it with:\n")[2].splitlines()[0])

    return export


@pytest.fixture
def check(cli):
    folder = setting("DRAFTHEAD_LLAMA_CPP", "the folder of llama-server")
    options = ("--engine", "llamacpp", "--llama-cpp", folder, "--limit", 3, "--max-new-tokens", 24)
    return lambda head, target, *more: cli("check", head, "--target", target.model_info.folder, *options, *more)


@pytest.mark.parametrize(
    ("model", "name", "settings", "options"),
    [
        ("llama", "eagle3", {}, ()),
        ("llama", "eagle3", {"norm_before_fc": True, "norm_before_residual": True, "draft_vocab_size": VOCAB}, ()),
        ("llama3", "eagle3", {}, ()),
        ("qwen3", "eagle3", {}, ("--chain", 5)),
        ("llama", "dflash", {}, ()),
        ("llama3", "dflash", {}, ()),
        ("qwen3", "dflash", {"draft_vocab_size": VOCAB}, ("--chain", 2)),
        ("llama", "dflash with markov", {}, ()),
        ("llama", "dflash with markov", {"sample_from_anchor": True}, ("--chain", 3)),
    ],
)
def test_llama_cpp_drafts_what_we_draft(model, name, settings, options, check, target_of, tmp_path):
    target = target_of(model)
    outcome = check(saved_head(target, tmp_path, name, **settings), target, *options)
    assert outcome.status == 0 and " 0 differ otherwise" in outcome.out, outcome


@pytest.mark.parametrize(("name", "taps"), [("eagle3", (1, 2, 3)), ("dflash", (1, 2))])
def test_a_tap_that_is_off_by_one_fails_the_check(name, taps, check, exported, target, tmp_path):
    import gguf

    head = saved_head(target, tmp_path / "head", name, taps=taps)
    file = exported(head, "llamacpp", target, "--dtype", "float32")[0] / "head.gguf"
    assert check(head, target, "--head-gguf", file).status == 0
    field = gguf.GGUFReader(file, "r+").fields[f"{name}.target_layers"]
    field.parts[field.data[0]][0] -= 1
    outcome = check(head, target, "--head-gguf", file)
    assert outcome.status == 1 and "drafts differ" in outcome.err


def test_llama_cpp_serves_the_file_for_ollama_which_has_no_output_layer(check, exported, target, tmp_path):
    out = exported(saved_head(target, tmp_path / "head", "dflash"), "ollama", target, "--dtype", "float32")[0]
    assert check(out, target, "--head-gguf", out / "head.gguf").status == 0


def test_the_printed_command_serves_a_draft_model_in_llama_cpp(exported, target, model_folder, tmp_path):
    program = LLAMA_CPP.locate(setting("DRAFTHEAD_LLAMA_CPP", "the folder of llama-server"))
    write_model(target.model_info, tmp_path / "target.gguf", torch.float32)
    (tmp_path / "twin").symlink_to(model_folder())
    command = exported(tmp_path / "twin", "llamacpp", target, "--target-gguf", tmp_path / "target.gguf")[1]
    with EngineProcess(LLAMA_CPP, [program, *command[1:], "-t", "1"], tmp_path / "log") as server:
        answer = complete(server, TOKENS, 12)
    assert answer["tokens"] == reference_reply(stock_model(model_folder()), TOKENS, 12)
    assert answer["timings"]["draft_n_accepted"] == answer["timings"]["draft_n"] > 0


def test_speculators_and_we_load_each_others_heads_with_equal_logits(exported, target_of, tmp_path):
    python, target = setting("DRAFTHEAD_SPECULATORS_PYTHON", "a Python that has speculators"), target_of("qwen3")
    variants = [("eagle3", {}), ("eagle3.1", {"qk_norm": True}), ("dflash", {}), ("dflash with markov", {})]
    heads = [saved_head(target, tmp_path / f"ours-{n}", name, **more) for n, (name, more) in enumerate(variants)]
    ours = {str(exported(head, "speculators", target)[0]): head for head in heads}
    theirs = {algorithm: str(tmp_path / algorithm) for algorithm in ("eagle3", "dflash", "dspark")}
    job = {"target": str(target.model_info.folder), "tokens": TOKENS, "root": ROOT, "load": list(ours), "make": theirs}
    found = run_in(python, "speculators_logits.py", job)
    assert len(found) == 7
    for folder, logits in found.items():
        head = open_stored(str(ours.get(folder, folder))).load(target.model_info)
        expected = draft_logits(head, target, TOKENS, ROOT)[:, head.vocabulary]
        assert_close(torch.tensor(logits), expected, atol=5e-4, rtol=1e-4, msg=lambda text, f=folder: f"{f}: {text}")


def test_vllms_model_classes_take_every_tensor(exported, target, tmp_path):
    python = setting("DRAFTHEAD_VLLM_PYTHON", "a Python that has vLLM")
    cases = [
        ("eagle3", {}, "vllm", "Eagle3LlamaForCausalLM"),
        ("eagle3.1", {"draft_vocab_size": VOCAB}, "vllm", "Eagle3LlamaForCausalLM"),
        ("eagle3", {"qk_norm": True, "norm_before_fc": True}, "vllm", "Eagle3Qwen3ForCausalLM"),
        ("eagle3", {}, "speculators", "Eagle3LlamaForCausalLM"),
        ("eagle", {}, "vllm", "EagleLlamaForCausalLM"),
        ("dflash", {"taps": (1, 3)}, "vllm", "DFlashQwen3ForCausalLM"),
        ("dflash", {"taps": (1, 3)}, "speculators", "DFlashQwen3ForCausalLM"),
        ("dflash with markov", {}, "vllm", "Qwen3DSparkForCausalLM"),
    ]
    folders = [saved_head(target, tmp_path / f"head-{n}", name, **more) for n, (name, more, *_) in enumerate(cases)]
    commands = [exported(folder, case[2], target)[1] for folder, case in zip(folders, cases, strict=True)]
    for folder, case, found in zip(folders, cases, run_in(python, "vllm_loader.py", commands), strict=True):
        head = open_stored(str(folder)).load(target.model_info)
        # vLLM puts in later what it borrows from the target. The mask's embedding is for a file that no export has.
        borrows_output = (case[0], case[2]) == ("dflash", "vllm")
        borrowed = {"model.embed_tokens.weight", "model.mask_embedding", *["lm_head.weight"] * borrows_output}
        assert set(found["unloaded"]) <= borrowed, (case, found)
        assert (
            found["class"] == case[3]
            and not found["causal"]
            and found["chain"] == head.settings.steps + (case[0] == "eagle")
        )
        if case[0] != "eagle":
            assert found["taps"] == list(head.taps), case
            is_whole = borrows_output or len(head.vocabulary) == VOCAB
            assert found["vocabulary"] == (None if is_whole else head.vocabulary.tolist()), case
