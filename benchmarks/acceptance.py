"""Acceptance length of several drafters on the same replies, in float32.

The target's replies are recorded once and each drafter is replayed on them, which gives the rounds of
`drafthead eval` in a fraction of its time. The figure is the plain mean over the workloads.

    python benchmarks/acceptance.py --drafter runs/eagle3/head ngram --data mt_bench.jsonl humaneval.jsonl ...
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from common import DEFAULT_TARGET, table
from matplotlib.figure import Figure

from drafthead.eval.recordings import Recorder
from drafthead.eval.report import environment
from drafthead.eval.settings import EvalSettings
from drafthead.eval.workloads import RequestBuilder, read_workloads
from drafthead.formats.stored import open_stored
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.options import TreeOptions
from drafthead.inference.policy import FixedPolicy
from drafthead.inference.replay import Recording, Replay
from drafthead.inference.sequence import SequenceState
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.target import Target
from drafthead.runtime import process
from drafthead.runtime.progress import say

BATCH_SIZE = 40


def decode(plan: DecoderPlan, target: Target, recordings: list[Recording]) -> list[SequenceState]:
    if not plan.drafter.replayable:
        return plan.engine(target, BATCH_SIZE, measuring=True).run(recording.request for recording in recordings)
    size = 1 if plan.drafter.remembers_replies else BATCH_SIZE  # one by one, as `drafthead eval` goes
    return Replay(target, plan.drafter.build(target, measuring=True), FixedPolicy(plan.tree_config), size).replay(
        recordings
    )


def plot(lengths: dict[str, list[float]], workloads: list[str], path: Path) -> None:
    """Against the reply tokens that each head learnt from."""
    tokens = {name: open_stored(name).metadata["training"]["reply_tokens"] for name in lengths if Path(name).is_dir()}
    heads, figure = sorted(tokens, key=tokens.__getitem__), Figure(figsize=(6.4, 4), layout="constrained")
    axes, x = figure.subplots(), sorted(tokens.values())
    for column, workload in enumerate(workloads):
        axes.plot(x, [lengths[name][column] for name in heads], marker=".", linewidth=1, label=workload)
    axes.plot(x, [statistics.mean(lengths[name]) for name in heads], "k-o", linewidth=2, label="mean")
    axes.set(xscale="log", xlabel="Reply tokens trained on", ylabel="Acceptance length")
    axes.set_xticks(x, [f"{count:,}" for count in x])
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--drafter", nargs="+", required=True, help="one row each; a+b merges")
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--nodes", type=int)
    parser.add_argument("--depth", type=int)
    parser.add_argument("--chain", type=int)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--every", type=int, default=1, help="take every N-th prompt")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the recordings for the next call")
    parser.add_argument("--plot", type=Path, help="a picture of the heads' figures against their training tokens")
    options = parser.parse_args()
    process.start(sys.stderr)

    target = load_target(ModelInfo(options.target), "float32")
    settings = EvalSettings(tuple(options.data), max_new_tokens=options.max_new_tokens, temperature=options.temperature)
    asker, workloads = (
        RequestBuilder(target.model_info.chat(), target.model_info.context, settings, seed=0),
        read_workloads(settings),
    )
    plans = {
        name: DecoderPlan(
            target.model_info,
            name.split("+"),
            TreeOptions(nodes=options.nodes, depth=options.depth, chain=options.chain),
        )
        for name in options.drafter
    }
    layers = {layer for plan in plans.values() for layer in plan.drafter.build(target).layers}
    recorder = Recorder(target, layers, BATCH_SIZE, options.cache)

    lengths: dict[str, list[float]] = {name: [] for name in plans}
    for workload, rows in workloads.items():
        say(f"Measuring on {workload} ...")
        recordings = recorder.recordings([asker.first_request(row) for row in rows[:: options.every]])
        for name, plan in plans.items():
            rounds = [accepted for reply in decode(plan, target, recordings) for accepted in reply.accepted]
            lengths[name].append(1 + statistics.mean(rounds))

    print(json.dumps(environment(target)), end="\n\n")
    rows = [[name, *(f"{length:.2f}" for length in [*each, statistics.mean(each)])] for name, each in lengths.items()]
    table(["Drafter", *workloads, "Mean"], rows)
    if options.plot:
        plot(lengths, list(workloads), options.plot)


if __name__ == "__main__":
    main()
