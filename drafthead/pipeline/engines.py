"""The vLLM servers that a run starts on one node: their flags, and restarting those that die."""

import os
import secrets
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from drafthead.data.endpoint.connector import connector_flags
from drafthead.data.settings import DataSettings
from drafthead.model.device import dtype_name
from drafthead.model.info import ModelInfo
from drafthead.runtime.engine_process import VLLM, EngineProcess
from drafthead.runtime.errors import RunError
from drafthead.runtime.files import make_folder, user_path
from drafthead.runtime.hashing import digest
from drafthead.runtime.process import exit_now

SERVED_NAME = "target"
_RESTARTS = 3  # for each engine, unless it stays up for `_HEALTHY_POLLS` in between
_GRACE_SECONDS = 300  # for a last checkpoint, once no engine is left
_POLL_SECONDS, _HEALTHY_POLLS = 0.5, 7200


@dataclass(frozen=True)
class EngineConfig:
    gpus: Sequence[range]  # of each engine
    layers: Sequence[int]  # those to extract; with none, the engine runs without the connector
    max_length: int | None  # None is the longest that fits its memory
    batch_size: int
    memory_share: float


def find_vllm(settings: DataSettings) -> str:
    return VLLM.find(settings.engine_path, "data.engine_path")


class NodeEngines:
    def __init__(
        self,
        config: EngineConfig,
        settings: DataSettings,
        model_info: ModelInfo,
        dtype: torch.dtype,
        device: torch.device,
        logs: Path,
        node: int,
    ) -> None:
        """`device` is that of the run. If it names one GPU, the engine takes that one."""
        self.on_failure: Callable[[RunError], None] = lambda _: None  # it is told when no engine is left
        self._stopping, self._supervisors, self._given_up = threading.Event(), list[threading.Thread](), set[int]()
        self._stalled: set[int] = set()
        # Hidden states are as private as the prompts, and a node's own disk is faster than a shared one.
        self.storage = user_path(settings.features_dir or tempfile.gettempdir())
        self.processes = []
        make_folder(logs, "output")
        prefix = f"drafthead-{digest(str(logs.resolve()), node)}"
        if config.layers:
            make_folder(self.storage, "data.features_dir")
            for left in self.storage.glob(f"{prefix}-*"):  # by an attempt whose guardians were killed with it
                shutil.rmtree(left, ignore_errors=True)
        for number, gpus in enumerate(config.gpus):
            scratch = self.storage.absolute() / f"{prefix}-{secrets.token_hex(8)}" if config.layers else None
            flags = {
                "--served-model-name": SERVED_NAME,
                "--dtype": dtype_name(dtype),
                "--generation-config": "vllm",  # the model's own could cap the length of replies
                "--tensor-parallel-size": len(gpus),
                "--max-model-len": config.max_length or "auto",
                "--seed": secrets.randbelow(2**31),  # with one seed, all engines would write the same prompts
                "--max-num-seqs": config.batch_size,
            }
            command = [find_vllm(settings), "serve", str(model_info.folder.absolute()), "--disable-uvicorn-access-log"]
            command += [str(word) for flag in flags.items() for word in flag]
            command += connector_flags(config.layers, str(scratch)) if scratch else []
            # vLLM refuses any connector with expandable segments, which are a usual setting for training.
            environment = {
                name: os.environ[name].replace("expandable_segments:True", "expandable_segments:False")
                for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
                if name in os.environ
            }
            if device.type == "cuda":
                command += ["--gpu-memory-utilization", f"{config.memory_share:.2f}"]
                environment["CUDA_VISIBLE_DEVICES"] = _visible_devices([(device.index or 0) + gpu for gpu in gpus])
            else:  # compiling takes a CPU longer than it saves
                command += ["--enforce-eager"]
            log = logs / f"vllm-{node}-{number}.log"
            self.processes.append(EngineProcess(VLLM, command + settings.engine_arguments, log, environment, scratch))

    def start(self) -> None:
        for process in self.processes:
            process.start()
        for process in self.processes:
            try:
                process.wait_until_ready()
            except RunError as error:
                raise RunError(f"{error}\nThe whole log is {process.log}. data.engine_args adds flags.") from None
        self._supervisors = [
            threading.Thread(target=self._supervise, args=(number,), daemon=True)
            for number in range(len(self.processes))
        ]
        for thread in self._supervisors:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._supervisors:
            thread.join()
        for process in self.processes:
            process.ask_to_stop()
        for process in self.processes:
            process.stop()

    def mark_stalled(self, number: int) -> None:
        self._stalled.add(number)

    def _supervise(self, number: int) -> None:
        process, restarts, polls = self.processes[number], 0, 0
        while not self._stopping.wait(_POLL_SECONDS):
            if process.is_running and number not in self._stalled:
                polls += 1
                continue
            restarts, polls = 1 if polls > _HEALTHY_POLLS else restarts + 1, 0
            if restarts > _RESTARTS:
                self._give_up(number, process.failure(f"stopped {restarts} times"))
                return
            what = "answers nothing" if process.is_running else "has stopped"
            _report(f"vLLM {what}, and is started again. Its log is {process.log}.")
            process.start()
            self._stalled.discard(number)

    def _give_up(self, number: int, error: RunError) -> None:
        self.processes[number].stop()
        self._given_up.add(number)
        if len(self._given_up) < len(self.processes):
            _report(f"{error}\nThe run goes on without it.")
            return
        error = RunError(f"{error}\nFinished work is kept. The whole log is {self.processes[number].log}.")
        self.on_failure(error)
        # This rank may be waiting in a collective for one that waits for the engine, and would never see the error.
        if not self._stopping.wait(_GRACE_SECONDS):
            exit_now(f"Error: {error}")


def _report(message: str) -> None:
    """Only rank 0 shows ordinary warnings, and this may be another node."""
    print(f"Warning from {socket.gethostname()}: {message}", file=sys.stderr, flush=True)


def _visible_devices(indices: Sequence[int]) -> str:
    """Our indices count within the GPUs that the user, or Slurm, has made visible."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(visible.split(",")[index].strip() if visible else str(index) for index in indices)
