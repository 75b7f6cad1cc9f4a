"""`eval --engine`, with stand-ins for the engines' programs."""

import json
import shlex
import tempfile
from pathlib import Path

import pytest
from helpers.doubles import saved_head
from helpers.engine_stand_in import StandIn, is_alive

from drafthead.eval.endpoint.chains import next_chain
from drafthead.eval.endpoint.installation import shareable
from drafthead.eval.verdict import verdict

pytestmark = pytest.mark.usefixtures("no_plots")

PROMPTS = [{"prompt": f"the cat sat on mat {n}"} for n in range(8)]


@pytest.fixture
def vllm(tmp_path):
    return StandIn(tmp_path / "bin")


@pytest.fixture
def measure(cli, target, jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    common = ["--drafter", saved_head(target, tmp_path / "head"), "--target", target.model_info.folder]
    common += ["--out", tmp_path / "out", "--max-new-tokens", 11]

    def call(*options, rows=PROMPTS, engine=("--engine", "vllm", "--vllm", tmp_path / "bin")):
        return cli("eval", *common, "--data", jsonl(rows), *engine, *options)

    return call


def report_in(folder):
    return json.loads((folder / "out" / "report.json").read_text())


def test_on_a_gpu_engines_take_turns_and_the_fastest_chain_is_deployed(measure, vllm, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    vllm.set(seconds={"0": 0.8, "3": 0.3, "5": 0.7})
    private = f"--download-dir {tmp_path}/someone --hf-token=planted"
    outcome = measure("--engine-args", f"-tp 2 {private}", "--concurrency", 8, "--fail-under", "speedup=1.5")
    assert outcome.status == 0, outcome
    starts = vllm.record("arguments")
    assert [(each["chain"], each["others"]) for each in starts] == [(0, 0), (3, 0), (5, 0), (2, 0)]
    assert not any(is_alive(each["pid"]) for each in starts) and not list(tmp_path.glob("*.log"))
    for arguments in (each["arguments"] for each in starts):
        assert {"--no-enable-prefix-caching", "-tp", "--revision", "--enforce-eager", "--trust-remote-code"} & {
            *arguments
        } == {"--no-enable-prefix-caching", "-tp"}
    report = report_in(tmp_path)
    assert report["verdict"].startswith("Deploy it in vLLM with a chain of 2 at a concurrency of 8")
    assert [each["chain"] for each in report["overall"]["by_chain"]] == [2, 3, 5]
    assert report["overall"]["acceptance_length"] == 2  # the counters alone would give 2.2
    command = shlex.split(outcome.out.partition("Deploy it with:\n")[2].splitlines()[0])
    config = json.loads(command[4])
    assert config["num_speculative_tokens"] == 2 and (Path(config["model"]) / "model.safetensors").exists()
    assert command[5:] == ["-tp", "2", *private.split()]
    assert report["serving"]["vLLM"].endswith(" -tp 2 --download-dir VALUE --hf-token VALUE")
    written = "".join(path.read_text() for path in (tmp_path / "out").glob("report.*"))
    assert not any(word in written for word in (str(tmp_path.parent), "someone", "planted", "127.0.0.1", "the cat"))


def test_a_build_that_samples_wrongly_is_not_asked_to(measure, vllm):
    vllm.set(version="0.32.0+cpu")
    measure("--temperature", 0.7).refused("nonsense", "--temperature 0")
    assert not vllm.record("arguments")


def test_a_head_that_does_not_pay_is_not_advised(measure, vllm, tmp_path):
    vllm.set(version="0.32.0+cpu", seconds={"3": 0.7, "1": 0.3})
    outcome = measure("--concurrency", 8, "--fail-under", "speedup=1")
    assert outcome.status == 1 and "fail-under" in outcome.err and "Deploy it" not in outcome.out
    assert report_in(tmp_path)["verdict"].startswith("Do not deploy it in vLLM at a concurrency of 8")
    assert report_in(tmp_path)["overall"]["best_chain"] == 1
    assert all("--enforce-eager" in each["arguments"] for each in vllm.record("arguments"))


@pytest.mark.parametrize(("free", "others"), [(10**12, 1), (10**9, 0)])
def test_llama_cpp_gets_a_converted_target_and_runs_beside_its_baseline_if_both_fit(
    free, others, measure, target, tmp_path, monkeypatch
):
    monkeypatch.setattr("drafthead.eval.endpoint.engine_evaluation.available_memory", lambda: free)
    llama = StandIn(tmp_path / "llama", "llama-server", version="0.7.0")
    outcome = measure("--chain", 4, engine=("--engine", "llamacpp", "--llama-cpp", llama.folder))
    assert outcome.status == 0, outcome
    assert [(each["chain"], each["others"]) for each in llama.record("arguments")] == [(0, 0), (4, others)]
    report, chat = report_in(tmp_path), target.model_info.chat()
    first = chat.encode_prompt([{"role": "user", "content": PROMPTS[0]["prompt"]}])
    assert [each["request"]["prompt"] for each in llama.record("request")].count(first) == 4
    assert report["settings"]["concurrency"] == [1, 4] and report["environment"]["versions"]["llamacpp"] == "0.7.0"
    assert report["serving"]["llama.cpp"].startswith("llama-server -m target.gguf ")
    assert [path.name for path in (tmp_path / "out").rglob("*.gguf")] == ["head.gguf"]


def test_finished_engines_are_not_started_again_after_one_dies(measure, vllm, tmp_path):
    rows = [{"turns": [f"the cat {n}", "And the dog?"]} for n in range(5)]
    vllm.set(dies_at=[3, 1 + 8])  # after the warm-up and the two turns of a batch of four
    failed = measure("--chain", 3, rows=rows)
    assert failed.status == 1 and "CUDA out of memory" in failed.err and str(*tmp_path.glob("*.log")) in failed.err
    vllm.set()
    assert measure("--chain", 3, rows=rows).status == 0
    assert [each["chain"] for each in vllm.record("arguments")] == [3]
    _warm_up, _first, second = (each["request"] for each in vllm.record("request"))
    assert [message["content"] for message in second["messages"]] == ["the cat 4", "chain 0", "And the dog?"]
    assert second["top_k"] == -1 and report_in(tmp_path)["overall"]["replies"] == 10


def test_bad_input_is_refused_before_any_engine_starts(measure, vllm, tmp_path):
    for options, word in {
        ("--engine", "sglang"): "--endpoint",
        ("--vllm", tmp_path / "head"): "There is no vllm",
        ("--llama-cpp", tmp_path): "--engine llamacpp",
        ("--target-gguf", __file__): "--engine llamacpp",
        ("--endpoint", "http://localhost:1"): "--endpoint",
        ("--drafter", "ngram"): "one --drafter",
        ("--dtype", "float32"): "--engine-args",
        ("--nodes", 8): "--nodes",
        ("--chain", 10**6): "chain",
        ("--engine-args", "'open"): "--engine-args",
        ("--engine-args", "--host=0.0.0.0"): "--host",
        ("--engine-args", "--speculative_config.method ngram"): "--speculative-config",
        ("--fail-under", "acceptance_rate=0.5"): "acceptance_rate",
    }.items():
        measure(*options).refused(word)
    measure("--engine-args", "-tp 2", engine=()).refused("go with --engine")
    assert not vllm.record("arguments")


def level(speedup, concurrency=1, drafted=9):
    gain = {"request_speedup": speedup, "request_speedup_interval": [speedup - 0.02, speedup + 0.02]}
    return {"concurrency": concurrency, "head": {"drafted_tokens": drafted}, "baseline": {"requests": 8}, **gain}


@pytest.mark.parametrize(
    ("speedups", "longest", "tried"),
    [
        ({3: [2, 1.5], 5: [2.2, 1.6], 7: [2.3, 1.7]}, 64, [3, 5, 7]),
        ({3: [2, 1.5], 5: [2.2, 1.2], 2: [1.8, 1.6]}, 64, [3, 5, 2]),
        ({3: [2, 0.8], 5: [2.2, 0.6], 1: [1.5, 1.1]}, 64, [3, 5, 1]),
        ({3: [0.7], 1: [0.9]}, 64, [3, 1]),
        ({15: [3], 10: [2.8]}, 15, [15, 10]),
    ],
)
def test_the_search_follows_the_gain(speedups, longest, tried):
    trials, chain = {}, tried[0]
    while chain:
        trials[chain] = list(map(level, speedups[chain]))
        chain = next_chain(trials, longest)
    assert list(trials) == tried


def test_the_verdict_says_where_the_gain_ends_and_needs_drafts():
    def of(trials):
        by_chain = [{"chain": chain, "by_concurrency": levels} for chain, levels in trials.items()]
        overall = {"prompts": 8, "best_chain": 3, "by_concurrency": trials[3], "by_chain": by_chain}
        settings = {"concurrency": [], "engine": {"title": "vLLM"}, "temperature": 0, "max_new_tokens": 8}
        return verdict({"settings": settings, "overall": overall, "workloads": {}})

    assert of({1: [level(1.5), level(1.2, 32)], 3: [level(2), level(0.9, 32)]}).endswith(
        "at a concurrency of 32 that is 0.90x (0.88 to 0.92), which does not pay, and 1.20x (1.18 to 1.22) with a "
        "chain of 1."
    )
    assert of({3: [level(2, drafted=None)]}).startswith("There is no verdict")


def test_only_plain_values_are_shared():
    given = "--max-num-batched-tokens 8192 --kv-cache-dtype=fp8 --gpu-memory-utilization 0.9 --served-model-name acme "
    given += """--lora-modules a=./a b=./b --config my.yaml -cc '{"dir": "/home"}' --hf-token abc"""
    assert " ".join(shareable(shlex.split(given))) == (
        "--max-num-batched-tokens 8192 --kv-cache-dtype fp8 --gpu-memory-utilization 0.9 --served-model-name VALUE "
        "--lora-modules VALUE VALUE --config VALUE -cc VALUE --hf-token VALUE"
    )
