"""`check --engine vllm`. Our own engine makes the rounds that a stand-in for vLLM then reports."""

import json

import pytest
from helpers.engine_stand_in import StandIn, is_alive
from helpers.taught import PROMPTS, TOKENS, shift_middle_tap, taught_head

from drafthead.engine_check.prompts import read_prompts
from drafthead.formats.export import Export
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.engine import Engine
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.sequence import Request
from drafthead.model.loading import load_target


def rounds_of(head, model, data):
    """As vLLM gives them, with a whole chain in every round."""
    export, transcripts = Export.open(str(head), str(model)), {}
    target = load_target(export.origin.model_info, "float32", "cpu")
    engine = Engine(target, head_drafter(export.head, target), FixedPolicy(fixed_tree(chain=3)))
    for prompt in read_prompts(export, [str(data)], 9, TOKENS):
        (sequence,) = engine.run([Request(prompt, TOKENS, end_tokens=frozenset())])
        transcripts[json.dumps(prompt)] = [sequence.tokens, [3] * len(sequence.accepted), sequence.accepted]
    return transcripts


def test_only_the_heads_own_rounds_pass(cli, run, jsonl, tmp_path, monkeypatch):
    head, data, vllm = taught_head(run, jsonl, tmp_path), jsonl(PROMPTS * 2, "prompts"), StandIn(tmp_path / "bin")

    def load_alone(*arguments):
        assert not any(is_alive(each["pid"]) for each in vllm.record("pid"))
        return load_target(*arguments)

    def check(transcripts, *more, version="0.32.0+cpu"):
        vllm.set(version=version, transcripts=transcripts)
        options = ["--engine", "vllm", "--vllm", vllm.folder, "--data", data, "--max-new-tokens", TOKENS]
        return cli("check", head, *options, "--device", "cpu", *more)

    monkeypatch.setattr("drafthead.engine_check.vllm.load_target", load_alone)
    ours = rounds_of(head, tmp_path / "model", data)
    passed = check(ours)
    assert passed.status == 0 and " 0 differ at a near-tie, and 0 differ otherwise" in passed.out, passed
    assert "--dtype float32" in " ".join(vllm.record("arguments")[0]["arguments"])
    assert "too few to tell" in check(ours, "--limit", 1).err
    assert "drafted nothing" in check(ours, "--engine-args", "--per-request-spec-decode-metrics summary").err
    never_right = {key: [tokens, [3] * (TOKENS - 1), [0] * (TOKENS - 1)] for key, (tokens, *_) in ours.items()}
    assert "theirs another" in (failed := check(never_right)).out and "drafts differ" in failed.err

    assert cli("export", head, "--format", "vllm", "--out", tmp_path / "shifted").status == 0
    shift_middle_tap(tmp_path / "shifted")
    shifted = check(rounds_of(tmp_path / "shifted", tmp_path / "model", data), "--exported", tmp_path / "shifted")
    assert shifted.status == 1 and "drafts differ" in shifted.err

    assert "In 16 bits" in check(ours, version="0.32.0").out
    assert "--dtype bfloat16" in " ".join(vllm.record("arguments")[0]["arguments"])


@pytest.mark.parametrize(
    ("options", "words"), [(("--head-gguf", __file__), "--engine llamacpp"), (("--exported", __file__), "not a folder")]
)
def test_options_that_do_not_fit_are_refused(options, words, cli, tmp_path):
    cli("check", "head", "--engine", "vllm", "--vllm", StandIn(tmp_path / "bin").folder, *options).refused(words)
