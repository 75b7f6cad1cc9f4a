"""A run survives a full disk, a launcher that dies, and Slurm's requeue."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import safetensors.torch
from helpers.common import weights


def test_a_full_disk_is_named_and_keeps_the_last_checkpoint(run, finished_run, tmp_path, monkeypatch):
    original = safetensors.torch.save_file

    def filling(tensors, path, metadata):
        if "step-00000020" in path.name:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original(tensors, path, metadata)

    monkeypatch.setattr(safetensors.torch, "save_file", filling)
    settings = [f"data.replies={finished_run}", "train.checkpoint_every=10", "train.keep_checkpoints=1", "stages=train"]
    outcome = run(*settings)
    assert outcome.status == 1 and "No space left" in outcome.err and "Make room" in outcome.err
    assert sorted(path.stem for path in (tmp_path / "run" / "train").iterdir()) == ["best", "step-00000010"]
    monkeypatch.undo()
    assert "after step 10 " in run(*settings).out and weights(tmp_path / "run") == weights(finished_run)


def test_a_worker_ends_when_its_launcher_is_killed():
    worker = "import os, sys, time; from drafthead.runtime import process; process.start(sys.stdout); "
    worker += "print(os.getpid(), flush=True); time.sleep(600)"
    launcher = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])"
    variables = os.environ | {"ACCELERATE_MIXED_PRECISION": "no"}
    with subprocess.Popen([sys.executable, "-c", launcher], stdout=subprocess.PIPE, env=variables) as job:
        orphan = psutil.Process(int(job.stdout.readline()))
        job.kill()
        try:
            job.communicate(timeout=60)  # the pipe closes only when the worker has gone too
        except subprocess.TimeoutExpired:
            orphan.kill()
            raise


STAND_INS = {
    "scontrol": 'echo "scontrol $*" >> calls; [ "$1" = show ] && printf "first\\nsecond\\n"; true',
    "scancel": 'echo "scancel $*" >> calls; kill -TERM "$(cat pid)"',
    "srun": 'echo "srun $1 $2 $3 $4" >> calls; shift 7; SLURM_PROCID=9 SLURM_LOCALID=1 exec "$@"',
    "python": 'trap "echo saved >> calls; exit 1" TERM\n'
    'echo "$* $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR" >> calls\n'
    "echo $$ > new; mv new pid; for _ in $(seq 600); do sleep 0.1; done",
}


def submit(folder, **stand_ins):
    for name, text in (STAND_INS | stand_ins).items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n", "SLURM_NNODES": "2", "SLURM_GPUS_PER_NODE": "h100:8"}
    variables["PATH"] = f"{folder}:/usr/bin:/bin"
    script = Path(__file__).parents[2] / "scripts" / "slurm.sh"
    return subprocess.Popen([script, "recipe.yaml", "seed=1"], cwd=folder, env=variables)


@pytest.mark.parametrize(("status", "requeues"), [(0, 0), (2, 0), (1, 3)])
def test_the_slurm_script_tries_a_failed_job_three_more_times(status, requeues, tmp_path):
    assert [submit(tmp_path, python=f"exit {status}").wait() for _ in range(5)] == [status] * 5
    assert (tmp_path / "calls").read_text().count("requeue") == requeues


def test_the_slurm_script_starts_every_rank_and_requeues_after_the_checkpoint(tmp_path):
    with submit(tmp_path) as job:
        while not (tmp_path / "pid").exists():
            assert job.poll() is None
            time.sleep(0.05)
        job.send_signal(signal.SIGUSR1)
    assert (tmp_path / "calls").read_text().splitlines()[1:] == [
        "srun --ntasks 16 --ntasks-per-node 8",
        "-m drafthead run recipe.yaml seed=1 9 1 16 8 first",
        "scancel --signal TERM 7",
        "saved",
        "scontrol requeue 7",
    ]
