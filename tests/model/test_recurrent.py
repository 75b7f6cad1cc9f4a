"""Targets with recurrent layers or experts: trees and graphs on the fused backend, and batches on the other."""

import pytest
import torch
from helpers.common import by_default, thorough
from helpers.doubles import Oracle, random_head
from helpers.drafters import engine_for
from helpers.fake_cuda import FakeCuda
from helpers.tiny import random_tokens, reference_reply, save_model, stock_model
from torch.testing import assert_close

from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.drafters.lookahead import LookaheadDrafter
from drafthead.inference.engine import Engine
from drafthead.inference.policy import NO_DRAFTS, FixedPolicy, fixed_tree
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
FUSED = {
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
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
MODELS = FUSED | {
    "lfm2": ("lfm2", {}),
    "falcon_h1": ("llama", {"model_type": "falcon_h1", **MAMBA}),  # every layer has both keys and states
    "mamba2": ("llama", {"model_type": "mamba2", "num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 1}),
    "jamba": ("llama", {"model_type": "jamba", "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}),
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
@pytest.mark.parametrize("name", by_default(FUSED, "qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen3_moe"))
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


@pytest.mark.parametrize("name", ["qwen3_5_moe", "jamba", thorough("qwen3_next"), thorough("qwen3_moe")])
def test_packed_samples_have_the_features_of_transformers(name, folder_of, monkeypatch):
    monkeypatch.setattr("drafthead.model.hf.HFTarget.feature_chunk", 8)  # a scan that forgets its state must avoid this
    target, model = load(folder_of(name), backend="auto"), stock_model(folder_of(name))
    samples = [torch.tensor(prompt) for prompt in PROMPTS[:3]]
    packed = PackedBatch.of([(tokens, tokens > 0) for tokens in samples], 64, CPU)
    features = target.features(packed, range(target.last_layer + 1))
    for tokens, (start, end) in zip(samples, packed.spans, strict=True):
        for layer, states in enumerate(model(tokens[None], output_hidden_states=True).hidden_states):
            assert_close(features[layer][start:end], states[0], **CLOSE)
    assert features[target.last_layer].isfinite().all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen3_5_moe", thorough("qwen3_moe")])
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


class Oracles(Oracle):
    """Knows the text of each slot, and drafts it partly right."""

    def __init__(self, texts):
        super().__init__([], accuracy=0.7)
        self.texts = texts

    def _tree(self, draft_request):
        self.text = self.texts[draft_request.slot]
        return super()._tree(draft_request)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("qwen3_5_moe", "fused"),
        *((name, "transformers") for name in ("qwen3_5", "jamba")),
        *(thorough(name, "transformers") for name in ("lfm2", "falcon_h1", "mamba2")),
    ],
)
def test_a_batch_with_drafts_takes_one_pass_a_round_and_gives_the_tokens_of_generate(name, backend, folder_of):
    target, expected = load(folder_of(name), backend=backend), replies_of_generate(folder_of(name), 12)
    drafter = Oracles([prompt + reply for prompt, reply in zip(PROMPTS, expected, strict=True)])
    engine, sizes = Engine(target, drafter, FixedPolicy(fixed_tree(8, 4)), 4, limits=Limits(prefill_chunk=32)), []
    target.embed.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    replies = engine.run(requests(12))
    assert [reply.tokens for reply in replies] == expected
    assert max(sizes) == 4 and len({count for reply in replies for count in reply.accepted}) > 2


def test_a_model_whose_batches_are_wrong_runs_its_sequences_one_by_one(folder_of, monkeypatch):
    monkeypatch.setattr("drafthead.model.attention.DenseAttention.mask", lambda *_: None)
    target = load(folder_of("lfm2"), backend="auto")
    assert not target.runs_batches
    replies = Engine(target, batch_size=5).run(requests(4))
    assert [reply.tokens for reply in replies] == replies_of_generate(folder_of("lfm2"), 4)


@pytest.mark.parametrize(("name", "backend"), [("qwen3_5", "fused"), thorough("qwen3_5", "transformers")])
def test_the_budget_holds_the_states_and_preemption_changes_no_token(name, backend, folder_of):
    target, policy = load(folder_of(name), backend=backend), FixedPolicy(NO_DRAFTS)
    expected = [reply.tokens for reply in Engine(target, None, policy, 5).run(requests(60))]
    state_bytes = target.new_cache().sequence_bytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("drafthead.inference.scheduler._EXPECTED_REPLY", 1)
        engine = Engine(target, None, policy, 5, limits=Limits(20 * state_bytes))
        pools = [engine.kv.cache.pool, *engine.kv.cache.states.values()]
        # The second time, every prompt has been seen, and a state that belongs to another text is in every row.
        for _ in range(2):
            assert [reply.tokens for reply in engine.run(requests(60))] == expected
    assert engine.scheduler.preemptions and not engine.kv.cached_tokens
    assert all(a is b for a, b in zip(pools, [engine.kv.cache.pool, *engine.kv.cache.states.values()], strict=True))
    assert sum(pool.nbytes for pool in pools) <= 20 * state_bytes


def test_a_request_waits_for_a_state_although_pages_are_free(tmp_path):
    target, policy = load(save_model(tmp_path, "qwen3_5", linear_key_head_dim=64)), FixedPolicy(NO_DRAFTS)
    state_bytes = target.new_cache().sequence_bytes
    engine = Engine(target, None, policy, 5, limits=Limits(8 * state_bytes))  # states for three, and the null row
    assert engine.kv.available_pages > 5
    assert max(map(len, engine.steps([engine.add(requests(3)[1]) for _ in range(5)]))) == 3
    with pytest.raises(InputError, match="holds no request"):
        Engine(target, None, policy, limits=Limits(2 * state_bytes))


@pytest.mark.filterwarnings("error:A CUDA graph", "ignore:The GPU kernels are off")
@pytest.mark.parametrize("kind", ["oracle", "eagle3", thorough("lookahead")])
def test_rounds_as_cuda_graphs_give_the_tokens_of_generate(kind, folder_of):
    """A capture runs its round twice, and later sequences add rows of states, which moves them."""
    folder = folder_of("qwen3_5_moe")
    expected, head = replies_of_generate(folder, 10), random_head(load(folder))
    with FakeCuda() as cuda:
        target = load(folder, device="cuda")
        drafter = {
            "oracle": lambda: Oracles([prompt + reply for prompt, reply in zip(PROMPTS, expected, strict=True)]),
            "eagle3": lambda: head_drafter(head, target),
            "lookahead": LookaheadDrafter,
        }[kind]()
        engine = engine_for(target, drafter, 3, nodes=6, depth=3)
        assert [
            reply.tokens for some in (slice(1), slice(1, 5)) for reply in engine.run(requests(10)[some])
        ] == expected
        counts = engine.runner.graphs.counts
        assert counts["replayed"] and not counts["eager"]
        if kind == "eagle3":
            engine.add(requests(30)[1]), engine.step(), engine.step(), cuda.reset(), engine.step()
            assert (cuda.counts["host_waits"], cuda.counts["replays"]) == (1, 1), cuda.sites
