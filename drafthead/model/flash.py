"""Attention over packed samples with FlashAttention, and the choice of PyTorch's backend for all other attention."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.build import acceleration_is_off
from drafthead.model.packed import PackedBatch, to_device
from drafthead.model.target import ATTENTION_CHUNK
from drafthead.runtime.errors import first_line
from drafthead.runtime.progress import warn

_MAX_HEAD_SIZE = 256

_cudnn_lock = threading.Lock()
_cudnn_settings: list[bool] = []  # what each open `without_cudnn_attention` block found, the oldest first


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep SDPA off cuDNN, which PyTorch prefers for 16-bit types on an H100. This also works as a decorator.

    cuDNN builds a plan for every new shape, which takes tens of milliseconds, and its backward pass can give NaN under
    a mask. The block must include the backward pass, where checkpointed layers choose their backend again.

    The setting belongs to the process, so it is restored only when the last block of any thread ends.
    """
    with _cudnn_lock:
        _cudnn_settings.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _cudnn_lock:
            torch.backends.cuda.enable_cudnn_sdp(_cudnn_settings.pop())


class CudaVarlenAttention:
    """Causal FlashAttention within each of several sequences that lie end to end, in one call.

    A sequence may have fewer queries than keys. Its queries then stand at its last positions, as they do in decoding.
    Queries are [S, A, d], keys and values [T, G, d], and the log-sum-exp of each query's scores is [S, A] in float32.
    """

    def __init__(self, query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device) -> None:
        offsets = [[0, *accumulate(lengths)] for lengths in (query_lengths, key_lengths)]
        # If no sequence has two queries, the kernel takes a path for decoding, which lays out its results otherwise.
        longest = max(*query_lengths, 2), max(*key_lengths, 2)
        self._layout = (*to_device(torch.tensor(offsets, dtype=torch.int32), device).unbind(), *longest)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp. With a `window`, a query sees only that many keys, its own included."""
        out, lse, *_ = torch.ops.aten._flash_attention_forward.default(
            q, k, v, *self._layout, dropout_p=0.0, is_causal=True, return_debug_mask=False, **_sliding(window)
        )
        return out, lse.T

    def backward(
        self, gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, window: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `q`, `k` and `v`.

        The kernel derives the softmax from `out` and `lse`. If those belong to a softmax over further keys as well,
        the results are these keys' part of that softmax's gradients.
        """
        no_dropout = 0.0, True, q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
        with _deterministic():  # otherwise atomic additions would keep a resumed run from repeating the same bits
            dq, dk, dv = torch.ops.aten._flash_attention_backward.default(
                gradient, q, k, v, out, lse.T.contiguous(), *self._layout, *no_dropout, **_sliding(window)
            )
        return dq, dk, dv


def _sliding(window: int | None) -> dict[str, int]:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


@contextmanager
def _deterministic() -> Iterator[None]:
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)


class CpuVarlenAttention:
    """The same with the CPU's flash operators, which take one sequence and align a causal mask at the first key.

    So a sequence takes up to two calls: a causal one for the keys at its queries' positions, and one for those before.
    These operators have no sliding window.
    """

    def __init__(self, query_lengths: Sequence[int], key_lengths: Sequence[int]) -> None:
        self._calls: list[tuple[slice, slice, bool]] = []  # the queries, the keys, and whether the call is causal
        query_spans, key_spans = (pairwise([0, *accumulate(lengths)]) for lengths in (query_lengths, key_lengths))
        for (first, last), (start, end) in zip(query_spans, key_spans, strict=True):
            queries, diagonal = slice(first, last), end - (last - first)
            self._calls.append((queries, slice(diagonal, end), True))
            if start < diagonal:
                self._calls.append((queries, slice(start, diagonal), False))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> tuple[Tensor, Tensor]:
        assert not window
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2])
        for queries, keys, is_causal in self._calls:
            inputs = map(_heads_first, (q[queries], k[keys], v[keys]))
            results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(*inputs, 0.0, is_causal)
            part, part_lse = map(_tokens_first, results)
            if is_causal:
                out[queries], lse[queries] = part, part_lse
            else:
                out[queries].lerp_(part, (part_lse - lse[queries]).sigmoid()[..., None])
                lse[queries] = lse[queries].logaddexp(part_lse)
        return out, lse

    def backward(
        self, gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, window: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert not window
        dq, dk, dv = torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v)
        for queries, keys, is_causal in self._calls:
            inputs = map(_heads_first, (gradient[queries], q[queries], k[keys], v[keys], out[queries], lse[queries]))
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(*inputs, 0.0, is_causal)
            part, dk[keys], dv[keys] = map(_tokens_first, parts)
            dq[queries] += part
        return dq, dk, dv


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def varlen_attention(
    query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device
) -> CudaVarlenAttention | CpuVarlenAttention:
    if device.type == "cpu":
        return CpuVarlenAttention(query_lengths, key_lengths)
    return CudaVarlenAttention(query_lengths, key_lengths, device)


def varlen_supports(q: Tensor) -> bool:
    """Whether to use `varlen_attention` for queries of this device, type and head size."""
    head_size = q.shape[-1]
    if q.is_cuda:
        is_supported = q.dtype in (torch.bfloat16, torch.float16) and head_size % 8 == 0 and head_size <= _MAX_HEAD_SIZE
    else:  # in bfloat16, oneDNN would compile a kernel for every length of a sample
        is_supported = q.is_cpu and q.dtype == torch.float32
    return is_supported and not acceleration_is_off() and _varlen_works(q.device, q.dtype, head_size)


@cache
def _varlen_works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """This has to be tried: the operators are private, and older GPUs and some builds of PyTorch lack them."""
    generator = torch.Generator().manual_seed(0)
    sizes = (5, 2, head_size), (5, 2, head_size), (9, 1, head_size), (9, 1, head_size)
    inputs = [torch.randn(size, generator=generator).to(dtype) for size in sizes]
    gradient, q, k, v = (each.double().transpose(0, 1) for each in inputs)
    visible = torch.block_diag(torch.ones(2, 6).tril(4), torch.ones(3, 3).tril())
    scores = q @ k.mT / head_size**0.5 + visible.log()
    weights = scores.softmax(-1)
    expected = weights @ v, scores.logsumexp(-1), (weights.mT @ gradient).sum(0, keepdim=True)
    try:
        gradient, q, k, v = (each.to(device) for each in inputs)
        attention = varlen_attention([2, 3], [6, 3], device)
        out, lse = attention.forward(q, k, v)
        found = [each.cpu().transpose(0, 1) for each in (out, lse, attention.backward(gradient, q, k, v, out, lse)[2])]
        if all(torch.allclose(a.double(), b, atol=0.1) for a, b in zip(found, expected, strict=True)):
            return True
        problem = "its results are wrong"
    except RuntimeError as error:
        problem = first_line(error)
    warn(f"FlashAttention does not run on {device} ({problem}), so training uses slower attention.")
    return False


class SampleAttention:
    """The target's causal attention within each sample of a packed batch, for all layers of one pass."""

    def __init__(self, packed: PackedBatch) -> None:
        self._packed = packed

    def __call__(self, _layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        """`q` is [1, T, A, d], and `k` and `v` are [1, T, G, d]. Returns [1, T, A * d]."""
        if q.is_cuda and varlen_supports(q):
            return self._varlen.forward(q[0], k[0], v[0], window)[0].flatten(1)[None]
        return _attend_sample_by_sample(self._packed.spans, q, k, v, window)

    @cached_property
    def _varlen(self) -> CudaVarlenAttention:
        return CudaVarlenAttention(self._packed.lengths, self._packed.lengths, self._packed.device)


@without_cudnn_attention()
def _attend_sample_by_sample(
    spans: Sequence[tuple[int, int]], q: Tensor, k: Tensor, v: Tensor, window: int | None
) -> Tensor:
    out = torch.zeros_like(q)
    for start, end in spans:
        # A sliding window needs an explicit mask. To keep that small, the queries then go in chunks.
        windowed = window is not None and end - start > window
        for first in range(start, end, ATTENTION_CHUNK if windowed else end - start):
            last, first_key, mask = end, start, None
            if window and windowed:
                last, first_key = min(first + ATTENTION_CHUNK, end), max(first - window + 1, start)
                mask = torch.ones(last - first, last - first_key, dtype=torch.bool, device=q.device)
                mask = mask.tril(first - first_key).triu(first - first_key + 1 - window)
            queries, keys, values = (
                x.transpose(1, 2) for x in (q[:, first:last], k[:, first_key:last], v[:, first_key:last])
            )
            out[:, first:last] = F.scaled_dot_product_attention(
                queries, keys, values, mask, is_causal=mask is None, enable_gqa=True
            ).transpose(1, 2)
    return out.flatten(2)
