"""The tuner's predictions against a measured sweep of its trees, on prompts that it did not see.

It tunes on the even rows of the data, all as one workload. Every tree then decodes the same odd rows, batch by batch
in a shuffled order, beside plain decoding. `control` is plain decoding again: its distance from 1 is the noise.

    python benchmarks/tuner_check.py --drafter runs/eagle3/head --data mt_bench.jsonl humaneval.jsonl ...
"""

import argparse
import json
import random
import sys
from collections import Counter

from drafthead.eval.report import environment
from drafthead.eval.settings import EvalSettings
from drafthead.eval.tuner import Tuner, grid
from drafthead.eval.workloads import RequestBuilder, evenly_spaced, read_workloads
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.engine import Engine
from drafthead.inference.options import TreeOptions
from drafthead.inference.policy import FixedPolicy
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.pipeline.recipe import load_recipe
from drafthead.runtime import process


def speedups(arms: dict[str, Engine], requests: list[Request], batch_size: int) -> dict[str, float]:
    tokens: Counter[str] = Counter()
    for engine in arms.values():
        engine.run([Request(requests[0].prompt[:8], 4)] * batch_size)
    before = {name: engine.decode_seconds for name, engine in arms.items()}
    for start in range(0, len(requests), batch_size):
        for name in random.Random(start).sample(list(arms), len(arms)):
            tokens[name] += sum(len(reply.tokens) - 1 for reply in arms[name].run(requests[start : start + batch_size]))
    speeds = {name: tokens[name] / (engine.decode_seconds - before[name]) for name, engine in arms.items()}
    return {name: speed / speeds["plain"] for name, speed in speeds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default=load_recipe("eagle3").target)
    parser.add_argument("--drafter", required=True, help="a+b merges")
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--nodes", type=int, default=32, help="the largest tree")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--tune-prompts", type=int, default=16)
    parser.add_argument("--prompts", type=int, default=16, help="to measure on")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--cache", help="a folder that keeps the tuner's recordings for the next call")
    options = parser.parse_args()
    process.start(sys.stderr)

    target, size = load_target(ModelInfo(options.target), options.dtype), options.batch_size
    plan = DecoderPlan(target.model_info, options.drafter.split("+"), TreeOptions(nodes=options.nodes))
    settings = EvalSettings(tuple(options.data), turns=1, max_new_tokens=options.max_new_tokens, replay=options.cache)
    rows, tree_configs = [row for rows in read_workloads(settings).values() for row in rows], grid(plan.tree_config)
    tuner = Tuner(plan, target, tree_configs, settings, seed=0)
    (tuned,) = tuner.tune({"even": evenly_spaced(rows[::2], options.tune_prompts)}, [size], repeats=9)["overall"][
        "batch_sizes"
    ]

    def name_of(tree: dict[str, int]) -> str:
        return f"{tree['nodes']} x {tree['depth']}" if tree["nodes"] else "plain"

    arms = {name: Engine(target, batch_size=size) for name in ("plain", "control")}
    for tree, tree_config in zip(tuned["trees"], tree_configs, strict=True):
        arms[name_of(tree)] = Engine(target, plan.drafter.build(target, measuring=True), FixedPolicy(tree_config), size)
    builder = RequestBuilder(plan.chat, target.model_info.context, settings, seed=0)
    measured = speedups(arms, [builder.first_request(row) for row in evenly_spaced(rows[1::2], options.prompts)], size)

    print(json.dumps(environment(target)))
    print("| Nodes x depth | Predicted | Measured | Error |\n|---|--:|--:|--:|")
    for tree in tuned["trees"]:
        speedup = measured[name_of(tree)]
        print(f"| {name_of(tree)} | {tree['speedup']:.2f} | {speedup:.2f} | {tree['speedup'] / speedup - 1:+.1%} |")
    control, choice = measured.pop("control"), name_of(tuned["best"])
    best = max(measured, key=measured.__getitem__)
    print(f"Control: {control:.3f}. Chosen: {choice}, at {measured[choice] / measured[best]:.3f} of the best, {best}.")


if __name__ == "__main__":
    main()
