"""Kill a run outright at random moments, repeat its command each time, and compare its head with an undisturbed run's.

Each kill falls a random time after the attempt has shown some new result on disk, so the kills spread over all stages
however slow a start is. The stages take turns at being the one that is waited for.

    python benchmarks/kill_and_resume.py [--ranks 2] [--kills 20] RECIPE [key=value ...]
"""

import argparse
import atexit
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from drafthead.runtime.hashing import file_digest
from drafthead.runtime.ports import reserve_port

STAGES = ("prompts", "replies", "train", "eval")


def start(words: list[str], output: Path, ranks: int) -> list[subprocess.Popen[bytes]]:
    """As Slurm starts ranks, so that a kill can hit any one of them and no launcher cleans up."""
    atexit.register((holder := reserve_port()).close)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(holder.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    command = [sys.executable, "-m", "drafthead", "run", *words, f"output={output}"]
    own = [{**meeting, "RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {} for rank in range(ranks)]
    with output.with_suffix(".log").open("a") as log:
        return [subprocess.Popen(command, env=os.environ | each, stdout=log, stderr=log) for each in own]


def finish(words: list[str], output: Path, ranks: int) -> str:
    if any([process.wait() for process in start(words, output, ranks)]):  # noqa: C419 (wait for all)
        sys.exit(output.with_suffix(".log").read_text())
    return file_digest(output / "head" / "model.safetensors")


def written(output: Path, stage: str) -> set[str]:
    """Whole files, with their sizes: the evaluation appends to one."""
    try:
        return {f"{path.name} {path.stat().st_size}" for path in (output / stage).iterdir() if path.is_file()}
    except FileNotFoundError:
        return set()


def stage_of(output: Path) -> str:
    return next((stage for stage in reversed(STAGES) if (output / stage).exists()), "fetch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="+", metavar="RECIPE [key=value ...]")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--within", type=float, default=1.0, help="the longest wait before a kill, in seconds")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, kills = random.Random(options.seed), Counter[str]()

    with tempfile.TemporaryDirectory() as folder:
        expected = finish(options.words, Path(folder, "undisturbed"), options.ranks)
        output = Path(folder, "killed")
        for number in range(options.kills):
            watched = STAGES[number * len(STAGES) // options.kills :]
            before = [written(output, stage) for stage in watched]
            processes = start(options.words, output, options.ranks)
            while [written(output, stage) for stage in watched] == before and processes[0].poll() is None:
                time.sleep(0.02)
            time.sleep(chance.uniform(0, options.within))
            if processes[0].poll() is None:
                chance.choice(processes).kill()
                kills[stage_of(output)] += 1
            for process in processes:
                process.wait(timeout=600)  # the others must end by themselves
        found = finish(options.words, output, options.ranks)

    print(f"{kills.total()} kills on {options.ranks} rank(s): {dict(kills)}")
    print(f"undisturbed {expected}, killed {found}: {'bit-identical' if found == expected else 'DIFFERENT'}")
    sys.exit(found != expected)


if __name__ == "__main__":
    main()
