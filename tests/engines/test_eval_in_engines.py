"""`eval --endpoint` on llama.cpp's own server."""

import json
import os

import pytest
import torch
from helpers.common import EVAL_ROWS as ROWS

from drafthead.engine_check.llama_server import find_server, llama_server
from drafthead.formats.gguf_file import write_model

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("metrics", [["--metrics"], []], ids=["counters", "timings"])
def test_llama_cpps_counters_are_read(metrics, cli, target, jsonl, tmp_path):
    """The target drafts for itself, so each chain of 3 is accepted whole: 13 tokens are the first and 3 rounds."""
    folder = os.environ.get("DRAFTHEAD_LLAMA_CPP") or pytest.skip("set DRAFTHEAD_LLAMA_CPP to llama-server's folder")
    write_model(target.model_info, model := tmp_path / "target.gguf", torch.float32)
    plain = [find_server(folder), "-m", str(model), "-t", "1", "-np", "2", "--ignore-eos", "--skip-chat-parsing"]
    plain += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", *metrics]
    drafting = [*plain, "-md", str(model), "--spec-type", "draft-simple", "--spec-draft-n-max", "3"]
    drafting += ["--spec-draft-p-min", "0", "-ctkd", "f32", "-ctvd", "f32"]
    with llama_server(drafting, tmp_path / "head.log") as head, llama_server(plain, tmp_path / "log") as baseline:
        urls = [server.client.origin for server in (head, baseline)]
        options = ["--data", jsonl(ROWS), "--turns", 1, "--max-new-tokens", 13, "--concurrency", "1,2"]
        outcome = cli("eval", "--endpoint", urls[0], "--baseline-endpoint", urls[1], "--out", tmp_path, *options)
    assert outcome.status == 0, outcome
    for level in json.loads((tmp_path / "report.json").read_text())["overall"]["by_concurrency"]:
        head = level["head"]
        assert (head["tokens"], head["rounds"], head["drafted_tokens"], head["acceptance_length"]) == (60, 15, 45, 4)
        assert (head["drafting_rounds"], head["acceptance_by_position"]) == ((15, [1] * 3) if metrics else (None, None))
        assert level["speedup"] > 0 and level["differing_replies"] == 0 and level["baseline"]["drafted_tokens"] is None
