"""The kernels against their twins in Triton's interpreter. test_gpu_kernels.py runs this with TRITON_INTERPRET=1."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from drafthead.kernels import delta, experts, gpu, rows, sampling
from drafthead.kernels.attention import PAGE_SIZE, PageTable
from drafthead.kernels.gpu import attention, checks
from drafthead.kernels.gpu.attention import TritonAttention
from drafthead.kernels.gpu.benchmark import ModelSizes, compare_kernels
from drafthead.kernels.gpu.checks import KERNELS
from drafthead.kernels.gpu.trials import Trials, Workload
from drafthead.model.attention import DenseAttention

# The interpreter computes masked lanes too, and NumPy warns about them.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CPU = torch.device("cpu")
PATHS = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 2, 4, 5]]  # of each node of a tree


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def rows_summed_alike(monkeypatch):
    """The interpreter multiplies tiles with NumPy, whose BLAS may sum a row by its place in the tile. No GPU does."""

    def matmul(a, b, dtype=None):
        return (a.astype(dtype)[..., None] * b.astype(dtype)[..., None, :, :]).sum(-2)

    monkeypatch.setattr(np, "matmul", matmul)


def mask_of(paths):
    visible = torch.zeros(len(paths), max(map(max, paths)) + 1, dtype=torch.bool)
    for node, path in enumerate(paths):
        visible[node, path] = True
    return visible[None]


def causal(count):
    return torch.ones(1, count, count, dtype=torch.bool).tril()


def filled_cache(lengths, entries, groups, size, dtype=torch.float32):
    """Two layers in shuffled pages. Whatever is not among a sequence's `entries` past its end is a stale NaN."""
    width = math.ceil((max(lengths) + 80) / PAGE_SIZE)
    pages = (1 + torch.randperm(len(lengths) * width, dtype=torch.int32)).view(len(lengths), width)
    pool = torch.full((2, 2, groups, (1 + pages.numel()) * PAGE_SIZE, size), math.nan, dtype=dtype)
    for row, length in zip(pages, lengths, strict=True):
        indices = torch.arange(length + entries)
        locations = row[indices // PAGE_SIZE] * PAGE_SIZE + indices % PAGE_SIZE
        pool[:, :, :, locations] = torch.randn(2, 2, groups, len(indices), size).to(dtype)
    return pool, PageTable(pages, torch.tensor(lengths))


def random_qkv(batch, new, heads, groups, size, dtype=torch.float32):
    return torch.randn(batch, new, heads + 2 * groups, size).to(dtype).split([heads, groups, groups], 2)


def compare_attention(pool, table, visible, is_causal, qkv, window=None, widening=None):
    written, expected, visible = pool.clone(), pool.clone(), visible.expand(len(table.lengths), -1, -1)
    found = TritonAttention(written, table, visible, is_causal, widening)(1, *qkv, window)
    assert_close(found, DenseAttention(expected, table, visible, is_causal, widening)(1, *qkv, window))
    assert_close(written, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("lengths", "heads", "groups", "size", "window"),
    [([0, 254], 3, 1, 64, None), ([515], 2, 2, 16, 259), ([17], 2, 1, 80, 2), ([3], 1, 1, 256, None)],
)
def test_tree_attention(lengths, heads, groups, size, window):
    qkv = random_qkv(len(lengths), len(PATHS), heads, groups, size)
    compare_attention(*filled_cache(lengths, 0, groups, size), mask_of(PATHS), False, qkv, window)


def test_each_query_of_a_block_may_have_a_window_of_its_own():
    """The windows begin on both sides of a split's start."""
    block, widening = torch.ones(1, 4, 4, dtype=torch.bool), torch.tensor([[3, 2, 1, 0]])
    compare_attention(*filled_cache([520], 0, 1, 16), block, False, random_qkv(1, 4, 2, 1, 16), 267, widening)


def test_a_draft_level_sees_entries_of_earlier_passes():
    visible = mask_of([[0, 3, 65, 68], [1, 63, 64, 66, 69]])
    compare_attention(*filled_cache([20], 68, 1, 16), visible, False, random_qkv(1, 2, 2, 1, 16))


def test_a_layer_may_be_narrower_than_the_pool():
    compare_attention(*filled_cache([20], 0, 2, 32), causal(2), True, random_qkv(1, 2, 2, 1, 16))


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_pass_that_is_too_large_for_the_scratch_memory_runs_in_slices(monkeypatch, is_causal):
    monkeypatch.setattr(attention, "_MAX_SCRATCH", 1)
    compare_attention(*filled_cache([1, 30], 0, 1, 16), causal(4), is_causal, random_qkv(2, 4, 17, 1, 16))


def test_a_program_takes_several_splits_and_the_merge_several_blocks(monkeypatch):
    monkeypatch.setattr(attention, "_ENOUGH_PROGRAMS", 1)
    q, k, v = random_qkv(1, 1, 1, 1, 16)
    k.copy_(20 * q / q.square().sum())  # the top score comes last, so the merge has to rescale its first block
    compare_attention(*filled_cache([4200], 0, 1, 16), causal(1), True, (q, k, v), window=1300)


def test_rows_of_padding_are_finite_and_touch_only_the_null_page():
    pool, table = filled_cache([5, 0, 0], 0, 1, 16)
    table.pages[1:] = 0
    visible, qkv = causal(2).repeat(3, 1, 1), random_qkv(3, 2, 1, 1, 16)
    visible[2] = False
    expected = pool.clone()
    found = TritonAttention(pool, table, visible, False)(0, *qkv, None)
    assert found.isfinite().all()
    assert_close(found[0], DenseAttention(expected, table, visible, False)(0, *qkv, None)[0])
    assert_close(pool[..., PAGE_SIZE:, :], expected[..., PAGE_SIZE:, :], rtol=0, atol=0, equal_nan=True)


def test_offsets_into_the_pool_have_64_bits():
    """The pool takes no memory but for the pages that are touched."""
    pool = torch.empty(1, 2, 1, 2**27 + PAGE_SIZE, 16, dtype=torch.float16)
    table = PageTable(torch.tensor([[2**27 // PAGE_SIZE]], dtype=torch.int32), torch.tensor([0]))
    q, k, v = random_qkv(1, 1, 1, 1, 16, torch.float16)
    assert torch.equal(TritonAttention(pool, table, causal(1), True)(0, q, k, v, None), v[:, :, 0])
    assert torch.equal(pool[0, :, 0, 2**27], torch.cat([k, v]).view(2, 16))


@pytest.mark.parametrize(("dtype", "length", "window"), [(torch.float32, 510, None), (torch.float16, 318, 64)])
def test_a_node_gets_the_bits_of_plain_decoding_and_of_a_prefill(dtype, length, window):
    """The paths cross from one split or block into the next, and the tree's pass has another batch and table."""
    pool, table = filled_cache([3, length], 0, 1, 16, dtype)
    qkv = random_qkv(2, len(PATHS), 3, 1, 16, dtype)
    wide = PageTable(F.pad(table.pages, (0, 30)), table.lengths)
    in_tree = TritonAttention(pool.clone(), wide, mask_of(PATHS).expand(2, -1, -1), False)(0, *qkv, window)[1:]

    def alone(cache, done, nodes):
        own = PageTable(table.pages[1:], table.lengths[1:] + done)
        return TritonAttention(cache, own, causal(len(nodes)), True)(0, *(each[1:, nodes] for each in qkv), window)

    for path in (PATHS[3], PATHS[5]):
        cache = pool.clone()
        plain = torch.cat([alone(cache, done, [node]) for done, node in enumerate(path)], 1)
        assert torch.equal(in_tree[:, path], plain)
        assert torch.equal(alone(pool.clone(), 0, path), plain)


def test_row_kernels_at_odd_sizes_and_strides():
    x, gain = torch.randn(3, 2, 41)[..., 1:], torch.randn(40)
    assert_close(KERNELS["rms_norm"](x, gain, 0.5), rows._rms_norm(x, gain, 0.5))
    assert_close(KERNELS["silu_gate"](x := torch.randn(2, 2060)), rows._silu_gate(x))
    cos, sin = torch.randn(2, 2, 2, 1, 24)
    for x in (torch.randn(2, 2, 11, 24)[:, :, 1:10], torch.randn(2, 9, 2, 24).transpose(1, 2)):
        for gains in (None, torch.randn(9, 24)):
            assert_close(KERNELS["rotate"](x, cos, sin, gains, 0.5), rows._rotate(x, cos, sin, gains, 0.5))


def test_matmul_past_the_edges_of_its_tiles():
    x, weight, bias = torch.randn(2, 33, 130), torch.randn(70, 130) / 8, torch.randn(70)
    assert_close(KERNELS["matmul"](x, weight, bias), F.linear(x, weight, bias))


def test_filters_keep_the_same_tokens():
    off = -math.inf
    settings = [(0.7, 20, 0.8, off), (1.5, 0, 0.95, off), (1, 1, 1, off), (1, 0, 1, -1.5), (1, 9, 0.99, -0.5)]
    settings += [(1e-45, 0, 0.5, off), (1, 0, 1e-9, off), (0, 0, 1, off), (1, 2**24, 1, off), (1, 400, 1, off)]
    settings, logits = torch.tensor(settings).repeat(2, 1), 3 * torch.randn(2 * len(settings), 500)
    logits[len(logits) // 2 :].round_()
    logits[:, ::3], logits[:, 1] = -math.inf, torch.finfo(torch.float32).min
    found, expected = (
        floors(logits, settings[:, 0], settings[:, 1:])
        for floors in (KERNELS["filter_floors"], sampling._filter_floors)
    )
    assert torch.equal(*(logits.masked_fill(logits < floors[:, None], -math.inf) for floors in (found, expected)))


def test_the_bisection_ends_on_logits_that_are_not_finite():
    logits = torch.tensor([[1, math.inf, 3, 2], [1, math.nan, 3, 2], [-math.inf] * 4])
    floors = KERNELS["filter_floors"](logits, torch.ones(3), torch.tensor([2, 0.9, -math.inf]).expand(3, -1))
    assert not logits.masked_fill(logits < floors[:, None], -math.inf).amax(1).isfinite().any()  # the engine reports it


def test_the_noise_is_the_twins():
    logits, temperatures = torch.randn(2, 2, 1500), torch.tensor([0.0, 1.3])
    keys = torch.randint(-(2**31), 2**31, (2, 3, 2), dtype=torch.int32)[:, 1]
    tokens = torch.randperm(200_000, dtype=torch.int32)[:1500]
    for floors in (None, torch.randn(2, 2)):
        arguments = logits, temperatures, keys, tokens, floors
        assert_close(KERNELS["add_noise"](*arguments), sampling._add_noise(*arguments))


def test_the_rarest_noise_is_the_twins():
    """With this key, token 0 has the hash 0, and so the smallest uniform number."""
    zeros = torch.zeros(1, 2, dtype=torch.int32)
    noise = KERNELS["add_noise"](torch.zeros(1, 1, 1), torch.ones(1), zeros, zeros[0, :1], None)
    assert noise.item() == pytest.approx(32 * math.log(2))


def test_the_delta_rule_at_uneven_sizes_reads_nothing_from_before_the_text():
    """One sequence is empty, and the other is shorter than the convolution."""
    x, weights, states, recent, step = Trials(CPU, torch.float32, Workload(2, 5)).delta_inputs(4, 1, 2, 12, 20)
    step = step._replace(lengths=torch.tensor([0, 2]), pending=torch.tensor([0, 1]))
    states[step.rows[0]], recent[step.rows[0]], recent[:, 2:] = math.nan, math.nan, math.nan
    written = states.clone()
    found = KERNELS["delta_rule"](x, weights, written, recent, step)
    assert_close(found, delta._delta_rule(x, weights, states, recent, step), atol=1e-4, rtol=1e-4)
    assert_close(written, states)


def test_experts_with_no_tokens_and_with_several_tiles():
    x, gate_up, down = torch.randn(40, 24), torch.randn(4, 2 * 70, 24) / 5, torch.randn(4, 24, 70) / 8
    chosen = torch.stack([torch.full((40,), 3), 2 * torch.randint(2, (40,))], 1)
    expected = experts._stacked_experts(x, chosen, gate_up, down)
    assert_close(KERNELS["experts"](x, chosen, gate_up, down), expected, atol=1e-4, rtol=1e-4)


def test_every_kernel_passes_its_check_and_is_timed():
    results = list(
        compare_kernels(DenseAttention, ModelSizes(32, 48, 2, 1, 16, 100), Workload(1, 2, 9), CPU, torch.bfloat16)
    )
    assert {result.name for result in results} == set(KERNELS)
    assert [result for result in results if result.error or not result.kernel_seconds] == []


def test_a_wrong_kernel_falls_back_with_a_warning(monkeypatch):
    right = KERNELS["rms_norm"]
    assert gpu.load("rms_norm", rows._rms_norm, CPU, torch.float16, 32) is right
    monkeypatch.setitem(KERNELS, "rms_norm", lambda x, gain, _eps: right(x, gain, 0.0))
    with pytest.warns(match=r"rms_norm is off \(it differs from PyTorch\), so decoding is slower\.$"):
        assert gpu.load("rms_norm", rows._rms_norm, CPU, torch.float16, 32) is None


def test_attention_that_is_right_but_not_in_path_order_is_refused(monkeypatch):
    monkeypatch.setitem(checks.KERNELS, "attention", DenseAttention)
    with pytest.warns(match="attention is off .*other bits than plain decoding.*near-ties"):
        assert gpu.load("attention", DenseAttention, CPU, torch.float32, 4, 2, 32) is None
