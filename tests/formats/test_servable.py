"""Reports and cards print what `export` does. These tests run the printed `drafthead export` lines, and compare."""

import json
import re
import shlex
import shutil

import pytest
from helpers.doubles import HEADS, saved_head
from helpers.layouts import LLAMA, dflash_shapes, random_tensors, write
from helpers.tiny import VOCAB

from drafthead.formats.engines import ENGINES
from drafthead.formats.export import Export
from drafthead.inference.drafters.choice import DrafterChoice
from drafthead.model.info import ModelInfo
from drafthead.publishing.card import Card

CHAIN = 2
VARIANTS = {name: (name, {}) for name in HEADS} | {
    "qk_norm": ("eagle3", {"qk_norm": True}),
    "norm_before_residual": ("eagle3", {"norm_before_residual": True}),
    "both input norms": ("eagle3", {"norm_before_fc": True, "fc_norm": True}),
    "the last layer as a tap": ("eagle3", {"taps": (1, 2, 4)}),
    "two layers with a window": ("eagle3", {"num_layers": 2, "sliding_window": 9}),
    "fc_bias": ("eagle", {"fc_bias": True}),
    "own_outputs": ("medusa", {"own_outputs": True}),
    "from the anchor": ("dflash", {"sample_from_anchor": True}),
    "dspark from the anchor": ("dflash with markov", {"sample_from_anchor": True}),
}
OTHERS = ("imported output layer", "draft model", "draft model without a GGUF", "windowed target", "scaled embedding")


@pytest.fixture
def lay_out(target_of, model_folder, tmp_path, monkeypatch):
    """Put a drafter and its target into the working folder, under the names that a report gives them."""

    def call(name):
        monkeypatch.chdir(tmp_path)
        architecture = {"windowed target": "qwen2", "scaled embedding": "gemma3"}.get(name, "llama")
        shutil.copytree(model_folder(architecture), "TARGET")
        if name.startswith("draft model"):
            shutil.copytree(model_folder("qwen3" if name == "draft model" else "phi3"), "HEAD")
        elif name == "imported output layer":
            config = {**LLAMA, "block_size": 3, "dflash_config": {"target_layer_ids": [0, 1], "mask_token_id": 9}}
            write(tmp_path / "HEAD", config, random_tensors(dflash_shapes(config, 2) | {"lm_head.weight": [VOCAB, 32]}))
        else:
            kind, settings = VARIANTS.get(name) or ("eagle" if name == "scaled embedding" else "eagle3", {})
            saved_head(target_of(architecture), tmp_path / "HEAD", kind, **settings)

    return call


def card_scripts(card):
    blocks = re.findall(r"^([^\s,:]+)[^\n]*:\n\n((?:    .*\n)+)", card.split("## Serving")[1], flags=re.MULTILINE)
    return {title: "\n".join(line.strip() for line in script.splitlines()) for title, script in blocks}


@pytest.mark.parametrize("name", [*VARIANTS, *OTHERS])
def test_a_report_and_a_card_name_the_engines_that_export_takes_with_its_commands(name, lay_out, cli, tmp_path):
    lay_out(name)
    model_info = ModelInfo("TARGET")
    report = DrafterChoice(["HEAD"], model_info).serving_commands(CHAIN, model_info)
    export = Export.open("HEAD", "TARGET", chain=CHAIN)
    card = card_scripts(Card(export, export.metadata, "HEAD").text())
    for engine in ENGINES.values():
        folder = f"head-{engine.name}"
        line = f"drafthead export HEAD --format {engine.name} --out {folder} --target TARGET --chain {CHAIN}"
        outcome = cli(*shlex.split(line)[1:])
        if outcome.status:
            outcome.refused()
            assert engine.title not in report and engine.title not in card
            continue
        command = outcome.out.split("Serve it with:\n  ")[1].splitlines()[0].replace(f"{tmp_path.resolve()}/", "")
        assert report.get(engine.title) == (None if engine.name == "speculators" else f"{line}\n{command}")
        loads_unexported = engine.name in ("vllm", "sglang") and export.stored.head_type in ("eagle3", "draft_model")
        loads_unexported &= (engine.name, name) != ("sglang", "two layers with a window")  # it has other tensor names
        assert card[engine.title] == (command.replace(folder, "HEAD") if loads_unexported else f"{line}\n{command}")


def test_an_evaluation_of_a_markov_head_prints_dspark_and_a_chain_that_it_can_draft(evaluate, target, jsonl, tmp_path):
    head = saved_head(target, tmp_path / "head", "dflash with markov", steps=1)
    serving = evaluate("--drafter", head, "--data", jsonl([{"prompt": "the cat"}]))["serving"]
    assert list(serving) == ["vLLM", "SGLang", "TensorRT-LLM", "llama.cpp"]
    assert '"method": "dspark"' in serving["vLLM"] and str(tmp_path) not in json.dumps(serving)
    model_info = target.model_info
    assert DrafterChoice([str(head)], model_info).serving_commands(6, model_info) == serving


def test_of_the_drafters_without_weights_engines_have_ngram_alone(target):
    def commands(*names):
        return DrafterChoice(names, target.model_info).serving_commands(2, target.model_info)

    assert list(commands("ngram")) == ["vLLM", "SGLang", "TensorRT-LLM", "llama.cpp", "TGI"]
    assert commands("ngram")["TGI"] == "text-generation-launcher --model-id TARGET --speculate 2"
    assert "-md" not in commands("ngram")["llama.cpp"]
    assert not commands("suffix") and not commands("ngram", "suffix")
