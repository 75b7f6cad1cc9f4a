"""Every path of the attention in training, against one plain softmax for each draft."""

from contextlib import nullcontext

import pytest
import torch
from helpers.fake_cuda import FakeCuda
from helpers.tiny import sample

from drafthead.heads import packed_attention
from drafthead.heads.packed_attention import PackedAttention
from drafthead.model.packed import PackedBatch

HEADS, KV_HEADS, HEAD_SIZE = 6, 2, 16
TWO_TURNS = torch.zeros(90), (torch.arange(90) % 45 >= 20)
BATCHES = {
    "samples with long prompts, two turns or no reply": ([sample(70, 50), TWO_TURNS, sample(9, 9), sample(12, 1)], 192),
    "no padding": ([sample(540, 400), sample(36, 20)], 576),
    "an idle batch": ([sample(1, 1)], 64),
}
# name: the device, the type, whether it is flash, and the error that rounding explains
PATHS = {
    "masked": ("cpu", torch.float32, False, 1e-5),
    "cpu flash": ("cpu", torch.float32, True, 1e-5),
    "fake cuda flash": ("fake", torch.bfloat16, True, 1e-2),
    "fake cuda masked": ("fake", torch.float32, False, 1e-5),
    **({"cuda flash": ("cuda", torch.bfloat16, True, 1e-2)} if torch.cuda.is_available() else {}),
}


def one_by_one(packed, rows, q, k, v, own_k, own_v):
    outputs = []
    for draft, row in enumerate(rows.tolist()):
        prefix = slice(row - int(packed.host_positions[row]), row + 1)
        keys, values = (
            torch.cat([shared[prefix], own[draft]]).repeat_interleave(HEADS // KV_HEADS, 1)
            for shared, own in ((k, own_k), (v, own_v))
        )
        weights = (torch.einsum("nad,sad->nas", q[draft], keys) / HEAD_SIZE**0.5).softmax(-1)
        outputs.append(torch.einsum("nas,sad->nad", weights, values).flatten(1))
    return torch.stack(outputs)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("queries", "own_keys", "share"), [(1, 0, 1.0), (1, 3, 1.0), (4, 4, 0.5)])
def test_outputs_and_gradients_equal_a_softmax_for_each_draft(queries, own_keys, share, batch, path, monkeypatch):
    (name, dtype, is_flash, tolerance), (samples, length) = PATHS[path], BATCHES[batch]
    monkeypatch.setattr(packed_attention, "_MAX_CPU_SLOTS_PER_DRAFT", 99 * is_flash)
    monkeypatch.setattr(packed_attention, "_MaskedChunks" if is_flash else "_MergedAttention", None)
    packed = PackedBatch.of(samples, length, torch.device("cpu"))
    rows, _ = packed.rows_predicting([2, 3], share)
    is_draft = torch.arange(len(rows)) < len(rows.unique())  # the others are padding, which carries no loss
    torch.manual_seed(0)
    shapes = [(len(rows), queries, HEADS), *[(length, KV_HEADS)] * 2, *[(len(rows), own_keys, KV_HEADS)] * 2]
    inputs = [torch.randn(*shape, HEAD_SIZE).to(dtype) for shape in shapes]
    gradient = (torch.randn(len(rows), queries, HEADS * HEAD_SIZE) * is_draft[:, None, None]).to(dtype)

    def results(attend, *placement):
        leaves = [each.to(*placement, copy=True).requires_grad_() for each in inputs]
        out = attend(*leaves)
        out.backward(gradient.to(*placement))
        return [out.detach().cpu()[is_draft], *(leaf.grad.cpu() for leaf in leaves if leaf.numel())]

    expected = results(lambda *leaves: one_by_one(packed, rows, *leaves), torch.float64)
    with FakeCuda() if name == "fake" else nullcontext():
        device = torch.device("cpu" if name == "cpu" else "cuda")
        attention = PackedAttention(PackedBatch.of(samples, length, device), rows)
        found = results(lambda q, k, v, *own: attention.attend(q, (k, v), own), device)
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine - theirs).norm() <= tolerance * max(theirs.norm(), 1)
