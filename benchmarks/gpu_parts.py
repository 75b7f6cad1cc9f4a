"""The parts of gpu.py. Each yields its results as soon as it has them, since it may run out of time."""

import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import seconds
from gpu_workload import (
    ScriptedDrafter,
    ScriptedReplies,
    Sizes,
    conversations,
    random_head,
    random_length,
    random_target,
    random_tokens,
)

from drafthead.data.packing import padded_length
from drafthead.data.settings import DataSettings
from drafthead.inference.adaptive import MOST_NODES
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.engine import Engine
from drafthead.inference.ladder import LadderPolicy
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import FixedPolicy, Policy, fixed_tree
from drafthead.inference.scheduler import Limits
from drafthead.inference.sequence import Request, SequenceState
from drafthead.kernels.gpu.benchmark import ModelSizes, compare_kernels
from drafthead.kernels.gpu.trials import Workload
from drafthead.model.attention import DenseAttention
from drafthead.model.packed import PackedBatch
from drafthead.model.target import Target
from drafthead.pipeline.job import TargetSize
from drafthead.runtime.distributed import Ranks
from drafthead.training.cost import HeadCost
from drafthead.training.loss import Objective
from drafthead.training.strategies import DDPStrategy

Results = Iterator[dict[str, Any]]

TREE = fixed_tree(16, 5)
SAMPLINGS = {
    "greedy": SamplingParams(),
    "sampled": SamplingParams(temperature=0.7, seed=1),
    "filtered": SamplingParams(temperature=0.7, top_p=0.9, top_k=50, seed=2),
}
_WARM_UP_ROUNDS = 3
_COUNTED = ("host_waits", "eager_launches", "graph_launches")


class OutOfTime(BaseException):
    """It is no Exception, which the product would take for a kernel that has failed."""


@dataclass
class Bench:
    target: Target
    sizes: Sizes
    fake: Any  # the fake device of a rehearsal, or None

    def median_seconds(self, work: Callable[[], object], times: int = 5) -> float:
        work()
        return statistics.median(seconds(work, self.target.device) for _ in range(times))

    def request(self, prompt: int, reply: int, sampling: SamplingParams, luck: random.Random) -> Request:
        return Request(random_tokens(self.target, prompt, luck), reply, sampling, end_tokens=frozenset())

    def scripted_engine(self, policy: Policy, batch_size: int = 1, limits: Limits | None = None) -> Engine:
        drafter = ScriptedDrafter(head_drafter(random_head(self.target)[0], self.target), self.target.vocab_size)
        return Engine(self.target, drafter, policy, batch_size, limits=limits)


def _add_scripted(engine: Engine, plain: SequenceState) -> SequenceState:
    assert isinstance(engine.drafter, ScriptedDrafter)
    sequence = engine.add(plain.request)
    engine.drafter.texts[sequence.slot] = plain.span(0, plain.position)
    return sequence


def kernels(bench: Bench) -> Results:
    config, sizes = bench.target.model_info.config, bench.sizes
    heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    model = ModelSizes(config.hidden_size, config.intermediate_size, *heads, config.vocab_size)
    for batch, nodes in ((1, 1), (1, 1 + TREE.nodes), (sizes.batch_size, 1)):
        workload = Workload(batch, nodes, sizes.context)
        for each in compare_kernels(DenseAttention, model, workload, bench.target.device, bench.target.dtype):
            fields = each._asdict()
            yield {"fell_back_because": fields.pop("error"), **workload._asdict(), **fields}


def rounds(bench: Bench) -> Results:
    """Rounds at batch 1, by the host's clock."""
    target, sizes = bench.target, bench.sizes
    size = TargetSize.of(target.model_info)
    # A sum over the output layer shows how fast memory can be read. A pass reads only a row of the embedding.
    weight_bytes = size.bytes(target.dtype) - target.output.weight.nbytes
    matrix = target.output.weight
    read_seconds = bench.median_seconds(lambda: [matrix.sum() for _ in range(10)]) / 10 * weight_bytes / matrix.nbytes
    plain_engine, engine = Engine(target), bench.scripted_engine(FixedPolicy(TREE))

    def time_rounds(engine: Engine, sequence: SequenceState) -> tuple[float, dict[str, float]]:
        while len(sequence.accepted) < _WARM_UP_ROUNDS:
            engine.step()
        counts = Counter(bench.fake.counts if bench.fake else {})
        before, timings = engine.round_seconds, []
        for _ in range(sizes.rounds):
            started = time.perf_counter()
            engine.step()  # it ends by reading the device's result
            timings.append(time.perf_counter() - started)
        phases = {
            f"{name}_ms": 1000 * spent / sizes.rounds for name, spent in vars(engine.round_seconds - before).items()
        }
        if bench.fake:
            phases |= {
                f"{name}_per_round": (bench.fake.counts[name] - counts[name]) / sizes.rounds for name in _COUNTED
            }
        engine.finish([sequence])
        return statistics.median(timings), phases

    for name, sampling in SAMPLINGS.items():
        length = (1 + TREE.depth) * (sizes.rounds + _WARM_UP_ROUNDS + 1)
        plain = plain_engine.add(bench.request(sizes.context, length, sampling, random.Random(0)))
        plain_seconds, phases = time_rounds(plain_engine, plain)
        speed = {"round_ms": 1000 * plain_seconds, "tokens_per_second": 1 / plain_seconds}
        yield {"decoder": "plain", "sampling": name, **speed, "against_reading_weights": plain_seconds / read_seconds}
        round_seconds, phases = time_rounds(engine, sequence := _add_scripted(engine, plain))
        tokens = 1 + statistics.fmean(sequence.accepted)
        speed = {"round_ms": 1000 * round_seconds, "tokens_per_second": tokens / round_seconds}
        yield {
            "decoder": "eagle3",
            "sampling": name,
            **speed,
            "against_plain_round": round_seconds / plain_seconds,
            "tokens_per_round": tokens,
            "differs": sequence.tokens != plain.tokens,
            **phases,
        }


def exactness(bench: Bench) -> Results:
    """Random weights give many near-ties, so one bit that depends on the pass soon changes a reply."""
    target, sizes, luck = bench.target, bench.sizes, random.Random(0)
    samplings = [*SAMPLINGS.values()] * sizes.exact_replies
    requests = [
        bench.request(random_length(sizes.context, luck), sizes.reply // 3, sampling, luck)
        for sampling in samplings[: sizes.exact_replies]
    ]
    alone = Engine(target).run(requests)

    def compared(setting: str, replies: Sequence[SequenceState]) -> dict[str, Any]:
        differing = sum(reply.tokens != plain.tokens for reply, plain in zip(replies, alone, strict=True))
        return {"setting": setting, "replies": len(replies), "differing_replies": differing}

    for setting, batch_size in (("trees", 1), ("trees in a batch", len(requests))):
        engine = bench.scripted_engine(FixedPolicy(TREE), batch_size)
        yield compared(setting, engine.finish([_add_scripted(engine, plain) for plain in alone]))
    engine = Engine(target, batch_size=len(requests), limits=Limits(prefill_chunk=sizes.prompt + 1))
    yield compared("a batch with chunked prefill", engine.run(requests))
    yield compared("cached prefixes", engine.run(requests))

    def step_seconds(target: Target, batch_size: int) -> float:
        engine = Engine(target, batch_size=batch_size)
        for _ in range(batch_size):
            engine.add(bench.request(2, sizes.reply, SAMPLINGS["greedy"], luck))
        engine.step()
        return bench.median_seconds(engine.step, times=min(sizes.rounds, 15))

    inexact = random_target(sizes, Path(target.model_info.name), exact=False)
    for rows in (1, 1 + TREE.nodes, sizes.batch_size):
        yield {"rows": rows, "against_the_fastest_matmuls": step_seconds(target, rows) / step_seconds(inexact, rows)}


def training(bench: Bench) -> Results:
    """Steps on samples of varied lengths, with the target's pass, as a run that keeps no features makes them."""
    target, sizes, luck = bench.target, bench.sizes, random.Random(0)
    torch.cuda.reset_peak_memory_stats()
    head, train = random_head(target)
    layers = {*head.taps, target.last_layer}
    strategy = DDPStrategy(Objective(head, target), train, Ranks(target.device))
    square = torch.randn(sizes.matrix_side, sizes.matrix_side, dtype=target.dtype, device=target.device)
    matrix_rate = 2 * sizes.matrix_side**3 / bench.median_seconds(lambda: square @ square)
    size, cost = TargetSize.of(target.model_info), HeadCost(head, train, target.dtype)

    def step(samples: Sequence[tuple[torch.Tensor, torch.Tensor]], length: int) -> None:
        packed = PackedBatch.of(samples, padded_length(length), target.device)
        losses.append(strategy.accumulate(packed, target.features(packed, layers), 1 / length, True))
        strategy.step(1e-4)

    losses, steps = [], []
    for _ in range(1 + sizes.training_steps):
        samples, length = [], 0
        while True:
            prompt, reply = random_length(sizes.prompt, luck), random_length(sizes.reply, luck)
            if (length := length + prompt + reply) > sizes.training_tokens:
                break
            tokens = torch.tensor(random_tokens(target, prompt + reply, luck))
            samples.append((tokens, torch.arange(prompt + reply) >= prompt))
        length, replies = length - prompt - reply, sum(int(supervised.sum()) for _, supervised in samples)
        flops = cost.flops(replies, 0) + 2 * (size.active - size.embeddings) * length
        steps.append((length, flops, seconds(partial(step, samples, length), target.device)))
    tokens, flops, spent = map(sum, zip(*steps[1:], strict=True))  # the first step builds kernels
    yield {
        "tokens_per_second": tokens / spent,
        "share_of_matrix_rate": flops / spent / matrix_rate,
        "matrix_tflops": matrix_rate / 1e12,
        "step_seconds": [round(each[2], 3) for each in steps],
        "losses_are_finite": bool(torch.stack(losses).isfinite().all()),
        "peak_gb": torch.cuda.max_memory_allocated() / 1e9,
    }


def shard(bench: Bench) -> Results:
    """A run's own reply writer. A run of this size keeps no features."""
    target, sizes = bench.target, bench.sizes
    cache_gb = _cache_bytes(bench, 0.8) / 1e9
    settings = DataSettings(max_new_tokens=4 * sizes.reply, batch_size=sizes.batch_size, cache_gb=cache_gb)
    builder = ScriptedReplies(settings, target.model_info.chat(), max_length=32 * sizes.reply, seed=0)
    rows, batch_sizes = conversations(target, 3 * sizes.batch_size, sizes), list[int]()
    torch.cuda.reset_peak_memory_stats()
    before, started, samples = torch.cuda.memory_allocated(), time.perf_counter(), None
    with suppress(OutOfTime):  # the rate so far is a result too
        samples = builder.generate(rows, target, (), batch_sizes.append)
    spent = time.perf_counter() - started
    yield {
        "finished": samples is not None,
        "reply_tokens": sum(batch_sizes),
        "tokens_per_second": sum(batch_sizes) / spent,
        "mean_batch_size": statistics.fmean(batch_sizes),
        "cache_gb": cache_gb,
        "peak_gb_above_weights": (torch.cuda.max_memory_allocated() - before) / 1e9,
    }


def changing_batch(bench: Bench) -> Results:
    """A server's engine and policy under a load that rises and falls. A round that captures a graph counts as eager."""
    target, sizes, luck = bench.target, bench.sizes, random.Random(0)
    requests = [
        bench.request(random_length(sizes.prompt, luck), random_length(sizes.reply, luck), sampling, luck)
        for sampling in [*SAMPLINGS.values()] * sizes.server_batch_size
    ]
    plain = Engine(target, batch_size=len(requests)).run(replace(each, cache_scope=None) for each in requests)
    limits = Limits(_cache_bytes(bench, 0.3), prefill_chunk=256)
    for name, policy in (("adaptive", LadderPolicy(fixed_tree(MOST_NODES))), ("fixed", FixedPolicy(TREE))):
        engine = bench.scripted_engine(policy, sizes.server_batch_size, limits)
        for period in ("warming up", "warm"):
            yield {"policy": name, "period": period, **_serve(engine, plain, sizes, luck)}


def _serve(engine: Engine, plain: Sequence[SequenceState], sizes: Sizes, luck: random.Random) -> dict[str, Any]:
    counts, scheduler = engine.runner.graphs.counts, engine.scheduler
    counts.clear()
    clients, batch_sizes, tokens, started = 1, [], 0, time.perf_counter()
    while counts.total() < sizes.server_rounds:
        if luck.random() < 10 / sizes.reply:  # few clients are the usual case
            clients = round(luck.triangular(1, sizes.server_batch_size, 1))
        while len(scheduler.admitted) + len(scheduler.waiting) < clients:
            _add_scripted(engine, luck.choice(plain))
        rounds_before, advanced = counts.total(), engine.step()
        if counts.total() > rounds_before:
            batch_sizes.append(len(advanced))
            tokens += sum(1 + each.accepted[-1] for each in advanced)
    return {
        "rounds": dict(counts),
        "eager_share": 1 - counts["replayed"] / counts.total(),
        "mean_batch_size": statistics.fmean(batch_sizes),
        "tokens_per_second": tokens / (time.perf_counter() - started),
    }


def _cache_bytes(bench: Bench, share: float) -> int:
    """A share of the free memory. The fake device's is the host's, which a tiny target does not need."""
    return 50_000_000 if bench.fake else int(share * torch.cuda.mem_get_info()[0])


# With each part's time limit in seconds. With a minute to start, three runs of eight minutes hold them all.
PARTS: dict[str, tuple[Callable[[Bench], Results], int]] = {
    "kernels": (kernels, 240),
    "rounds": (rounds, 180),
    "exactness": (exactness, 180),
    "training": (training, 240),
    "shard": (shard, 180),
    "changing_batch": (changing_batch, 240),
}
