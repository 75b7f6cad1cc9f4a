"""Everything that is to be measured on a GPU, in one process that needs no network, no installation and no pydantic.

    python benchmarks/gpu.py --out DIR [--parts kernels rounds exactness]
    python benchmarks/gpu.py --out DIR --rehearse

The target has the shape of Llama 3.1 8B and random weights, so acceptance and the lengths of replies are scripted. Each
part has a time limit, and appends its results to DIR/results.jsonl as it gets them. `--rehearse` runs a tiny target on
the tests' fake CUDA device. Its times mean nothing, but it counts the host's waits and launches.
"""

import argparse
import json
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]  # so that a bare checkout will do

import torch  # noqa: E402
from gpu_parts import PARTS, Bench, OutOfTime  # noqa: E402
from gpu_workload import FULL, REHEARSALS, random_target  # noqa: E402

from drafthead.eval.report import environment  # noqa: E402


@contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    """0 is no limit."""

    def interrupt(*_: object) -> None:
        raise OutOfTime(f"the part took more than {seconds} seconds")

    signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="the most important are first")
    parser.add_argument("--rehearse", nargs="?", choices=REHEARSALS, const="quick", help="long has the real lengths")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch finds no CUDA device. --rehearse runs without one.")
    options.out.mkdir(parents=True, exist_ok=True)
    failed = []

    def report(part: str, fields: dict[str, Any]) -> None:
        """A warning may say that a kernel or a graph has fallen back, which explains a figure."""
        said = {"warnings": [str(each.message) for each in caught]} if caught else {}
        line = json.dumps({"part": part, "rehearsal": bool(options.rehearse), **fields, **said})
        caught.clear()
        with (options.out / "results.jsonl").open("a") as results:
            print(line, file=results)
        print(line, flush=True)

    with ExitStack() as stack:
        caught, fake = stack.enter_context(warnings.catch_warnings(record=True)), None
        if options.rehearse:
            from helpers.fake_cuda import FakeCuda

            fake = stack.enter_context(FakeCuda())
        sizes, started = REHEARSALS.get(options.rehearse, FULL), time.monotonic()
        target = random_target(sizes, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        report("environment", {**environment(target), "seconds": round(time.monotonic() - started, 1)})
        for name in options.parts:
            (measure, seconds), started = PARTS[name], time.monotonic()
            try:
                with time_limit(0 if fake else seconds):
                    for fields in measure(Bench(target, sizes, fake)):
                        report(name, {**fields, "seconds": round(time.monotonic() - started, 1)})
            except (Exception, OutOfTime):  # the other parts may still work, and time on a GPU is dear
                failed.append(name)
                report(name, {"error": traceback.format_exc()})
            torch.cuda.empty_cache()
    sys.exit(f"These parts failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
