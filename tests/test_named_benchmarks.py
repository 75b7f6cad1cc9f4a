"""The benchmarks by name, from stand-ins that have the real sets' columns."""

import datasets
import pytest

from drafthead.eval.settings import EvalSettings
from drafthead.eval.workloads import groups, read_workloads
from drafthead.runtime.errors import InputError

# By data set, configuration and split: a row, and the prompts that it must give.
HUB = {
    ("HuggingFaceH4/mt_bench_prompts", None, "train"): ({"prompt": ["A", "B"], "category": "math"}, ["A", "B"]),
    ("openai/openai_humaneval", None, "test"): ({"prompt": "def f():"}, ["Complete this code.\n\ndef f():"]),
    ("openai/gsm8k", "main", "test"): ({"question": "1+1?", "answer": "2"}, ["1+1?"]),
    ("tatsu-lab/alpaca", None, "train"): ({"instruction": "Sort.", "input": "2 1", "text": "x"}, ["Sort.\n\n2 1"]),
    ("abisee/cnn_dailymail", "3.0.0", "test"): ({"article": "News", "highlights": "x"}, ["Summarize: News"]),
    ("google-research-datasets/nq_open", None, "validation"): ({"question": "who", "answer": ["x"]}, ["Who?"]),
}
NAMES = ("MT-Bench", "HumanEval", "gsm8k", "Alpaca", "CNN/Daily Mail", "nq")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Returns the list of the sets that were asked for."""
    asked = []

    def stand_in(name, configuration, split, streaming):
        asked.append(name)
        return datasets.Dataset.from_list([HUB[name, configuration, split][0]] * 100).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", stand_in)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return asked


def test_each_benchmark_gives_its_prompts_and_is_fetched_once(hub):
    workloads = read_workloads(EvalSettings(NAMES))
    assert list(workloads) == ["mt_bench", "humaneval", "gsm8k", "alpaca", "cnn_dailymail", "natural_questions"]
    for rows, (_, prompts) in zip(workloads.values(), HUB.values(), strict=True):
        assert len(rows) == 80 and [turn.messages[0]["content"] for turn in rows[0].turns] == prompts
    assert list(groups(workloads["mt_bench"], "category")) == ["math"]
    assert read_workloads(EvalSettings(NAMES)) == workloads and len(hub) == 6
    for limit, rows in ((3, 3), (90, 90), (500, 100), (900, 100)):
        assert len(read_workloads(EvalSettings(("gsm8k",), limit))["gsm8k"]) == rows
    assert len(hub) == 8


def test_after_the_fetch_stage_a_benchmark_needs_no_hub(hub, run, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("Offline mode is enabled.")

    assert run("stages=[fetch]", "eval.data=[gsm8k]").status == 0
    monkeypatch.setattr(datasets, "load_dataset", offline)
    assert len(read_workloads(EvalSettings(("gsm8k",)))["gsm8k"]) == 80
    with pytest.raises(InputError, match=r"tatsu-lab/alpaca.*Offline.*name a file"):
        read_workloads(EvalSettings(("alpaca",)))
