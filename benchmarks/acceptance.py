"""Acceptance length of several drafters on the same replies, in float32.

The target's replies are recorded once and each drafter is replayed on them, which gives the rounds of
`drafthead eval` in a fraction of its time. The figure is the plain mean over the workloads.

    python benchmarks/acceptance.py --drafter runs/eagle3/head ngram --data mt_bench.jsonl humaneval.jsonl ...
"""

import argparse
import functools
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

from drafthead.cli import process
from drafthead.data.conversation import Dialogue
from drafthead.data.reader import read_conversations
from drafthead.eval.evaluation import environment
from drafthead.heads.taps import default_taps
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.policy import FixedPolicy
from drafthead.inference.replay import Recording, Replay, record
from drafthead.inference.request import Generation, Request
from drafthead.inference.sampling import Sampling
from drafthead.model.loading import load_target
from drafthead.model.source import TargetSource
from drafthead.model.target import Target
from drafthead.pipeline.recipe import load_recipe
from drafthead.runtime.files import write_tensors
from drafthead.runtime.hashing import derive_seed, digest
from drafthead.runtime.progress import say

BATCH_SIZE = 40


def recordings_of(target: Target, requests: list[Request], layers: list[int], cache: Path | None) -> list[Recording]:
    key = digest(target.source.behaviour(), layers, [(r.prompt, r.max_new_tokens, repr(r.sampling)) for r in requests])
    path = cache / f"{key}.safetensors" if cache else None
    if path and path.exists():
        kept = load_file(path)
        return [
            Recording(request, kept[f"{row}/tokens"].tolist(), {layer: kept[f"{row}/{layer}"] for layer in layers})
            for row, request in enumerate(requests)
        ]
    recordings = record(target, requests, layers, BATCH_SIZE)
    if path:
        tensors = {f"{row}/{layer}": each.features[layer] for row, each in enumerate(recordings) for layer in layers}
        tensors |= {f"{row}/tokens": torch.tensor(each.tokens) for row, each in enumerate(recordings)}
        write_tensors(path, tensors, {})
    return recordings


def decode(
    name: str, plan: DecoderPlan, target: Target, requests: list[Request], recorded: Callable[[], list[Recording]]
) -> list[Generation]:
    if "lookahead" in name.split("+"):  # it reads the target's choices off the path, so it cannot be replayed
        return plan.engine(target, BATCH_SIZE, measuring=True).run(by_length(requests))
    drafter, policy = plan.drafter.build(target, measuring=True), FixedPolicy(plan.budget)
    if plan.drafter.remembers_replies:  # one by one and in the file's order, as `drafthead eval` goes
        return Replay(target, drafter, policy).replay(sorted(recorded(), key=lambda each: requests.index(each.request)))
    return Replay(target, drafter, policy, BATCH_SIZE).replay(recorded())


def by_length(requests: list[Request]) -> list[Request]:
    """So that like lengths share a batch."""
    return sorted(requests, key=lambda request: len(request.prompt))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default=load_recipe("eagle3").target)
    parser.add_argument("--drafter", nargs="+", required=True, help="one row each; a+b merges")
    parser.add_argument("--data", nargs="+", type=Path, required=True)
    parser.add_argument("--nodes", type=int)
    parser.add_argument("--depth", type=int)
    parser.add_argument("--chain", type=int)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--every", type=int, default=1, help="take every N-th prompt")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the recordings for the next call")
    options = parser.parse_args()
    process.start(sys.stderr)

    target = load_target(TargetSource(options.target), "float32")
    chat = target.source.chat()
    plans = {
        name: DecoderPlan(target.source, name.split("+"), options.nodes, options.depth, options.chain)
        for name in options.drafter
    }
    read = {layer for plan in plans.values() for layer in plan.drafter.build(target).layers}
    layers = sorted({*read, *default_taps(target.last_layer), target.last_layer})  # so that most heads share a cache

    lengths: dict[str, list[float]] = {name: [] for name in plans}
    for path in options.data:
        say(f"Measuring on {path.stem} ...")
        requests = []
        for row in read_conversations(path)[:: options.every]:
            sampling = Sampling(options.temperature, seed=derive_seed(0, "eval", row.turns[0].messages, 0))
            requests.append(Request(Dialogue(row, chat).prompt(), options.max_new_tokens, sampling))
        recorded = functools.cache(functools.partial(recordings_of, target, by_length(requests), layers, options.cache))
        for name, plan in plans.items():
            replies = decode(name, plan, target, requests, recorded)
            rounds = [accepted for reply in replies for accepted in reply.accepted]
            lengths[name].append(1 + statistics.mean(rounds))

    print(json.dumps(environment(target)))
    print(f"| Drafter | {' | '.join(path.stem for path in options.data)} | Mean |")
    print("|---|" + "--:|" * (len(options.data) + 1))
    for name, each in lengths.items():
        print(f"| {name} | {' | '.join(f'{length:.2f}' for length in [*each, statistics.mean(each)])} |")


if __name__ == "__main__":
    main()
