"""Groups of requests share the batch and the cache. Waits are counted in steps."""

import random
from dataclasses import replace

import pytest
from helpers.common import thorough
from helpers.drafters import DRAFTERS
from helpers.tiny import random_tokens

from drafthead.inference import scheduler
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import NO_DRAFTS, FixedPolicy, fixed_tree
from drafthead.inference.scheduler import Limits
from drafthead.inference.sequence import Request


def request(prompt_tokens, new_tokens, group, seed=0):
    params = SamplingParams(temperature=1.0, seed=seed)
    return Request(random_tokens(prompt_tokens, prompt_tokens), new_tokens, params, frozenset(), group=group)


def plain_engine(target, batch_size, cache_tokens=None, chunk=None):
    cache_bytes = cache_tokens and cache_tokens * target.new_cache().token_bytes
    return Engine(target, None, FixedPolicy(NO_DRAFTS), batch_size, limits=Limits(cache_bytes, chunk))


def steps_until(engine, condition):
    for count in range(2000):
        if condition():
            return count
        engine.step()
    raise AssertionError("It never came about.")


def check_unchanged(target, sequences):
    alone = Engine(target, batch_size=32).run(replace(each.request, group=None) for each in sequences)
    assert [each.tokens for each in sequences] == [each.tokens for each in alone]


@pytest.mark.parametrize("batch_size", [4, 64])
def test_one_token_does_not_wait_for_128_choices_of_another_request(batch_size, target):
    engine = plain_engine(target, batch_size)
    choices = [engine.add(request(20, 6, "many", seed)) for seed in range(128)]
    engine.step(), engine.step()
    short = engine.add(request(9, 1, "one"))
    assert steps_until(engine, lambda: short.finish_reason) == 1 and engine.scheduler.preemptions == 1
    check_unchanged(target, [*engine.finish(choices), short])


def test_groups_get_equal_shares_and_one_group_stays_first_come_first_served(target):
    engine = plain_engine(target, 6)
    first = [engine.add(request(10, 30, "a", seed)) for seed in range(8)]
    engine.step()
    second, third = ([engine.add(request(11, 30, group, seed)) for seed in range(8)] for group in "bc")
    for _ in range(20):
        engine.step()
    assert set(engine.scheduler.running) == {*first[:2], *second[:2], *third[:2]} and engine.scheduler.preemptions == 4


def test_a_list_of_prompts_is_not_prefilled_whole_before_anothers_prompt(target):
    engine = plain_engine(target, 16, chunk=40)
    listed = [engine.add(request(70 + index, 1, "list")) for index in range(12)]
    engine.step()
    other = engine.add(request(90, 1, "other"))
    steps_until(engine, lambda: other.finish_reason)
    assert sum(bool(each.finish_reason) for each in listed) <= 2


@pytest.mark.parametrize(("prompt", "limit"), [(60, 8), (20, 200)], ids=["short by its limit", "short so far"])
def test_in_a_tight_cache_a_short_request_waits_for_neither_a_long_reply_nor_a_long_request(prompt, limit, target):
    engine = plain_engine(target, 8, cache_tokens=270)
    long, queued = engine.add(request(10, 220, "long")), engine.add(request(100, 130, "queued"))
    steps_until(engine, lambda: len(long.tokens) == 100)
    short = engine.add(request(prompt, limit, "short"))
    assert steps_until(engine, lambda: len(short.tokens) == 8) == 8 and not queued.tokens
    check_unchanged(target, engine.finish([long, queued, short]))


def test_a_reply_that_outlasts_its_time_slice_takes_turns_with_a_long_one(target, monkeypatch):
    monkeypatch.setattr(scheduler, "_TIME_SLICE", 8)
    engine = plain_engine(target, 8, cache_tokens=270)
    long = engine.add(request(10, 225, "long"))
    steps_until(engine, lambda: len(long.tokens) == 60)
    short = engine.add(request(5, 30, "short"))
    assert steps_until(engine, lambda: short.finish_reason) <= 60 and 60 < len(long.tokens) < 100


def test_taking_turns_stops_when_too_much_is_prefilled_again(target, monkeypatch):
    monkeypatch.setattr(scheduler, "_TIME_SLICE", 2)
    engine, passes, extend = plain_engine(target, 8, cache_tokens=270), [], target.extend
    monkeypatch.setattr(target, "extend", lambda batch, *rest: passes.append(batch.tokens) or extend(batch, *rest))
    sequences = [engine.add(replace(request(150, 85, "long"), cache_scope=None))]  # it resumes from nothing
    while not sequences[0].finish_reason:
        if len(sequences) == 1 or sequences[-1].finish_reason:
            sequences.append(engine.add(replace(request(20, 2, len(sequences)), cache_scope=None)))
        engine.step()
    needed = sum(each.position for each in sequences)
    assert engine.scheduler.preemptions and sum(each.numel() for each in passes) < 1.25 * needed + 2 * 270


def test_without_groups_nothing_is_preempted_for_a_newcomer(target):
    engine = plain_engine(target, 8, cache_tokens=270)
    long = engine.add(request(10, 220, None))
    steps_until(engine, lambda: len(long.tokens) == 100)
    short = engine.add(request(60, 8, None))
    steps_until(engine, lambda: short.tokens)
    assert long.finish_reason and not engine.scheduler.preemptions


def test_a_stream_of_short_requests_starves_no_long_one(target, monkeypatch):
    monkeypatch.setattr(scheduler, "_TIME_SLICE", 16)
    engine = plain_engine(target, 4, cache_tokens=270)
    longs, shorts = [engine.add(request(10 + index, 220, f"long {index}")) for index in range(2)], []

    def keep_asking():
        while sum(not each.finish_reason for each in shorts) < 3:
            shorts.append(engine.add(request(30, 10 + len(shorts) % 7, len(shorts))))
        return all(each.finish_reason for each in longs)

    assert steps_until(engine, keep_asking) < 2 * 440 and len(shorts) > 12
    check_unchanged(target, longs)


@pytest.mark.parametrize(
    ("name", "kind", "seed"),
    [
        ("llama", "eagle3", 0),
        thorough("lfm2", "ngram", 1),
        *(thorough("llama", "merged", seed) for seed in range(2, 12)),
    ],
)
def test_any_traffic_ends_with_the_same_tokens_in_the_same_steps(name, kind, seed, target_of, monkeypatch):
    monkeypatch.setattr(scheduler, "_EXPECTED_REPLY", 12)
    monkeypatch.setattr(scheduler, "_TIME_SLICE", 3)
    target = target_of(name)

    def serve():
        luck, drafter, sequences, trace = random.Random(seed), DRAFTERS[kind](target), [], []
        budget = 300 * Engine(target, drafter).kv.token_bytes + 6 * target.new_cache().sequence_bytes
        engine = Engine(target, drafter, FixedPolicy(fixed_tree(3)), 5, limits=Limits(budget, 32))
        for group in range(14):
            sizes = luck.choice([3, 20, 45, 110]), luck.choice([1, 6, 40])
            sequences += [engine.add(request(*sizes, group, index)) for index in range(luck.choice([1, 1, 4]))]
            trace += [[each.slot for each in engine.step()] for _ in range(luck.randrange(8))]
        trace += [[each.slot for each in advanced] for advanced in engine.steps(sequences)]
        kv = engine.kv
        assert engine.scheduler.preemptions and not engine.scheduler.waiting.groups
        assert kv.allocator.free_pages + len(kv.prefix_cache.idle) == kv.allocator.capacity - 1
        return sequences, trace

    sequences, trace = serve()
    check_unchanged(target, sequences)
    assert trace == serve()[1]
