"""Throughput and latency by the number of concurrent requests. Each client asks again as soon as it is answered.

`policies` runs the server's engine with plain decoding, fixed trees and adaptive speculation. The arms take turns
step by step, each on a clock of its own, so that a machine's slow seconds hit them alike. `control` is plain
decoding again: its distance from 1 is the noise. The fixed trees race, and the first to finish is the best;
one that falls a quarter behind the leader is stopped early.

`servers` streams the same requests over HTTP from `drafthead serve`, from the same without a drafter, and from
llama.cpp's server, which is started for each load with as many slots as there are clients. The servers take turns, each
turn with new prompts, and a ratio is the median over the turns. `--target` may be the GGUF file too.

    python benchmarks/serving.py policies --drafter runs/eagle3/head --data prompts.jsonl
    python benchmarks/serving.py servers  --drafter runs/eagle3/head --data prompts.jsonl --gguf target.gguf
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path

import httpx
import torch
from common import median_and_range

from drafthead.data.conversation import Dialogue
from drafthead.data.reader import read_conversations
from drafthead.eval.report import environment
from drafthead.formats.stored import StoredHead, open_stored
from drafthead.inference.adaptive import MOST_NODES, AdaptivePolicy
from drafthead.inference.decoder import DecoderPlan
from drafthead.inference.drafters.base import Drafter
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.engine import Engine
from drafthead.inference.options import TreeOptions
from drafthead.inference.policy import fixed_tree
from drafthead.inference.scheduler import Limits
from drafthead.inference.sequence import Request, SequenceState
from drafthead.inference.server.http_server import kv_cache_bytes, limit_onednn_cache
from drafthead.inference.server.settings import ServerSettings
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.target import Target
from drafthead.pipeline.recipe import load_recipe
from drafthead.runtime import process
from drafthead.runtime.ports import reserve_port

COLUMNS = "Tokens/s | First token, median s | Latency, median s | Latency, 95th percentile s"


@dataclass
class Timings:
    tokens: int = 0
    seconds: float = 0.0
    first_tokens: list[float] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    def __add__(self, other: "Timings") -> "Timings":
        return Timings(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def cells(self) -> str:
        first, usual = statistics.median(self.first_tokens), statistics.median(self.latencies)
        slow = statistics.quantiles(self.latencies, n=20, method="inclusive")[-1]
        return f"{self.speed:.1f} | {first:.2f} | {usual:.2f} | {slow:.2f}"


class Arm:
    def __init__(self, engine: Engine, requests: Sequence[Request], clients: int) -> None:
        self.engine, self.timings, self.replies = engine, Timings(), list[SequenceState]()
        self._unsent, self._clients, self._sent_at = deque(requests), clients, dict[SequenceState, float]()
        self._most_tokens = sum(request.max_new_tokens for request in requests)

    @property
    def finished(self) -> bool:
        return not self._unsent and not self._sent_at

    @property
    def progress(self) -> float:
        return (self.timings.tokens + sum(len(each.tokens) for each in self._sent_at)) / self._most_tokens

    def step(self) -> None:
        timings, started = self.timings, time.perf_counter()
        while self._unsent and len(self._sent_at) < self._clients:
            self._sent_at[self.engine.add(self._unsent.popleft())] = timings.seconds
        advanced = self.engine.step()
        timings.seconds += time.perf_counter() - started
        for sequence in advanced:
            if not sequence.accepted:
                timings.first_tokens.append(timings.seconds - self._sent_at[sequence])
            if sequence.finish_reason:
                timings.latencies.append(timings.seconds - self._sent_at.pop(sequence))
                timings.tokens += len(sequence.tokens)
                self.replies.append(sequence)

    def give_up(self) -> None:
        for sequence in self._sent_at:
            self.engine.abort(sequence)

    def cells(self) -> str:
        rounds = [accepted for reply in self.replies for accepted in reply.accepted]
        nodes = sum(reply.drafted for reply in self.replies) / len(rounds)
        return f"{self.timings.cells()} | {nodes:.1f} | {1 + statistics.fmean(rounds):.2f}"


def race(engines: dict[str, Engine], requests: Sequence[Request], clients: int) -> dict[str, Arm]:
    arms = {name: Arm(engine, requests, clients) for name, engine in engines.items()}
    while going := [name for name, arm in arms.items() if not arm.finished]:
        name = min(going, key=lambda name: arms[name].timings.seconds)
        arms[name].step()
        fixed = {name: arm for name, arm in arms.items() if name.startswith("fixed")}
        leader = max(fixed.values(), key=lambda arm: (arm.finished, arm.progress, -arm.timings.seconds))
        for name, arm in fixed.items():
            had_as_long = arm.timings.seconds > leader.timings.seconds
            if had_as_long and (leader.finished or (leader.progress > 0.3 and arm.progress < 0.75 * leader.progress)):
                arms.pop(name).give_up()
    return arms


def untrained(name: str, target: Target) -> Drafter:
    """The same head, with its layers' weights drawn afresh."""
    stored = open_stored(name)
    assert isinstance(stored, StoredHead), "--drafter must be a head"
    head = stored.load(target.model_info)
    torch.manual_seed(0)
    for module in head.modules():
        if isinstance(module, torch.nn.Linear) and module is not head.lm_head:
            module.reset_parameters()
    return head_drafter(head, target)


def compare_policies(options: argparse.Namespace, model_info: ModelInfo, loads: dict[int, list[Request]]) -> None:
    target, batch = load_target(model_info, options.dtype, options.device), max(loads)
    settings = ServerSettings()
    limits = Limits(kv_cache_bytes(settings, target.device), settings.prefill_chunk)

    def engine(drafters: list[str], nodes: int | None = None) -> Engine:
        return DecoderPlan(model_info, drafters, TreeOptions(nodes=nodes), adaptive=True).engine(
            target, batch, limits=limits
        )

    engines = {"plain": engine([]), "control": engine([])}
    engines |= {f"fixed, {nodes} nodes": engine([options.drafter], nodes) for nodes in options.nodes}
    engines["adaptive"] = engine([options.drafter])
    policy = AdaptivePolicy(fixed_tree(MOST_NODES))
    engines["adaptive, untrained"] = Engine(target, untrained(options.drafter, target), policy, batch, limits=limits)
    for each in engines.values():  # the policies learn everything else while they are timed
        each.run([Request(model_info.chat().encode_prompt([{"role": "user", "content": "Tell me a story."}]), 4)])

    print(json.dumps(environment(target)))
    print(f"| Clients | Decoder | {COLUMNS} | Nodes a round | Tokens a round | Against plain | Against the better |")
    print("|--:|---|" + "--:|" * 8)
    for clients, requests in loads.items():
        arms = race(engines, requests, clients)
        plain = arms["plain"].timings.speed
        better = max(plain, *(arm.timings.speed for name, arm in arms.items() if name.startswith("fixed")))
        for name, arm in arms.items():
            # An untrained head's fixed tree does plain decoding's work and more, so there plain is the better.
            ratio = {"adaptive": arm.timings.speed / better, "adaptive, untrained": arm.timings.speed / plain}.get(name)
            against = f"{arm.timings.speed / plain:.2f} | {f'{ratio:.2f}' if ratio else ''}"
            print(f"| {clients} | {name} | {arm.cells()} | {against} |", flush=True)


@contextmanager
def serving(command: Sequence[object]) -> Iterator[int]:
    """Yields the port of a server that has answered a first request."""
    holder = reserve_port()
    port = holder.getsockname()[1]
    arguments = [str(each) for each in (*command, "--host", "127.0.0.1", "--port", port)]
    with holder, subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None, f"This did not start: {' '.join(arguments)}"
                with suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                        break
                time.sleep(0.2)
            asyncio.run(ask_all(port, [Request([5, 6, 7], 16)], 1))
            yield port
        finally:
            server.terminate()


async def ask(port: int, request: Request, timings: Timings) -> None:
    """The client shares the server's cores, so it reads from a bare socket and parses nothing but the usage."""
    settings = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"prompt": request.prompt, "max_tokens": request.max_new_tokens, **settings})
    head = f"Host: 127.0.0.1\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    sent = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**26)
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    await reader.readuntil(b"data: {")
    timings.first_tokens.append(time.perf_counter() - sent)
    events = await reader.readuntil(b"data: [DONE]")
    timings.latencies.append(time.perf_counter() - sent)
    timings.tokens += int(re.findall(rb'"completion_tokens": ?(\d+)', events)[-1])
    writer.close()


async def ask_all(port: int, requests: Sequence[Request], clients: int) -> Timings:
    async def client() -> None:
        for request in unsent:
            await ask(port, request, timings)

    unsent, timings, started = iter(requests), Timings(), time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    timings.seconds = time.perf_counter() - started
    return timings


def compare_servers(options: argparse.Namespace, loads: dict[int, list[Request]]) -> None:
    longest = max(len(request.prompt) + request.max_new_tokens for each in loads.values() for request in each)
    plain = [sys.executable, "-m", "drafthead", "serve", "--target", options.target, "--dtype", options.dtype]
    plain += ["--device", options.device, "--max-batch", max(32, *loads), "--cache-gb", options.cache_gb]
    ours = "drafthead serve"
    print(f"| Clients | Server | {COLUMNS} | {ours} against it |\n|--:|---|" + "--:|" * 5)
    with serving([*plain, "--drafter", options.drafter]) as with_drafter, serving(plain) as without_drafter:
        for clients, requests in loads.items():
            with ExitStack() as stack:
                ports = {ours: with_drafter, "without a drafter": without_drafter}
                for gguf in options.gguf:
                    sizes = ["-np", clients, "-c", clients * (longest + 32), "-t", torch.get_num_threads()]
                    command = [options.llama_server, "-m", gguf, *sizes]
                    ports[f"llama.cpp, {gguf.stem}"] = stack.enter_context(serving(command))
                turns = [
                    {
                        name: asyncio.run(ask_all(port, requests[turn :: options.turns], clients))
                        for name, port in ports.items()
                    }
                    for turn in range(options.turns)
                ]
            for name in ports:
                ratios = median_and_range([turn[ours].speed / turn[name].speed for turn in turns]) * (name != ours)
                cells = sum((turn[name] for turn in turns), Timings()).cells()
                print(f"| {clients} | {name} | {cells} | {ratios} |", flush=True)


def requests_by_load(options: argparse.Namespace, model_info: ModelInfo) -> dict[int, list[Request]]:
    """No prompt comes twice, and replies are cut at different lengths, so that they do not all end together."""
    turns = options.turns if options.what == "servers" else 1
    counts = {clients: turns * max(round(clients * options.per_client), options.least) for clients in options.clients}
    files, chat = [read_conversations(path) for path in options.data], model_info.chat()
    needed = -(-sum(counts.values()) // len(files))
    rows = (rows[index * len(rows) // needed] for index in range(needed) for rows in files)
    shares = [share for share in (0.75, 1.0, 1.25) for _ in range(turns)]
    return {
        clients: [
            Request(Dialogue(next(rows), chat).prompt(), round(options.new_tokens * shares[index % len(shares)]))
            for index in range(count)
        ]
        for clients, count in counts.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["policies", "servers"])
    parser.add_argument("--target", default=load_recipe("eagle3").target)
    parser.add_argument("--drafter", required=True, help="a head")
    parser.add_argument("--data", nargs="+", type=Path, required=True)
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--nodes", nargs="+", type=int, default=[4, 8, 16, 32])
    parser.add_argument("--per-client", type=float, default=3, help="requests at each load")
    parser.add_argument("--least", type=int, default=12, help="requests at any load")
    parser.add_argument("--new-tokens", type=int, default=128, help="the mean limit of a reply")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--gguf", nargs="+", type=Path, default=[], help="the target for llama.cpp; one server each")
    parser.add_argument("--turns", type=int, default=3, help="of each server at each load")
    parser.add_argument("--cache-gb", type=float, default=2, help="of each of our two servers")
    parser.add_argument("--llama-server", default="llama-server")
    options = parser.parse_args()
    process.start(sys.stderr)
    limit_onednn_cache()
    model_info = ModelInfo(options.target)
    loads = requests_by_load(options, model_info)
    if options.what == "policies":
        compare_policies(options, model_info, loads)
    else:
        compare_servers(options, loads)


if __name__ == "__main__":
    main()
