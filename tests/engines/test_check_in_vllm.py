"""`check` against the real vLLM, which takes a minute or more to start for each case."""

import json
import os

import pytest
from helpers.mtp import save_with_module
from helpers.taught import PROMPTS, TOKENS, shift_middle_tap, taught_head

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not os.environ.get("DRAFTHEAD_VLLM"), reason="set DRAFTHEAD_VLLM to the folder of vllm"),
]


@pytest.fixture
def check(cli, jsonl):
    options = ["--engine", "vllm", "--vllm", os.environ["DRAFTHEAD_VLLM"], "--max-new-tokens", TOKENS]
    return lambda head, *more: cli("check", head, *options, "--data", jsonl(PROMPTS * 2, "prompts"), *more)


# The CPU build of 0.32 applies the first layer's key norm in every layer of DFlash.
@pytest.mark.parametrize(
    "head",
    [
        *("eagle3", "eagle", "medusa", "dflash head.num_layers=1", "eagle head.num_layers=2"),
        "eagle3 head.num_layers=2 head.sliding_window=6 head.sliding_layers=[0]",
    ],
)
def test_vllm_accepts_the_drafts_that_we_accept(head, check, run, jsonl, tmp_path):
    outcome = check(taught_head(run, jsonl, tmp_path, *head.split()))
    assert outcome.status == 0 and " 0 differ otherwise" in outcome.out, outcome


def test_a_tap_that_is_off_by_one_fails_the_check(check, cli, run, jsonl, tmp_path):
    head = taught_head(run, jsonl, tmp_path)
    assert cli("export", head, "--format", "vllm", "--out", tmp_path / "shifted").status == 0
    shift_middle_tap(tmp_path / "shifted")
    outcome = check(head, "--exported", tmp_path / "shifted")
    assert outcome.status == 1 and "drafts differ" in outcome.err, outcome


def test_vllm_serves_a_tuned_mtp_module_with_our_rounds(cli, run, tmp_path):
    sizes = {"hidden_size": 128, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 512}
    save_with_module(model := tmp_path / "model", "mimo", copying=True, changes=sizes, max_shard_size="1MB")
    stated = {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | stated))
    tuning = ["train.max_steps=4", "train.learning_rate=1e-4", "train.replay_prompts=0", "stages=prompts,replies,train"]
    assert run(f"target={model}", f"head.init={model}", *tuning, recipe="mtp").status == 0
    options = ["--engine", "vllm", "--vllm", os.environ["DRAFTHEAD_VLLM"], "--max-new-tokens", TOKENS]
    outcome = cli("check", tmp_path / "run", *options)
    assert outcome.status == 0 and " 0 differ otherwise" in outcome.out, outcome
