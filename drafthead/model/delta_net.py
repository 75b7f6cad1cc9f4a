"""Gated DeltaNet layers on the fused backend, and their cache. kernels/delta.py says how drafts are committed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.attention import PageTable
from drafthead.kernels.delta import DeltaPass, DeltaSizes, DeltaWeights, delta_rule
from drafthead.model.cache import CacheLayout
from drafthead.model.linear import Linear, Norm, Weights
from drafthead.model.packed import PackedBatch
from drafthead.model.state_cache import StateCache
from drafthead.model.tree import ForwardBatch

Recur = Callable[[int, Tensor, DeltaWeights], Tensor]  # `delta_rule` for the recurrent layer of this index


def delta_sizes(config: Any) -> DeltaSizes:
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    return DeltaSizes(config.linear_conv_kernel_dim, *heads, config.linear_key_head_dim, config.linear_value_head_dim)


class DeltaNet:
    def __init__(self, module: Any, index: int, config: Any, norm: Norm, linear: Callable[..., Linear]) -> None:
        """`index` counts the recurrent layers alone."""
        sizes, self._index = delta_sizes(config), index
        self._project, self._out = linear(*_projections(module, sizes), norm=norm), linear(module.out_proj)
        if (order := getattr(module.out_proj, "input_order", None)) is not None:  # see gguf/weights.py
            out = self._out
            self._out = lambda x, residual: out(x.index_select(-1, order), residual=residual)
        tensors = module.conv1d.weight[:, 0].T, module.A_log.float().exp(), module.dt_bias, module.norm.weight
        self._weights = DeltaWeights(sizes, norm.eps, *(each.detach().float().contiguous() for each in tensors))

    def __call__(self, x: Tensor, recur: Recur) -> Tensor:
        return self._out(recur(self._index, self._project(x), self._weights), residual=x)


def _projections(module: Any, sizes: DeltaSizes) -> list[Any]:
    """The input layers in the kernel's order. Some checkpoints interleave their rows by key head."""
    if hasattr(module, "in_proj_qkv"):
        return [module.in_proj_qkv, module.in_proj_b, module.in_proj_a, module.in_proj_z]
    widths = [sizes.key_size] * 2 + [sizes.values // sizes.key_heads] * 2
    q, k, v, z = module.in_proj_qkvz.weight.unflatten(0, (sizes.key_heads, -1)).split(widths, 1)
    b, a = module.in_proj_ba.weight.unflatten(0, (sizes.key_heads, -1)).chunk(2, 1)
    return [Weights(torch.cat([part.flatten(0, 1) for part in (q, k, v, b, a, z)]))]


class DeltaCache(StateCache):
    """For each sequence: the "state" of every layer, a ring of "recent" tokens, and how many are "applied" to states.

    That count is kept on the device, so that a pass can run twice, as it does when a CUDA graph captures it.
    """

    def __init__(self, layout: CacheLayout, layers: int, sizes: DeltaSizes) -> None:
        state = layers, sizes.value_heads, sizes.key_size, sizes.value_size
        recent = layers, sizes.tap_count, sizes.kept
        super().__init__(
            layout, {"state": (state, torch.float32), "recent": (recent, layout.dtype), "applied": ([1], torch.int64)}
        )
        self._history = sizes.tap_count - 1  # the earlier tokens that the convolution reads

    @property
    def _ring(self) -> int:
        return self.shapes["recent"][0][1]

    def expect_trees(self, width: int) -> None:
        (layers, ring, kept), dtype = self.shapes["recent"]
        if self._history + width <= ring:
            return
        old = self._states.pop("recent", None)
        self.shapes["recent"] = (layers, self._history + width, kept), dtype
        if old is not None:
            for slot, length in self.lengths.items():
                if (row := self.rows[slot]) < old.shape[1]:
                    positions = torch.arange(length - ring, length, device=self.device)
                    self.states["recent"][:, row, positions % self._ring] = old[:, row, positions % ring]

    def recur(self, forward_batch: ForwardBatch, table: PageTable) -> Recur:
        """Begin a pass. Tokens that are not drafts enter the states at once, so they must all be committed."""
        assert table.state_rows is not None
        rows, lengths, (batch, width) = table.state_rows, table.lengths, forward_batch.tokens.shape
        nodes, visible, kept = torch.arange(width, device=self.device), None, None
        if forward_batch.tentative:
            self.expect_trees(width)
            visible, counts, offsets = forward_batch.visible.contiguous(), torch.zeros_like(lengths), nodes
            parents = (visible.tril(-1) * (nodes + 1)).amax(2) - 1  # a parent is the last of a node's ancestors
        else:
            counts, parents = forward_batch.depths[:, -1] + 1, (nodes - 1).repeat(batch, 1)
            offsets = (counts[:, None] + torch.arange(-self._history, 0, device=self.device)).clamp(min=0)
            kept = (width * torch.arange(batch, device=self.device)[:, None] + offsets).flatten()
        states, recent, (applied,) = self.states["state"], self.states["recent"], self.states["applied"]
        pending = (lengths - applied[rows]).clamp(0, self._ring - self._history) * (lengths > 0)
        applied.index_copy_(0, rows, lengths + counts)
        step, places = DeltaPass(rows, lengths, pending, counts, parents, visible), self._locate(table, offsets)

        def recur(layer: int, x: Tensor, weights: DeltaWeights) -> Tensor:
            out, new = delta_rule(x, weights, states[layer], recent[layer], step), x.flatten(0, 1)
            # The new tokens take the places of the pending ones, so they are written last.
            new = new if kept is None else new.index_select(0, kept)
            recent[layer].flatten(0, 1).index_copy_(0, places, new[:, : weights.sizes.kept])
            return out

        return recur

    def move_paths(self, table: PageTable, paths: Tensor) -> None:
        super().move_paths(table, paths)
        recent, steps = self.states["recent"].flatten(1, 2), torch.arange(1, paths.shape[1], device=self.device)
        recent.index_copy_(1, self._locate(table, steps), recent.index_select(1, self._locate(table, paths[:, 1:])))

    def _locate(self, table: PageTable, offsets: Tensor) -> Tensor:
        """The places in all rings together of the tokens at [B, N] or [N] offsets from each sequence's end."""
        assert table.state_rows is not None
        return (table.state_rows[:, None] * self._ring + (table.lengths[:, None] + offsets) % self._ring).flatten()


def sample_recurrence(packed: PackedBatch) -> Recur:
    """For training: each sample of a packed batch starts from an empty state."""
    zero, parents = packed.tokens.new_zeros(1), torch.arange(-1, len(packed.tokens), device=packed.device)[None]

    def recur(_layer: int, x: Tensor, weights: DeltaWeights) -> Tensor:
        sizes = weights.sizes
        state = x.new_empty((1, sizes.value_heads, sizes.key_size, sizes.value_size), dtype=torch.float32)
        recent, outputs = x.new_empty((1, sizes.tap_count, sizes.kept)), []
        for start, end in packed.spans:
            step = DeltaPass(zero, zero, zero, zero + (end - start), parents[:, : end - start], None)
            outputs.append(delta_rule(x[:, start:end], weights, state, recent, step))
        return F.pad(torch.cat(outputs, 1), (0, 0, 0, x.shape[1] - packed.spans[-1][1]))

    return recur
