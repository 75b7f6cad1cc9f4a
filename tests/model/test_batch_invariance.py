"""Batch-invariant matmuls. A stand-in for cuBLASLt splits its sums for some row counts, as the library does."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from drafthead.kernels import gpu, library
from drafthead.kernels.linear import PackedLinear
from drafthead.model import batch_invariance, linear
from drafthead.model.batch_invariance import invariant_product
from drafthead.model.linear import Norm, frozen_linear

MAX_ROWS = 160
SETTING = "allow_bf16_reduced_precision_reduction"


class CudaTensor(torch.Tensor):
    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl


def settings():
    matmul = torch.backends.cuda.matmul
    return torch.backends.cuda.preferred_blas_library(), getattr(matmul, SETTING), getattr(matmul, f"{SETTING}_split_k")


@pytest.fixture
def cublas(monkeypatch):
    """It splits K for the row counts in `split`, and records the row counts of its calls."""
    cublas = SimpleNamespace(library="cublas", split=(), calls=[])

    def preferred_blas_library(name=None):
        cublas.library = name or cublas.library
        return cublas.library

    def matmul(x, weight, bias, out):
        assert settings() == ("cublaslt", False, False)
        cublas.calls.append(len(x))
        parts = (x.float()[:, None] * weight.float()).chunk(2 if len(x) in cublas.split else 1, 2)
        return out.copy_(sum(part.sum(2) for part in parts) + (0 if bias is None else bias))

    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", preferred_blas_library)
    monkeypatch.setattr(batch_invariance, "_matmul", matmul)
    monkeypatch.setattr(batch_invariance, "_MAX_ROWS", MAX_ROWS)
    monkeypatch.setattr(gpu, "is_available", lambda: True)
    monkeypatch.setattr(gpu, "kernel", lambda *_: None)
    batch_invariance._padded_rows.cache_clear()
    yield cublas
    batch_invariance._padded_rows.cache_clear()


def cuda_weight(dtype=torch.bfloat16):
    return (torch.randn(12, 201) / 8).to(dtype).as_subclass(CudaTensor)


@pytest.mark.parametrize("has_bias", [False, True])
def test_row_counts_that_sum_in_another_order_are_padded(cublas, has_bias):
    cublas.split = {1, 2, 3, 70}
    weight, bias = cuda_weight(), torch.randn(12).bfloat16() if has_bias else None
    product, x = invariant_product(weight, bias), torch.randn(2 * MAX_ROWS + 1, 201).bfloat16()
    cublas.calls.clear()
    whole = product(x)
    assert_close(whole, F.linear(x, weight, bias), atol=0.02, rtol=0.02)
    for rows in (1, 5, 70, MAX_ROWS):
        assert torch.equal(product(x[None, -rows:]), whole[None, -rows:])
    assert cublas.calls == [MAX_ROWS, MAX_ROWS, 4, 4, 5, 71, MAX_ROWS]


def test_a_shape_is_tried_once(cublas):
    invariant_product(cuda_weight(), None)
    assert set(cublas.calls) == set(range(1, MAX_ROWS + 1))
    cublas.calls.clear()
    assert invariant_product(cuda_weight(), None) and not cublas.calls


def test_the_host_programs_settings_stay(cublas, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, SETTING, True))
    setattr(torch.backends.cuda.matmul, SETTING, False)
    product = invariant_product(cuda_weight(), None)
    product(torch.ones(1, 201).bfloat16())
    assert settings() == ("cublas", False, True)
    with pytest.raises(RuntimeError):
        product(torch.ones(1, 200).bfloat16())
    assert settings() == ("cublas", False, True)


def test_triton_takes_over_if_padding_would_cost_too_much(cublas, monkeypatch):
    cublas.split = range(100)
    assert invariant_product(cuda_weight(), None) is None
    monkeypatch.setattr(gpu, "kernel", lambda name, *_: lambda x, weight, bias: name)
    assert invariant_product(cuda_weight(), None)(None) == "matmul"


def test_a_pytorch_that_cannot_turn_split_k_off_is_not_used(cublas, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(**{SETTING: True}))
    assert invariant_product(cuda_weight(), None) is None and not cublas.calls


@pytest.mark.parametrize("shared", [False, True])
def test_a_gated_layer_on_the_invariant_product(cublas, monkeypatch, shared):
    monkeypatch.setattr(library, "_opened", lambda: None)
    monkeypatch.setattr(linear, "_is_prepacked", lambda _: False)
    monkeypatch.setattr(linear, "invariant_product", lambda w, b: invariant_product(w.as_subclass(CudaTensor), b))
    gate, up = (nn.Linear(16, 8, dtype=torch.bfloat16) for _ in range(2))
    x, gain, residual = (torch.randn(shape).bfloat16() for shape in [(3, 16), 16, (3, 8)])
    layer = frozen_linear(gate, up, norm=Norm(gain, 0.5), gated=True, shared=shared, batch_invariant=True)
    cublas.calls.clear()
    normed = F.rms_norm(x, [16], gain, 0.5)
    assert_close(layer(x, residual), F.silu(gate(normed)) * up(normed) + residual, atol=0.03, rtol=0.03)
    assert cublas.calls == ([3, 3] if shared else [3])


@pytest.mark.skipif(not library.kernels_support(torch.zeros(1)), reason="no kernels on this machine")
def test_with_amx_only_exactness_takes_our_kernel(monkeypatch):
    monkeypatch.setattr(linear, "_has_amx", lambda _: True)
    layer = nn.Linear(16, 8, dtype=torch.bfloat16)
    assert isinstance(frozen_linear(layer, batch_invariant=True), PackedLinear)
    assert not isinstance(frozen_linear(layer), PackedLinear)
    monkeypatch.setenv("DRAFTHEAD_EXACT", "0")
    assert not isinstance(frozen_linear(layer, batch_invariant=True), PackedLinear)
