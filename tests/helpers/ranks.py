"""Real ranks for tests. They fork from a server that has done the imports, which would take most of their time."""

import atexit
import multiprocessing
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from drafthead.runtime.ports import reserve_port

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["helpers.preloaded"])


def free_port():
    """It stays reserved for as long as the tests run, so that no test beside this one gets it too."""
    holder = reserve_port()
    atexit.register(holder.close)
    return holder.getsockname()[1]


def _rank(arguments, variables, log, folder, prepare):
    os.environ.update(variables)
    os.chdir(folder)
    with Path(log).open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    import torch

    from drafthead.cli.main import main

    torch.set_num_threads(1)
    if prepare:
        prepare(int(variables.get("RANK", 0)))
    main(arguments)


@dataclass
class Job:
    processes: list
    logs: list

    @classmethod
    def start(cls, arguments, ranks, logs, prepare=None, folders=None, **variables):
        """`prepare` runs in each process first, with its rank."""
        # The server finds what to preload by this path alone.
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([str(Path(__file__).parents[1]), *sys.path]))
        logs.mkdir(parents=True, exist_ok=True)
        job, meeting = cls([], []), {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
        for rank in range(ranks):
            own = {**meeting, "RANK": rank, "LOCAL_RANK": rank, **variables} if ranks > 1 else variables
            job.logs.append(logs / f"rank-{rank}.log")
            job.logs[-1].write_text("")
            words, own = list(map(str, arguments)), {key: str(value) for key, value in own.items()}
            folder = folders[rank] if folders else logs
            job.processes.append(_FORKS.Process(target=_rank, args=(words, own, job.logs[-1], folder, prepare)))
            job.processes[-1].start()
        return job

    @property
    def printed(self):
        return "".join(log.read_text() for log in self.logs)

    def wait(self):
        """The exit status of each rank. A hang fails the test."""
        try:
            for process in self.processes:
                process.join(300)
                assert not process.is_alive(), self.printed
        finally:
            self.kill()
        return [process.exitcode for process in self.processes]

    def finish(self):
        assert not any(self.wait()), self.printed
        return self.printed

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()
