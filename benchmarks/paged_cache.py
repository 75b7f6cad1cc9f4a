"""What paging and prefix caching are for: prompts of very different lengths in one batch, and prompts that begin alike.

Each figure is a ratio of two arms in one process. For the first, 31 short prompts are decoded alone, and beside a long
one that is queued first. Memory is the peak of the process above what it had before, so each arm has a process of its
own for that.

    python benchmarks/paged_cache.py --data mt_bench.jsonl [--drafter HEAD]
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from common import median_and_range, parser, prompts, start, table

from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.engine import Engine
from drafthead.inference.sequence import Request

SHORT_PROMPTS, LONG_PROMPT, PREFIX = 31, 1200, 2000


def short_ones(engine: Engine, long: list[list[int]], short: list[list[int]], reply: int) -> tuple[float, int]:
    """The seconds until the short prompts have their replies, and the peak resident memory in that time."""
    started, peak = time.perf_counter(), 0
    sequences = [engine.add(Request(prompt, reply, end_tokens=frozenset())) for prompt in [*long, *short]]
    for _ in engine.steps(sequences[len(long) :]):
        peak = max(peak, psutil.Process().memory_info().rss)
    return time.perf_counter() - started, peak


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--data", type=Path, required=True)
    arguments.add_argument("--drafter", nargs="*", default=[])
    arguments.add_argument("--max-new-tokens", type=int, default=128)
    arguments.add_argument("--runs", type=int, default=3)
    arguments.add_argument("--peak-with", type=int, help="print the peak memory beside this many long prompts, and end")
    options = arguments.parse_args()
    target = start(options)
    plan, texts = DecoderPlan(target.model_info, options.drafter, adaptive=True), prompts(options.data, target, 80)
    short, filler = sorted(texts, key=len)[:SHORT_PROMPTS], [token for text in texts for token in text[::-1]]
    long = [filler[:LONG_PROMPT]]

    def new_engine() -> Engine:
        return plan.engine(target, 1 + SHORT_PROMPTS)

    if options.peak_with is not None:
        print(short_ones(new_engine(), long * options.peak_with, short, options.max_new_tokens)[1])
        return
    mixed, rounds, reused = [], [], []
    for _ in range(options.runs):
        engines = [new_engine(), new_engine()]
        arms = zip(engines, ([], long), strict=True)
        mixed.append([short_ones(engine, some, short, options.max_new_tokens)[0] for engine, some in arms])
        rounds.append([engine.decode_seconds for engine in engines])
        engine = new_engine()
        replies = [engine.run([Request(filler[:PREFIX] + text, 2)])[0] for text in short[:2]]
        reused.append([reply.first_token_seconds for reply in replies])
    command = [sys.executable, *sys.argv, "--peak-with"]
    peaks = [int(subprocess.check_output([*command, count]).split()[-1]) / 1e9 for count in "01"]

    def row(name: str, pairs: list[list[float]], ratios: list[float]) -> list[object]:
        return [name, *(f"{statistics.median(arm):.2f}" for arm in zip(*pairs, strict=True)), median_and_range(ratios)]

    rows = [
        row(
            f"{SHORT_PROMPTS} short prompts, without and with one of {LONG_PROMPT:,} tokens, s",
            mixed,
            [b / a for a, b in mixed],
        ),
        row("Their rounds alone, without prefill, s", rounds, [b / a for a, b in rounds]),
        ["Their peak memory, GB", *(f"{peak:.2f}" for peak in peaks), f"{peaks[1] - peaks[0]:+.2f}"],
        row(f"First token after {PREFIX:,} tokens, new and shared, s", reused, [a / b for a, b in reused]),
    ]
    table(["", "First arm", "Second arm", "Ratio or difference"], rows)


if __name__ == "__main__":
    main()
