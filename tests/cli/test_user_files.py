"""No command replaces or deletes a file that drafthead cannot prove that it wrote."""

import json
import shutil

import pytest
from helpers.common import EVAL_ROWS

pytestmark = pytest.mark.usefixtures("no_plots")

RESULTS = [f"{stem}.{kind}" for stem in ("report", "tuning", "comparison") for kind in ("json", "md", "csv", "html")]
OF_A_HEAD = ["config.json", "model.safetensors", "README.md"]
OF_AN_EXPORT = [*OF_A_HEAD, "head.gguf", "medusa_lm_head.safetensors", "Modelfile", "spec.yaml", "tokenizer.json"]
OF_A_RUN = ["run.json", "target.json", "metrics.jsonl", "metrics.png", "trained-prompts.safetensors"]
OF_A_RUN += ["data/index.sqlite", "data/kept-out.json", "prompts/00000.jsonl", "replies/held-out.jsonl"]
OF_A_RUN += ["replies/features/00000.safetensors", "train/best.safetensors", "head/notes/todo.txt", ".lock/lease"]
OF_A_RUN += [*(f"head/{name}" for name in OF_A_HEAD), *(f"eval/{name}" for name in RESULTS[:4])]
NEVER_OURS = ["report.1.md", "report.json.partial", "head.partial/notes.txt", "run.json.partial", "data/prompts.jsonl"]
NEVER_OURS += [".lock/owner.json"]
EVERY_NAME = [*RESULTS, *OF_AN_EXPORT, *OF_A_RUN, *NEVER_OURS, *(f"vllm/{name}" for name in OF_AN_EXPORT)]


def plant(folder, names):
    """Returns a check that the files are all still there, unchanged."""
    contents = {folder / name: json.dumps({"format": 1, "mine": name}).encode() for name in names}
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return lambda: [path for path, content in contents.items() if not path.is_file() or path.read_bytes() != content]


@pytest.fixture
def commands(cli, run, tiny_options, finished_run, jsonl):
    """Every command that writes, each as a function of the folder that it writes to."""
    measure = [*tiny_options, "--drafter", "ngram", "--data", jsonl(EVAL_ROWS[:1]), "--turns", 1]
    sources = jsonl([{"prompt": f"question {number}"} for number in range(8)], "sources")
    quick = [f"data.sources={sources}", "train.max_steps=1", "eval.limit=1", "publish.format=vllm"]
    return {
        "eval": lambda out: cli("eval", *measure, "--no-timing", "--out", out, "--replay", out),
        "tune": lambda out: cli("tune", *measure, "--batch-sizes", 1, "--repeats", 1, "--nodes", 1, "--out", out),
        "compare": lambda out: cli("compare", finished_run / "eval", finished_run / "eval", "--out", out),
        "export": lambda out: cli("export", finished_run, "--format", "trtllm", "--out", out),
        "run": lambda out: run(*quick, f"output={out}"),
    }


@pytest.mark.parametrize("command", ["eval", "tune", "compare", "export", "run"])
def test_every_command_leaves_a_folder_of_the_users_files_intact(command, commands, tmp_path):
    changed = plant(tmp_path / "full", EVERY_NAME)
    commands[command](tmp_path / "full").refused("drafthead did not write")
    assert not changed()

    # With the names that it needs left free, it works, also over its own earlier result.
    needed = {
        "eval": RESULTS[:4],
        "tune": RESULTS[4:8],
        "compare": RESULTS[8:],
        "export": ["config.json", "model.safetensors", "spec.yaml"],
        "run": [*OF_A_RUN, "vllm/config.json", "vllm/model.safetensors"],
    }[command]
    changed = plant(tmp_path / "shared", set(EVERY_NAME) - set(needed))
    for _ in range(2):
        outcome = commands[command](tmp_path / "shared")
        assert outcome.status == 0 and not changed(), outcome

    for number, name in enumerate(needed if command != "run" else OF_A_RUN):
        changed = plant(tmp_path / str(number), [name])
        commands[command](tmp_path / str(number)).refused("drafthead did not write")
        assert not changed()


def test_the_input_is_not_taken_for_part_of_an_earlier_report(cli, tiny_options, evaluate, jsonl, tmp_path):
    evaluate("--data", jsonl(EVAL_ROWS[:1]), "--no-timing")
    (data := tmp_path / "out" / "report.csv").write_text("prompt\nHello\n")
    cli("eval", *tiny_options, "--data", data, "--out", data.parent).refused("report.csv", "--out")
    assert data.read_text() == "prompt\nHello\n"


def test_a_stage_claims_its_names_only_while_they_are_free(run, tmp_path):
    assert run("stages=fetch").status == 0
    changed = plant(tmp_path / "run", ["metrics.jsonl"])
    run().refused("metrics.jsonl")
    assert not changed()


@pytest.mark.parametrize("damage", [lambda weights: b"", lambda weights: weights[:-2000] + bytes(2000)])
def test_a_damaged_head_is_saved_again_and_nothing_in_its_folder_is_lost(damage, run, finished_run, tmp_path):
    head = shutil.copytree(finished_run, tmp_path / "run") / "head"
    whole, changed = (head / "model.safetensors").read_bytes(), plant(head, ["notes.txt"])
    (head / "model.safetensors").write_bytes(damage(whole))
    (head / "README.md").write_text("My own card")
    assert run().status == 0 and (head / "model.safetensors").read_bytes() == whole and not changed()
    assert (head.with_name("head.1") / "README.md").read_text() == "My own card"


@pytest.mark.parametrize("name", ["spec.yaml", "config.json"])
def test_an_export_that_the_user_edited_is_not_replaced(name, commands, tmp_path):
    out = tmp_path / "out"
    assert commands["export"](out).status == 0
    (out / name).write_text((out / name).read_text().replace("3", "4", 1))
    before = {path: path.read_bytes() for path in out.iterdir()}
    commands["export"](out).refused(name, "changed")
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_an_export_is_replaced_in_its_own_format_only(cli, commands, finished_run, tmp_path):
    out = tmp_path / "out"
    assert commands["export"](out).status == 0
    assert cli("export", finished_run, "--format", "trtllm", "--out", out, "--chain", 5).status == 0
    assert "max_draft_len: 5" in (out / "spec.yaml").read_text()
    cli("export", finished_run, "--format", "llamacpp", "--out", out).refused("trtllm", "--out")
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.safetensors", "spec.yaml"]
