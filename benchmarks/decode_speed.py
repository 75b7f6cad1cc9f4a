"""Decode speed of each drafter against transformers, llama.cpp and our own plain decoding.

All arms decode the same prompts, one after the other, prompt by prompt, so that a machine's slow minutes hit
them alike. Prefill is left out of every arm. `control` is plain decoding again: its distance from 1 is the noise.
A rival with several modes is represented by its fastest. Each --gguf file is run by llama.cpp and by drafthead.
On a CPU, a five-token pass is also timed against a bare sweep over as many bfloat16 weights.

    python benchmarks/decode_speed.py --drafter HEAD HEAD+suffix --data mt_bench.jsonl humaneval.jsonl ... \\
        [--assistant MODEL] [--gguf target-bf16.gguf target-Q8_0.gguf --gguf-head EXPORT]

With `--run`, every run of the benchmark decodes exactly the held-out prompts that a training run evaluated, pooled as
in the `overall` of its report:

    python benchmarks/decode_speed.py --run runs/eagle3 --no-transformers --runs 3
"""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

import torch
from common import in_turns, median_and_range, parser, prompts, start, table
from rivals import Arm, llama_cpp_arms, transformers_arms
from sweep import SWEEP_ROWS, bare_sweep, whole_pass

from drafthead.data.reader import read_conversations
from drafthead.eval.report import open_report
from drafthead.eval.settings import EvalSettings
from drafthead.eval.workloads import RequestBuilder, fingerprints, held_out_workloads
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.options import SAMPLING_OPTIONS, TreeOptions
from drafthead.inference.replay import Recording, record
from drafthead.inference.sequence import Request
from drafthead.kernels.library import kernels_support
from drafthead.model.fused import FusedTarget
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.target import Target
from drafthead.runtime.progress import Progress, say

Run = dict[str, list[float]]  # each arm's tokens a second on each workload

CONTENDER = 0.85  # a mode of llama.cpp stays in the race if it has this share of the fastest's speed in a trial
PASS_CONTEXT, PASS_TURNS = 200, 20


def parse() -> argparse.Namespace:
    arguments = parser(__doc__)
    arguments.add_argument("--drafter", nargs="+", help="one arm each; a+b merges; with --run, its head by default")
    source = arguments.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", nargs="+", type=Path)
    source.add_argument("--run", type=Path, help="a run's folder, to decode the held-out prompts that it evaluated")
    arguments.add_argument("--no-transformers", action="store_true", help="leave out its arms, which are slow")
    arguments.add_argument("--nodes", nargs="+", default=["adaptive"], help="numbers or `adaptive`; one arm each")
    arguments.add_argument("--lookup", nargs="*", type=int, default=[3, 10], help="transformers' prompt lookup lengths")
    arguments.add_argument("--assistant", help="a smaller model, for transformers' assisted generation")
    arguments.add_argument("--gguf", nargs="*", default=[], help="files of the target")
    arguments.add_argument("--gguf-head", help="what `drafthead export --format llamacpp` wrote")
    arguments.add_argument("--gguf-head-chains", nargs="*", type=int, default=[2, 4])
    arguments.add_argument("--gguf-ngram-chains", nargs="*", type=int, default=[3, 10])
    arguments.add_argument("--llama-cpp", help="the folder of llama-server, if it is not on PATH")
    arguments.add_argument("--runs", type=int, default=5)
    arguments.add_argument("--prompts", type=int, default=2, help="per workload and run; each run takes others")
    arguments.add_argument("--max-new-tokens", type=int, default=128)
    options = arguments.parse_args()
    if not (options.drafter or options.run):
        arguments.error("--data needs --drafter")
    return options


def evaluated_requests(run: Path, target: Target) -> list[Request]:
    """The requests of a run's evaluation on held-out prompts, made again from its report's settings."""
    stored = open_report(run)["settings"]
    names = {"limit", "turns", "max_new_tokens", *SAMPLING_OPTIONS} - set(stored.get("logged", ()))
    settings = EvalSettings(**{name: stored[name] for name in names}, stop=tuple(stored["stop"]))
    workloads = held_out_workloads(read_conversations(run / "replies" / "held-out.jsonl"), settings)
    if fingerprints(workloads, stored["by"]) != stored["data"]:
        sys.exit(f"The report of {run} was not measured on its held-out.jsonl. Give its prompts with --data.")
    model_info, requests = target.model_info, []
    builder = RequestBuilder(model_info.chat(stored["template_args"]), model_info.context, settings, stored["seed"])

    def answer(batch: list[Request]) -> list[Recording]:
        requests.extend(batch)
        return record(target, batch, (), 1)

    for row in (row for rows in workloads.values() for row in rows):
        if len(row.turns) == 1:
            requests.append(builder.first_request(row))
        else:  # a later turn follows the target's own replies
            builder.converse([row], answer)
    return requests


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


def report(runs: list[Run], rivals: list[list[str]], shown: Collection[str] = ()) -> None:
    """A ratio is the median over runs of the mean over workloads."""

    def speed(name: str) -> float:
        return statistics.median(statistics.mean(run[name]) for run in runs)

    def ratio(name: str, baseline: str) -> str:
        pairs = (zip(run[name], run[baseline], strict=True) for run in runs)
        return median_and_range([statistics.mean(a / b for a, b in each) for each in pairs])

    baselines = [max(modes, key=speed) for modes in rivals if modes]
    rows = [[name, f"{speed(name):.1f}", *(ratio(name, each) for each in baselines)] for name in shown or runs[0]]
    table(["Decoder", "Tokens/s", *(f"Against {baseline}" for baseline in baselines)], rows)


def contenders(modes: dict[str, Arm], workloads: list[list[Request]]) -> dict[str, Arm]:
    """Those that may be the fastest, by a trial on one prompt of each workload."""
    with Progress("Trying the modes", len(workloads), "prompts") as progress:
        speeds = {name: statistics.mean(each) for name, each in one_run(modes, workloads, progress).items()}
    return {name: arm for name, arm in modes.items() if speeds[name] >= CONTENDER * max(speeds.values())}


def own_arms(target: Target, options: argparse.Namespace, prefix: str = "") -> dict[str, Arm]:
    """Plain decoding comes first."""
    arms = {f"{prefix}plain": engine_arm(target, [], 0)}
    for drafter in options.drafter or [str(options.run / "head")]:
        for size in options.nodes:
            nodes, name = (int(size), f"{size} nodes") if size != "adaptive" else (None, size)
            arms[f"{prefix}{drafter}, {name}"] = engine_arm(target, drafter.split("+"), nodes)
    return arms


def main() -> None:
    options = parse()
    target = start(options)
    if options.run:
        shares = [[evaluated_requests(options.run, target)]] * options.runs
    else:
        needed, length = options.runs * options.prompts, options.max_new_tokens
        workloads = [[Request(prompt, length) for prompt in prompts(path, target, needed)] for path in options.data]
        shares = [[each[run :: options.runs] for each in workloads] for run in range(options.runs)]
    arms, rivals = own_arms(target, options) | {"control": engine_arm(target, [], 0)}, [["plain"]]
    warm_up(arms, target, learners=arms)
    if not options.no_transformers:
        generate, assisted = transformers_arms(target, options.lookup, options.assistant)
        warm_up(slow := {"transformers": generate, **assisted}, target, learners=())
        arms, rivals = slow | arms, [["transformers"], list(assisted), *rivals]
    tables = [(rivals, list(arms))]
    passes = {}
    if isinstance(target, FusedTarget) and kernels_support(torch.empty(0, device=target.device)):
        passes = {"pass": whole_pass(target, PASS_CONTEXT, SWEEP_ROWS), "sweep": bare_sweep(target)}
    chains = {"ngram": options.gguf_ngram_chains, "eagle3": options.gguf_head_chains if options.gguf_head else []}
    with ExitStack() as servers:
        for gguf in options.gguf:
            own = own_arms(load_target(ModelInfo(gguf), device=options.device), options, f"{Path(gguf).stem}, ")
            modes = llama_cpp_arms(servers, options.llama_cpp, gguf, options.gguf_head, chains)
            warm_up(own | modes, target, learners=own)
            modes = contenders(modes, [each[:1] for each in shares[0]])
            arms |= modes | own
            tables.append(([list(modes), list(own)[:1]], [*modes, *own]))
        runs, pass_times = [], []
        with Progress("Timing", sum(len(each) for share in shares for each in share), "prompts") as progress:
            for share in shares:
                runs.append(one_run(arms, share, progress))
                times = in_turns(passes, target.device, PASS_TURNS)
                pass_times.append({name: 1000 * statistics.median(each) for name, each in times.items()})
    for rivals, shown in tables:
        report(runs, rivals, shown)
    if passes:
        milliseconds = [f"{statistics.median(each[name] for each in pass_times):.1f}" for name in passes]
        ratio = median_and_range([each["pass"] / each["sweep"] for each in pass_times])
        table([f"A pass of {SWEEP_ROWS} tokens, ms", "A bare sweep, ms", "Ratio"], [[*milliseconds, ratio]])


if __name__ == "__main__":
    main()
