import json

import pytest
from helpers.templates import THINKS_LAST, assistant, user

from drafthead.data import reader
from drafthead.eval.settings import EvalSettings
from drafthead.eval.workloads import read_workloads

ROWS = [
    {"messages": [user("a"), assistant("b"), user("c"), assistant("d")]},
    "{broken",
    {"prompt": "\x1b[2J[bold]x"},
    {"prompt": "\x1b[2J[bold]x"},
    {"prompt": "x" * 300},
]


@pytest.fixture
def inspect(cli, model_folder):
    return lambda *arguments: cli("inspect", *arguments, "--target", model_folder())


def test_the_json_follows_the_contract(inspect, jsonl):
    found = json.loads(inspect(jsonl(ROWS), "--json").out)
    assert (found["read"], found["kept"], [row["line"] for row in found["dropped"]]) == (5, 2, [2, 4, 5])
    for row, word in zip(found["dropped"], ("JSON", "duplicate", "256 tokens"), strict=True):
        assert word in row["reason"]
    chat, bare = found["samples"]
    assert chat["supervised"] == ["b<|end|>", "d<|end|>"] and bare["supervised"] == []
    turns = "<s><|turn|>user\na<|end|>\n<|turn|>assistant\nb<|end|>\n<|turn|>user\nc<|end|>\n<|turn|>assistant\n"
    assert chat["prompt"] == turns and found["lengths"]["reply"]["total"] == 4


def test_a_terminal_gets_colour_and_none_of_the_datas_escape_codes(inspect, jsonl, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    out = inspect(jsonl(ROWS)).out
    assert "\x1b[1;32m[[b<|end|>]]" in out and "\\x1b[2J[bold]x" in out and "\x1b[2J" not in out
    assert "Read 5 rows: 2 kept, 1 unusable, 1 too long, 1 repeated." in out and "line 2: it is not valid JSON" in out


def test_the_options_show_what_a_run_with_those_keys_would_do(inspect, jsonl, tmp_path):
    (tmp_path / "mine.jinja").write_text(THINKS_LAST)
    options = ["--chat-template", tmp_path / "mine.jinja", "--template-args", '{"enable_thinking": false}']
    found = json.loads(inspect(jsonl(ROWS), "--json", "--replies", "keep", "--limit", 3, *options).out)
    assert [sample["prompt"].endswith("<think></think>") for sample in found["samples"]] == [True, True]
    assert found["dropped"][1]["reason"] == "it has no reply to keep"
    found = json.loads(inspect(jsonl(ROWS), "--json", "--eval-data", jsonl([{"prompt": "C"}], "bench")).out)
    assert found["removed"]["overlap"] == 1


def test_bad_input_is_refused(inspect, jsonl):
    inspect("missing.jsonl").refused("does not exist")
    inspect(jsonl([""])).refused("is empty")
    inspect(jsonl(ROWS), "--chat-template", "{% for m in messages %}").refused("chat template")


def test_the_summary_names_the_columns_and_files_that_were_not_read(inspect, run, tmp_path):
    (folder := tmp_path / "set").mkdir()
    rows = "".join(f"Why {number}?,Ann left.,{number},faq,,news\n" for number in range(4))
    (folder / "a.csv").write_text(f"query,context,ticket,workload,blank,category\n{rows}")
    (folder / "b.ods").write_text("")
    found = json.loads(inspect(folder, "--json").out)
    assert found["unused_columns"] == {"ticket": 4} and found["warnings"] == [f"Passed over in {folder}: b.ods."]
    for out in (inspect(folder).out, run(f"data.sources={folder}", "stages=[fetch]").out):
        assert "Read as: query + context (4)" in out and "Unused columns: ticket." in out and out.count("b.ods") == 1


def test_an_evaluation_lists_the_unused_columns_but_not_those_that_group_its_rows(jsonl, monkeypatch):
    monkeypatch.setattr(reader, "say", (said := []).append)
    path = jsonl([{"prompt": "Q", "category": "sums", "workload": "faq", "Level": "easy", "ticket": 7}])
    read_workloads(EvalSettings(data=(str(path),), by="level"))
    assert said == [f"Unused columns of {path}: ticket"]
