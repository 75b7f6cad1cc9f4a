"""Targets with recurrent layers or experts: trees and graphs on the fused backend, and batches on that of transformers."""

import pytest
import torch
from helpers.common import thorough
from helpers.doubles import Oracle
from helpers.drafters import engine_for
from helpers.fake_cuda import FakeCuda
from helpers.tiny import random_tokens, reference_reply, save_model, stock_model
from torch.testing import assert_close

from drafthead.inference.engine import Engine
from drafthead.inference.policy import FixedPolicy, fixed_tree
from drafthead.inference.scheduler import Limits
from drafthead.inference.sequence import Request
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.packed import PackedBatch
from drafthead.model.tree import DraftTree, ForwardBatch, Node
from drafthead.runtime.errors import InputError

CPU = torch.device("cpu")
CLOSE = {"atol": 3e-4, "rtol": 1e-4}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
SHARED = {**EXPERTS, "shared_expert_intermediate_size": 24}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
# name: (the tiny model that it starts from, its changes)
MODELS = {
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_5_moe": ("qwen3_5", {"model_type": "qwen3_5_moe_text", **SHARED}),
    "qwen3_next": (
        "qwen3_5",
        {"model_type": "qwen3_next", **SHARED, "mlp_only_layers": [1], "attention_bias": True}
        | {"rope_parameters": {**YARN, "partial_rotary_factor": 0.5}, "linear_conv_kernel_dim": 3},
    ),
    "qwen3_moe": ("moe", {"norm_topk_prob": False, "head_dim": 16}),
    "qwen2_moe": ("moe", {"model_type": "qwen2_moe", **SHARED, "norm_topk_prob": True}),
    "mixtral": ("mistral", {"model_type": "mixtral", "num_local_experts": 4}),
}
PARENTS, PATHS = [0, 0, 0, 1, 1, 2, 5, 6], [[0, 1, 3], [0, 1, 4], [0, 2, 5, 6, 7]]  # by hand
PROMPTS = [random_tokens(length, length) for length in (21, 2, 9, 9, 40)]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("recurrent")

    def folder(name):
        if not (root / name).exists():
            base, changes = MODELS[name]
            model = stock_model(save_model(root / name, base, **changes))
            for key, parameter in model.named_parameters():
                if key.endswith("A_log"):  # a random model forgets within a token, which would hide a wrong state
                    parameter -= 5
                elif key.endswith("mlp.gate.weight"):
                    parameter.normal_(std=0.3)
            model.save_pretrained(root / name)
        return root / name

    return folder


def load(folder, dtype="float32", device="cpu", backend="fused"):
    return load_target(ModelInfo(str(folder)), dtype, device, backend)


def prefill(target, cache, slots, spans):
    target.extend(ForwardBatch.of_spans(slots, spans, CPU), cache, ())
    cache.commit(slots, list(map(len, spans)))


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_trees_logits_are_those_of_its_paths_under_transformers(name, has_kernels, folder_of, request):
    """Each round continues from the path that the last one accepted, and a prompt's chunk may come between two."""
    if not has_kernels:
        request.getfixturevalue("no_kernels")
    target, model = load(folder_of(name)), stock_model(folder_of(name))
    cache, last, slots = target.new_cache(), target.last_layer, [0, 1]
    texts = [random_tokens(70), random_tokens(1, seed=1)]
    prefill(target, cache, slots, texts)
    for seed, accepted in enumerate([(PATHS[2], PATHS[1]), ([0], PATHS[2]), (PATHS[0], [0])]):
        tokens = random_tokens(len(PARENTS), seed)
        tree = DraftTree([list(map(Node, tokens, PARENTS))] * 2, min_width=len(PARENTS) + seed)
        logits = target.logits(target.extend(tree.forward_batch(slots, CPU), cache, [last])[last])
        for row, text in enumerate(texts):
            for path in PATHS:
                expected = model(torch.tensor([text + [tokens[node] for node in path]])).logits[0, len(text) :]
                assert_close(logits[row, path], expected, **CLOSE)
        cache.move_paths(cache.table(slots, tree.width), torch.tensor([(path + [0] * 4)[:5] for path in accepted]))
        cache.commit(slots, list(map(len, accepted)))
        texts = [text + [tokens[node] for node in path] for text, path in zip(texts, accepted, strict=True)]
        if seed:
            prefill(target, cache, slots, spans := [tokens[:1], tokens[1:]])
            texts = [text + span for text, span in zip(texts, spans, strict=True)]


@pytest.mark.parametrize("name", ["qwen3_5_moe", thorough("qwen3_next"), thorough("qwen3_moe")])
def test_packed_samples_have_the_features_of_transformers(name, folder_of):
    target, model = load(folder_of(name)), stock_model(folder_of(name))
    samples = [torch.tensor(prompt) for prompt in PROMPTS[:3]]
    packed = PackedBatch.of([(tokens, tokens > 0) for tokens in samples], 64, CPU)
    features = target.features(packed, range(target.last_layer + 1))
    for tokens, (start, end) in zip(samples, packed.spans, strict=True):
        for layer, states in enumerate(model(tokens[None], output_hidden_states=True).hidden_states):
            assert_close(features[layer][start:end], states[0], **CLOSE)
    assert features[target.last_layer].isfinite().all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_moe"])
@torch.no_grad()
def test_a_token_has_the_same_bits_in_a_prompt_in_a_batch_of_trees_and_alone(name, dtype, folder_of):
    target, prompt, tokens = load(folder_of(name), dtype), PROMPTS[0], random_tokens(len(PARENTS))
    path, last = [tokens[node] for node in PATHS[2]], target.last_layer
    whole = target.extend(ForwardBatch.of_spans([0], [prompt + path], CPU), target.new_cache(), [last])[last]
    expected, cache = whole[0, len(prompt) :], target.new_cache()
    prefill(target, cache, [0, 1, 2], [PROMPTS[2], prompt[:5], prompt])
    prefill(target, cache, [1], [prompt[5:]])
    trees = DraftTree([[Node(7)], list(map(Node, tokens, PARENTS))]).forward_batch([0, 1], CPU)
    assert torch.equal(target.extend(trees, cache, [last])[last][1, PATHS[2]], expected)
    for token, states in zip(path, expected, strict=True):
        alone = DraftTree.of_roots([token]).forward_batch([2], CPU)
        assert torch.equal(target.extend(alone, cache, [last])[last][0, 0], states)
        cache.commit([2], [1])


def replies_of_generate(folder, length):
    model = stock_model(folder)
    return [reference_reply(model, prompt, length, eos_token_id=None) for prompt in PROMPTS]


def requests(length):
    return [Request(prompt, length, end_tokens=frozenset()) for prompt in PROMPTS]
