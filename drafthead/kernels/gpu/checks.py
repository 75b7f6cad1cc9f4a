"""The check that a kernel passes on the user's own device, with the user's own Triton, before it is first used."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from drafthead.kernels.attention import PageTable
from drafthead.kernels.delta import DeltaPass
from drafthead.kernels.gpu.attention import TritonAttention
from drafthead.kernels.gpu.delta import delta_rule
from drafthead.kernels.gpu.experts import experts
from drafthead.kernels.gpu.filters import filter_floors
from drafthead.kernels.gpu.matmul import matmul
from drafthead.kernels.gpu.noise import add_noise
from drafthead.kernels.gpu.rows import rms_norm, rotate, silu_gate
from drafthead.kernels.gpu.trials import AttentionInputs, DeltaInputs, Trials, Workload

KERNELS: dict[str, Any] = {
    "attention": TritonAttention,
    "rms_norm": rms_norm,
    "rotate": rotate,
    "silu_gate": silu_gate,
    "filter_floors": filter_floors,
    "add_noise": add_noise,
    "matmul": matmul,
    "delta_rule": delta_rule,
    "experts": experts,
}

# A twin rounds after each operator. In float32, a host program may also have let it use TF32.
_TOLERANCES = {torch.bfloat16: 6e-2, torch.float16: 1e-2, torch.float32: 4e-3}
_VOCABULARY = 20_000  # the sampling kernels serve any width, and this one fills more than a tile
_PATH = [0, 2, 5]  # in the trial's tree, these nodes lie elsewhere in the cache than plain decoding puts them


class MismatchError(Exception):
    pass


def checked_kernel(name: str, twin: Callable[..., Any], device: torch.device, dtype: torch.dtype, *sizes: int) -> Any:
    """Return the kernel, or raise whatever went wrong with it."""
    if dtype not in _TOLERANCES:
        raise TypeError(f"it does not take {dtype}")
    kernel, sizes = KERNELS[name], sizes or (_VOCABULARY,)
    trials = Trials(device, dtype, Workload(nodes=_PATH[-1] + 1) if name in ("attention", "delta_rule") else Workload())
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for trial in getattr(trials, name)(*sizes):
            _require_close(trial(kernel)(), trial(twin)(), 0.0 if name == "filter_floors" else _TOLERANCES[dtype])
        if name == "attention":
            _check_paths(kernel, twin, trials.attention_inputs(*sizes))
        elif name == "delta_rule":
            _check_states(kernel, twin, trials.delta_inputs(*sizes))
        elif name == "matmul":
            _check_rows(kernel, trials, *sizes)
    return kernel


def _require_close(found: Tensor, expected: Tensor, tolerance: float) -> None:
    spread = float(expected.float().nan_to_num(0, 0, 0).std())
    is_alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if not (is_alike and torch.allclose(found, expected, rtol=tolerance, atol=2 * tolerance * spread)):
        raise MismatchError("it differs from PyTorch")


def _check_paths(attention: Any, twin: Any, inputs: AttentionInputs) -> None:
    """A path in a tree must get the bits that it gets alone, in one chunk or one token at a time."""
    pool, table, visible, qkv = inputs
    written, expected = pool.clone(), pool.clone()
    in_tree = attention(written, table, visible, False)(0, *qkv, None)[-1:, _PATH]
    twin(expected, table, visible, False)(0, *qkv, None)
    if not torch.equal(written, expected):
        raise MismatchError("it writes the cache wrongly")
    for step in (len(_PATH), 1):
        written, causal = pool.clone(), visible.new_ones((1, step, step)).tril()
        for done in range(0, len(_PATH), step):
            alone = attention(written, PageTable(table.pages[-1:], table.lengths[-1:] + done), causal, True)
            found = alone(0, *(each[-1:, _PATH[done : done + step]] for each in qkv), None)
            if not torch.equal(found, in_tree[:, done : done + step]):
                raise MismatchError("a tree gets other bits than plain decoding")


def _check_states(kernel: Any, twin: Any, inputs: DeltaInputs) -> None:
    """A tree must leave only the pending tokens in the states, and a path must get the bits that it gets in a chunk."""
    x, weights, states, recent, tree = inputs
    written, expected = states.clone(), states.clone()
    in_tree = kernel(x, weights, written, recent, tree)[:, _PATH]
    twin(x, weights, expected, recent, tree)
    _require_close(written, expected, _TOLERANCES[torch.float32])
    parents = torch.arange(-1, len(_PATH) - 1, device=x.device).repeat(len(x), 1)
    chunk = DeltaPass(*tree[:3], tree.counts + len(_PATH), parents, None)
    if not torch.equal(kernel(x[:, _PATH], weights, states.clone(), recent, chunk), in_tree):
        raise MismatchError("a tree gets other bits than plain decoding")


def _check_rows(product: Any, trials: Trials, outputs: int, inputs: int) -> None:
    x, weight = trials.normal(70, inputs), trials.normal(outputs, inputs)
    if not torch.equal(product(x, weight)[-1:], product(x[-1:], weight)):
        raise MismatchError("a row's bits depend on the batch")
