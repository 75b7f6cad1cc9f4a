import json
import shlex
import shutil
from dataclasses import replace
from functools import lru_cache, partial

import gguf
import pytest
import torch
import yaml
from helpers.doubles import draft_logits, random_head, saved_head
from helpers.layouts import (
    LLAMA,
    TAPS,
    Reference,
    dflash_shapes,
    eagle3_shapes,
    eagle_shapes,
    medusa_shapes,
    random_tensors,
    write,
)
from helpers.tiny import CHAT_TEMPLATE, VOCAB, random_tokens, save_model, stock_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from drafthead.formats.dflash import DFlashFormat
from drafthead.formats.engines import ENGINES
from drafthead.formats.export import Export
from drafthead.formats.head import save_head
from drafthead.formats.portability import vocabulary_warning
from drafthead.formats.stored import open_stored
from drafthead.heads.families import family
from drafthead.model.packed import PackedBatch
from drafthead.publishing.card import Card

TOKENS, ROOT = random_tokens(40), 30
LOADED_BY = {
    "eagle3": "vllm sglang trtllm llamacpp speculators",
    "eagle3.1": "vllm sglang trtllm speculators",
    "eagle3 deep": "vllm speculators",
    "eagle": "vllm sglang",
    "medusa": "vllm tgi",
    "dflash": "vllm sglang trtllm llamacpp ollama speculators",
    "dflash with markov": "vllm sglang trtllm llamacpp speculators",
    "dflash2": "vllm sglang trtllm llamacpp speculators",
    "mtp": "",
}


@pytest.fixture
def export(cli, target, tmp_path):
    save = lru_cache(maxsize=1)(partial(saved_head, target, tmp_path / "head"))

    def call(name, engine, *options, **settings):
        head, out = save(name, **settings), tmp_path / f"for {engine}"
        return cli(
            "export", head, "--format", engine, "--out", out, "--target", target.model_info.folder, *options
        ), out

    return call


def files_of(folder, weights="model.safetensors"):
    return json.loads((folder / "config.json").read_text()), load_file(folder / weights)


def shapes_of(tensors):
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def command_of(outcome):
    assert outcome.status == 0, outcome
    return shlex.split(outcome.out.split("Serve it with:\n")[1].splitlines()[0])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.thorough if name == "eagle3.1" else ()) for name in LOADED_BY]
)
def test_each_engine_gets_the_same_head_or_a_refusal_that_names_a_setting(name, export, target, tmp_path):
    for engine in ENGINES:
        outcome, out = export(name, engine)
        if engine not in LOADED_BY[name].split():
            outcome.refused(ENGINES[engine].title, "head.")
            assert not out.exists()
            continue
        assert outcome.status == 0, outcome
        ours, theirs = (
            draft_logits(open_stored(str(folder)).load(target.model_info), target, TOKENS, ROOT)
            for folder in (tmp_path / "head", out)
        )
        drafted = ours.isfinite()
        assert_close(theirs[drafted], ours[drafted], atol=0.05, rtol=0)  # the target's own rows are not rounded
        is_kept = not theirs.isfinite().all() or (name, engine) == ("medusa", "vllm")
        assert is_kept != (f"head.draft_vocab_size={VOCAB}" in outcome.out)


@pytest.mark.parametrize(("name", "exact", "whole"), [("medusa", "vllm", "tgi"), ("dflash", "vllm", "sglang")])
def test_only_a_small_draft_vocabulary_that_the_engine_ignores_gets_a_warning(name, exact, whole, target):
    def warning(engine, size):
        settings = family(name).Settings(name)
        shape = replace(settings.shape_for(target.model_info.config), vocab_size=49152, draft_vocab_size=size)
        return vocabulary_warning(ENGINES[engine], settings, shape)

    assert not warning(exact, 2048) and not warning(whole, 16384)
    assert "head.draft_vocab_size=16384" in warning(whole, 2048)


def test_eagle3_commands_carry_the_chain_and_each_engines_count_of_the_taps(export, target):
    folder = str(target.model_info.folder)
    outcome, out = export("eagle3", "vllm", "--chain", 5)
    *start, settings = command_of(outcome)
    assert start == ["vllm", "serve", folder, "--speculative-config"]
    assert json.loads(settings) == {"method": "eagle3", "model": str(out), "num_speculative_tokens": 5}
    config, tensors = files_of(out)
    assert shapes_of(tensors) == eagle3_shapes(config)
    assert (config[TAPS], config["eagle_config"][TAPS]) == ([1, 2, 3], [0, 1, 2])

    flags = " ".join(command_of(export("eagle3", "SGLang", "--chain", 5)[0]))
    assert flags.startswith(f"sglang serve --model-path {folder} ")
    assert "algorithm EAGLE3" in flags and "num-steps 5" in flags and "topk 1" in flags and "draft-tokens 6" in flags

    outcome, out = export("eagle3", "trtllm")
    assert command_of(outcome) == ["trtllm-serve", folder, "--config", str(out / "spec.yaml")]
    wanted = {"decoding_type": "Eagle3", "max_draft_len": 3, "speculative_model": str(out)}
    assert yaml.safe_load((out / "spec.yaml").read_text())["speculative_config"] == {
        **wanted,
        "eagle3_layers_to_capture": [0, 1, 2],
    }


def test_each_engine_gets_its_own_name_for_a_later_layers_norm_and_its_flag_for_a_window(export, tmp_path):
    for engine, first, norm, flag in (
        ("vllm", "midlayer.", "input_layernorm", "--disable-hybrid-kv-cache-manager"),
        ("sglang", "layers.0.", "hidden_norm", "--speculative-draft-window-size 8"),
    ):
        outcome, out = export("eagle3", engine, num_layers=2, sliding_window=9)
        config, tensors = files_of(out)
        assert " ".join(command_of(outcome)).endswith(flag)
        assert shapes_of(tensors) == eagle3_shapes(config, first, later_norm=norm)
        assert (config["layer_types"], config["sliding_window"]) == (["sliding_attention"] * 2, 9)
    assert files_of(tmp_path / "head")[0]["drafthead"]["format"] == 2  # a reader of format 1 would ignore the window


def test_the_speculators_layout_brings_the_embedding_and_states_what_readers_guess_differently(export, target):
    config, tensors = files_of(export("eagle3", "speculators")[1])
    assert torch.equal(tensors.pop("embed_tokens.weight"), target.embed(torch.arange(VOCAB)))
    assert shapes_of(tensors) == eagle3_shapes({**config["transformer_layer_config"], **config}, "layers.0.")
    assert config["norm_before_residual"] is False and config[TAPS] == [1, 2, 3] and "model_type" not in config


@pytest.mark.parametrize(("engine", "name"), [("vllm", "LlamaForCausalLM"), ("sglang", "LlamaForCausalLMEagle")])
def test_eagle_is_exported_with_a_bias_of_zeros_only_for_sglang(engine, name, export):
    config, tensors = files_of(export("eagle", engine)[1])
    assert config["architectures"] == [name] and "draft_vocab_size" not in config
    assert shapes_of(tensors) == eagle_shapes(config, bias=engine == "sglang")
    assert not tensors.get("fc.bias", torch.zeros(1)).any()


@pytest.mark.parametrize("rank", [0, 8])
def test_dflash_and_dspark_follow_their_layouts(rank, export, target, model_folder):
    out = export("dflash", "sglang", taps=(1, 3), markov_rank=rank)[1]
    config, tensors = files_of(out)
    keys = config if rank else config["dflash_config"]
    assert shapes_of(tensors) == dflash_shapes(config, 2, rank) and keys["target_layer_ids"] == [0, 2]
    assert config["architectures"] == ["Qwen3DSparkModel" if rank else "DFlashDraftModel"]
    assert (config["model_type"], config["block_size"], config["num_target_layers"]) == ("qwen3", 5, 4)
    assert config["sample_from_anchor"] is False and "draft_vocab_size" not in config
    reference = Reference(stock_model(model_folder()), config, tensors, TOKENS, ROOT)
    expected = torch.stack(list(reference.dflash([1, 3], 5, keys["mask_token_id"])))
    ours = draft_logits(open_stored(str(out.parent / "head")).load(target.model_info), target, TOKENS, ROOT)
    assert_close(ours[ours.isfinite()], expected[ours.isfinite()], atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("settings", "chain", "flag"),
    [
        ({}, (), "--speculative-dflash-block-size 5"),
        ({"markov_rank": 8}, (), "--speculative-dspark-block-size 4"),
        ({"markov_rank": 8, "sample_from_anchor": True}, ("--chain", 2), "--speculative-dspark-block-size 2"),
    ],
)
def test_sglang_counts_the_root_in_a_dflash_block_but_not_in_a_dspark_block(settings, chain, flag, export):
    assert " ".join(command_of(export("dflash", "sglang", *chain, **settings)[0])).endswith(flag)


def test_medusa_follows_the_layouts_of_tgi_and_vllm(export, target):
    outcome, out = export("medusa", "tgi")
    config, tensors = files_of(out, "medusa_lm_head.safetensors")
    download = ["text-generation-server", "download-weights", str(target.model_info.folder)]
    assert command_of(outcome) == [
        *download,
        "&&",
        "text-generation-launcher",
        "--model-id",
        str(out),
        "--speculate",
        "4",
    ]
    assert json.loads((out / "tokenizer_config.json").read_text())["chat_template"] == CHAT_TEMPLATE
    assert (out / "tokenizer.json").exists()
    assert shapes_of(tensors) == medusa_shapes(4, outputs=False) and "architectures" not in config
    assert config["base_model_name_or_path"] == str(target.model_info.folder)
    export("medusa", "tgi", own_outputs=True, num_layers=2, draft_vocab_size=VOCAB)
    assert shapes_of(load_file(out / "medusa_lm_head.safetensors")) == medusa_shapes(4, 2)
    config, tensors = files_of(export("medusa", "vllm")[1])
    assert config["medusa_fc_bias"] and "blocks.3.layers.0.bias" in tensors
    assert config["original_lm_head"] and [name for name in tensors if "lm_head" in name] == ["lm_heads.0.weight"]


@pytest.mark.parametrize(("engine", "settings"), [("vllm", {}), ("tgi", {"own_outputs": True})])
def test_an_exported_medusa_head_never_drafts_outside_its_vocabulary(engine, settings, export, target, tmp_path):
    out = export("medusa", engine, **settings)[1]
    ours, theirs = (open_stored(str(folder)).load(target.model_info) for folder in (tmp_path / "head", out))
    states = torch.randn(500, 32)
    for step in range(4):
        drafts = [head.vocabulary[head.output(torch.float32, step)(states).argmax(1)] for head in (ours, theirs)]
        assert len(theirs.vocabulary) == VOCAB and torch.equal(*drafts)


@pytest.mark.parametrize("engine", ["vllm", "tgi"])
def test_medusas_trained_output_layer_is_stored_and_reaches_every_engine(engine, export, target, tmp_path):
    settings = {"trained_output": True, "draft_vocab_size": VOCAB}
    trained = draft_logits(random_head(target, "medusa", **settings), target, TOKENS, ROOT)
    out = export("medusa", engine, **settings)[1]
    stored = open_stored(str(tmp_path / "head")).load(target.model_info)
    assert (stored.lm_head.weight - target.output.weight).abs().max() > 0.1
    for head in (stored, open_stored(str(out)).load(target.model_info)):
        assert_close(draft_logits(head, target, TOKENS, ROOT), trained, atol=0.03 * float(trained.abs().max()), rtol=0)


@pytest.mark.parametrize("engine", ["sglang", "trtllm"])
def test_an_engine_without_a_normed_residual_gets_the_norm_on_the_output(engine, export, cli, target, tmp_path):
    """With the first state's own RMS on record and gains of one size, the two heads are the same function."""
    head, folder, out = random_head(target, norm_before_residual=True), tmp_path / "trained", tmp_path / "out"
    head.midlayer.hidden_norm.weight.data = torch.tensor([1.5, -1.5]).repeat(16)
    packed = PackedBatch.of([(torch.tensor(TOKENS), torch.ones(len(TOKENS), dtype=torch.bool))], 64, target.device)
    before_root = {layer: states[ROOT - 1 : ROOT] for layer, states in target.features(packed, head.taps).items()}
    save_head(head, folder, target.model_info, {}, {"state_rms": head.usual_state_rms(before_root)})
    outcome = cli("export", folder, "--format", engine, "--out", out, "--target", target.model_info.folder)
    assert outcome.status == 0 and "equals its source" not in outcome.out and "differ a little" in outcome.out
    for written_for, serves_llama_cpp in ((None, True), (ENGINES[engine], False)):  # it has no norm on the output
        published = Export.open(str(folder), str(target.model_info.folder), written_for)
        assert ("llama-server" in Card(published, published.metadata, "HEAD").text()) == serves_llama_cpp
    config = files_of(out)[0]
    assert config["norm_output"] and "norm_before_residual" not in config
    ours, theirs = (
        draft_logits(open_stored(str(each)).load(target.model_info), target, TOKENS, ROOT) for each in (folder, out)
    )
    assert_close(theirs, ours, atol=0.03 * float(ours[ours.isfinite()].max()), rtol=0)
    export("eagle3", engine, norm_before_residual=True)[0].refused("head.norm_before_residual=false")  # no record


def test_a_gguf_holds_ids_and_layer_inputs_and_ollama_gets_its_modelfile(export, tmp_path):
    outcome, out = export("eagle3", "llama.cpp")
    assert {"--spec-type", "draft-eagle3", str(out / "head.gguf")} <= set(command_of(outcome))
    file = gguf.GGUFReader(out / "head.gguf")
    assert file.fields["eagle3.target_layers"].contents() == [1, 2, 3]
    (ids,) = (tensor.data for tensor in file.tensors if tensor.name == "d2t")
    assert ids.tolist() == load_file(tmp_path / "head/model.safetensors")["t2d"].nonzero()[:, 0].tolist()
    out = export("dflash", "ollama")[1]
    assert (out / "Modelfile").read_text() == "FROM ./target.gguf\nDRAFT ./head.gguf\nPARAMETER draft_num_predict 4\n"


@pytest.mark.parametrize(
    ("name", "engine", "settings", "words"),
    [
        ("eagle3", "llamacpp", {"fc_norm": True, "norm_output": True}, "head.fc_norm=false and head.norm_output=false"),
        ("eagle3", "sglang", {"norm_before_residual": True, "norm_output": True}, "head.norm_before_residual=false"),
        ("eagle3", "trtllm", {"qk_norm": True}, "head.qk_norm=false"),
        ("eagle3", "vllm", {"taps": (1, 2, 4)}, "head.taps=[1,2,3]"),
        (
            "eagle3",
            "llamacpp",
            {"num_layers": 2, "sliding_window": 9},
            "head.num_layers=1 and head.sliding_window=null",
        ),
        ("eagle", "vllm", {"sliding_window": 9}, "head.sliding_window=null"),
        ("eagle", "vllm", {"fc_bias": True}, "head.fc_bias=false"),
        ("dflash", "ollama", {"markov_rank": 4}, "head.markov_rank=0"),
    ],
)
def test_what_an_engine_cannot_represent_is_refused_in_export_and_before_training(
    name, engine, settings, words, export, run, tmp_path
):
    export(name, engine, **settings)[0].refused(words)
    overrides = [f"head.{key}={json.dumps(value)}" for key, value in settings.items()]
    run(*overrides, f"publish.format={engine}", recipe=name).refused(words)
    assert not (tmp_path / "run").exists()


def test_bad_options_are_refused(export):
    export("eagle3", "vlm")[0].refused("Did you mean vllm?")
    export("eagle3", "deepspeed-fastgen")[0].refused("no speculative decoding")
    export("dflash", "vllm", "--chain", 5)[0].refused("from 1 to 4")


def test_an_export_that_reads_back_differently_is_not_kept(export, monkeypatch):
    convert = DFlashFormat.convert_to
    out = export("dflash", "sglang")[1]
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    shifted = {"target_layer_ids": [0, 1, 1], "mask_token_id": 3}
    for fault, words in (
        (lambda layout: layout.with_config(dflash_config=shifted), "read back and differs"),
        (lambda layout: layout.with_tensors({"norm.weight": torch.ones(32)}), "norm.weight has other values"),
    ):
        monkeypatch.setattr(DFlashFormat, "convert_to", lambda *given, fault=fault: fault(convert(*given)))
        outcome = export("dflash", "sglang")[0]
        assert outcome.status == 1 and words in outcome.err
        assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_a_trained_head_is_not_overwritten_by_an_export(cli, finished_run, tmp_path):
    other = shutil.copytree(finished_run / "head", tmp_path / "other")
    cli("export", finished_run, "--format", "vllm", "--out", other).refused("config.json", "--out")
    cli("export", finished_run, "--format", "vllm", "--out", finished_run / "head").refused("being exported")


def test_a_head_away_from_its_local_target_needs_it_named_only_for_some_formats(cli, finished_run, tmp_path):
    start = (
        "export",
        shutil.copytree(finished_run / "head", tmp_path / "moved"),
        "--out",
        tmp_path / "out",
        "--format",
    )
    cli(*start, "llamacpp").refused("--target")
    assert "in place of llama" in cli(*start, "vllm").out
    cli(*start, "vllm", "--target", save_model(tmp_path / "other", hidden_size=48)).refused("hidden size of 32")


def test_an_imported_head_is_exported_without_rounding(cli, model_folder, tmp_path):
    config = {**LLAMA, "draft_vocab_size": 100, TAPS: [1, 2, 3], "max_position_embeddings": 64}
    write(tmp_path / "theirs", config, tensors := random_tensors(eagle3_shapes(config)), "pytorch_model.bin")
    start = ("export", tmp_path / "theirs", "--format", "sglang", "--out", tmp_path / "out")
    cli(*start).refused("--target")
    assert cli(*start, "--target", model_folder()).status == 0
    config, exported = files_of(tmp_path / "out")
    assert_close(exported, tensors, atol=0, rtol=0)
    assert (config["rope_theta"], config["max_position_embeddings"]) == (10000, 256)


def test_an_imported_heads_biases_and_soft_cap_reach_only_engines_that_load_them(cli, target, tmp_path):
    more = {"attention_bias": True, "mlp_bias": True, "logit_scale": 0.7, "final_logit_softcapping": 3.0}
    config = {**LLAMA, "draft_vocab_size": 100, TAPS: [1, 2, 3], **more}
    theirs = write(tmp_path / "theirs", config, random_tensors(eagle3_shapes(config)))
    start = ("export", theirs, "--target", target.model_info.folder, "--out", tmp_path / "out", "--format")
    cli(*start, "sglang").refused("biases")
    assert cli(*start, "speculators").status == 0
    heads = (open_stored(str(folder)).load(target.model_info) for folder in (theirs, tmp_path / "out"))
    assert_close(*(draft_logits(head, target, TOKENS, ROOT) for head in heads))


def test_an_imported_output_layer_is_never_dropped(cli, run, finished_run, model_folder, tmp_path):
    config = {**LLAMA, "block_size": 3, "dflash_config": {"target_layer_ids": [0, 1], "mask_token_id": 9}}
    write(tmp_path / "theirs", config, random_tensors(dflash_shapes(config, 2) | {"lm_head.weight": [VOCAB, 32]}))
    options = (f"head.init={tmp_path / 'theirs'}", f"data.replies={finished_run}", "stages=train", "train.max_steps=1")
    run(*options, "publish.format=sglang", recipe="dflash").refused("another in its lm_head")
    assert run(*options, recipe="dflash").status == 0
    cli("export", tmp_path / "run", "--format", "sglang", "--out", tmp_path / "out").refused("another in its lm_head")


def test_an_export_for_sglang_leads_on_to_vllm_but_not_into_its_own_folder(export, cli, target, tmp_path):
    out = export("eagle", "sglang")[1]
    start = ("export", out, "--target", target.model_info.folder, "--format", "vllm", "--out")
    cli(*start, out).refused("being exported")
    assert cli(*start, tmp_path / "on").status == 0


def test_a_draft_model_is_copied_or_converted(cli, model_folder, tmp_path):
    start = ("export", model_folder("qwen3"), "--target", model_folder(), "--out", tmp_path, "--format")
    (tmp_path / "tokenizer.json").write_text("mine")
    cli(*start, "sglang").refused("tokenizer.json", "did not write")
    (tmp_path / "tokenizer.json").unlink()
    assert "STANDALONE" in command_of(cli(*start, "sglang"))
    assert_close(stock_model(tmp_path).state_dict(), stock_model(model_folder("qwen3")).state_dict())
    assert "draft-simple" in command_of(cli(*start, "llamacpp", "--out", tmp_path / "gguf"))
    assert sorted(path.name for path in (tmp_path / "gguf").iterdir()) == ["config.json", "head.gguf"]
    cli(*start, "tgi").refused("head.type=medusa")


def test_a_run_that_names_its_engine_ends_in_an_export(run, finished_run, tmp_path):
    outcome = run(f"data.replies={finished_run}", "train.max_steps=1", "stages=[train,publish]", "publish.format=vllm")
    assert command_of(outcome)[:2] == ["vllm", "serve"] and (tmp_path / "run/vllm/model.safetensors").exists()


@pytest.mark.parametrize(("name", "engine"), [("eagle3", "speculators"), ("medusa", "vllm"), ("eagle", "sglang")])
def test_a_quantized_targets_layers_are_never_loaded(name, engine, cli, target_of, model_folder, tmp_path, monkeypatch):
    head = saved_head(target_of("gpt_oss"), tmp_path / "head", name)
    folder = shutil.copytree(model_folder("gpt_oss"), tmp_path / "quantized")
    config, tensors = files_of(folder)
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.embed_tokens", "lm_head"]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    packed = {key: torch.zeros(4, dtype=torch.uint8) for key in tensors if ".layers." in key}  # no model takes these
    save_file(tensors | packed, folder / "model.safetensors")
    monkeypatch.setattr("drafthead.publishing.publish.get_token", lambda: None)  # so that the Hub is not asked
    assert cli("export", head, "--format", engine, "--out", tmp_path / "out", "--target", folder).status == 0
    outcome = cli("publish", tmp_path / "out", "me/head", "--dry-run", "--target", folder)
    assert outcome.status == 0 and "README.md" in outcome.out, outcome
