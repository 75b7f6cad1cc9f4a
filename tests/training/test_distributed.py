"""Real processes on the CPU, in float32. Every way of spreading a run must end where one process does."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from importlib.resources import files

import pytest
import torch
from helpers.common import TINY_BUDGET, thorough, weights
from helpers.mtp import save_with_module
from helpers.ranks import Job, free_port
from helpers.tiny import save_model
from safetensors.torch import load_file, save_file

from drafthead.data.store import ReplyStore
from drafthead.eval.output import render
from drafthead.pipeline import lock
from drafthead.training.metrics import MetricsLog
from drafthead.training.trainer import Trainer

# Two or three samples of unlike lengths a step, so the ranks' shares are uneven and a third rank often has none.
SHORT = ["train.max_steps=6", "train.batch_tokens=192", "train.warmup_steps=2", "train.replay_prompts=0"]
SHORT += ["train.validate_every=1000"]


def muon_in_float32(rank):
    """In bfloat16, Muon blows up the rounding in a low-rank gradient, which would hide a real difference."""
    skip_plots(rank)
    sys.modules["drafthead.training.optimizer"].has_fast_bfloat16 = lambda _: False


def skip_plots(_rank):
    MetricsLog.plot = lambda _: None
    render._image = lambda _: ""


@pytest.fixture
def start(model_folder, tmp_path):
    def call(ranks, name, *overrides, recipe="eagle3", prepare=skip_plots, **options):
        arguments = ["run", recipe, f"target={model_folder()}", f"output={tmp_path / name}", *TINY_BUDGET, *overrides]
        return Job.start(arguments, ranks, tmp_path / "logs", prepare, **options)

    return call


@pytest.fixture(scope="module")
def replies(finished_run, tmp_path_factory):
    """Every third sample has no supervised token, so some ranks and micro-batches have none at all."""
    folder = shutil.copytree(finished_run / "replies", tmp_path_factory.mktemp("uneven") / "replies")
    for shard in ReplyStore(folder).manifest()["shards"]:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / f"{shard}.safetensors").items()}
        for first, end in list(zip(tensors["offsets"], tensors["offsets"][1:], strict=False))[::3]:
            tensors["supervised"][first:end] = False
        save_file(tensors, folder / f"{shard}.safetensors")
    return [f"data.replies={folder}", "stages=train", *SHORT]


def last_checkpoint(output):
    return load_file(sorted((output / "train").glob("step-*"))[-1])


def assert_same_weights(output, reference, muon):
    """To 1e-5 under AdamW. Muon may iterate in bfloat16, so it gets 3% of the distance moved since step 1."""
    ours, theirs = last_checkpoint(output), last_checkpoint(reference)
    assert ours.keys() == theirs.keys()
    first = load_file(reference / "train" / "step-00000001.safetensors")
    trained = [name for name in theirs if name.startswith("head/") and not torch.equal(first[name], theirs[name])]
    assert len(trained) >= 4
    for name in trained:
        if muon:
            assert (ours[name] - theirs[name]).norm() <= 0.03 * (theirs[name] - first[name]).norm(), name
        else:
            torch.testing.assert_close(ours[name], theirs[name], atol=1e-5, rtol=0, msg=name)


@pytest.fixture
def alone(run, tmp_path):
    def call(*overrides, **options):
        every = ["train.checkpoint_every=1", "train.keep_checkpoints=99"]
        assert run(*overrides, *every, f"output={tmp_path / 'alone'}", **options).status == 0
        return tmp_path / "alone"

    return call


def zero(stage, folder):
    """As users' files are, but sharding even these tiny weights."""
    config = {"train_batch_size": "auto", "gradient_clipping": "auto", "bf16": {"enabled": "auto"}}
    config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000}
    (folder / f"zero{stage}.json").write_text(json.dumps(config))
    return f"distributed.deepspeed_config={folder / f'zero{stage}.json'}"


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_ddp_and_zero_end_with_the_weights_of_one_rank(optimizer, alone, start, replies, tmp_path):
    settings = [*replies, f"train.optimizer={optimizer}"]
    reference = alone(*settings)
    ways = {"ddp": (3, []), "zero2": (2, [zero(2, tmp_path)]), "zero3": (2, [zero(3, tmp_path)])}
    for name, (ranks, more) in ways.items():
        start(ranks, name, *settings, *more, "train.micro_batch_tokens=64").finish()
        assert_same_weights(tmp_path / name, reference, optimizer == "muon")
        theirs, ours = (
            json.loads((run / "metrics.jsonl").read_text().splitlines()[0]) for run in (reference, tmp_path / name)
        )
        assert ours["train/loss"] == pytest.approx(theirs["train/loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("family", "stage", "more"),
    [
        ("dflash", 3, ["head.markov_rank=4"]),
        thorough("eagle", 1, ["train.activation_checkpointing=true"]),
        thorough("medusa", 3, []),
        thorough("mtp", 3, ["train.activation_checkpointing=true"]),
    ],
)
def test_every_family_shards_and_draws_the_same_random_numbers(
    family, stage, more, alone, start, replies, tmp_path, monkeypatch
):
    monkeypatch.setattr("drafthead.training.optimizer.has_fast_bfloat16", lambda _: False)
    reference = alone(*replies, *more, recipe=family)
    start(2, "spread", *replies, *more, zero(stage, tmp_path), recipe=family, prepare=muon_in_float32).finish()
    assert_same_weights(tmp_path / "spread", reference, muon=True)


@pytest.mark.thorough
@pytest.mark.parametrize("stage", [0, 3])
def test_a_models_own_module_ends_with_the_weights_of_one_rank(stage, alone, start, tmp_path):
    save_with_module(model := tmp_path / "model", "deepseek_v3")
    settings = [f"target={model}", f"head.init={model}", "train.learning_rate=1e-4", *SHORT]
    reference = alone(*settings, "stages=prompts,replies,train", recipe="mtp")
    settings += [f"data.replies={reference}", "stages=train", "train.activation_checkpointing=true"]
    start(2, "spread", *settings, *([zero(stage, tmp_path)] if stage else []), recipe="mtp").finish()
    assert_same_weights(tmp_path / "spread", reference, muon=False)


def fail_at(step, failing_rank, failure, rank):
    skip_plots(rank)
    original = Trainer._step

    def failing(self, batch, number, rate):
        if (number, rank) == (step, failing_rank):
            if isinstance(failure, Exception):
                raise failure
            os.kill(os.getpid(), failure)
        return original(self, batch, number, rate)

    Trainer._step = failing


@pytest.mark.parametrize("optimizer", [thorough("adamw"), "muon"])
def test_sigterm_saves_and_other_ranks_go_on_from_there(optimizer, alone, start, run, replies, tmp_path):
    settings = [*replies, f"train.optimizer={optimizer}"]
    for step, ranks, stage in ((2, 2, 2), (3, 3, 3), (4, 1, 2)):
        stop = partial(fail_at, step, ranks - 1, signal.SIGTERM)
        job = start(ranks, "run", *settings, zero(stage, tmp_path), prepare=stop)
        assert job.wait() == [1] * ranks and "Finished work is kept" in job.printed, job.printed
    assert "after step 4 of 6" in run(*settings).out
    assert_same_weights(tmp_path / "run", alone(*settings), optimizer == "muon")


@pytest.mark.parametrize("stage", [0, thorough(2)])
def test_a_killed_rank_ends_the_job_and_the_same_command_ends_bit_for_bit_the_same(stage, start, replies, tmp_path):
    settings = [*replies, "train.checkpoint_every=2", f"distributed.zero_stage={stage}"]
    job = start(3, "run", *settings, prepare=partial(fail_at, 4, 1, signal.SIGKILL))
    assert job.wait() == [1, -signal.SIGKILL, 1] and "lost another rank" in job.printed
    assert "after step 2 of 6" in start(3, "run", *settings).finish()
    start(3, "undisturbed", *settings).finish()
    ours, theirs = last_checkpoint(tmp_path / "run"), last_checkpoint(tmp_path / "undisturbed")
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_a_failing_rank_ends_the_job_with_its_own_error(start, replies):
    job = start(2, "run", *replies, prepare=partial(fail_at, 2, 1, MemoryError("none left")))
    assert job.wait() == [1, 1] and "Traceback" not in job.printed
    (line,) = [line for line in job.logs[0].read_text().splitlines() if line.startswith("Error")]
    assert "none left" in line and "train.micro_batch_tokens" in line and "(rank 1)" in line


def be_impatient(_rank):
    lock._LEASE_SECONDS = 1.0


def test_an_output_that_some_rank_cannot_see_is_refused_at_the_start(start, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    job = start(2, "unused", "output=run", prepare=be_impatient, folders=folders)
    assert job.wait() == [2, 2] and job.printed.count("all nodes share") == 1, job.printed


def assert_same_run(output, reference):
    ours, theirs = (ReplyStore(run / "replies") for run in (output, reference))
    assert ours.manifest() == theirs.manifest()
    assert {path.name for path in ours.folder.iterdir()} == {path.name for path in theirs.folder.iterdir()}
    for shard in ["held-out", *theirs.manifest()["shards"]]:
        assert torch.equal(ours.reply_tokens(shard), theirs.reply_tokens(shard))
    assert_same_weights(output, reference, muon=False)
    reports = [json.loads((run / "eval" / "report.json").read_text())["workloads"] for run in (output, reference)]
    ours, theirs = ({name: (each["tokens"], each["rounds"]) for name, each in report.items()} for report in reports)
    assert ours == theirs
    ours, theirs = (json.loads((run / "head" / "config.json").read_text())["drafthead"] for run in (output, reference))
    assert (ours["training"], ours["sharpness"]) == (theirs["training"], theirs["sharpness"])


WHOLE = [
    "train.max_steps=4",
    "train.optimizer=adamw",
    "data.token_budget=250",
    "data.max_new_tokens=12",
    "data.max_length=80",
]
WHOLE += ["data.feature_cache_gb=0", "train.replay_prompts=3", "eval.limit=1", "eval.max_new_tokens=6"]


@pytest.mark.parametrize(
    ("name", "stage", "backend"),
    [("llama", 2, "auto"), ("qwen3", 0, "transformers"), thorough("mistral", 3, "auto"), thorough("qwen2", 1, "auto")],
)
def test_two_groups_of_two_that_shard_the_target_match_one_rank(
    name, stage, backend, alone, start, model_folder, tmp_path
):
    settings = [*WHOLE, f"target={model_folder(name)}", f"backend={backend}"]
    start(4, "run", *settings, "distributed.target_parallel=2", f"distributed.zero_stage={stage}").finish()
    assert_same_run(tmp_path / "run", alone(*settings))


def test_an_untested_combination_is_refused_by_name(run, model_folder, tmp_path):
    planned = ["--plan", "distributed.planned_gpus=12", "distributed.target_parallel=2"]
    run("distributed.target_parallel=2").refused("multiple of 2 processes")
    run(*planned, f"target={model_folder('gemma2')}").refused("target_parallel", "not tested", "gemma2")
    run(*planned, "distributed.target_parallel=3").refused("does not divide the 2 key/value heads")
    small = save_model(tmp_path / "small", num_hidden_layers=2)
    job = ["run", "draft_model", f"target={model_folder()}", f"head.init={small}", "distributed.zero_stage=2"]
    job = Job.start(job, 1, tmp_path)
    assert job.wait() == [2] and "ZeRO is not tested with head.type=draft_model" in job.printed


def test_a_misspelt_deepspeed_key_is_refused_before_the_replies(start, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2, "overlap_com": true}}')
    job = start(1, "run", "--local_rank=0", f"distributed.deepspeed_config={tmp_path / 'ds.json'}")
    assert job.wait() == [2] and "overlap_com" in job.printed and not (tmp_path / "run").exists(), job.printed


def test_two_nodes_finish_a_run_that_matches_one_rank(alone, model_folder, tmp_path):
    def launch(node):
        command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_machines", "2"]
        command += ["--num_processes", "2", "--machine_rank", str(node), *meeting]
        command += [files("drafthead.recipes") / "eagle3.yaml", f"target={model_folder()}", "output=run"]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        variables = os.environ | {"ACCELERATE_USE_CPU": "1"}
        return subprocess.Popen([*command, *TINY_BUDGET, *WHOLE], cwd=tmp_path, env=variables, **streams)

    meeting = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port())]
    nodes = [launch(0), launch(1)]
    printed = [node.communicate(timeout=400)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], printed
    assert "on 2 cpu ranks" in printed[0] and "Target" not in printed[1]
    assert_same_run(tmp_path / "run", alone(*WHOLE))


def die_at_write(ending, once_whole, rank):
    """Just before, or just after, the rename that makes a file whole."""
    skip_plots(rank)
    original = os.replace

    def replace(source, destination, **options):
        dies = str(destination).endswith(ending)
        if once_whole or not dies:
            original(source, destination, **options)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)

    os.replace = replace


KILLS = {
    "prompts/00001.jsonl": False,
    "features/00001.safetensors": True,
    "store.json": False,
    "best.safetensors": True,
    "step-00000009.safetensors": False,
    "run/head": False,
    "report.json": False,
}


def test_kills_in_every_stage_leave_the_very_same_head(start, tmp_path):
    """benchmarks/kill_and_resume.py does this at random moments, on any number of ranks."""
    settings = ["data.token_budget=300", "train.max_steps=9", "train.checkpoint_every=3", "train.validate_every=4"]
    settings += ["data.max_length=80", "eval.limit=1", "eval.timing=false", "train.replay_prompts=2"]
    start(1, "undisturbed", *settings, "stages=replies,train").finish()
    for moment in KILLS.items():
        job = start(1, "run", *settings, prepare=partial(die_at_write, *moment))
        assert job.wait() == [-signal.SIGKILL], (moment, job.printed)
    start(1, "run", *settings).finish()
    assert weights(tmp_path / "run") == weights(tmp_path / "undisturbed")
