"""Real clients with their default settings, against a server process on the default target.

DRAFTHEAD_CLIENTS_PYTHON names the Python of an environment with langchain-openai, litellm, guidellm and lm-eval[api].
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
from helpers.common import DEFAULT_TARGET
from helpers.serving import server_process

PYTHON = os.environ.get("DRAFTHEAD_CLIENTS_PYTHON")
pytestmark = [
    pytest.mark.engine,
    pytest.mark.real_model,
    pytest.mark.skipif(not PYTHON, reason="DRAFTHEAD_CLIENTS_PYTHON is not set"),
]
# The clients reach nothing but the server: no Hub, no price lists and no tracing.
OFFLINE = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1")
OFFLINE |= {f"LITELLM_LOCAL_{name}": "True" for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS")}
OFFLINE |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "OTEL_SDK_DISABLED": "true", "NO_PROXY": "*"}


@pytest.fixture(scope="module")
def url():
    with server_process("--target", DEFAULT_TARGET, "--drafter", "ngram") as (_, url):
        yield url


def run(folder, *arguments):
    environment = os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(folder / "cache")}
    done = subprocess.run([PYTHON, *map(str, arguments)], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.parametrize("client", ["langchain", "litellm"])
def test_tools_structured_output_and_streams(client, url, tmp_path):
    run(tmp_path, Path(__file__).parent / "client_calls.py", client, url, DEFAULT_TARGET)


def test_guidellm_measures_without_an_error(url, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={url.removesuffix('/v1')}",
        "--profile": "kind=synchronous",
        "--constraint": "kind=max_requests,count=3",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
        "--output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    run(tmp_path, "-m", "guidellm", "run", *(each for pair in options.items() for each in pair))
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert not benchmark["requests"]["errored"]
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [16] * 3


def test_lm_eval_scores_multiple_choice_as_its_own_transformers_backend_does(url, tmp_path):
    capitals = {"France": "Paris", "Peru": "Lima", "Malawi": "Lilongwe", "Bhutan": "Thimphu", "Palau": "Ngerulmud"}
    rows = [{"question": f"The capital of {name} is", "choices": [*capitals.values()]} for name in capitals]
    rows += [
        {"question": f"{n} times 7 is", "choices": [str(7 * each) for each in range(13, 18)]} for n in range(13, 18)
    ]
    lines = (json.dumps(row | {"answer": index % 5}) + "\n" for index, row in enumerate(rows))
    (tmp_path / "rows.jsonl").write_text("".join(lines))
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "question"}
    task |= {"doc_to_choice": "choices", "doc_to_target": "answer"}
    task["metric_list"] = [
        {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")
    ]
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))

    def evaluate(backend, arguments):
        options = ["--tasks", "quiz.yaml", "--device", "cpu", "--log_samples", "--output_path", backend]
        run(tmp_path, "-m", "lm_eval", "--model", backend, "--model_args", arguments, *options)
        (results,), (samples,) = ((tmp_path / backend).rglob(f"{name}_*") for name in ("results", "samples"))
        responses = [each for line in samples.read_text().splitlines() for each in json.loads(line)["filtered_resps"]]
        scores = json.loads(results.read_text())["results"]["quiz"]
        print(backend, scores)
        return scores, [float(logprob) for logprob, _ in responses], [is_greedy for _, is_greedy in responses]

    ours = evaluate("local-completions", f"model={DEFAULT_TARGET},base_url={url}/completions")
    theirs = evaluate("hf", f"pretrained={DEFAULT_TARGET},dtype=float32")
    assert ours[0] == theirs[0] and 0 < ours[0]["acc,none"] < 1
    assert ours[1] == pytest.approx(theirs[1], abs=1e-3) and ours[2] == theirs[2]
