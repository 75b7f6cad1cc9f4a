"""The C++ kernels against PyTorch in float64, as each compiler and processor has them."""

import math
import warnings
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from helpers.builds import BUILDS, built
from helpers.common import thorough
from helpers.doubles import Oracle
from helpers.tiny import random_tokens, save_model
from torch.testing import assert_close

from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.sequence import Request
from drafthead.kernels import build, delta, library, rows, sampling
from drafthead.kernels.approximate import ShortlistOutput, rounded_linear
from drafthead.kernels.attention import PAGE_SIZE, CpuAttention, PageTable
from drafthead.kernels.copies import tree_mask
from drafthead.kernels.gpu.trials import Trials, Workload
from drafthead.kernels.linear import PackedLinear
from drafthead.kernels.quantized import FLOAT_KINDS, Kind, Quantized
from drafthead.model import linear
from drafthead.model.info import ModelInfo
from drafthead.model.linear import Norm, Weights, frozen_linear
from drafthead.model.loading import load_target

needs_kernels = pytest.mark.skipif(not library.kernels_support(torch.zeros(1)), reason="no kernels on this machine")
TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
USUAL = ("native", "avx2", "clang", "arm")


@pytest.fixture(scope="module", params=[name if name in USUAL else thorough(name) for name in BUILDS])
def opened(request, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    with built(request.param, folder.parent if hasattr(request.config, "workerinput") else folder) as opened:
        yield opened


@pytest.fixture
def kernels(opened, monkeypatch):
    monkeypatch.setattr(library, "_opened", lambda: opened)
    monkeypatch.setattr(linear, "_has_amx", lambda _: False)
    torch.manual_seed(0)
    threads, token = torch.get_num_threads(), library.on_launch.set(getattr(opened, "note", None))
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)
    library.on_launch.reset(token)


def close(found, expected):
    tolerance = 1e-5 if found.dtype == torch.float32 else 2e-2
    assert_close(found.double(), expected, atol=tolerance * float(expected.std()), rtol=tolerance)


def layer(outputs, inputs, dtype, stored=None):
    weight = torch.randn(outputs, inputs).to(stored or dtype).to(dtype) / 8
    return SimpleNamespace(weight=weight, bias=torch.randn(outputs).to(dtype))


def check_products(dtype, stored):
    for inputs, outputs, count in [(64, 64, 1), (37, 45, 7), (130, 21, 17), (1601, 70, 101)]:
        gate, up = (layer(outputs, inputs, dtype, stored) for _ in range(2))
        x, residual, gain = (torch.randn(size).to(dtype) for size in [(count, inputs), (count, outputs), inputs])
        normed = F.rms_norm(x.double(), [inputs], gain.double(), 0.5)
        gated, upped = (F.linear(normed, each.weight.double(), each.bias.double()) for each in (gate, up))
        close(frozen_linear(gate, up, norm=Norm(gain, 0.5))(x), torch.cat([gated, upped], 1))
        expected = F.linear(x.double(), up.weight.double(), up.bias.double()) + residual
        close(frozen_linear(up)(x, residual), expected)
        found = frozen_linear(gate, up, norm=Norm(gain, 0.5), gated=True)(x)
        assert (found - F.silu(gated) * upped).std() < (1e-5 if dtype == torch.float32 else 2e-2) * found.std()


@TYPES
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_products_of_any_size(kernels, dtype, stored):
    check_products(dtype, stored)


@pytest.mark.parametrize("onednn", [True, False])
def test_products_need_neither_the_kernels_nor_onednn(onednn, no_kernels, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    torch.manual_seed(0)
    check_products(torch.float32, None)


def test_weights_are_narrowed_only_if_that_rounds_nothing(kernels):
    weight = torch.randn(40, 24).bfloat16().float()
    for expected in (Kind.BF16, Kind.F32):
        panels = frozen_linear(Weights(weight))
        assert panels.kind == expected and torch.equal(panels(torch.eye(24)), weight.T)
        weight[7, 3] *= 1 + 2**-20


def random_blocks(kind, outputs, inputs):
    """Any bytes are valid weights, if their float16 scales are finite. The `gguf` package says what they mean."""
    weights, size = GGML_QUANT_SIZES[kind]
    blocks = torch.randint(0, 256, (outputs, inputs // weights, size), dtype=torch.uint8)
    scales = {Kind.Q2_K: [80, 82], Kind.Q3_K: [108], Kind.Q6_K: [208], Kind.Q4_0: [0], Kind.Q5_0: [0], Kind.Q8_0: [0]}
    for at in scales.get(kind, [0, 2]):
        blocks[..., at : at + 2] = (torch.randn(*blocks.shape[:2], 1) / 2000).half().view(torch.uint8)
    stored = Quantized(blocks.flatten(1), kind, inputs)
    return stored, torch.from_numpy(dequantize(stored.blocks.numpy(), GGMLQuantizationType(kind))).double()


def in_eight_bits(x):
    groups = x.double().unflatten(-1, (-1, 16))
    steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / steps).round() * steps).flatten(-2)


@pytest.mark.parametrize("kind", [kind for kind in Kind if kind not in FLOAT_KINDS], ids=lambda kind: kind.name)
def test_a_quantized_product_has_the_files_weights_and_the_same_bits_in_any_pass(kernels, kind):
    (stored, weight), bias, residual = random_blocks(kind, 45, 512), torch.randn(45), torch.randn(101, 45)
    x = in_eight_bits(torch.randn(101, 512) * torch.randn(512).exp()).float()
    x[3], x[4, :32], x[5] = 0, 0, x[5].sign()  # the last drives the integer sums as far as they go
    product = frozen_linear(Weights(stored, bias))
    found = product(x, residual)
    close(found, x.double() @ weight.T + bias + residual)
    assert all(torch.equal(product(x[rows], residual[rows]), found[rows]) for rows in (slice(7, 8), slice(50, 57)))
    assert torch.equal(stored.embed(rows := torch.tensor([[44, 0, 7]])), weight[rows].float())


@pytest.mark.parametrize("up_kind", [Kind.Q4_K, Kind.Q6_K], ids=["alike", "mixed"])
def test_quantized_inputs_are_normed_first_and_an_overflow_is_not_hidden(kernels, up_kind):
    (gate, gate_weight), (up, up_weight) = random_blocks(Kind.Q4_K, 21, 256), random_blocks(up_kind, 21, 256)
    x, gain = torch.randn(5, 256), torch.randn(256)
    normed = in_eight_bits(F.rms_norm(x.double(), [256], gain.double(), 0.5))
    product = frozen_linear(Weights(gate), Weights(up), norm=Norm(gain, 0.5), gated=True)
    close(product(x), F.silu(normed @ gate_weight.T) * (normed @ up_weight.T))
    x[1, 77], x[2, 3] = math.nan, math.inf
    assert frozen_linear(Weights(up))(x).isfinite().any(1).tolist() == [True, False, False, True, True]


@TYPES
@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.015), (4, 0.11)])
def test_rounded_weights_stay_close_where_inputs_differ_in_size(kernels, dtype, bits, tolerance):
    sizes = 2.0 ** torch.randint(-10, 10, [70])
    weight, x = (torch.randn(50, 70) / sizes).to(dtype), (torch.randn(9, 70) * sizes).to(dtype)
    weight[3], weight[:, 5] = 0, 0
    expected = x.double() @ weight.double().T
    assert 0 < (rounded_linear(weight, None, bits, dtype)(x) - expected).std() < tolerance * expected.std()


@TYPES
@pytest.mark.parametrize("inputs_rank", [20, 150])
def test_a_shortlist_gives_the_likeliest_tokens_their_true_logits(kernels, dtype, inputs_rank):
    """Inputs of a low rank lower the estimate's, and for any others it keeps the full rank."""
    weight, span = torch.randn(4101, 150).bfloat16().to(dtype), torch.linalg.qr(torch.randn(150, inputs_rank)).Q.T
    x, typical = (torch.randn(303, inputs_rank) @ span).to(dtype).split([3, 300])
    (output := ShortlistOutput(weight)).lower_rank(typical)
    assert isinstance(output.estimate, PackedLinear) == (inputs_rank == 150)
    expected, tokens = (x.double() @ weight.double().T).topk(10)
    found = output(x)
    assert_close(found.gather(1, tokens).double(), expected, atol=0, rtol=1e-5 if dtype == torch.float32 else 1e-2)
    assert_close(found.topk(10).values, found.gather(1, tokens))


def test_masks_places_and_moves_equal_their_twins(kernels, monkeypatch):
    parents = torch.tensor([[0, 0, 0, 1, 3, 2, 4], [0, 0, 1, 3, 4, 5, 6]])  # the second tree ends in padding
    table, pool = PageTable(torch.randperm(6).view(2, 3).int(), torch.tensor([14, 27])), torch.randn(2, 3, 96, 8)
    positions, frequencies = torch.tensor([[0, 3, 100_000]]), torch.rand(6).repeat(2) * torch.arange(-5.5, 6).sign()

    def results():
        table.move_paths(moved := pool.clone(), torch.tensor([[0, 1, 3, 4, 6], [0, 1, 2, 3, 4]]))
        places = table.locate(parents - 2), table.locate(parents[0])
        return *tree_mask(parents), *places, moved, *rows.angles(positions, frequencies, 1.3, torch.float32)

    found = results()
    monkeypatch.setattr(library, "_opened", lambda: None)
    assert_close(found, results(), atol=1e-6, rtol=0)


@TYPES
@pytest.mark.parametrize(("per_group", "size", "window"), [(1, 16, None), (3, 64, 9), (4, 80, 2), (7, 128, None)])
def test_attention_sees_its_own_rows_alone(kernels, dtype, per_group, size, window):
    lengths, groups, new, earlier = [0, 70, 21], 2, 5, 3
    store = torch.full((2, 2, 3, groups, 96, size), math.nan, dtype=dtype)
    for row, length in enumerate(lengths):
        store[1, :, row, :, : length + earlier].normal_()
    visible = (torch.rand(3, new, earlier + new) < 0.5).tril(earlier)
    visible[:, range(new), range(earlier, earlier + new)] = True
    projected = torch.randn(3, new, groups * (per_group + 2), size).to(dtype)
    q, k, v = projected.split([groups * per_group, groups, groups], 2)
    # The rows' pages lie in the pool in random order.
    order = torch.randperm(3 * 96 // PAGE_SIZE)
    pool = store.transpose(2, 3).reshape(2, 2, groups, -1, PAGE_SIZE, size)[:, :, :, order.argsort()].contiguous()
    table = PageTable(order.view(3, -1).int(), torch.tensor(lengths))
    found = CpuAttention(pool.flatten(3, 4), table, visible, False)(1, q, k, v, window)
    store = pool[:, :, :, order].view(2, 2, groups, 3, 96, size).transpose(2, 3)
    for row, length in enumerate(lengths):
        written = store[1, :, row, :, length + earlier :][:, :, :new]
        assert torch.equal(written, torch.stack([k[row], v[row]]).transpose(1, 2))
        for node in range(new):
            seen = [*range(length), *(length + visible[row, node].nonzero()[:, 0]).tolist()][-(window or 0) :]
            keys, values = store[1, :, row][:, :, seen].double()
            expected = F.scaled_dot_product_attention(q[row, node, :, None].double(), keys, values, enable_gqa=True)
            close(found[row, node], expected.flatten())
    assert store[0].isnan().all()


@TYPES
@pytest.mark.parametrize(("per_group", "window"), [(3, None), (5, 45), (33, 70)])
def test_attention_gives_a_token_the_same_bits_in_any_tile(kernels, dtype, per_group, window):
    """The pass has several tiles, and its new keys fill more than a block."""
    length, new, groups, size = 59, 41, 2, 16
    pool = torch.randn(1, 2, groups, 7 * PAGE_SIZE, size).to(dtype)
    q, k, v = (
        torch.randn(1, new, groups * (per_group + 2), size).to(dtype).split([groups * per_group, groups, groups], 2)
    )

    def attend(first, end):
        table = PageTable(torch.arange(7).view(1, 7).int(), torch.tensor([length + first]))
        causal = torch.ones(1, end - first, end - first, dtype=torch.bool).tril()
        return CpuAttention(pool, table, causal, True)(0, q[:, first:end], k[:, first:end], v[:, first:end], window)

    together = attend(0, new)
    distances = torch.arange(length, length + new)[:, None] - torch.arange(length + new)
    mask = (distances >= 0) & (distances < (window or math.inf))
    keys, values = pool[0, :, :, : length + new].double()
    expected = F.scaled_dot_product_attention(q[0].transpose(0, 1).double(), keys, values, mask, enable_gqa=True)
    close(together[0], expected.transpose(0, 1).flatten(1))
    assert torch.equal(together, torch.cat([attend(0, 7), attend(7, 8), attend(8, 40), attend(40, 41)], 1))


@TYPES
def test_norms_and_rotations(kernels, dtype):
    x, gain = torch.randn(3, 2, 7, 44).to(dtype), torch.randn(44).to(dtype)
    close(rows.rms_norm(x, gain, 0.3), F.rms_norm(x.double(), [44], gain.double(), 0.3))
    for some in (x[:, :, 2:5], x[:, 1:], x[:, :, ::2], x.transpose(0, 1)):
        cos, sin = torch.randn(2, *some.shape[:2], 1, 44).to(dtype)
        close(rows.rotate(some, cos, sin), some.double() * cos + some.double().roll(22, -1) * sin)


def test_the_best_of_a_row_are_those_of_a_stable_sort(kernels):
    scores = torch.randn(5, 4003).mul(8).round()
    scores[1, 17], scores[2, 9:], scores[3, -1] = math.nan, -math.inf, 99
    expected, order = scores.sort(descending=True, stable=True)
    for count in (1, 16):
        values, places = rows.top(scores, count)
        assert_close(values, expected[:, :count], equal_nan=True)
        assert torch.equal(places, order[:, :count])
        assert_close(rows.top(scores, count, 0.3)[0], (0.3 * expected).log_softmax(-1)[:, :count], equal_nan=True)


def test_the_noise_is_that_of_pytorch(kernels, monkeypatch):
    keys, tokens = torch.randint(-(2**31), 2**31, (20, 2), dtype=torch.int32), torch.arange(50_001, dtype=torch.int32)
    arguments = torch.randn(20, 2, 50_001), torch.rand(20), keys, tokens, torch.randn(20, 2)
    found = sampling.add_noise(*arguments)
    monkeypatch.setattr(library, "_opened", lambda: None)
    assert_close(found, sampling.add_noise(*arguments), atol=1e-6, rtol=5e-7)


@needs_kernels
@pytest.mark.parametrize("name", ["llama3", "mistral", "qwen3"])
def test_in_bfloat16_no_tree_or_batch_changes_a_token(name, tmp_path, monkeypatch):
    monkeypatch.setattr(linear, "_has_amx", lambda _: False)
    target = load_target(ModelInfo(str(save_model(tmp_path, name, head_dim=16))), "bfloat16", "cpu")
    requests = [
        Request(random_tokens(5 + 9 * seed, seed), 100, SamplingParams(temperature=seed % 2, seed=seed), frozenset())
        for seed in range(4)
    ]
    plain = [Engine(target).run([request])[0].tokens for request in requests]
    assert [reply.tokens for reply in Engine(target, batch_size=3).run(requests)] == plain
    for request, tokens in zip(requests, plain, strict=True):
        (reply,) = Engine(target, Oracle(request.prompt + tokens, 0.8)).run([request])
        assert reply.tokens == tokens and len(reply.accepted) < 60


@needs_kernels
def test_a_built_library_is_found_again_and_a_broken_compiler_is_named(tmp_path, monkeypatch):
    built = build.start_building().result()
    written = built.stat().st_mtime_ns
    assert build.start_building.__wrapped__().result() == built and built.stat().st_mtime_ns == written
    with pytest.raises(build.BuildError, match=r"g\+\+ failed.*no-such-option"):
        build.build(tmp_path, ["-fno-such-option"])
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(build.BuildError, match=r"no g\+\+"):
        build.build(tmp_path)


def test_a_failed_build_warns_and_the_switch_does_not(monkeypatch):
    failed = Future()
    failed.set_exception(build.BuildError("there is no g++"))
    monkeypatch.setattr(library, "start_building", lambda: failed)
    with pytest.warns(match=r"no g\+\+.*DRAFTHEAD_KERNELS=0"):
        assert library._opened.__wrapped__() is None
    monkeypatch.setenv("DRAFTHEAD_KERNELS", "0")
    monkeypatch.setattr(library, "start_building", build.start_building.__wrapped__)
    with warnings.catch_warnings(action="error"):
        assert library._opened.__wrapped__() is None


@TYPES
def test_the_delta_rule_equals_its_twin_on_a_bushy_tree_and_on_chunks(kernels, dtype):
    """The value size takes every width of the kernel's step, and the model tests hold the twin to transformers."""
    trials = Trials(torch.device("cpu"), dtype, Workload(3, 31))
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    for trial in trials.delta_rule(4, 2, 4, 20, 128 + 32 + 16 + 5):
        found, expected = trial(delta.delta_rule), trial(delta._delta_rule)
        assert_close(found(), expected(), atol=tolerance, rtol=tolerance)
        assert_close(found.args[2], expected.args[2], atol=1e-4, rtol=1e-4)  # the states
