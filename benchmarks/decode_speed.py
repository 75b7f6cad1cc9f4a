"""Decode speed of each drafter against transformers, llama.cpp and our own plain decoding.

All arms decode the same prompts, one after the other, prompt by prompt, so that a machine's slow minutes hit
them alike. Prefill is left out of every arm. `control` is plain decoding again: its distance from 1 is the noise.
A rival with several modes is represented by its fastest.

    python benchmarks/decode_speed.py --drafter HEAD HEAD+suffix --data mt_bench.jsonl humaneval.jsonl ... \\
        [--assistant MODEL] [--gguf target-f32.gguf target-bf16.gguf --gguf-head EXPORT]
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from common import median_and_range, parser, prompts, start, table
from rivals import Arm, llama_cpp_arms, transformers_arms

from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.options import TreeOptions
from drafthead.inference.sequence import Request
from drafthead.model.target import Target
from drafthead.runtime.progress import Progress, say

Run = dict[str, list[float]]  # each arm's tokens a second on each workload


def parse() -> argparse.Namespace:
    arguments = parser(__doc__)
    arguments.add_argument("--drafter", nargs="+", required=True, help="one arm each; a+b merges")
    arguments.add_argument("--data", nargs="+", type=Path, required=True)
    arguments.add_argument("--nodes", nargs="+", default=["adaptive"], help="numbers or `adaptive`; one arm each")
    arguments.add_argument("--lookup", nargs="*", type=int, default=[3, 10], help="transformers' prompt lookup lengths")
    arguments.add_argument("--assistant", help="a smaller model, for transformers' assisted generation")
    arguments.add_argument("--gguf", nargs="*", default=[], help="the target, for llama.cpp")
    arguments.add_argument("--gguf-head", help="what `drafthead export --format llamacpp` wrote")
    arguments.add_argument("--gguf-head-chains", nargs="*", type=int, default=[2, 4])
    arguments.add_argument("--gguf-ngram-chains", nargs="*", type=int, default=[3, 10])
    arguments.add_argument("--llama-cpp", help="the folder of llama-server, if it is not on PATH")
    arguments.add_argument("--runs", type=int, default=5)
    arguments.add_argument("--prompts", type=int, default=2, help="per workload and run; each run takes others")
    arguments.add_argument("--max-new-tokens", type=int, default=128)
    return arguments.parse_args()


def engine_arm(target: Target, drafters: list[str], nodes: int | None) -> Arm:
    plan = DecoderPlan(target.model_info, drafters, TreeOptions(nodes=nodes), adaptive=True)
    engine = plan.engine(target, measuring=True)

    def decode(request: Request) -> tuple[int, float]:
        """By the clock, as the rivals are: the engine's own count leaves out its work between rounds."""
        reply = engine.add(request)
        times = [time.perf_counter() for advanced in engine.steps([reply]) if advanced]
        return len(reply.tokens) - 1, times[-1] - times[0]

    return decode


def warm_up(arms: dict[str, Arm], target: Target, learners: Collection[str]) -> None:
    """An adaptive arm gets a whole reply, in which it learns what a pass costs."""
    prompt = target.model_info.chat().encode_prompt([{"role": "user", "content": "Tell me a story."}])
    for name, decode in arms.items():
        decode(Request(prompt, 128 if name in learners else 24))


def one_run(arms: dict[str, Arm], workloads: list[list[Request]], progress: Progress) -> Run:
    speeds = defaultdict(list)
    for requests in workloads:
        timings = defaultdict(list)
        for request in requests:
            for name, decode in arms.items():
                timings[name].append(decode(request))
            progress.advance()
        for name, each in timings.items():
            speeds[name].append(sum(tokens for tokens, _ in each) / sum(seconds for _, seconds in each))
    say(json.dumps({name: [round(speed, 1) for speed in each] for name, each in speeds.items()}))
    return speeds


def report(runs: list[Run], rivals: list[list[str]]) -> None:
    """A ratio is the median over runs of the mean over workloads."""

    def speed(name: str) -> float:
        return statistics.median(statistics.mean(run[name]) for run in runs)

    def ratio(name: str, baseline: str) -> str:
        pairs = (zip(run[name], run[baseline], strict=True) for run in runs)
        return median_and_range([statistics.mean(a / b for a, b in each) for each in pairs])

    baselines = [max(modes, key=speed) for modes in rivals if modes]
    rows = [[name, f"{speed(name):.1f}", *(ratio(name, baseline) for baseline in baselines)] for name in runs[0]]
    table(["Decoder", "Tokens/s", *(f"Against {baseline}" for baseline in baselines)], rows)


def main() -> None:
    options = parse()
    target = start(options)
    generate, assisted = transformers_arms(target, options.lookup, options.assistant)
    rivals, own = [["transformers"], list(assisted), ["plain"]], {}
    for drafter in options.drafter:
        for size in options.nodes:
            nodes, name = (int(size), f"{size} nodes") if size != "adaptive" else (None, size)
            own[f"{drafter}, {name}"] = engine_arm(target, drafter.split("+"), nodes)
    arms = {"transformers": generate, **assisted, "plain": engine_arm(target, [], 0), **own}
    arms["control"] = engine_arm(target, [], 0)
    needed, length = options.runs * options.prompts, options.max_new_tokens
    workloads = [[Request(prompt, length) for prompt in prompts(path, target, needed)] for path in options.data]
    chains = {"ngram": options.gguf_ngram_chains, "eagle3": options.gguf_head_chains if options.gguf_head else []}
    with ExitStack() as servers:
        for gguf in options.gguf:
            modes = llama_cpp_arms(servers, options.llama_cpp, gguf, options.gguf_head, chains)
            arms, rivals = arms | modes, [*rivals, list(modes)]
        warm_up(arms, target, learners=own)
        with Progress("Timing", needed * len(workloads), "prompts") as progress:
            shares = ([each[run :: options.runs] for each in workloads] for run in range(options.runs))
            runs = [one_run(arms, share, progress) for share in shares]
    report(runs, rivals)


if __name__ == "__main__":
    main()
