"""The time from starting `drafthead generate` to its second token, against another checkout of drafthead.

The two take turns. Files, bytecode, kernels and remembered checks are cached by two earlier starts of each.

    git worktree add ../release RELEASE
    python benchmarks/start_up.py ../release --drafter HEAD
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from common import median_and_range, table

PROMPT, TOKENS = "Why is the sky blue?", 8


class Start(NamedTuple):
    text: bytes
    second_token: float
    exit: float
    cpu: float


def start(checkout: Path, flags: list[str], bytecode: str, tokens: int = TOKENS, first_token: bytes = b"") -> Start:
    """The second token has come once the text is longer than the `first_token`."""
    command = [sys.executable, "-m", "drafthead", "generate", *flags, "--prompt", PROMPT, f"--max-new-tokens={tokens}"]
    variables = {"PYTHONPYCACHEPREFIX": bytecode, **os.environ, "PYTHONPATH": str(checkout)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    cpu_before, started, text, second = cpu_seconds(), time.perf_counter(), b"", 0.0
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=checkout, env=variables, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        assert process.stdout
        while piece := os.read(process.stdout.fileno(), 4096):
            text += piece
            if not second and len(text) > len(first_token):
                second = time.perf_counter() - started
        if process.wait():
            log.seek(0)
            sys.exit(f"In {checkout}: {log.read()}")
    return Start(text.removesuffix(b"\n"), second, time.perf_counter() - started, cpu_seconds() - cpu_before)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--drafter", type=Path, required=True, help="a head's folder")
    parser.add_argument("--runs", type=int, default=7)
    options, more_flags = parser.parse_known_args()
    flags = ["--drafter", str(options.drafter.resolve()), *more_flags]
    checkouts = [options.checkout.resolve(), Path(__file__).resolve().parents[1]]
    with tempfile.TemporaryDirectory() as bytecode:  # neither checkout is written to
        first_token, *_ = [start(checkout, flags, bytecode, tokens=1).text for checkout in checkouts * 2]
        runs = [[start(each, flags, bytecode, TOKENS, first_token) for each in checkouts] for _ in range(options.runs)]
    if len(texts := {each.text for run in runs for each in run}) > 1:
        sys.exit(f"The replies differ: {texts}")
    names = {"second_token": "To the second token", "exit": f"To the exit, after {TOKENS} tokens", "cpu": "CPU time"}
    rows = []
    for field, name in names.items():
        pairs = [[getattr(each, field) for each in run] for run in runs]
        medians = (f"{statistics.median(each):.2f}" for each in zip(*pairs, strict=True))
        rows.append([name, *medians, median_and_range([ours / theirs for theirs, ours in pairs])])
    table(["Seconds", "The other checkout", "This one", "Ratio"], rows)


if __name__ == "__main__":
    main()
