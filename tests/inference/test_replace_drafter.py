"""Replacing the drafter of an engine that is serving."""

import gc
import weakref

import pytest
import torch
from helpers.doubles import random_head
from helpers.drafters import DRAFTERS
from helpers.tiny import random_tokens

from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.scheduler import Limits
from drafthead.inference.sequence import Request
from drafthead.runtime.errors import InputError

POLICY = FixedPolicy(fixed_tree(6))
# Hot sampling leaves the choice to the noise, which even a random head then guesses.
REQUESTS = [
    Request(random_tokens(40) + random_tokens(3 + 9 * i, i), 30, SamplingParams(temperature=2.0, seed=i), frozenset())
    for i in range(6)
]


def retrained(target):
    head = random_head(target)
    with torch.no_grad():
        for parameter in head.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return head_drafter(head, target)


def test_no_token_changes_and_nothing_piles_up_over_many_replacements(target):
    budget = 700 * Engine(target, DRAFTERS["eagle3"](target)).kv.token_bytes
    engine = Engine(target, DRAFTERS["eagle3"](target), POLICY, 4, limits=Limits(budget, 64))
    replies, gone = [engine.add(request) for request in REQUESTS], []
    gc.disable()  # a reference cycle would keep a replaced cache until some later collection
    try:
        for kind in ["eagle3", "eagle3", "dflash", "none", "merged", "eagle3 deep", "medusa", "eagle3", "eagle3"] * 2:
            engine.step(), engine.step()
            gone += map(weakref.ref, [engine.drafter, engine.kv.cache, engine.kv.features, *engine.drafter.caches])
            engine.replace_drafter(DRAFTERS[kind](target) or type(Engine(target).drafter)())
            pools = [engine.kv.cache, engine.kv.features, *engine.drafter.caches]
            assert sum(each.pool.nbytes for each in pools) <= budget
            assert all(each() is None or each() in pools for each in gone)
    finally:
        gc.enable()
    assert [each.tokens for each in engine.finish(replies)] == [each.tokens for each in Engine(target).run(REQUESTS)]


def test_a_head_of_the_same_shape_keeps_the_targets_cache_and_drafts_as_if_it_had_always_been_there(target):
    engine = Engine(target, DRAFTERS["eagle3"](target), POLICY, 2)
    engine.run(REQUESTS[:1])
    running = engine.add(REQUESTS[1])
    engine.step()
    engine.replace_drafter(retrained(target))
    later = [engine.add(request) for request in (REQUESTS[0], REQUESTS[2])]
    engine.finish([running, *later])
    assert not engine.scheduler.preemptions and all(each.cached_tokens > 30 for each in later)
    requests = [each.request for each in (running, *later)]
    new, old = (Engine(target, make(target), POLICY).run(requests) for make in (retrained, DRAFTERS["eagle3"]))
    rounds = [each.accepted for each in (running, *later)]
    assert rounds == [each.accepted for each in new] != [each.accepted for each in old]


def test_a_drafter_that_leaves_an_open_request_no_room_is_refused(target):
    engine = Engine(target, None, POLICY, 2, limits=Limits(130 * target.new_cache().token_bytes))
    reply, before = engine.add(REQUESTS[0]), engine.drafter
    engine.step()
    with pytest.raises(InputError, match="open request"):
        engine.replace_drafter(DRAFTERS["eagle3"](target))
    assert engine.drafter is before and engine.finish([reply])[0].tokens == Engine(target).run(REQUESTS[:1])[0].tokens
