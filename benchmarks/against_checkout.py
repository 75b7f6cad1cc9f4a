"""Writing replies and decoding, against another checkout of drafthead, such as the last release.

Both run their own commands on the same input, in turns. Replies are timed as the run's progress line reports them,
prefill included. The dependencies must be installed; the checkouts need not be.

    git worktree add ../release RELEASE
    python benchmarks/against_checkout.py ../release --replies one_turn.jsonl turns.jsonl [--drafter HEAD]
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from common import median_and_range, parser, table

PROMPTS = ("Why is the sky blue?", "Write a Python function that merges two sorted lists.")


def command(checkout: Path, *arguments: object) -> str:
    line, environment = [sys.executable, "-m", "drafthead", *map(str, arguments)], {"PYTHONPATH": str(checkout)}
    done = subprocess.run(line, cwd=checkout, env=os.environ | environment, capture_output=True, text=True)
    return sys.exit(f"In {checkout}: {done.stderr}") if done.returncode else done.stdout


def reply_speed(keys: list[str], source: Path, checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as output:
        keys = [*keys, f"data.sources=[{source.resolve()}]", f"output={output}", "stages=[replies]", "data.held_out=1"]
        keys += ["data.max_new_tokens=160", "data.max_length=2048", "data.batch_size=128", "data.shard_size=128"]
        (rate,) = re.findall(r"Writing replies: .* in .*\(([\d,.]+)/s\)", command(checkout, "run", "eagle3", *keys))
    return float(rate.replace(",", ""))


def decode_speed(flags: list[object], checkout: Path) -> float:
    replies = [json.loads(command(checkout, "generate", *flags, "--json", "--prompt", text)) for text in PROMPTS]
    return sum(len(reply["token_ids"]) - 1 for reply in replies) / sum(reply["seconds"] for reply in replies)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("checkout", type=Path)
    arguments.add_argument("--replies", nargs="*", type=Path, default=[], help="files of about 128 conversations")
    arguments.add_argument("--drafter", nargs="*", default=[], help="`none` is plain decoding")
    arguments.add_argument("--runs", type=int, default=3)
    options = arguments.parse_args()
    shared = {name: getattr(options, name) for name in ("target", "dtype", "device")}
    keys, flags = [f"{name}={value}" for name, value in shared.items()], [f"--{k}={v}" for k, v in shared.items()]
    works: dict[str, Callable[[Path], float]] = {
        **{f"Replies to {source.name}": partial(reply_speed, keys, source) for source in options.replies},
        **{f"Decoding with {name}": partial(decode_speed, [*flags, "--drafter", name]) for name in options.drafter},
    }
    checkouts, rows = [options.checkout.resolve(), Path(__file__).parents[1]], []
    for name, work in works.items():
        runs = [list(map(work, checkouts)) for _ in range(options.runs)]
        print(f"{name}: {runs}", file=sys.stderr)
        speeds = (f"{statistics.median(each):.0f}" for each in zip(*runs, strict=True))
        rows.append([name, *speeds, median_and_range([ours / theirs for theirs, ours in runs])])
    table(["", "The other checkout, tokens/s", "This one", "Ratio"], rows)


if __name__ == "__main__":
    main()
