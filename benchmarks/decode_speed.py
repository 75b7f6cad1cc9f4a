"""Decode speed of each drafter against transformers' `generate` and against our own plain decoding.

All arms decode the same prompts, one after the other, prompt by prompt, so that a machine's slow minutes hit
them alike. Prefill is left out of every arm. `control` is plain decoding again: its distance from 1 is the noise.

    python benchmarks/decode_speed.py --drafter runs/eagle3/head --data mt_bench.jsonl humaneval.jsonl ...
"""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from drafthead.cli import process
from drafthead.data.conversation import Dialogue
from drafthead.data.reader import read_conversations
from drafthead.eval.environment import environment
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.request import Request
from drafthead.model.device import synchronize
from drafthead.model.loading import load_stock_model, load_target
from drafthead.model.source import TargetSource
from drafthead.model.target import Target
from drafthead.pipeline.recipe import load_recipe
from drafthead.runtime.progress import Progress

Arm = Callable[[Request], tuple[int, float]]  # tokens after the first, and the seconds that they took


class Clock:
    """A streamer for `generate`, which hands it the prompt and then each token."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.times: list[float] = []

    def put(self, _tokens: Any) -> None:
        synchronize(self.device)
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_arm(target: Target) -> Arm:
    model = load_stock_model(target.source, target.dtype, target.device)

    def decode(request: Request) -> tuple[int, float]:
        ids, clock = torch.tensor([request.prompt], device=target.device), Clock(target.device)
        settings = {"max_new_tokens": request.max_new_tokens, "do_sample": False}
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **settings)
        return len(clock.times) - 2, clock.times[-1] - clock.times[1]

    return decode


def engine_arm(target: Target, drafters: list[str], nodes: int | None) -> Arm:
    plan = DecoderPlan(target.source, drafters, nodes, adaptive=True)
    engine = plan.engine(target, measuring=True)

    def decode(request: Request) -> tuple[int, float]:
        before = engine.decode_seconds
        (reply,) = engine.run([request])
        return len(reply.tokens) - 1, engine.decode_seconds - before

    return decode


def one_run(arms: dict[str, Arm], workloads: list[list[Request]], progress: Progress) -> dict[str, list[float]]:
    """Each arm's tokens a second on each workload."""
    speeds = defaultdict(list)
    for requests in workloads:
        timings = defaultdict(list)
        for request in requests:
            for name, decode in arms.items():
                timings[name].append(decode(request))
            progress.advance()
        for name, each in timings.items():
            speeds[name].append(sum(tokens for tokens, _ in each) / sum(seconds for _, seconds in each))
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default=load_recipe("eagle3").target)
    parser.add_argument("--drafter", nargs="+", required=True, help="one arm each; a+b merges")
    parser.add_argument("--data", nargs="+", type=Path, required=True)
    parser.add_argument("--nodes", nargs="+", type=int, default=[16], help="one arm each, per drafter")
    parser.add_argument("--adaptive", action="store_true", help="one more arm per drafter")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--prompts", type=int, default=2, help="per workload and run; each run takes others")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    options = parser.parse_args()
    process.start(sys.stderr)

    target = load_target(TargetSource(options.target), options.dtype, options.device)
    arms = {"transformers": transformers_arm(target), "plain": engine_arm(target, [], 0)}
    for drafter in options.drafter:
        arms |= {f"{drafter}, {nodes} nodes": engine_arm(target, drafter.split("+"), nodes) for nodes in options.nodes}
        arms |= {f"{drafter}, adaptive": engine_arm(target, drafter.split("+"), None)} if options.adaptive else {}
    arms["control"] = engine_arm(target, [], 0)

    chat, needed, workloads = target.source.chat(), options.runs * options.prompts, []
    for path in options.data:
        rows = read_conversations(path)
        spread = [rows[index * len(rows) // needed] for index in range(needed)]  # files are sorted by category
        workloads.append([Request(Dialogue(row, chat).prompt(), options.max_new_tokens) for row in spread])
    for decode in arms.values():
        decode(Request(chat.prompt([{"role": "user", "content": "Tell me a story."}]), options.max_new_tokens))
    with Progress("Timing", needed * len(workloads), "prompts") as progress:
        runs = [
            one_run(arms, [each[run :: options.runs] for each in workloads], progress) for run in range(options.runs)
        ]

    def ratio(name: str, baseline: str) -> str:
        """The median over runs of the mean over workloads, and the range."""
        each = [statistics.mean(a / b for a, b in zip(run[name], run[baseline], strict=True)) for run in runs]
        return f"{statistics.median(each):.2f} ({min(each):.2f}-{max(each):.2f})"

    print(json.dumps(environment(target)))
    print("| Decoder | Tokens/s | Against transformers | Against plain |\n|---|--:|--:|--:|")
    for name in arms:
        speed = statistics.median(statistics.mean(run[name]) for run in runs)
        print(f"| {name} | {speed:.1f} | {ratio(name, 'transformers')} | {ratio(name, 'plain')} |")


if __name__ == "__main__":
    main()
