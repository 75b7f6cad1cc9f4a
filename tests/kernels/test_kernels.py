"""The C++ kernels against PyTorch in float64, at every vector width that they are written for."""

import math
import warnings
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers.common import thorough
from helpers.doubles import Oracle
from helpers.tiny import random_tokens, save_model
from torch.testing import assert_close

from drafthead.inference.engine import Engine
from drafthead.inference.options import SamplingParams
from drafthead.inference.sequence import Request
from drafthead.kernels import build, delta, library, rows, sampling
from drafthead.kernels.attention import PAGE_SIZE, CpuAttention, PageTable
from drafthead.kernels.gpu.trials import Trials, Workload
from drafthead.kernels.linear import PackedLinear
from drafthead.model import linear
from drafthead.model.info import ModelInfo
from drafthead.model.linear import Norm, frozen_linear
from drafthead.model.loading import load_target

needs_kernels = pytest.mark.skipif(not library.kernels_support(torch.zeros(1)), reason="no kernels on this machine")
TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
# The compiler splits vectors that are wider than the processor's, and pairs are then multiplied one by one.
WIDTHS = [None, "-DLANES=16 -DHAS_PAIRS=1", thorough("-DLANES=4")]


@pytest.fixture(scope="module", params=WIDTHS)
def opened(request, tmp_path_factory):
    if not library.kernels_support(torch.zeros(1)):
        pytest.skip("no kernels on this machine")
    if request.param:
        flags = [*request.param.split(), "-O1"]
        return library.open_library(build.build(tmp_path_factory.mktemp("kernels"), flags))
    return library.library()


@pytest.fixture
def kernels(opened, monkeypatch):
    monkeypatch.setattr(library, "_opened", lambda: opened)
    monkeypatch.setattr(linear, "_has_amx", lambda _: False)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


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
    for expected in (torch.bfloat16, torch.float32):
        panels = PackedLinear(weight, None, None, 0, gated=False, int8=False)
        assert panels.stored_dtype == expected and torch.equal(panels(torch.eye(24)), weight.T)
        weight[7, 3] *= 1 + 2**-20


@TYPES
def test_eight_bits_stay_close_where_inputs_differ_in_size(kernels, dtype):
    sizes = 2.0 ** torch.randint(-10, 10, [70])
    weight, x = (torch.randn(50, 70) / sizes).to(dtype), (torch.randn(9, 70) * sizes).to(dtype)
    weight[3], weight[:, 5] = 0, 0
    expected = x.double() @ weight.double().T
    error = PackedLinear(weight, None, None, 0, gated=False, int8=True)(x) - expected
    assert 0 < error.std() < 0.015 * expected.std()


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
