"""`eval --endpoint` and `eval --engine` on the engines' own servers."""

import json
import os
from contextlib import closing

import pytest
import torch
from helpers.common import EVAL_ROWS as ROWS
from helpers.engine_stand_in import StandIn
from helpers.taught import PROMPTS, TOKENS, taught_head

from drafthead.engine_check.client import post
from drafthead.eval.endpoint.installation import LlamaCpp, Vllm
from drafthead.eval.endpoint.metrics import parse_counters
from drafthead.formats.export import Export
from drafthead.formats.gguf_file import write_model
from drafthead.runtime.engine_process import LLAMA_CPP, EngineProcess
from drafthead.runtime.http_client import HttpClient, served_models

pytestmark = pytest.mark.engine

ENGINES = pytest.mark.parametrize("kind", [Vllm, LlamaCpp], ids=["vllm", "llamacpp"])


def folder_of(kind):
    variable = "DRAFTHEAD_VLLM" if kind is Vllm else "DRAFTHEAD_LLAMA_CPP"
    return os.environ.get(variable) or pytest.skip(f"set {variable} to the folder of {kind.program.name}")


@pytest.mark.parametrize("metrics", [["--metrics"], []], ids=["counters", "timings"])
def test_llama_cpps_counters_are_read(metrics, cli, target, jsonl, tmp_path, monkeypatch):
    """The target drafts for itself, so each chain of 3 is accepted whole: 13 tokens are the first and 3 rounds."""
    folder = folder_of(LlamaCpp)
    write_model(target.model_info, model := tmp_path / "target.gguf", torch.float32)
    plain = [LLAMA_CPP.locate(folder), "-m", str(model), "-t", "1", "-np", "2", "--ignore-eos", "--skip-chat-parsing"]
    plain += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--api-key", "shared", *metrics]
    monkeypatch.setenv("DRAFTHEAD_ENDPOINT_KEY", "shared")
    drafting = [*plain, "-md", str(model), "--spec-type", "draft-simple", "--spec-draft-n-max", "3"]
    drafting += ["--spec-draft-p-min", "0", "-ctkd", "f32", "-ctvd", "f32"]
    with (
        EngineProcess(LLAMA_CPP, drafting, tmp_path / "head.log") as head,
        EngineProcess(LLAMA_CPP, plain, tmp_path / "log") as baseline,
    ):
        urls = [server.url for server in (head, baseline)]
        options = ["--data", jsonl(ROWS), "--turns", 1, "--max-new-tokens", 13, "--concurrency", "1,2"]
        outcome = cli("eval", "--endpoint", urls[0], "--baseline-endpoint", urls[1], "--out", tmp_path, *options)
    assert outcome.status == 0, outcome
    for level in json.loads((tmp_path / "report.json").read_text())["overall"]["by_concurrency"]:
        head = level["head"]
        assert (head["tokens"], head["rounds"], head["drafted_tokens"], head["acceptance_length"]) == (60, 15, 45, 4)
        assert (head["drafting_rounds"], head["acceptance_by_position"]) == ((15, [1] * 3) if metrics else (None, None))
        assert level["speedup"] > 0 and level["differing_replies"] == 0 and level["baseline"]["drafted_tokens"] is None


@ENGINES
@pytest.mark.usefixtures("no_kernels")  # they would round our head to 8 bits
def test_one_command_measures_our_own_acceptance_length_in_the_engine(kind, cli, run, jsonl, tmp_path):
    folder, head = folder_of(kind), taught_head(run, jsonl, tmp_path)
    options = ["--drafter", head, "--data", jsonl(PROMPTS[:1]), "--max-new-tokens", TOKENS, "--chain", 3]
    flags = "--dtype float32" if kind is Vllm else "--skip-chat-parsing -t 1 -ctk f32 -ctv f32 -fa off"
    engine = ["--engine", kind.format.name, kind.option, folder, "--engine-args", flags]
    for out, more in (("ours", ["--no-timing"]), ("theirs", engine)):
        outcome = cli("eval", *options, "--out", tmp_path / out, *more)
        assert outcome.status == 0, outcome
    ours, theirs = (json.loads((tmp_path / out / "report.json").read_text())["overall"] for out in ("ours", "theirs"))
    assert theirs["acceptance_length"] == ours["acceptance_length"] > 1.5
    assert theirs["speedup"] > 0 and theirs["differing_replies"] == 0


def has_form_of(ours, theirs):
    """Whether `theirs` has every field of `ours`, with the same type."""
    if isinstance(ours, dict):
        return all(key in theirs and has_form_of(value, theirs[key]) for key, value in ours.items())
    return has_form_of(ours[0], theirs[0]) if isinstance(ours, list) else type(ours) is type(theirs)


@ENGINES
def test_the_stand_in_answers_in_the_engines_form(kind, run, jsonl, tmp_path):
    real, export = kind(folder_of(kind)), Export.open(str(taught_head(run, jsonl, tmp_path)), engine=kind.format)
    stand_in = StandIn(tmp_path / "bin", kind.program.name, transcripts={"[5, 6]": [[7, 8], [3], [0]]})
    write_model(export.origin.model_info, tmp_path / "target.gguf", torch.float32)
    serving = export.serving(str(tmp_path / "export"), str(tmp_path / "target.gguf"))
    export.write(tmp_path / "export", serving)
    bodies = {"/v1/chat/completions": {"messages": [{"role": "user", "content": "What is the sum?"}]}}
    bodies["/v1/completions"] = {"prompt": [5, 6], **({"return_token_ids": True} if kind is Vllm else {})}
    flags = ["--per-request-spec-decode-metrics", "detailed"] if kind is Vllm else ["--skip-chat-parsing", "-t", "1"]

    def answers(engine):
        with (
            engine.serve(serving, [*engine.measuring_flags(1, 256), *flags]) as process,
            closing(HttpClient(process.url, key=process.key)) as client,
        ):
            replies = [
                post(process, route, {**body, "max_tokens": 8, "temperature": 0}) for route, body in bodies.items()
            ]
            models, metrics = (
                client.run(client.request(process.url + route)).text for route in ("/v1/models", "/metrics")
            )
        return replies, list(served_models(json.loads(models)).values()), parse_counters(metrics).keys()

    (our_replies, our_owners, our_counters), (replies, owners, counters) = (
        answers(kind(str(stand_in.folder))),
        answers(real),
    )
    assert all(map(has_form_of, our_replies, replies)), replies
    assert our_owners == owners and our_counters <= counters and real.version != "unknown"
