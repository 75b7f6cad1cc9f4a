"""Every path of the attention in training, against one plain softmax for each draft."""

from contextlib import nullcontext

import pytest
import torch
from helpers.fake_cuda import FakeCuda
from helpers.tiny import sample

from drafthead.heads import packed_attention
from drafthead.heads.packed_attention import PackedAttention
from drafthead.kernels.attention import CpuAttention
from drafthead.model.attention import FULL_ATTENTION, AttentionPattern, DenseAttention
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.packed import PackedBatch
from drafthead.model.tree import ForwardBatch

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


# the queries, the own keys, the share of drafts, and the pattern
PATTERNS = [
    (1, 0, 1.0, AttentionPattern(7)),
    (1, 3, 1.0, AttentionPattern(30)),
    (1, 3, 1.0, AttentionPattern(2)),
    (4, 4, 0.5, AttentionPattern(causal=True)),
    *((4, 4, 0.5, AttentionPattern(22, anchor, causal)) for anchor in (False, True) for causal in (False, True)),
    (4, 4, 0.5, AttentionPattern(3, causal=True)),
]


def sees(pattern, query, key, anchor):
    """Each is a position. The anchor is the first after the prefix."""
    window = pattern.window or 9999
    is_near = key >= anchor - window if pattern.from_anchor else query - key < window
    return is_near and not (pattern.causal and key > query)


def plain_attention(q, keys, values, anchor, pattern):
    """The queries stand at the last keys."""
    positions = range(len(keys))
    mask = torch.tensor([[sees(pattern, query, key, anchor) for key in positions] for query in positions[-len(q) :]])
    keys, values = (each.repeat_interleave(HEADS // KV_HEADS, 1) for each in (keys, values))
    weights = (torch.einsum("nad,sad->nas", q, keys) / HEAD_SIZE**0.5 + mask.log()[:, None]).softmax(-1)
    return torch.einsum("nas,sad->nad", weights, values).flatten(1)


def one_by_one(packed, rows, pattern, q, k, v, own_k, own_v):
    outputs = []
    for draft, row in enumerate(rows.tolist()):
        prefix = slice(row - int(packed.host_positions[row]), row + 1)
        keys, values = (torch.cat([shared[prefix], own[draft]]) for shared, own in ((k, own_k), (v, own_v)))
        outputs.append(plain_attention(q[draft], keys, values, prefix.stop - prefix.start, pattern))
    return torch.stack(outputs)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("queries", "own_keys", "share"), [(1, 0, 1.0), (1, 3, 1.0), (4, 4, 0.5)])
def test_outputs_and_gradients_equal_a_softmax_for_each_draft(queries, own_keys, share, batch, path, monkeypatch):
    is_flash = PATHS[path][2]
    monkeypatch.setattr(packed_attention, "_MAX_CPU_SLOTS_PER_DRAFT", 99 * is_flash)
    monkeypatch.setattr(packed_attention, "_MaskedChunks" if is_flash else "_MergedAttention", None)
    compare(queries, own_keys, share, FULL_ATTENTION, batch, path)


@pytest.mark.parametrize("path", [path for path in PATHS if path != "fake cuda masked"])
@pytest.mark.parametrize(("queries", "own_keys", "share", "pattern"), PATTERNS, ids=str)
def test_windows_and_causal_blocks_in_training(queries, own_keys, share, pattern, path, monkeypatch):
    monkeypatch.setattr(packed_attention, "_MAX_CPU_SLOTS_PER_DRAFT", 99 * PATHS[path][2])
    if path.endswith("cuda flash") and (pattern.window or 99) > own_keys:
        monkeypatch.setattr(packed_attention, "_MaskedChunks", None)
    compare(queries, own_keys, share, pattern, next(iter(BATCHES)), path)


@pytest.mark.parametrize("kernel", [CpuAttention, DenseAttention])
@pytest.mark.parametrize("pattern", [pattern for queries, *_, pattern in PATTERNS if queries > 1], ids=str)
def test_windows_and_causal_blocks_in_drafting(pattern, kernel):
    """The second block is cut short, as a chain's is."""
    torch.manual_seed(0)
    device, lengths, ends = torch.device("cpu"), [37, 21], torch.tensor([4, 2])
    cache = KVCache(CacheLayout(1, KV_HEADS, HEAD_SIZE, torch.float32, device))
    q, (k, v, own_k, own_v) = torch.randn(2, 4, HEADS, HEAD_SIZE), torch.randn(4, 2, 37, KV_HEADS, HEAD_SIZE)
    cache.view(ForwardBatch.of_spans([0, 1], [[0] * length for length in lengths], device)).write(0, k, v)
    cache.commit([0, 1], lengths)
    depths = torch.arange(4).expand(2, -1)
    view = cache.view(ForwardBatch([0, 1], depths, depths, (depths < ends[:, None])[:, None].expand(-1, 4, -1)))
    view._kernel = lambda *_: kernel
    found = view.attend(0, q, own_k[:, :4], own_v[:, :4], pattern)
    assert found.isfinite().all()
    for row, (length, end) in enumerate(zip(lengths, ends, strict=True)):
        keys, values = (torch.cat([shared[row, :length], own[row, :end]]) for shared, own in ((k, own_k), (v, own_v)))
        torch.testing.assert_close(found[row, :end], plain_attention(q[row, :end], keys, values, length, pattern))


def compare(queries, own_keys, share, pattern, batch, path):
    (name, dtype, _, tolerance), (samples, length) = PATHS[path], BATCHES[batch]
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

    expected = results(lambda *leaves: one_by_one(packed, rows, pattern, *leaves), torch.float64)
    with FakeCuda() if name == "fake" else nullcontext():
        device = torch.device("cpu" if name == "cpu" else "cuda")
        attention = PackedAttention(PackedBatch.of(samples, length, device), rows)
        found = results(lambda q, k, v, *own: attention.attend(q, (k, v), own, pattern), device)
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine - theirs).norm() <= tolerance * max(theirs.norm(), 1)
