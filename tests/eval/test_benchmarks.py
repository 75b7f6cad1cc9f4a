"""The benchmarks by name, read by `datasets` from a stand-in for the Hub whose sets have the real ones' columns."""

import pytest
from helpers.dataset_hub import dataset_hub

from drafthead.eval.settings import EvalSettings
from drafthead.eval.workloads import groups, read_workloads
from drafthead.runtime.errors import InputError

# By data set, configuration and split: a row, and the prompts that it must give.
HUB = {
    ("HuggingFaceH4/mt_bench_prompts", "default", "train"): ({"prompt": ["A", "B"], "category": "math"}, ["A", "B"]),
    ("openai/openai_humaneval", "default", "test"): ({"prompt": "def f():"}, ["Complete this code.\n\ndef f():"]),
    ("openai/gsm8k", "main", "test"): ({"question": "1+1?", "answer": "2"}, ["1+1?"]),
    ("tatsu-lab/alpaca", "default", "train"): ({"instruction": "Sort.", "input": "2 1", "text": "x"}, ["Sort.\n\n2 1"]),
    ("abisee/cnn_dailymail", "3.0.0", "test"): ({"article": "News", "highlights": "x"}, ["Summarize: News"]),
    ("google-research-datasets/nq_open", "default", "validation"): ({"question": "who", "answer": ["x"]}, ["Who?"]),
}
NAMES = ("MT-Bench", "HumanEval", "gsm8k", "Alpaca", "CNN/Daily Mail", "nq")


@pytest.fixture
def go_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    sets = {name: {configuration: {split: [row] * 100}} for (name, configuration, split), (row, _) in HUB.items()}
    with dataset_hub(sets, tmp_path) as set_offline:
        yield set_offline


def test_each_benchmark_gives_its_prompts_and_after_the_fetch_stage_needs_no_hub(go_offline, run):
    assert run("stages=[fetch]", f"eval.data=[{','.join(NAMES)}]").status == 0
    go_offline()
    workloads = read_workloads(EvalSettings(NAMES))
    assert list(workloads) == ["mt_bench", "humaneval", "gsm8k", "alpaca", "cnn_dailymail", "natural_questions"]
    for rows, (_, prompts) in zip(workloads.values(), HUB.values(), strict=True):
        assert len(rows) == 80 and [turn.messages[0]["content"] for turn in rows[0].turns] == prompts
    assert list(groups(workloads["mt_bench"], "category")) == ["math"]
    with pytest.raises(InputError, match=r"openai/gsm8k.*name a file"):
        read_workloads(EvalSettings(("gsm8k",), limit=81))
    go_offline(False)
    assert len(read_workloads(EvalSettings(("gsm8k",), limit=500))["gsm8k"]) == 100
    go_offline()
    assert len(read_workloads(EvalSettings(("gsm8k::name=maths",), limit=900))["maths"]) == 100
