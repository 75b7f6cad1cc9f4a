"""Measures speed for a few seconds: of a device on plain products, or of the loaded target and a head on real work."""

import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import torch

from drafthead.heads.base import Head
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.sequence import Request
from drafthead.model.device import synchronize
from drafthead.model.linear import library_product
from drafthead.model.packed import PackedBatch
from drafthead.model.target import Target
from drafthead.pipeline.estimate import H100, TWO_CORES, DeviceRates, Estimate, Speeds, untrained_head
from drafthead.pipeline.recipe import Recipe
from drafthead.runtime.distributed import Ranks
from drafthead.training.loss import Objective, SampledSoftmax
from drafthead.training.strategies import DDPStrategy

_LONGEST_SAMPLE, _LONGEST_CONTEXT = 2048, 1024  # longer ones would take more than a few seconds on a CPU
_UNSHARED_CONTEXT = 8
_FEWEST_REPEATS, _MOST_REPEATS = 3, 24
_PRODUCT_SECONDS, _WORK_SECONDS = 0.15, 1.5  # how long each kind of timing goes on
_MATRIX_BYTES = 64 << 20  # larger than most processors' caches
_PROBE_SHARE = 0.05  # of the run, at most


def measure_rates(device: torch.device, dtype: torch.dtype) -> DeviceRates:
    """Time products of many rows and of one. This needs no model, so `--plan` can do it."""
    width, rows = (1024, 256) if device.type == "cpu" else (4096, 4096)
    weight = torch.ones(_MATRIX_BYTES // dtype.itemsize // width, width, dtype=dtype, device=device)
    narrow, x = library_product(weight[:width].clone()), weight[:rows].clone()
    flops = 2 * len(x) * width * width / _seconds(lambda: narrow(x), device, _PRODUCT_SECONDS)
    if device.type == "cuda":  # a real pass reaches about half of one large product's rate
        return replace(H100, flops=flops / 2, bandwidth=H100.bandwidth * min(flops / 2 / H100.flops, 1.5))
    bandwidth = _MATRIX_BYTES / _seconds(weight.sum, device, _PRODUCT_SECONDS)
    return replace(TWO_CORES, flops=flops, bandwidth=bandwidth)


def measure_speeds(estimate: Estimate, load_target: Callable[[], Target], ranks: Ranks) -> Speeds:
    """Time the run's own kinds of work, unless that would be a noticeable part of it. All ranks must call this."""
    recipe, lengths = estimate.recipes[0], estimate.lengths
    calculated = estimate.calculated_speeds(H100 if estimate.job.hardware.is_gpu else TWO_CORES)
    sample = int(max(min(lengths.sample, _LONGEST_SAMPLE), 2))
    whole = 3600 * recipe.hours if recipe.hours else estimate.whole_seconds(calculated)
    if not recipe.hours and _PROBE_SHARE * whole < _FEWEST_REPEATS * _WORK_SECONDS * 3:
        return calculated
    # An engine's memory is not to be taken by a target that is loaded only to be timed.
    if recipe.data.runs_in_vllm or 6 * sample * calculated.prefill_token > _PROBE_SHARE * whole:
        rates = ranks.all_gather(measure_rates(ranks.device, estimate.job.dtype))[0]
        return estimate.calculated_speeds(rates)

    target = load_target()
    prefill = _prefill_token(target, sample, ranks)
    batch = min(recipe.data.batch_size, recipe.data.shard_size, estimate.job.data.rows or recipe.data.batch_size)
    decode_pass, decode_token = calculated.decode_pass, calculated.decode_token
    context = int(min(lengths.history + lengths.reply / 2, _LONGEST_CONTEXT, target.model_info.context // 2))
    if target.model_info.chains_only and target.runs_batches:  # its sequences share no prefix, so each reads it all
        context = min(context, _UNSHARED_CONTEXT)
    alone = _decode_pass(target, 1, context, ranks)
    if batch > 1 and recipe.data.replies == "generate" and target.runs_batches:
        decode_token = max(_decode_pass(target, batch, context, ranks) - alone, 0) / (batch - 1)
        decode_pass = max(alone - decode_token, 0)
    else:  # the target answers one prompt at a time, or only evaluation decodes
        decode_pass, decode_token = 0, alone
    if estimate.job.zero_stage:  # a whole head may not fit on a rank
        train = [each * prefill / calculated.prefill_token for each in calculated.train_token]
    else:
        train = [_train_token(each, estimate, target, sample, ranks) for each in estimate.recipes]
    return ranks.all_gather(Speeds(decode_pass, decode_token, prefill, train))[0]


def _seconds(work: Callable[[], object], device: torch.device, duration: float, ranks: Ranks | None = None) -> float:
    """The median time of `work`, after one call that builds its kernels. `ranks` all stop when the first one does."""
    timings: list[float] = []
    while len(timings) <= _MOST_REPEATS:
        started = time.perf_counter()
        work()
        synchronize(device)
        timings.append(time.perf_counter() - started)
        is_enough = len(timings) > _FEWEST_REPEATS and sum(timings[1:]) > duration
        if any(ranks.all_gather(is_enough)) if ranks else is_enough:
            break
    return median(timings[1:])


def _random_tokens(target: Target, count: int) -> torch.Tensor:
    return torch.randint(target.vocab_size, (count,), generator=torch.Generator().manual_seed(0))


def _prefill_token(target: Target, sample: int, ranks: Ranks) -> float:
    tokens = _random_tokens(target, sample)
    packed = PackedBatch.of([(tokens, torch.ones(sample, dtype=torch.bool))], sample, target.device)
    return _seconds(lambda: target.features(packed, [target.last_layer]), target.device, _WORK_SECONDS, ranks) / sample


def _decode_pass(target: Target, batch: int, context: int, ranks: Ranks) -> float:
    """The sequences share one prompt, so a single prefill gives all of them a cache of the usual length."""
    engine, prompt = Engine(target, batch_size=batch), _random_tokens(target, max(context, 1)).tolist()
    sequences = [
        engine.add(Request(prompt, _MOST_REPEATS + 3, SamplingParams(temperature=0.7 * (row % 2)), frozenset()))
        for row in range(batch)
    ]
    while not all(sequence.tokens for sequence in sequences):
        engine.step()
    return _seconds(engine.step, target.device, _WORK_SECONDS, ranks)


def _train_token(recipe: Recipe, estimate: Estimate, target: Target, sample: int, ranks: Ranks) -> float:
    """One optimizer step on one micro-batch, with the usual share of prompt tokens."""
    train, lengths = recipe.train, estimate.lengths
    tokens = min(estimate.step_tokens(recipe) / ranks.world_size, train.micro_batch_tokens)
    count = max(round(tokens / sample), 1)
    supervised = torch.arange(sample) >= max(int(sample * lengths.prompt / lengths.turn), 1)
    ids = _random_tokens(target, count * sample)
    packed = PackedBatch.of([(each, supervised) for each in ids.split(sample)], count * sample, target.device)
    head: Head = untrained_head(recipe.head, target.model_info).to(target.device)
    features = {
        layer: torch.randn(count * sample, head.shape.hidden_size, device=target.device, dtype=target.dtype)
        for layer in head.taps
    }
    features[target.last_layer] = torch.randn(
        count * sample, target.output.stored.shape[1], device=target.device, dtype=target.dtype
    )
    vocabulary, counts = head.vocabulary.cpu(), torch.ones(head.shape.vocab_size)
    candidates = SampledSoftmax(vocabulary, counts, train.loss_tokens).candidates(vocabulary[:1], 0)
    strategy = DDPStrategy(
        Objective(head, target, train.recomputes(lengths.longest_sample)), train, Ranks(target.device)
    )

    def step() -> None:
        strategy.accumulate(packed, features, 1 / len(ids), True, candidates)
        strategy.step(0.0)

    return _seconds(step, target.device, 2 * _WORK_SECONDS, ranks) / len(ids)
