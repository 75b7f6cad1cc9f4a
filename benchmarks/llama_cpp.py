"""Acceptance and speedup of exported heads inside llama.cpp, with its default settings.

    python benchmarks/llama_cpp.py --target-gguf target-q8_0.gguf --head eagle3 EXPORT 3 --data a.jsonl b.jsonl

Every arm is a server of its own, and they take turns on each prompt. A second plain server is the control.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median
from typing import Any

from drafthead.data.conversation import Dialogue
from drafthead.data.reader import read_conversations
from drafthead.engine_check.llamacpp import complete
from drafthead.formats.engines import ENGINES, ServingConfig
from drafthead.formats.families import METHODS
from drafthead.model.info import ModelInfo
from drafthead.runtime.engine_process import LLAMA_CPP, EngineProcess

Timings = list[dict[str, Any]]  # llama.cpp's own, one per prompt


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target-gguf", required=True)
    parser.add_argument("--head", nargs=3, action="append", required=True, metavar=("KIND", "EXPORT", "CHAIN"))
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its chat template")
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--llama-cpp", help="the folder of llama-server, if it is not on PATH")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth prompt of each file")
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
    options = parse()
    program, chat = LLAMA_CPP.find(options.llama_cpp, "--llama-cpp"), ModelInfo(options.target).chat()
    prompts = {
        name: [Dialogue(row, chat).prompt() for row in read_conversations(name)[:: options.every]]
        for name in options.data
    }
    arms = {arm: ["-m", options.target_gguf] for arm in ("plain", "control") if options.runs}
    for kind, folder, chain in options.head:
        serving = ServingConfig(METHODS[kind], int(chain), options.target, folder, target_gguf=options.target_gguf)
        arms[f"{Path(folder).name}, chain {chain}"] = ENGINES["llamacpp"].arguments(serving)[1:]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        common = ["-t", options.threads, "-c", "2048", "-np", "1"]
        servers = {
            arm: stack.enter_context(
                EngineProcess(LLAMA_CPP, [program, *arguments, *common], scratch / f"{number}.log")
            )
            for number, (arm, arguments) in enumerate(arms.items())
        }
        runs: list[dict[tuple[str, str], Timings]] = [{} for _ in range(max(options.runs, 1))]
        for run in runs:
            for name, prompt in ((name, prompt) for name, each in prompts.items() for prompt in each):
                for arm, server in servers.items():
                    run.setdefault((arm, name), []).append(complete(server, prompt, options.max_new_tokens)["timings"])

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
