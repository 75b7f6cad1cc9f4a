"""Decoding with recorded passes against decoding without. Other tests' head size of 8 is too small to be recorded."""

from functools import cache

import pytest
import torch
from helpers.common import by_default
from helpers.doubles import HEADS, Oracle, random_head
from helpers.drafters import engine_for
from helpers.mtp import MODELS, save_with_module
from helpers.tiny import random_tokens, save_model

from drafthead.inference.drafters.choice import DrafterChoice
from drafthead.inference.drafters.draft_model import ModelDrafter
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.sequence import Request
from drafthead.kernels.library import kernels_support
from drafthead.model import linear
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target

pytestmark = pytest.mark.skipif(not kernels_support(torch.zeros(1)), reason="no kernels on this machine")

SAMPLED, FILTERED = SamplingParams(temperature=0.8, seed=1), SamplingParams(temperature=0.8, top_p=0.9, seed=2)
# The later prompts are longer, so the caches grow after the first recordings.
REQUESTS = [
    Request(random_tokens(5 + 20 * index, index), 12, params, end_tokens=frozenset())
    for index, params in enumerate([SamplingParams(), SAMPLED, SamplingParams(), FILTERED])
]


@pytest.fixture(scope="module")
def wide_target(tmp_path_factory):
    @cache
    def load(name="llama", dtype="float32", exact=True, **changes):
        folder = save_model(tmp_path_factory.mktemp("wide"), name, **({"head_dim": 16} | changes))
        return load_target(ModelInfo(str(folder)), dtype, "cpu", exact=exact)

    return load


@pytest.fixture(autouse=True)
def shortlists(monkeypatch):
    """A tiny head's output layer is estimated, as a real one's is."""
    monkeypatch.setattr("drafthead.kernels.approximate._MIN_OUTPUTS", 32)
    monkeypatch.setattr("drafthead.kernels.approximate._SHORTLIST", 20)
    monkeypatch.setattr("drafthead.inference.drafters.heads._FREQUENT_TOKENS", 16)


def watch_trees(engine, trees):
    def prune(tree):
        trees.append((tree.nodes, None if tree.q is None else tree.q.tolist()))
        return tree

    engine.policy.prune = prune


def check_recorded(target, make_drafter, requests=REQUESTS, **budget):
    """Every drafted tree, with its scores, and every token is the same. Returns the engine that recorded."""
    outcomes = []
    for records in (False, True):
        engine, trees = engine_for(target, make_drafter(), batch_size=2, **(budget or {"nodes": 6})), []
        for graphs in (engine.runner.graphs, getattr(engine.drafter, "graphs", engine.runner.graphs)):
            graphs.records &= records
        watch_trees(engine, trees)
        outcomes.append(([reply.tokens for reply in engine.run(requests)], trees))
    assert outcomes[0] == outcomes[1]
    plain = Engine(target)
    plain.runner.graphs.records = False
    assert outcomes[0][0] == [reply.tokens for reply in plain.run(requests)]
    return engine


@pytest.mark.parametrize("dtype", by_default(["float32", "bfloat16"], "float32"))
@pytest.mark.parametrize("name", by_default(HEADS, "eagle3", "eagle3 deep", "medusa", "dflash2"))
def test_heads(name, dtype, wide_target):
    target = wide_target(dtype=dtype)
    engine = check_recorded(target, lambda: head_drafter(random_head(target, name), target, approximate=True))
    assert engine.runner.graphs.counts["replayed"]
    assert engine.drafter.graphs.counts["replayed"] or not name.startswith("eagle")


@pytest.mark.parametrize(("name", "dtype"), [("qwen2", "bfloat16"), ("qwen3", "float32"), ("qwen3_5", "float32")])
def test_targets_with_accepted_drafts(name, dtype, wide_target):
    target, prompt = wide_target(name, dtype), random_tokens(9)
    for params in (SamplingParams(), SAMPLED):
        requests = [Request(prompt, 30, params, end_tokens=frozenset())] * 3
        text = prompt + Engine(target).run(requests[:1])[0].tokens
        engine = check_recorded(target, lambda text=text: Oracle(text, accuracy=0.7), requests)
        assert engine.runner.graphs.counts["replayed"]


@pytest.mark.parametrize("budget", [{"nodes": 6}, {"chain": 3, "rule": "rejection"}], ids=str)
def test_a_draft_model(budget, wide_target):
    target = wide_target()
    assert check_recorded(target, lambda: ModelDrafter(target, target), **budget).drafter.graphs.counts["replayed"]


def test_positions_after_images(wide_target):
    target, replies = wide_target(), []
    for records in (False, True):
        engine = Engine(target)
        engine.runner.graphs.records = records
        sequences = [engine.add(REQUESTS[0]) for _ in range(3)]
        for sequence, offset in zip(sequences, (-1, -4, 0), strict=True):
            sequence.position_offset = offset
        replies.append([tuple(each.tokens) for each in engine.finish(sequences)])
    assert replies[0] == replies[1] and len(set(replies[0])) == 3 and engine.runner.graphs.counts["replayed"]


def test_a_draft_model_on_onednn(wide_target, monkeypatch):
    """A processor with AMX takes those matmuls, whose weights have no address."""
    target = wide_target()
    monkeypatch.setattr(linear, "_has_amx", lambda _: True)
    model = wide_target(exact=False)
    assert check_recorded(target, lambda: ModelDrafter(model, target), chain=3).drafter.graphs.counts["captured"]


@pytest.mark.parametrize("name", by_default(MODELS, "qwen3_5"))
def test_own_modules(name, tmp_path):
    save_with_module(tmp_path, name, copying=True)
    target = load_target(model_info := ModelInfo(str(tmp_path)), "float32", "cpu")
    requests = [Request([5 + index] * (3 + index), 10, end_tokens=frozenset()) for index in range(3)]
    choice = DrafterChoice(["mtp"], model_info)
    check_recorded(target, lambda: choice.build(target), requests, chain=2)


def test_a_request_with_filters_does_not_end_the_recording_of_drafts(wide_target):
    target = wide_target()
    engine = check_recorded(target, lambda: head_drafter(random_head(target), target), REQUESTS[-1:], chain=3)
    assert engine.drafter.graphs.records and engine.drafter.graphs.counts["replayed"]


def test_a_head_of_odd_sizes_with_broken_weights(wide_target):
    target = wide_target(hidden_size=40)
    head = random_head(target, draft_vocab_size=203)
    head.lm_head.weight[7, 3] = head.fc.weight.data[2, 2] = torch.nan
    engine = engine_for(target, head_drafter(head, target, approximate=True), nodes=6)
    assert [each.tokens for each in engine.run(REQUESTS)] == [each.tokens for each in Engine(target).run(REQUESTS)]


@pytest.mark.parametrize("many", by_default([3, 16], 3))
def test_any_number_of_threads_gives_the_same_trees(many, wide_target, monkeypatch):
    monkeypatch.setattr("drafthead.kernels.library._MIN_PARALLEL", -1)
    target, found = wide_target(), []
    for threads in (1, many):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        engine, trees = engine_for(target, head_drafter(random_head(target), target, approximate=True), chain=2), []
        watch_trees(engine, trees)
        found.append((engine.run([Request(random_tokens(5), 6, SAMPLED)])[0].tokens, trees))
    assert found[0] == found[1]
