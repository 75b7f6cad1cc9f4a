"""Rounds as CUDA graphs. Without a GPU they run on the fake device, which replays recorded operators as CUDA does."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from helpers.common import thorough
from helpers.doubles import HEADS, Oracle, random_head
from helpers.drafters import DRAFTERS, engine_for
from helpers.fake_cuda import FakeCuda
from helpers.tiny import random_tokens

from drafthead.inference.drafters.base import DrafterWrapper
from drafthead.inference.drafters.draft_model import ModelDrafter
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.sampler import Sampler, rejection
from drafthead.inference.sequence import Request
from drafthead.model import graphs
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target

pytestmark = pytest.mark.filterwarnings("error:A CUDA graph", "ignore:The GPU kernels are off")

SAMPLINGS = [SamplingParams(), SamplingParams(temperature=3, seed=1), SamplingParams(temperature=2, top_k=9, top_p=0.9)]
REQUESTS = [Request(random_tokens(9 + 7 * i, i), 16 - 3 * i, SAMPLINGS[i % 3], frozenset()) for i in range(4)]
TREE = {"nodes": 6, "depth": 3}


def gpu():
    return nullcontext() if torch.cuda.is_available() else FakeCuda()


def on(device, folder, dtype="float32"):
    return load_target(ModelInfo(str(folder)), dtype, device)


def rounds_of(replies):
    return [(reply.tokens, reply.accepted, reply.rejected, reply.drafted) for reply in replies]


def drafter_of(kind, cpu_target):
    """The function that makes this drafter for a target on any device, always with the same weights."""
    if kind in HEADS:
        heads = [random_head(cpu_target, kind) for _ in range(2)]
        return lambda target: head_drafter(heads.pop(), target)
    return (lambda target: ModelDrafter(target, target)) if kind == "draft model" else DRAFTERS[kind]


@pytest.mark.parametrize(
    "kind",
    ["eagle3", "dflash with markov", "draft model", "lookahead", *map(thorough, ("none", "medusa", "eagle", "mtp"))],
)
def test_a_graph_gives_the_tokens_and_the_trees_of_a_cpu(kind, target_of, model_folder):
    cpu = target_of("mistral")
    new_drafter = drafter_of(kind, cpu)
    expected = engine_for(cpu, new_drafter(cpu), 3, **TREE).run(REQUESTS)
    with gpu():
        target = on("cuda", model_folder("mistral"))
        engine = engine_for(target, new_drafter(target), 3, **TREE)
        assert rounds_of(engine.run(REQUESTS)) == rounds_of(expected)
    counts = engine.runner.graphs.counts
    assert counts["replayed"] and not counts["eager"]
    assert kind in ("none", "lookahead") or sum(sum(reply.accepted) for reply in expected)


def test_so_does_the_rejection_rule_and_a_repetition_penalty(target, model_folder):
    requests = [Request(random_tokens(9), 12, SamplingParams(temperature=1, repetition_penalty=1.3), frozenset())]
    new_drafter, policy = drafter_of("eagle3", target), FixedPolicy(fixed_tree(chain=2, rule="rejection"))

    def decode(target):
        return rounds_of(
            Engine(target, new_drafter(target), policy, 1, Sampler(target.model_info, rejection)).run(requests)
        )

    expected = decode(target)
    with gpu():
        assert decode(on("cuda", model_folder())) == expected


def test_graphs_follow_a_cache_that_grows_and_the_limit_on_their_number(target, model_folder, monkeypatch):
    monkeypatch.setattr("drafthead.inference.kv_manager._FIRST_GPU_PAGES", 0)
    monkeypatch.setattr(graphs, "_MAX_GRAPHS", 2)
    request = Request(random_tokens(5), 70, end_tokens=frozenset())
    (plain,) = Engine(target).run([request])
    with gpu():
        engine = engine_for(on("cuda", model_folder()), Oracle(request.prompt + plain.tokens, 0.9), **TREE)
        assert engine.run([request])[0].tokens == plain.tokens
    assert engine.runner.graphs.counts["captured"] > 3


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_an_eagle3_round_in_bfloat16_waits_once_and_launches_almost_nothing(sampling, target, model_folder):
    new_drafter = drafter_of("eagle3", target)
    with FakeCuda() as cuda:
        target = on("cuda", model_folder(), "bfloat16")
        engine = engine_for(target, new_drafter(target), nodes=16, depth=5)
        engine.add(Request(random_tokens(9), 99, sampling, frozenset()))
        engine.step(), engine.step(), cuda.reset()
        for _ in range(3):
            engine.step()
        assert (cuda.counts["host_waits"], cuda.counts["replays"], cuda.counts["captures"]) == (3, 3, 0), cuda.sites
        assert cuda.counts["eager_launches"] <= 3 * 2


@pytest.mark.parametrize("fault", ["waits", "freezes a value"])
def test_a_shape_that_cannot_be_captured_runs_eagerly_and_costs_the_others_nothing(fault):
    calls = iter(range(1000))

    def work(fields):
        return {"y": fields["x"] * 2}

    def faulty(fields):
        return {"y": fields["x"] * (int(fields["x"].sum()) if fault == "waits" else next(calls))}

    with FakeCuda():
        cache = graphs.Graphs(torch.device("cuda"))

        def run(work, value):
            return cache.run(work, work, [{"x": torch.tensor([value]).numpy()}], 1, 1)["y"].tolist()

        with pytest.warns(match="could not be captured") as warned:
            results = [run(faulty, 3) for _ in range(4)]
        assert len(warned) == 1 and results == ([[9]] * 4 if fault == "waits" else [[6], [15], [18], [21]])
        assert [run(work, value) for value in (1, 2)] == [[2], [4]]
        assert cache.counts == {"captured": 3, "eager": 2, "replayed": 1}


def test_the_gpu_benchmark_rehearses_without_an_installation_or_pydantic(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    bare = (
        "import importlib.metadata as m, runpy, sys; version = m.version; "
        "m.version = lambda name: version('no such package' if name == 'drafthead' else name); "
        f"sys.modules.update(pydantic=None, datasets=None, peft=None); sys.path.insert(0, {str(script.parent)!r}); "
        f"runpy.run_path({str(script)!r}, run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", bare, "--rehearse", "--out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    lines = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    parts = ["environment", "kernels", "rounds", "exactness", "training", "shard", "changing_batch"]
    assert list(dict.fromkeys(line["part"] for line in lines)) == parts
    rounds = [line for line in lines if "host_waits_per_round" in line]
    assert len(rounds) == 3 and all(line["tokens_per_round"] > 1 for line in rounds)
    assert all(line["host_waits_per_round"] <= 2 and line["eager_launches_per_round"] <= 20 for line in rounds)
    assert lines[-1]["period"] == "warm" and not lines[-1]["rounds"].get("eager")


def test_a_drafter_that_moves_to_another_engine_reads_that_ones_features(target, model_folder):
    """Validation replays each batch in a new engine, whose caches grow to the same size as the last one's."""
    new_drafter = drafter_of("eagle3", target)
    expected = rounds_of(engine_for(target, new_drafter(target), **TREE).run(REQUESTS[:2]))
    with gpu():
        target = on("cuda", model_folder())
        drafter = DrafterWrapper(new_drafter(target))
        assert rounds_of(engine_for(target, drafter, **TREE).run([each])[0] for each in REQUESTS[:2]) == expected
