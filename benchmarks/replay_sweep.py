"""Twelve tree settings by replay against twelve live evaluations, in float32: the time, and whether the rounds agree.

Replay pays for its recording. The live arm only decodes with the drafter, as `eval --no-timing` does. The two take
turns prompt by prompt.

    python benchmarks/replay_sweep.py --drafter runs/eagle3/head --data mt_bench.jsonl humaneval.jsonl ...
"""

import argparse
import json
import sys
import time

from drafthead.eval.recordings import Recorder
from drafthead.eval.report import environment
from drafthead.eval.settings import EvalSettings
from drafthead.eval.sweep import Sweep
from drafthead.eval.workloads import RequestBuilder, evenly_spaced, read_workloads
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.engine import Engine
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.pipeline.recipe import load_recipe
from drafthead.runtime import process

BUDGETS = [fixed_tree(nodes, depth) for nodes in (4, 8, 16, 32) for depth in (2, 3, min(nodes, 8))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default=load_recipe("eagle3").target)
    parser.add_argument("--drafter", required=True, help="a+b merges")
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--prompts", type=int, default=2, help="per workload")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    options = parser.parse_args()
    process.start(sys.stderr)

    target = load_target(ModelInfo(options.target), "float32")
    plan = DecoderPlan(target.model_info, options.drafter.split("+"))
    settings = EvalSettings(tuple(options.data), max_new_tokens=options.max_new_tokens, temperature=options.temperature)
    asker = RequestBuilder(plan.chat, target.model_info.context, settings, seed=0)
    rows = [row for rows in read_workloads(settings).values() for row in evenly_spaced(rows, options.prompts)]
    engines = [Engine(target, plan.drafter.build(target, measuring=True), FixedPolicy(each)) for each in BUDGETS]
    sweep, recorder = Sweep(plan.drafter, target, BUDGETS), Recorder(target, engines[0].drafter.layers, batch_size=1)
    plan.engine(target).run([Request(asker.first_request(rows[0]).prompt, 8)])  # warms up

    seconds, rounds, differing = [0.0, 0.0, 0.0], 0, 0
    for row in rows:
        request, times = asker.first_request(row), [time.perf_counter()]
        (recording,) = recorder.recordings([request])
        times.append(time.perf_counter())
        replayed = sweep.run(recording)
        times.append(time.perf_counter())
        live = [engine.run([request])[0] for engine in engines]
        times.append(time.perf_counter())
        seconds = [total + end - start for total, start, end in zip(seconds, times, times[1:], strict=False)]
        for budget, ours, theirs in zip(BUDGETS, replayed, live, strict=True):
            rounds += len(theirs.accepted)
            if (ours.accepted, recording.tokens) != (theirs.accepted, theirs.tokens):
                differing += 1
                print(f"{row.origin}, {budget}: replay accepts {ours.accepted}, and live {theirs.accepted}")

    recording_time, replaying, live_time = seconds
    print(json.dumps(environment(target)))
    print(f"{len(rows) * len(BUDGETS)} replies in {rounds:,} rounds; {differing} of them differ.")
    print(f"Recording {recording_time:.1f} s, replaying {replaying:.1f} s, live {live_time:.1f} s.")
    print(f"Replay takes {(recording_time + replaying) / live_time:.3f} of the time.")


if __name__ == "__main__":
    main()
