"""Replayed passes. On a CPU a stand-in repeats the work on the captured tensors, as a graph would."""

import pytest
import torch
from helpers.doubles import Oracle
from helpers.tiny import random_tokens, reference_reply, stock_model

from drafthead.inference.engine import Engine
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.sequence import Request
from drafthead.model import graphs
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target

PROMPT = random_tokens(9)


def stand_in(work):
    results = work()

    def replay():
        for layer, states in work().items():
            results[layer].copy_(states)
        return results

    return replay


@pytest.fixture
def decode(model_folder, no_kernels):
    """Holds a lone reply and a batch to transformers', and returns how many passes were replayed."""

    def check(new_capture, device="cpu", name="mistral"):
        target, replays = load_target(ModelInfo(str(model_folder(name))), "float32", device), []

        def new_counting_capture():
            capture = new_capture()

            def counting(work):
                replay = capture(work)
                return lambda: replays.append(1) or replay()

            return counting

        target.forward_with_cache = graphs.GraphedPass(target._backbone.forward_with_cache, new_counting_capture)
        model = stock_model(model_folder(name))
        for prompts in ([PROMPT], [PROMPT[:4], PROMPT[2:], PROMPT[::-1]]):
            expected = [reference_reply(model, prompt, 60) for prompt in prompts]
            engine = Engine(target, Oracle(PROMPT + expected[0], 0.7), FixedPolicy(fixed_tree(4)), batch_size=2)
            assert [reply.tokens for reply in engine.run(Request(prompt, 60) for prompt in prompts)] == expected
        return len(replays)

    return check


@pytest.mark.parametrize("most", [1, 128])
def test_replays_follow_new_tokens_trees_lengths_and_caches(most, decode, monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_GRAPHS", most)
    assert decode(lambda: stand_in) > 30


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:CUDA graphs are off")
@pytest.mark.parametrize(("name", "most"), [("mistral", 128), ("qwen3", 128), ("llama", 2)])
def test_so_do_cuda_graphs(name, most, decode, monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_GRAPHS", most)
    assert decode(lambda: graphs.cuda_capture(torch.device("cuda")), "cuda", name) > 30


def refusing(_work):
    raise RuntimeError("operation not permitted when stream is capturing")


def garbling(work):
    return lambda: {layer: states * torch.nan for layer, states in work().items()}


@pytest.mark.parametrize(("capture", "reason"), [(refusing, "not permitted"), (garbling, "differs")])
def test_a_capture_that_fails_costs_speed_alone(capture, reason, decode):
    with pytest.warns(match=f"CUDA graphs are off.*{reason}") as warned:
        assert decode(lambda: capture) <= 1
    assert len(warned) == 1
