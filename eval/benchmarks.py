"""The standard benchmarks, by name. The rows that are needed are streamed from the Hub once and cached."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import write_text
from drafthead.runtime.hashing import digest
from drafthead.runtime.progress import say

DEFAULT_ROWS = 80  # the EAGLE papers use this many of each benchmark


@dataclass(frozen=True)
class Benchmark:
    name: str
    dataset: str
    configuration: str | None
    split: str
    turns: Callable[[Mapping[str, Any]], list[str]]  # gives the user's messages from a row of the data set
    aliases: tuple[str, ...] = ()


BENCHMARKS = (
    Benchmark("mt_bench", "HuggingFaceH4/mt_bench_prompts", None, "train", lambda row: row["prompt"]),
    Benchmark(
        "humaneval", "openai/openai_humaneval", None, "test", lambda row: [f"Complete this code.\n\n{row['prompt']}"]
    ),
    Benchmark("gsm8k", "openai/gsm8k", "main", "test", lambda row: [row["question"]]),
    Benchmark(
        "alpaca", "tatsu-lab/alpaca", None, "train", lambda row: [f"{row['instruction']}\n\n{row['input']}".strip()]
    ),
    Benchmark(
        "cnn_dailymail",
        "abisee/cnn_dailymail",
        "3.0.0",
        "test",
        lambda row: [f"Summarize: {row['article']}"],
        ("cnndm", "cnn"),
    ),
    Benchmark(
        "natural_questions",
        "google-research-datasets/nq_open",
        None,
        "validation",
        lambda row: [f"{row['question'][:1].upper()}{row['question'][1:]}?"],
        ("nq", "nqopen"),
    ),
)


def find_benchmark(name: str) -> Benchmark | None:
    """Look a benchmark up by any usual spelling, such as MT-Bench, mt_bench or CNN/Daily Mail."""
    wanted = re.sub(r"[-_/ ]", "", name.lower())
    return next((each for each in BENCHMARKS if wanted in (each.name.replace("_", ""), *each.aliases)), None)


def fetch(benchmark: Benchmark, rows: int) -> Path:
    """Return a cached JSONL file with at least the first `rows` rows, or with all of them if there are fewer."""
    source = digest(benchmark.dataset, benchmark.configuration, benchmark.split)
    folder = Path(constants.HF_ASSETS_CACHE, "drafthead", "benchmarks", f"{benchmark.name}-{source}")
    for path in folder.glob("*.jsonl"):
        if path.stem == "all" or (path.stem.isdecimal() and int(path.stem) >= rows):
            return path
    rows = max(rows, DEFAULT_ROWS)
    found = _download(benchmark, rows + 1)  # one more shows whether that was all
    path = folder / f"{rows if len(found) > rows else 'all'}.jsonl"
    write_text(path, "".join(json.dumps(row) + "\n" for row in found[:rows]))
    return path


def _download(benchmark: Benchmark, rows: int) -> list[dict[str, Any]]:
    import datasets

    say(f"Fetching {benchmark.name} from the data set {benchmark.dataset}.")
    try:
        stream = datasets.load_dataset(
            benchmark.dataset, benchmark.configuration, split=benchmark.split, streaming=True
        )
        found = [{"turns": benchmark.turns(row), "category": row.get("category")} for row in islice(stream, rows)]
    except Exception as error:  # datasets passes on the errors of whatever it reads with
        raise InputError(
            f"Could not fetch the benchmark {benchmark.name} from the data set {benchmark.dataset} on the Hugging Face "
            f"Hub ({first_line(error)}). Fetch it once with a connection, or name a file of prompts."
        ) from error
    require(found, f"The data set {benchmark.dataset} came back empty. Try again, or name a file of prompts.")
    return found
