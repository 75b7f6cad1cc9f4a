"""Checking and timing every kernel beside its twin, at the sizes of one model."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels import delta, experts, gpu, rows, sampling
from drafthead.kernels.gpu.trials import Trials, Workload
from drafthead.runtime.errors import first_line


class ModelSizes(NamedTuple):
    """The defaults are those of Qwen3-8B."""

    hidden: int = 4096
    intermediate: int = 12288
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    vocabulary: int = 151936


class Comparison(NamedTuple):
    name: str
    sizes: tuple[int, ...]
    error: str | None  # why the kernel is not used
    kernel_seconds: float | None
    twin_seconds: float


def compare_kernels(
    dense_attention: Any, model: ModelSizes, workload: Workload, device: torch.device, dtype: torch.dtype
) -> Iterator[Comparison]:
    """`dense_attention` is the attention kernel's twin, which lives in a package above this one.

    A call is repeated on the same inputs, so whatever fits in the L2 cache is read from there.
    """
    hidden, intermediate, heads, kv_heads, head_size, vocabulary = model
    qkv, attended = (heads + 2 * kv_heads) * head_size, heads * head_size
    weights = (qkv, hidden), (hidden, attended), (2 * intermediate, hidden), (hidden, intermediate)
    cases: list[tuple[str, Any, torch.dtype, tuple[int, ...]]] = [
        ("attention", dense_attention, dtype, (heads, kv_heads, head_size)),
        ("rms_norm", rows._rms_norm, dtype, (hidden,)),
        ("rotate", rows._rotate, dtype, (heads + kv_heads, head_size)),
        ("silu_gate", rows._silu_gate, dtype, (2 * intermediate,)),
        ("filter_floors", sampling._filter_floors, torch.float32, (vocabulary,)),
        ("add_noise", sampling._add_noise, torch.float32, (vocabulary,)),
        *(("matmul", F.linear, dtype, shape) for shape in (*weights, (vocabulary, hidden))),
        # A model with recurrent layers or experts is given the nearest sizes that are usual for it.
        ("delta_rule", delta._delta_rule, dtype, (4, max(heads // 2, 1), heads, head_size, head_size)),
        ("experts", experts._stacked_experts, dtype, (hidden, max(intermediate // 16, 16))),
    ]
    for name, twin, case_dtype, sizes in cases:
        trial = getattr(Trials(device, case_dtype, workload), name)(*sizes)[0]
        try:
            from drafthead.kernels.gpu.checks import checked_kernel

            seconds, error = _seconds(trial(checked_kernel(name, twin, device, case_dtype, *sizes)), device), None
        except Exception as failure:  # one broken kernel must not hide the others' results
            seconds, error = None, first_line(failure)
        yield Comparison(name, sizes, error, seconds, _seconds(trial(twin), device))


def _seconds(work: Callable[[], Tensor], device: torch.device) -> float:
    """A GPU is timed in a CUDA graph, as decoding runs, since launching most kernels takes longer than they do."""
    if device.type == "cuda" and gpu.is_available():
        from triton.testing import do_bench_cudagraph

        with torch.cuda.device(device):
            torch.cuda.synchronize()  # it times on a stream of its own, which would not wait for the inputs
            return float(do_bench_cudagraph(work, rep=5, return_mode="median")) / 1000
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
