"""Peak memory and CPU time of a run's reading pass, at two sizes of data.

Each size gets a process of its own, which reads, renders, tokenises, removes repeats, splits and shuffles all rows.
It uses all the cores that it is given. The memory is the main process's.
The target: ten times the rows take at most 1.3 times the memory, and ten times the time.

    python benchmarks/data_scale.py --rows 100000 1000000
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
from pathlib import Path
from tempfile import TemporaryDirectory

WORDS = ("why", "how", "does", "the", "river", "moon", "engine", "bread", "grow", "fall", "work", "cost", "winter")


def write_rows(path: Path, count: int) -> None:
    """Short rows in three shapes. One in a hundred is a repeat, and one in a thousand is broken."""
    chance = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            text = f"{' '.join(chance.choices(WORDS, k=5))} {number}?" if number % 100 else "Hello"
            messages = [{"role": "user", "content": text}]
            row = ({"prompt": text}, {"messages": messages}, {"body": {"messages": messages}})[number % 3]
            file.write(json.dumps(row)[: -1 if number % 1000 == 999 else None] + "\n")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts KiB


def measure(target: str, count: int) -> dict[str, float]:
    from drafthead.data.index import PromptIndex
    from drafthead.data.settings import DataSettings
    from drafthead.model.info import ModelInfo

    with TemporaryDirectory() as name:
        rows, index = Path(name) / "rows.jsonl", Path(name) / "index.sqlite"
        write_rows(rows, count)
        corpus = PromptIndex(index, DataSettings(sources=(str(rows),)), ModelInfo(target).chat(), 1024, seed=0)
        before, started = peak_megabytes(), os.times()
        corpus.build(set())
        used = os.times_result(now - then for now, then in zip(os.times(), started, strict=True))
        own, figures = used.user + used.system, corpus.summary
        assert figures["read"] == count
        return {
            "kept": figures["kept"],
            "seconds": own + used.children_user + used.children_system,
            "own": own,
            "elapsed": used.elapsed,
            "before": before,
            "peak": peak_megabytes(),
            "index": index.stat().st_size / 2**20,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    options = parser.parse_args()
    times = "Seconds | CPU seconds | Of them, the main process | Per row"
    print(f"| Rows | Kept | {times} | Peak memory | Of it, before reading | Index on disk |")
    print("|--:|--:|--:|--:|--:|--:|--:|--:|--:|")
    results = []
    for count in options.rows:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results.append(found := pool.apply(measure, (options.target, count)))
        print(
            f"| {count:,} | {found['kept']:,} | {found['elapsed']:.1f} | {found['seconds']:.1f} | {found['own']:.1f} "
            f"| {found['seconds'] / count * 1e6:.0f} µs "
            f"| {found['peak']:.0f} MiB | {found['before']:.0f} MiB | {found['index']:.0f} MiB |",
            flush=True,
        )
    small, large = results
    print(
        f"\n{options.rows[1] / options.rows[0]:g} times the rows: "
        f"{large['peak'] / small['peak']:.2f} times the memory, "
        f"{large['seconds'] / small['seconds']:.1f} times the time."
    )


if __name__ == "__main__":
    main()
