"""Sequences that join and leave, long prompts, a cache too small for all, and passes that fail."""

import gc
import weakref

import pytest
import torch
from helpers.common import thorough
from helpers.drafters import DRAFTERS
from helpers.tiny import random_tokens

from drafthead.inference import scheduler
from drafthead.inference.adaptive import AdaptivePolicy
from drafthead.inference.drafters.draft_model import ModelDrafter
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import NO_DRAFTS, FixedPolicy, Policy, fixed_tree
from drafthead.inference.sampler import Sampler, rejection
from drafthead.inference.scheduler import Limits
from drafthead.inference.sequence import Request
from drafthead.kernels.attention import PAGE_SIZE
from drafthead.model import attention
from drafthead.runtime.errors import InputError, RunError

ALL_DRAFTERS = DRAFTERS | {"draft model": lambda target: ModelDrafter(target, target)}
LIKE_ANOTHER = ("eagle3.1", "eagle", "mtp", "dflash with markov", "merged")
SAMPLINGS = [
    SamplingParams(),
    SamplingParams(temperature=0.8, seed=1),
    SamplingParams(temperature=1.1, top_k=20, seed=2),
    SamplingParams(temperature=0.7, top_p=0.9, repetition_penalty=1.2, seed=3),
]
REQUESTS = [Request(random_tokens(2 + 11 * i % 37, i) * 2, 4 + 5 * i % 17, SAMPLINGS[i % 4]) for i in range(17)]
SMALL_TREE = FixedPolicy(fixed_tree(6))


@pytest.fixture(scope="module")
def alone(target):
    return [reply.tokens for reply in Engine(target).run(REQUESTS)]


def is_empty(engine):
    kv = engine.kv
    all_pages_are_back = kv.allocator.free_pages + len(kv.prefix_cache.idle) == kv.allocator.capacity - 1
    caches = [kv.cache, *engine.drafter.caches]
    return all_pages_are_back and not (engine.scheduler.admitted or any(cache.lengths for cache in caches))


@pytest.mark.parametrize("kind", [thorough(kind) if kind in LIKE_ANOTHER else kind for kind in ALL_DRAFTERS])
def test_tokens_are_the_same_alone_and_among_16_others_that_come_and_go(kind, target, alone):
    for policy in (SMALL_TREE, AdaptivePolicy(fixed_tree(63))):
        engine = Engine(target, ALL_DRAFTERS[kind](target), policy, 17, limits=Limits(prefill_chunk=48))
        replies = [engine.add(request) for request in REQUESTS[:14]]
        for request in REQUESTS[14:]:
            engine.step()
            replies.append(engine.add(request))
        assert len(list(engine.steps(replies))) < sum(map(len, alone))
        assert [reply.tokens for reply in replies] == alone and is_empty(engine)


def test_a_long_prompt_is_read_in_chunks_between_the_rounds_of_the_others(target, monkeypatch):
    engine, passes, extend = Engine(target, batch_size=2, limits=Limits(prefill_chunk=50)), [], target.extend
    engine.runner.graphs.records = False  # a replayed pass would not call `extend`
    short = engine.add(Request(random_tokens(5), 30, end_tokens=frozenset()))
    engine.step()
    long = engine.add(Request(random_tokens(170, 1), 3))
    monkeypatch.setattr(
        target,
        "extend",
        lambda forward_batch, *rest: passes.append(forward_batch.tokens.shape) or extend(forward_batch, *rest),
    )
    list(engine.steps([short, long]))
    assert passes[:9] == [(1, 1), (1, 50), (1, 1), (1, 50), (1, 1), (1, 50), (1, 1), (1, 20), (2, 1)]
    assert long.tokens == Engine(target).run([long.request])[0].tokens


def test_a_long_prefix_in_common_is_read_once(target, monkeypatch):
    requests, read, extend = (
        [Request(random_tokens(120), 6, SamplingParams(temperature=1.0, seed=i)) for i in range(3)],
        [],
        target.extend,
    )
    expected = [reply.tokens for reply in Engine(target).run(requests)]
    monkeypatch.setattr(
        target,
        "extend",
        lambda forward_batch, *rest: read.append(forward_batch.tokens.shape) or extend(forward_batch, *rest),
    )
    engine = Engine(target, DRAFTERS["eagle3"](target), SMALL_TREE, 3, limits=Limits(prefill_chunk=50))
    assert [reply.tokens for reply in engine.run(requests)] == expected
    assert read[:4] == [(1, 50), (1, 50), (1, 20), (2, 1)]


@pytest.mark.parametrize(
    ("name", "kind"), [("llama", "eagle3"), thorough("gemma2", "lookahead"), thorough("lfm2", "none")]
)
def test_requests_wait_for_room_or_are_preempted_and_the_cache_stays_within_its_budget(
    name, kind, target_of, monkeypatch
):
    monkeypatch.setattr(scheduler, "_EXPECTED_REPLY", 4)
    target = target_of(name)
    requests = [Request(random_tokens(4 + i, i), 20 + 6 * i, SAMPLINGS[i % 4], frozenset()) for i in range(6)]
    budget = 200 * target.new_cache().token_bytes * (2 if kind == "eagle3" else 1)
    engine = Engine(target, DRAFTERS[kind](target), SMALL_TREE, 6, limits=Limits(budget))
    replies, caches, most = (
        [engine.add(request) for request in requests],
        [engine.kv.cache, engine.kv.features, *engine.drafter.caches],
        0,
    )
    for _ in engine.steps(replies):
        most = max(most, len(engine.scheduler.running))
        assert sum(cache.pool.nbytes for cache in caches) <= budget
        assert sum(engine.kv.cache.lengths.values()) * engine.kv.token_bytes <= budget
    assert most > 1 and engine.scheduler.preemptions and is_empty(engine)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in Engine(target).run(requests)]


@pytest.mark.thorough
def test_the_rejection_rules_seeded_text_does_not_depend_on_company_or_preemptions(target, monkeypatch):
    monkeypatch.setattr(scheduler, "_EXPECTED_REPLY", 4)
    requests = [
        Request(random_tokens(5, i), 40, SamplingParams(temperature=1.0, seed=i), frozenset()) for i in range(4)
    ]
    policy, drafter = FixedPolicy(fixed_tree(rule="rejection")), DRAFTERS["eagle3"]
    crowded = Engine(
        target,
        drafter(target),
        policy,
        4,
        Sampler(target.model_info, rejection),
        Limits(260 * target.new_cache().token_bytes, 8),
    )
    expected = Engine(target, drafter(target), policy, 1, Sampler(target.model_info, rejection)).run(requests)
    assert [reply.tokens for reply in crowded.run(requests)] == [reply.tokens for reply in expected]
    assert crowded.scheduler.preemptions


def test_what_can_never_fit_is_refused_and_the_longest_that_can_is_decoded(target):
    token_bytes = target.new_cache().token_bytes
    engine = Engine(target, DRAFTERS["lookahead"](target), SMALL_TREE, 4, limits=Limits(100 * token_bytes))
    with pytest.raises(InputError, match="cache holds"):
        engine.add(Request(random_tokens(10), engine.kv.max_length - 9))
    (reply,) = engine.run([Request(random_tokens(10), engine.kv.max_length - 10, end_tokens=frozenset())])
    assert reply.position == engine.kv.max_length and engine.kv.cache.pool.nbytes <= 100 * token_bytes
    with pytest.raises(InputError, match="holds no request"):
        Engine(target, limits=Limits(token_bytes))


class EveryFifthRound(Policy):
    rounds = 0

    def tree_config(self, batch_size):
        return self.max_tree if self.rounds % 5 == 4 else NO_DRAFTS

    def record_round(self, result):
        self.rounds += 1


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "medusa", "draft model"])
def test_a_drafter_that_was_paused_runs_no_model_and_then_drafts_as_if_it_had_not(kind, target):
    engine = Engine(target, ALL_DRAFTERS[kind](target), EveryFifthRound(fixed_tree(6)), 2)
    propose, compared = engine.drafter.propose, []

    def compare_with_a_fresh_drafter(draft_requests):
        tree = propose(draft_requests)
        for sequence, nodes in zip(engine.scheduler.running, tree.nodes, strict=True):
            fresh = Engine(target, ALL_DRAFTERS[kind](target))
            fresh.add(Request(sequence.span(0, sequence.position - 1), 9, end_tokens=frozenset()))
            fresh.step()
            (expected,) = fresh.drafter.propose(
                [fresh._draft_request(fresh.scheduler.running[0], SMALL_TREE.tree_config(1))]
            ).nodes
            compared.append([node[:2] for node in nodes] == [node[:2] for node in expected])
        return tree

    engine.drafter.propose = compare_with_a_fresh_drafter
    for seed in range(2):
        engine.add(Request(random_tokens(9, seed), 100, end_tokens=frozenset()))
    for step in range(11):
        engine.step()
        assert step > 4 or not any(any(cache.lengths.values()) for cache in engine.drafter.caches)
    assert compared == [True] * 4


def test_a_drafter_catches_up_a_piece_at_a_time_while_rounds_go_on(target):
    engine = Engine(target, DRAFTERS["eagle3"](target), SMALL_TREE, limits=Limits(prefill_chunk=10))
    engine.policy = FixedPolicy(NO_DRAFTS)
    reply = engine.add(Request(random_tokens(100), 20, end_tokens=frozenset()))
    while not reply.tokens:
        engine.step()
    engine.policy, seen = SMALL_TREE, []
    for _ in range(3):
        engine.step()
        seen.append((engine.drafter.cache.lengths[reply.slot], bool(reply.drafted)))
    assert seen == [(41, False), (82, False), (102, True)]  # the last is all that came before that round


@pytest.mark.parametrize("where", ["cache", "drafter"])
def test_a_request_that_breaks_a_pass_fails_alone(where, target, alone, monkeypatch):
    engine = Engine(target, DRAFTERS["eagle3"](target), SMALL_TREE, 4)
    replies, extend, observe = [engine.add(request) for request in REQUESTS[:8]], target.extend, engine.drafter.observe
    bad = replies[2]

    def poison(forward_batch, cache, layers):
        if bad.slot in forward_batch.slots and bad.tokens and bad.slot in cache.lengths:
            cache.pool.unflatten(3, (-1, PAGE_SIZE))[:, :, :, cache.allocator.tables[bad.slot]] = torch.nan
        return extend(forward_batch, cache, layers)

    def refuse(accepted):
        if bad.slot in accepted.slots and len(bad.tokens) > 1:
            raise RunError("no")
        observe(accepted)

    monkeypatch.setattr(*((target, "extend", poison) if where == "cache" else (engine.drafter, "observe", refuse)))
    while not all(reply.finish_reason for reply in replies):
        try:
            engine.step()
        except RunError:
            engine.recover()
    assert [reply.finish_reason == "error" for reply in replies] == [reply is bad for reply in replies]
    assert all(reply.tokens == tokens for reply, tokens in zip(replies, alone, strict=False) if reply is not bad)
    assert is_empty(engine)


def test_rows_of_unlike_length_attend_apart_with_the_same_result(target, alone, monkeypatch):
    monkeypatch.setattr(attention, "_MAX_PADDING", 32)
    monkeypatch.setattr(attention, "can_attend", lambda _: False)  # the kernel reads no padding at all
    assert attention._group_by_length([32, 64, 256, 32]) == [(slice(0, 2), 64), (slice(2, 3), 256), (slice(3, 4), 32)]
    engine = Engine(target, DRAFTERS["eagle3"](target), SMALL_TREE, 17)
    assert [reply.tokens for reply in engine.run(REQUESTS)] == alone


def test_a_dropped_engine_frees_its_cache_at_once(target):
    """Replies are written with a new engine per shard, and each cache may fill the device."""
    gc.disable()
    try:
        engine = Engine(target, batch_size=2)
        engine.run([Request([5, 6, 7], 4)] * 3)
        cache = weakref.ref(engine.kv.cache)
        del engine
        assert cache() is None
    finally:
        gc.enable()
