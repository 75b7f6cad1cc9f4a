import json
import os
import shutil
import signal
import subprocess
import sys
from importlib.resources import files
from itertools import cycle

import pytest
import torch
from helpers.common import TINY_BUDGET, thorough, weights
from helpers.tiny import ARCHITECTURES, RECURRENT, make_tokenizer, save_model

from drafthead.data.replies import SampleBuilder
from drafthead.inference.engine import Engine
from drafthead.runtime import memory
from drafthead.training.trainer import Trainer

FAMILIES = ["eagle3", "medusa", "dflash", "eagle", "mtp"]
PAIRS = list(zip(ARCHITECTURES | RECURRENT, cycle(FAMILIES)))


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not {"run.json", ".lock"} & set(path.parts))
    return {path: path.stat().st_mtime_ns for path in files}


@pytest.fixture
def finished(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_accelerate_launches_the_recipe_file_itself_with_all_threads(model_folder, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
    command += [str(files("drafthead.recipes") / "eagle3.yaml"), f"target={model_folder()}", *TINY_BUDGET]
    command += ["data.token_budget=100", "data.max_length=100", "train.max_steps=2", "eval.limit=1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    (output,) = (tmp_path / "runs").glob("eagle3-llama-*")
    assert {path.name for path in (output / "head").iterdir()} == {"config.json", "model.safetensors", "README.md"}
    report = json.loads((output / "eval" / "report.json").read_text())
    unlaunched = subprocess.check_output([sys.executable, "-c", "import torch; print(torch.get_num_threads())"])
    assert report["environment"]["threads"] == int(unlaunched)
    assert set(report["workloads"]) == {"chat", "code", "math", "other"}
    assert all(words in done.stdout for words in ("held-out self-prompts", "Acceptance length", "drafthead generate"))
    assert "\x1b" not in done.stdout and "\r" not in done.stdout


def test_the_same_command_again_redoes_nothing(run, finished):
    before, outcome = snapshot(finished), run()
    assert outcome.status == 0 and "overall" in outcome.out and snapshot(finished) == before


def test_interrupted_replies_go_on_from_the_last_whole_shard(run, finished_run, tmp_path, monkeypatch):
    original, calls = SampleBuilder.generate, []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(SampleBuilder, "generate", interrupted)
    assert run().status == 1
    before = snapshot(tmp_path / "run")
    assert run().status == 0
    assert before.items() <= snapshot(tmp_path / "run").items()
    assert weights(tmp_path / "run") == weights(finished_run)


def test_stages_run_one_by_one_give_the_same_head(run, finished_run, tmp_path):
    run("stages=[train]").refused("no finished replies")
    for stage in ("fetch", "prompts", "replies"):
        assert run(f"stages=[{stage}]").status == 0
    run("stages=[eval]").refused("no head")
    assert run("stages=[train,eval]").status == 0
    assert weights(tmp_path / "run") == weights(finished_run)


@pytest.mark.parametrize(
    "change",
    [
        "seed=1",
        "dtype=bfloat16",
        "data.max_length=200",
        "data.token_budget=500",
        "head.draft_vocab_size=99",
        "train.epochs=1",
    ],
)
def test_a_changed_setting_neither_reuses_nor_overwrites(change, run, finished):
    before = snapshot(finished)
    run(change).refused(change.partition("=")[0], "new folder")
    assert snapshot(finished) == before and run().status == 0


def test_a_target_or_file_changed_in_place_is_noticed(run, jsonl, tmp_path):
    folder, rows = save_model(tmp_path / "model"), [{"turns": [f"question {n}"]} for n in range(5)]
    settings = [f"target={folder}", f"data.sources={jsonl(rows)}", "stages=[replies]"]
    assert run(*settings).status == 0
    jsonl(rows[::-1])
    assert run(*settings).status == 0
    jsonl(rows[1:])
    run(*settings).refused("data.sources")
    jsonl(rows)
    make_tokenizer("{{ messages[0].content }}").save_pretrained(folder)
    run(*settings).refused("chat template")
    save_model(folder, seed=1)
    run(*settings).refused("weights")


def test_other_evaluation_settings_keep_the_earlier_report(run, finished, jsonl):
    earlier = (finished / "eval" / "report.json").read_text()
    outcome = run(f"eval.data={jsonl([{'turns': ['x' * 300]}, {'turns': ['Hello']}], 'mine')}")
    assert "1 prompt that was left after skipping 1" in (finished / "head" / "README.md").read_text()
    assert "held-out self-prompts" not in outcome.out and (finished / "eval" / "report.1.json").read_text() == earlier
    assert list(json.loads((finished / "eval" / "report.json").read_text())["workloads"]) == ["mine"]


def test_another_runs_replies_serve_with_or_without_their_features(run, finished_run, tmp_path):
    assert run(f"data.replies={finished_run}").status == 0
    assert weights(tmp_path / "run") == weights(finished_run) and not (tmp_path / "run" / "replies").exists()
    assert run("data.feature_cache_gb=0", f"output={tmp_path / 'online'}").status == 0
    assert not (tmp_path / "online" / "replies" / "features").exists()


def test_the_datas_own_replies_can_be_kept(run, jsonl, tmp_path):
    turn = [{"role": "user", "content": "sum?"}, {"role": "assistant", "content": "the sum of the numbers"}]
    rows = [{"messages": [{"role": "system", "content": str(number)}, *turn]} for number in range(12)]
    outcome = run(f"data.sources={jsonl([*rows, {'turns': ['no reply']}])}", "data.replies=keep")
    assert outcome.status == 0 and "line 13: it has no reply" in outcome.out and "held-out rows" in outcome.out
    assert "as given in the data" in (tmp_path / "run" / "head" / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "family", "changes"),
    [
        *((name, family, {}) for name, family in PAIRS[::2]),
        *(thorough(name, family, {}) for name, family in PAIRS[1::2]),
        ("llama", "eagle3", {"num_hidden_layers": 2}),
        thorough("qwen3_5", "eagle3", {}),
    ],
)
def test_any_target_trains_a_head_and_decodes_with_it(name, family, changes, run, tmp_path):
    folder = save_model(tmp_path / name, name, **changes)
    outcome = run(f"target={folder}", "data.token_budget=100", "train.max_steps=3", "eval.limit=1", recipe=family)
    assert outcome.status == 0 and ("decodes with chains" in outcome.out) == (name in RECURRENT.keys() - {"qwen3_5"})
    assert json.loads((tmp_path / "run" / "eval" / "report.json").read_text())["overall"]["differing_replies"] == 0


def test_bad_input_is_refused_before_any_work(run, jsonl, tmp_path):
    long = jsonl([{"turns": ["x" * 300]}], "long")
    (tmp_path / "file").touch()
    run("data.sources=[missing.jsonl]").refused("missing.jsonl", "does not exist")
    run("eval.data=[missing.jsonl]").refused("missing.jsonl", "does not exist")
    run(f"data.sources={jsonl([''])}").refused("is empty")
    run(f"data.sources={jsonl([{'turns': ['x' * 300]}])}").refused("no usable row", "data.max_length")
    run(f"eval.data={long}").refused("long.jsonl", "no usable row", "context")
    run("data.max_length=20").refused("data.max_length")
    run("data.replies=generat").refused("data.replies")
    run("head.taps=[1,2,9]").refused("head.taps")
    run("head.mask_token_id=9999", recipe="dflash").refused("head.mask_token_id")
    run("device=tpu").refused("device")
    run(f"output={tmp_path / 'file'}").refused("output")
    run(recipe="eagle4").refused("Did you mean eagle")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("where", "key"), [((Engine, "_round"), "data.batch_size"), ((Trainer, "_step"), "train.micro_batch_tokens")]
)
def test_running_out_of_memory_names_the_key_and_lowering_it_goes_on(where, key, run, monkeypatch):
    monkeypatch.setattr(*where, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    outcome = run()
    assert outcome.status == 1 and "out of memory" in outcome.err and key in outcome.err
    monkeypatch.undo()
    assert run(f"{key}={4 if key == 'data.batch_size' else 64}").status == 0


def test_a_step_that_cannot_fit_is_refused_before_the_system_kills_it(run, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 10**8)
    outcome = run("train.batch_tokens=1000000", "train.micro_batch_tokens=1000000")
    assert outcome.status == 1 and "train.micro_batch_tokens" in outcome.err


def launch(folder, model, *words):
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
    command += [str(files("drafthead.recipes") / "eagle3.yaml"), f"target={model}", "output=run", *TINY_BUDGET, *words]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder, start_new_session=True, **streams)


def test_ctrl_c_under_accelerate_writes_a_checkpoint(model_folder, tmp_path):
    settings = ["train.epochs=300", "train.checkpoint_every=100000", "train.validate_every=5"]
    with launch(tmp_path, model_folder(), *settings) as job:
        assert any("held-out accuracy" in line for line in job.stdout)
        os.killpg(job.pid, signal.SIGINT)  # as a terminal does
        assert "Finished work is kept" in job.stdout.read()
    assert len(list((tmp_path / "run" / "train").glob("step-*.safetensors"))) == 1


def test_a_report_from_another_backend_is_not_reused(run, finished):
    assert run("backend=transformers").status == 0
    assert json.loads((finished / "eval" / "report.json").read_text())["environment"]["backend"] == "transformers"


def test_no_advice_is_to_delete_what_the_user_asked_to_use(run, finished):
    run(f"head.init={finished / 'head'}").refused("head.init", "another output")
    run("stages=eval", "dtype=bfloat16").refused("drafthead eval")
