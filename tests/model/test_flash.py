"""The target's attention over packed samples on a GPU, and the choice of the attention backend."""

import threading
from contextlib import nullcontext

import pytest
import torch
from helpers import fake_cuda
from helpers.fake_cuda import CUDA, FakeCuda
from helpers.tiny import sample
from torch.testing import assert_close

from drafthead.model import flash
from drafthead.model.flash import CudaVarlenAttention, SampleAttention, without_cudnn_attention
from drafthead.model.packed import PackedBatch

SAMPLES = [sample(41, 3), sample(1, 1), sample(9, 3)]


def attend(device, dtype, window=None):
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(1, 64, 8, 16, generator=generator).bfloat16().to(device, dtype)
    out = SampleAttention(PackedBatch.of(SAMPLES, 64, torch.device(device)))(0, *qkv.split([4, 2, 2], 2), window)
    assert out.isfinite().all()  # on the padding too
    return out[0, :51].float().cpu()


@pytest.mark.parametrize("gpu", [FakeCuda, *[nullcontext] * torch.cuda.is_available()])
@pytest.mark.parametrize("window", [None, 1, 8, 41])
def test_one_variable_length_call_equals_attention_sample_by_sample(window, gpu, monkeypatch):
    expected = attend("cpu", torch.float32, window)
    monkeypatch.setattr(flash, "_attend_sample_by_sample", None)
    with gpu():
        assert_close(attend(CUDA, torch.bfloat16, window), expected, atol=2e-2, rtol=0)


def test_the_fake_operators_return_what_pytorchs_meta_functions_do():
    def layouts(device):
        q, k = (torch.ones(*shape, 16, dtype=torch.bfloat16, device=device) for shape in ((5, 4), (9, 2)))
        attention = CudaVarlenAttention([2, 3], [6, 3], device)
        out, lse = attention.forward(q, k, k)
        return [(x.shape, x.stride(), x.dtype) for x in (out, lse, *attention.backward(out, q, k, k, out, lse))]

    expected = layouts(torch.device("meta"))
    with FakeCuda():
        assert layouts(CUDA) == expected


def missing(*_, **__):
    raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build.")


def in_base_two(*arguments, **options):
    out, lse, *rest = fake_cuda._flash_forward(*arguments, **options)
    return out, lse * 1.4427, *rest


@pytest.mark.parametrize(("operator", "words"), [(missing, "not enabled for build"), (in_base_two, "are wrong")])
def test_flash_attention_that_fails_its_trial_is_replaced_with_a_warning(operator, words, monkeypatch):
    monkeypatch.setitem(fake_cuda._CUDA_ONLY, "_flash_attention_forward", operator)
    monkeypatch.setattr(flash, "_varlen_works", flash._varlen_works.__wrapped__)
    with FakeCuda() as cuda, pytest.warns(UserWarning, match=words):
        found = attend(CUDA, torch.bfloat16)
    assert_close(found, attend("cpu", torch.float32), atol=2e-2, rtol=0)
    fallbacks = [call for call in cuda.shapes if call.operator == "scaled_dot_product_attention"]
    assert fallbacks and not any("cudnn" in call.backends for call in fallbacks)


def test_cudnn_stays_off_until_the_last_thread_has_left_its_block():
    entered, may_leave = threading.Event(), threading.Event()

    @without_cudnn_attention()
    def work():
        entered.set()
        may_leave.wait()

    with without_cudnn_attention():
        (other := threading.Thread(target=work)).start()
        entered.wait()
    is_on_meanwhile = torch.backends.cuda.cudnn_sdp_enabled()
    may_leave.set()
    other.join()
    assert not is_on_meanwhile and torch.backends.cuda.cudnn_sdp_enabled()
