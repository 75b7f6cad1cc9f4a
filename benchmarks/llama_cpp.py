"""Acceptance and speedup of exported heads inside llama.cpp, with its default settings.

    python benchmarks/llama_cpp.py --target-gguf target-q8_0.gguf --head runs/eagle3/head --data a.jsonl b.jsonl

Every arm is a server of its own, and they take turns on each prompt. A second plain server is the control.
"""

import argparse
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median
from typing import Any

from drafthead.formats.engines import ENGINES, GGUF_FILE
from drafthead.formats.export import Export
from drafthead.formats.origin import Origin
from drafthead.formats.stored import open_stored
from drafthead.pipeline.engine_check import read_prompts
from drafthead.pipeline.llama_server import find_server, llama_server

Timings = list[dict[str, Any]]  # llama.cpp's own, one per prompt


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target-gguf", required=True)
    parser.add_argument("--head", nargs="+", required=True, metavar="HEAD[:CHAIN]")
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--llama-cpp", help="the folder of llama-server, if it is not on PATH")
    parser.add_argument("--quantize", metavar="TYPE", help="the heads, with llama-quantize, such as q8_0")
    parser.add_argument("--limit", type=int, default=10, help="prompts per file")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=5, help="with 0, acceptance alone is measured")
    parser.add_argument("--threads", default="2")
    return parser.parse_args()


def acceptance(timings: Timings) -> float:
    """As we define it: a reply's first token comes from the prompt's pass."""
    tokens = sum(each["predicted_n"] - 1 for each in timings)
    return float(tokens / (tokens - sum(each.get("draft_n_accepted", 0) for each in timings)))


def speed(timings: Timings) -> float:
    return float(
        1000 * sum(each["predicted_n"] - 1 for each in timings) / sum(each["predicted_ms"] for each in timings)
    )


def main() -> None:
    options, engine = parse(), ENGINES["llamacpp"]
    program = find_server(options.llama_cpp)
    arms = dict.fromkeys(("plain", "control") if options.runs else (), ("-m", options.target_gguf))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for number, spec in enumerate(options.head):
            name, _, chain = spec.partition(":")
            stored, folder = open_stored(name), scratch / str(number)
            export = Export(stored, Origin(stored), engine, int(chain) if chain else None)
            serving = export.serving(str(folder), options.target_gguf)
            export.write(folder, serving)
            if options.quantize:
                whole = (folder / GGUF_FILE).rename(folder / "whole.gguf")
                command = [Path(program).with_name("llama-quantize"), whole, folder / GGUF_FILE, options.quantize]
                subprocess.run(command, check=True, capture_output=True)
            arms[f"{serving.kind}, chain {serving.chain}"] = tuple(engine.arguments(serving)[1:])
        prompts = {name: read_prompts(export, [name], options.limit, options.max_new_tokens) for name in options.data}
        common = ["-t", options.threads, "-c", "2048", "-np", "1"]
        servers = {
            arm: stack.enter_context(llama_server([program, *arguments, *common], scratch / f"{number}.log"))
            for number, (arm, arguments) in enumerate(arms.items())
        }
        runs: list[dict[tuple[str, str], Timings]] = [{} for _ in range(max(options.runs, 1))]
        for run in runs:
            for name, prompt in ((name, prompt) for name, each in prompts.items() for prompt in each):
                for arm, server in servers.items():
                    run.setdefault((arm, name), []).append(server.complete(prompt, options.max_new_tokens)["timings"])

    print(f"| Arm | {' | '.join(Path(name).stem for name in prompts)} | Mean | Tokens/s | Speedup |")
    for arm in arms:
        lengths = [acceptance(runs[0][arm, name]) for name in prompts]
        cells = [f"{length:.2f}" for length in (*lengths, mean(lengths))]
        if options.runs:
            ratios = [mean(speed(run[arm, name]) / speed(run["plain", name]) for name in prompts) for run in runs]
            cells.append(f"{median(mean(speed(run[arm, name]) for name in prompts) for run in runs):.1f}")
            cells.append(f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")
        print(f"| {arm} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
