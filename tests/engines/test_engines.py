"""Against the engines' own code. Each needs a program or an environment of its own: see docs/engines/README.md."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from helpers.doubles import block_scores, draft_logits, saved_head
from helpers.tiny import VOCAB, random_tokens, reference_reply, stock_model
from torch.testing import assert_close

from drafthead.engine_check.llamacpp import complete
from drafthead.formats.gguf_file import write_model
from drafthead.formats.stored import open_stored
from drafthead.runtime.engine_process import LLAMA_CPP, EngineProcess

pytestmark = pytest.mark.engine

TOKENS, ROOT = random_tokens(40), 30
SCALES = {"input_embedding_scale": 1.7, "output_multiplier": 0.6}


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
        ("llama", "dflash2", {}, ()),
        ("qwen3", "dflash2", {"draft_vocab_size": VOCAB, **SCALES}, ("--chain", 2)),
        ("llama", "dflash", {"sliding_window": 9, "sliding_layers": (1,)}, ()),
        ("llama", "dflash", {"sliding_window": 9, "causal": True}, ()),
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
    variants += [("dflash2", {}), ("dflash with markov", {"sliding_window": 9, "window_from_anchor": True})]
    variants += [("eagle3 deep", {}), ("eagle3", {"qk_norm": True, "num_layers": 2, "sliding_window": 9})]
    heads = [saved_head(target, tmp_path / f"ours-{n}", name, **more) for n, (name, more) in enumerate(variants)]
    ours = {str(exported(head, "speculators", target)[0]): head for head in heads}
    names = ("eagle3", "dflash", "dspark", "dflash2", "dflash-sliding-full", "dflash2-sliding-sliding")
    names += ("eagle3-sliding", "eagle3-sliding-full-sliding")
    theirs = {name: str(tmp_path / name) for name in names}
    job = {"target": str(target.model_info.folder), "tokens": TOKENS, "root": ROOT, "load": list(ours), "make": theirs}
    found = run_in(python, "speculators_logits.py", job)
    assert len(found) == 16
    for folder, logits in found.items():
        head = open_stored(str(ours.get(folder, folder))).load(target.model_info)
        if getattr(head.settings, "selector_rank", 0):  # the export has the target's rows, and ours are rounded
            head.set_vocabulary(head.vocabulary, target.output)
        expected = draft_logits(head, target, TOKENS, ROOT)[:, head.vocabulary]
        theirs = torch.tensor(logits)
        theirs = theirs if theirs.shape == expected.shape else theirs[:, head.vocabulary]
        assert_close(theirs, expected, atol=5e-4, rtol=1e-4, msg=lambda text, f=folder: f"{f}: {text}")


def test_the_dflash_authors_and_we_load_each_others_heads_with_equal_scores(exported, target_of, tmp_path):
    python, target = setting("DRAFTHEAD_DFLASH_PYTHON", "a Python that has the dflash package"), target_of("qwen3")
    variants = [("dflash2", SCALES), ("dflash2", {"sliding_window": 9}), ("dflash", {"causal": True})]
    heads = [
        saved_head(target, tmp_path / f"ours-{n}", name, draft_vocab_size=VOCAB, **more)
        for n, (name, more) in enumerate(variants)
    ]
    ours = {str(exported(head, "vllm", target)[0]): head for head in heads}
    selector = {"selector_rank": 6, "selector_top_k": 7, "conv_kernel_size": 3, "conv_group_size": 8}
    window = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9, "use_sliding_window": True}
    scales = {**SCALES, "final_logit_softcapping": 1.5}
    theirs = [(selector, {}), (selector | scales, window | {"is_causal": False}), (scales, window)]
    made = {str(tmp_path / f"theirs-{n}"): keys for n, keys in enumerate(theirs)}
    job = {"target": str(target.model_info.folder), "tokens": TOKENS, "root": ROOT, "load": list(ours), "make": made}
    found = run_in(python, "dflash_scores.py", job)
    assert len(found) == 6
    for folder, scores in found.items():
        head = open_stored(str(ours.get(folder, folder))).load(target.model_info)
        head.set_vocabulary(head.vocabulary, target.output)  # they use the target's rows, and ours are rounded
        expected = block_scores(head, target, TOKENS, ROOT)
        assert_close(torch.tensor(scores), expected, atol=5e-4, rtol=1e-4, msg=lambda text, f=folder: f"{f}: {text}")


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
        borrows_output = case[0] == "dflash2"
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
