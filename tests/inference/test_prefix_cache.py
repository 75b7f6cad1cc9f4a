"""Prefixes are read once, by the target and by the drafter, and no reply or tree is any different for it."""

import pytest
from helpers.drafters import DRAFTERS, engine_for
from helpers.serving import serving
from helpers.tiny import random_tokens
from hypothesis import given
from hypothesis import strategies as st

from drafthead.inference.drafters.draft_model import ModelDrafter
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.prefix_cache import PrefixCache
from drafthead.inference.scheduler import Limits
from drafthead.inference.sequence import Request
from drafthead.inference.server.cache_scope import CacheScopes
from drafthead.inference.server.settings import ServerSettings
from drafthead.kernels.attention import PAGE_SIZE
from drafthead.model.pages import PageAllocator

SYSTEM = random_tokens(70)
TEXTS = st.lists(st.sampled_from([[1] * 7, [1] * 16, [2], [3] * 9]), min_size=1, max_size=8).map(
    lambda parts: [token for part in parts for token in part]
)


def common(first, second):
    return next(
        (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


@given(st.lists(st.tuples(TEXTS, st.sampled_from("ab"), st.integers(0, 12)), max_size=8), st.booleans())
def test_a_match_is_the_longest_common_prefix_and_its_pages_hold_that_text(steps, evicts):
    """Each entry of a page is the text that it was computed from, so lists are the reference."""
    allocator, contents, seen = PageAllocator(), {}, {"a": [[]], "b": [[]]}
    cache = PrefixCache(allocator)
    for slot, (text, scope, wanted) in enumerate(steps):
        match = cache.match(scope, text)
        longest = max(max(common(text, other) for other in seen[scope]) - 1, 0)
        assert match.tokens <= longest if evicts else match.tokens == longest
        entries = [(scope, text[: at + 2]) for at in range(len(text) - 1)]
        assert [entry for page in match.pages for entry in contents[page]][: match.tokens] == entries[: match.tokens]
        cache.mark_used(match.full_pages), allocator.append(slot, match.full_pages)
        cache.evict_until_free(wanted * evicts)
        allocator.reserve(slot, len(text))
        for index, page in list(enumerate(allocator.tables[slot]))[len(match.full_pages) :]:
            contents[page] = entries[index * PAGE_SIZE :][:PAGE_SIZE]
        cache.insert(scope, text, allocator.tables[slot], 0)
        cache.mark_released(allocator.release(slot))
        seen[scope].append(text)
        assert allocator.free_pages + len(cache.idle) == allocator.capacity - 1
    cache.evict_until_free(allocator.capacity)
    assert allocator.free_pages == allocator.capacity - 1 and not cache._roots


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "medusa", "ngram", "draft model"])
def test_a_system_prompt_and_an_earlier_turn_are_read_once_and_give_the_same_rounds(kind, target, monkeypatch):
    def new_engine():
        return engine_for(target, ModelDrafter(target, target) if kind == "draft model" else DRAFTERS[kind](target))

    def request(prompt):
        return Request(prompt, 20, SamplingParams(temperature=0.7, seed=len(prompt)), frozenset())

    engine, read = new_engine(), []
    (first,) = engine.run([request(SYSTEM + random_tokens(9, 1))])
    if engine.drafter.caches:
        commit = engine.drafter.cache.commit
        monkeypatch.setattr(engine.drafter.cache, "commit", lambda *args: read.extend(args[1]) or commit(*args))
    next_turn = first.span(0, first.position) + random_tokens(5, 2)
    for prompt, cached in [(next_turn, first.position - 1), (SYSTEM + random_tokens(30, 3), len(SYSTEM) - 1)]:
        read.clear()
        (reply,), (fresh,) = engine.run([request(prompt)]), new_engine().run([request(prompt)])
        assert (reply.cached_tokens, fresh.cached_tokens) == (cached, 0)
        assert (reply.tokens, reply.accepted, reply.drafted) == (fresh.tokens, fresh.accepted, fresh.drafted)
        assert sum(read) <= reply.position - cached + 17  # the drafter never read the last round of the first reply


def test_the_choices_of_a_prompt_take_its_memory_once(target):
    requests = [Request(random_tokens(200), 8, SamplingParams(temperature=1.0, seed=i), frozenset()) for i in range(4)]
    budget = Limits(380 * target.new_cache().token_bytes)
    engine = Engine(target, None, FixedPolicy(fixed_tree(0)), 4, limits=budget)
    replies = [engine.add(request) for request in requests]
    assert len(engine.step()) == 4
    expected = [Engine(target).run([request])[0].tokens for request in requests]
    assert [reply.tokens for reply in engine.finish(replies)] == expected and not engine.scheduler.preemptions


def test_an_engine_without_a_budget_keeps_no_more_than_its_largest_batch_needed(target):
    engine = Engine(target)
    engine.run([Request(random_tokens(100), 8)])
    capacity = engine.kv.allocator.capacity
    engine.run([Request(random_tokens(90, seed), 2) for seed in range(1, 20)])
    assert engine.kv.allocator.capacity == capacity


@pytest.mark.parametrize(
    ("options", "headers", "keys", "is_reused"),
    [
        ({}, {}, (None, None), True),
        ({}, {}, ("alice", "bob"), False),
        ({}, {"X-Forwarded-For": "192.0.2.7"}, (None, None), False),
        ({"api_key": "secret"}, {}, (None, None), False),
        ({"api_key": "secret"}, {}, ("alice", "alice"), True),
        ({"api_key": "secret", "prefix_caching": True}, {"Via": "proxy"}, (None, None), True),
        ({"prefix_caching": False}, {}, ("alice", "alice"), False),
    ],
)
def test_a_server_reuses_a_prefix_across_requests_only_where_it_may(options, headers, keys, is_reused, target):
    with serving(target, **options) as served:
        served.http.headers.update(headers | {"Authorization": "Bearer secret"})
        for key in keys:
            body = {"prompt": SYSTEM, "max_tokens": 2, "n": 2, "prompt_cache_key": key}
            assert served.http.post("/v1/completions", json=body).status_code == 200
        in_whole_pages = (len(SYSTEM) - 1) // PAGE_SIZE * PAGE_SIZE  # an exact count would give away others' prompts
        assert 0 < in_whole_pages < len(SYSTEM) - 1
        hits = (2 + is_reused) * in_whole_pages  # a request's second choice always reuses its first
        assert f"prefix_cache_hits_total {hits:.1f}" in served.http.get("/metrics").text


def test_a_server_that_other_machines_can_reach_shares_nothing_by_default():
    scopes = CacheScopes(ServerSettings(host="0.0.0.0"), is_loopback=False)
    assert scopes.scope_of(None, []) != scopes.scope_of(None, [])
