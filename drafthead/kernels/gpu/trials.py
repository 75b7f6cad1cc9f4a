"""Synthetic inputs on which a kernel is compared with its twin, or timed. They leave PyTorch's own seed alone."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drafthead.kernels.attention import PAGE_SIZE, PageTable
from drafthead.kernels.delta import DeltaPass, DeltaSizes, DeltaWeights

Trial = Callable[[Any], Callable[[], Tensor]]  # it binds a kernel or its twin to the inputs


class Workload(NamedTuple):
    batch: int = 2
    nodes: int = 3  # tokens of each sequence
    length: int = 254  # committed tokens of each sequence, which by default put a tree across two splits


class AttentionInputs(NamedTuple):
    pool: Tensor
    table: PageTable
    visible: Tensor
    qkv: tuple[Tensor, ...]


class DeltaInputs(NamedTuple):
    x: Tensor
    weights: DeltaWeights
    states: Tensor
    recent: Tensor
    step: DeltaPass


class Trials:
    """A method is named for its kernel, and takes that kernel's sizes. Its first trial is the usual call."""

    def __init__(self, device: torch.device, dtype: torch.dtype, workload: Workload) -> None:
        self._device, self._dtype, self._workload = device, dtype, workload
        self._tokens, self._generator = workload[:2], torch.Generator(device).manual_seed(0)

    def rms_norm(self, width: int) -> list[Trial]:
        return [_call(3 * self.normal(*self._tokens, width), self.normal(width), 0.5)]

    def rotate(self, heads: int, size: int) -> list[Trial]:
        x = 2 * self.normal(*self._tokens, heads + 1, size)
        cos, sin = self.normal(2, *self._tokens, 1, size)
        return [_call(x[:, :, :heads], cos, sin, gains, 0.5) for gains in (self.normal(heads, size), None)]

    def silu_gate(self, width: int) -> list[Trial]:
        return [_call(self.normal(*self._tokens, width))]

    def matmul(self, outputs: int, inputs: int) -> list[Trial]:
        x, weight = self.normal(*self._tokens, inputs), self.normal(outputs, inputs).mul_(inputs**-0.5)
        return [_call(x, weight, bias) for bias in (None, self.normal(outputs))]

    def experts(self, hidden: int, intermediate: int) -> list[Trial]:
        """The tokens have their two choices in either order, and the first and the last expert have none."""
        tokens = math.prod(self._tokens)
        chosen = 1 + (torch.arange(tokens, device=self._device)[:, None] + torch.arange(2, device=self._device)) % 2
        gate_up, down = self.normal(4, 2 * intermediate, hidden), self.normal(4, hidden, intermediate)
        return [_call(self.normal(tokens, hidden), chosen, gate_up.mul_(hidden**-0.5), down.mul_(intermediate**-0.5))]

    def delta_rule(self, *sizes: int) -> list[Trial]:
        """A tree, and then the same tokens as chunks of unequal length."""
        x, weights, states, recent, tree = self.delta_inputs(*sizes)
        batch, nodes = self._tokens
        counts = nodes - torch.arange(batch, device=self._device) % nodes
        parents = torch.arange(-1, nodes - 1, device=self._device).repeat(batch, 1)

        def bind(delta_rule: Any, step: DeltaPass) -> Callable[[], Tensor]:
            return partial(delta_rule, x, weights, states.clone(), recent, step)

        return [partial(bind, step=step) for step in (tree, DeltaPass(*tree[:3], counts, parents, None))]

    def delta_inputs(self, *given: int) -> DeltaInputs:
        """The tree is that of `attention_inputs`. The rows are out of order, and every sequence has a pending token."""
        (batch, nodes, length), sizes = self._workload, DeltaSizes(*given)
        taps, gain = self.normal(sizes.tap_count, sizes.channels).float(), self.normal(sizes.value_size).float()
        rates, bias = self.normal(2, sizes.value_heads).float()
        weights = DeltaWeights(sizes, 1e-3, taps, rates.abs() / 4, bias.clone(), gain)
        states = self.normal(batch + 1, sizes.value_heads, sizes.key_size, sizes.value_size).float()
        rows = torch.arange(batch, 0, -1, device=self._device)
        parents = (torch.arange(-1, nodes - 1, device=self._device) // 2).repeat(batch, 1)
        step = DeltaPass(rows, rows + length, 1 + rows % 2, 0 * rows, parents, self._tree().repeat(batch, 1, 1))
        x = self.normal(batch, nodes, sizes.kept + sizes.values)
        return DeltaInputs(x, weights, states, self.normal(batch + 1, sizes.tap_count + nodes, sizes.kept), step)

    def filter_floors(self, width: int) -> list[Trial]:
        """The logits are rounded, so that some tie, and so that the order of a sum cannot move a nucleus."""
        settings = [
            (20, 0.8, -math.inf),
            (0, 0.9, -math.inf),
            (50, 1.0, -math.inf),
            (0, 1.0, -2.0),
            (0, 1.0, -math.inf),
        ]
        rows = math.prod(self._tokens)
        filters = torch.tensor([settings[row % len(settings)] for row in range(rows)], device=self._device)
        logits = (16 * self.normal(rows, width)).round() / 4
        return [_call(logits, logits.new_full((rows,), 0.7), filters.float())]

    def add_noise(self, width: int) -> list[Trial]:
        logits = self.normal(*self._tokens, width)
        keys = self.normal(len(logits), 2).view(torch.int32)
        tokens = 3 * torch.arange(width, dtype=torch.int32, device=self._device)
        arguments = logits, self.normal(len(logits)).abs() + 0.5, keys, tokens
        return [_call(*arguments, floors) for floors in (None, self.normal(*self._tokens))]

    def attention(self, heads: int, groups: int, size: int) -> list[Trial]:
        pool, table, visible, qkv = self.attention_inputs(heads, groups, size)
        is_causal = self._workload.nodes == 1

        def bind(attention: Any, window: int | None = None, widening: Tensor | None = None) -> Callable[[], Tensor]:
            return partial(attention(pool.clone(), table, visible, is_causal, widening), 0, *qkv, window)

        return [bind, partial(bind, window=70), partial(bind, window=2, widening=visible.sum(2))]

    def attention_inputs(self, heads: int, groups: int, size: int) -> AttentionInputs:
        """One layer's pool with the pages out of order, and a tree in which node i has the parent (i - 1) // 2."""
        batch, nodes, length = self._workload
        width = math.ceil((length + nodes) / PAGE_SIZE)
        pages = torch.arange(batch * width, 0, -1, dtype=torch.int32, device=self._device).view(width, batch)
        table = PageTable(pages.T.contiguous(), torch.full((batch,), length, device=self._device))
        pool = self.normal(1, 2, groups, (batch * width + 1) * PAGE_SIZE, size)
        q, k, v = self.normal(batch, nodes, heads + 2 * groups, size).split([heads, groups, groups], 2)
        # These queries attend to few keys, so that one wrong key shows.
        return AttentionInputs(pool, table, self._tree().expand(batch, -1, -1), (q.mul_(2), k, v))

    def _tree(self) -> Tensor:
        visible = torch.eye(self._workload.nodes, dtype=torch.bool, device=self._device)
        for node in range(1, len(visible)):
            visible[node] |= visible[(node - 1) // 2]
        return visible

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self._dtype, device=self._device)


def _call(*arguments: Any) -> Trial:
    return lambda function: partial(function, *arguments)
