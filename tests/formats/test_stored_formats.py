"""Files that an earlier drafthead wrote still open whole. fixtures/make_stored_formats.py says how they were made."""

import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers.common import zero_second_half
from helpers.tiny import BOS, END
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from drafthead.data.store import ReplyStore, SampleRef
from drafthead.model.info import ModelInfo

pytestmark = pytest.mark.usefixtures("no_kernels", "no_plots")


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The files are in the working folder."""
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "stored-formats-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def test_every_head_gives_the_same_tokens_in_the_same_rounds(expected, cli):
    assert len(expected["replies"]) == 7
    for drafter, reply in expected["replies"].items():
        options = ["--prompt", "the sum of 3", "--nodes", 8, "--json", "--drafter", drafter]
        outcome = cli("generate", *expected["decode"], *options)
        assert "other weights" not in outcome.err and reply.items() <= json.loads(outcome.out).items(), drafter


def test_a_finished_run_is_done_and_its_checkpoint_resumes(expected, cli):
    command = ["run", "eagle3", *expected["run"], "output=run"]
    printed = cli(*command).out
    assert all(f"{stage} done" in printed for stage in ("Replies are", "Training is", "Evaluation is"))
    head = load_file(shutil.move("run/head/model.safetensors", "before.safetensors"))
    shutil.rmtree("run/head")
    Path("run/train/step-00000040.safetensors").unlink()
    printed = cli(*command, "stages=train").out
    assert "after step 30 " in printed and "Warning" not in printed
    assert_close(load_file("run/head/model.safetensors"), head, rtol=0.02, atol=2e-3)


@pytest.mark.parametrize("name", ["train/step-00000040", "replies/features/00000"])
def test_zeroed_files_are_noticed_without_a_checksum(name, expected, cli):
    shutil.rmtree("run/head")
    if "features" in name:
        Path("run/train/step-00000040.safetensors").unlink()
    zero_second_half(Path(f"run/{name}.safetensors"))
    printed = cli("run", "eagle3", *expected["run"], "output=run", "stages=train").out
    assert f"{name}.safetensors is damaged" in printed and "after step 30 " in printed


def test_replies_that_ran_past_the_tokenizers_end_token_carry_no_loss_there(expected):
    model_info = ModelInfo("target")
    tokens, supervised = [9, 7, END, 7, END, END, 7, END, 7], [0, 1, 1, 1, 1, 0, 1, 1, 1]
    tensors = {"tokens": torch.tensor(tokens, dtype=torch.int32), "supervised": torch.tensor(supervised).bool()}
    save_file(tensors, "run/replies/00000.safetensors", {"format": "1"})
    model_info.generation = replace(model_info.generation, end_tokens=frozenset([BOS]))
    store = ReplyStore(Path("run/replies"), model_info)
    assert store.read(SampleRef("00000", 0, 9))[1].tolist() == [0, 1, 1, 0, 0, 0, 1, 1, 0]
    assert store.reply_tokens("00000").tolist() == [7, END, 7, END]


@pytest.mark.parametrize("name", ["run/metrics.jsonl", "run/metrics.png", "report/report.csv", "export/config.json"])
def test_a_file_that_the_user_put_there_is_not_taken_for_ours(name, expected, cli):
    path = Path(name)
    path.write_text(path.read_text().replace("256", "512") if "config" in name else '{"step": 1}\n')
    before = path.read_text()
    commands = {
        "run": ["run", "eagle3", *expected["run"], "output=run"],
        "report": ["eval", *expected["measure"], "--out", "report"],
        "export": ["export", "run/head", "--format", "vllm", "--out", "export"],
    }
    cli(*commands[path.parent.name]).refused(name)
    assert path.read_text() == before


def test_a_reply_store_and_a_head_start_another_run(expected, cli):
    outcome = cli("run", "eagle3", *expected["run"], "data.replies=run", "head.init=run/head", "output=next")
    assert outcome.status == 0 and "Warning" not in outcome.out, outcome


def test_reports_and_a_tuning_are_read_and_kept(expected, cli):
    earlier = Path("report/report.md").read_text()
    assert cli("eval", *expected["measure"], "--no-timing", "--out", "report").status == 0
    assert Path("report/report.1.md").read_text() == earlier
    (comparison,) = json.loads(cli("compare", "report/report.1.json", "report", "--json").out)["comparisons"]
    assert comparison["overall"]["acceptance_length"]["difference"] == 0
    assert not any("different replies" in note for note in comparison["notes"])
    outcome = cli("generate", *expected["decode"], "--drafter", "run/head", "--tuned", "tuning", "--prompt", "Hi")
    assert outcome.status == 0 and "Warning" not in outcome.err


def test_an_unfinished_evaluation_goes_on(expected, cli, monkeypatch):
    where = json.loads(Path("report/report.json").read_text())["environment"]
    monkeypatch.setattr("drafthead.eval.evaluation.environment", lambda _: where)
    assert "Going on" in cli("eval", *expected["measure"], "--no-timing", "--out", "report").out


def test_an_export_is_replaced_and_the_users_files_beside_it_are_not(expected, cli):
    Path("export/Modelfile").write_text("mine")
    assert cli("export", "run/head", "--format", "vllm", "--out", "export").status == 0
    assert Path("export/Modelfile").read_text() == "mine"
