"""The attention block of the fused backend, and its rotary embedding."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.rows import rotate, sigmoid_gate
from drafthead.model.architecture import rope_parameters
from drafthead.model.attention import Attend
from drafthead.model.linear import Linear, Norm, Weights
from drafthead.model.rotary import Rotary, Rotation
from drafthead.model.tensor_parallel import shard_count


class PartialRotary:
    """RoPE on all of a head or on its first part.

    The kernels pair channel i with i + d / 2. So q and k have their channels put in an `order` that pairs the rotated
    ones so, which leaves their products as they are, and the others are turned by an angle of zero.
    """

    def __init__(self, config: Any, head_size: int) -> None:
        # Text has the same position on all axes of a multimodal RoPE, which then is an ordinary one.
        parameters = {key: value for key, value in rope_parameters(config).items() if not key.startswith("mrope")}
        rotated = int(head_size * parameters.pop("partial_rotary_factor", 1.0))
        self._rotary = Rotary(parameters, rotated, config.max_position_embeddings)
        self._unrotated_pairs = (head_size - rotated) // 2
        parts = torch.arange(head_size).split([rotated, head_size - rotated])
        self.order = torch.cat([part.view(2, -1) for part in parts], 1).flatten() if rotated < head_size else None

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        cos, sin = self._rotary.at(positions, dtype)
        return Rotation(self._widened(cos, 1), self._widened(sin, 0))

    def _widened(self, x: Tensor, value: float) -> Tensor:
        if not self._unrotated_pairs:
            return x
        return F.pad(torch.unflatten(x, -1, (2, -1)), (0, self._unrotated_pairs), value=value).flatten(-2)


class SelfAttention:
    """Two fused matmuls, with the norm before them and the residual addition after."""

    def __init__(
        self,
        module: Any,
        index: int,
        window: int | None,
        order: Tensor | None,
        norm: Norm,
        gain_of: Callable[[Any], Tensor],
        linear: Callable[..., Linear],
    ) -> None:
        """`index` counts the attention layers alone, and `order` is that of `PartialRotary`."""
        self._index, self._window, self._eps = index, window, norm.eps
        size = module.head_dim
        shard = size * shard_count(module.q_proj)
        heads, self._kv_heads = module.o_proj.weight.shape[1] // shard, len(module.k_proj.weight) // shard
        q, k, gates = module.q_proj, module.k_proj, []
        if len(q.weight) == 2 * heads * shard:  # each head's query is followed by a gate for its output
            q, *gates = (_rows_of_heads(q, 2 * size, rows) for rows in torch.arange(2 * size).view(2, -1))
        if order is not None:
            q, k = (_rows_of_heads(layer, size, order) for layer in (q, k))
        self._heads, self._parts = heads, (heads + self._kv_heads, self._kv_heads, heads * len(gates))
        self._project, self._out = linear(q, k, module.v_proj, *gates, norm=norm), linear(module.o_proj)
        self._qk_gains: Tensor | None = None  # [A + G, d], for a model that norms every query and key head
        if hasattr(module, "q_norm"):
            q_gain, k_gain = gain_of(module.q_norm), gain_of(module.k_norm)
            gains = torch.cat([q_gain.expand(heads, -1), k_gain.expand(self._kv_heads, -1)])
            self._qk_gains = gains if order is None else gains[:, order]

    def __call__(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        qk, v, gate = self._project(x).view(*x.shape[:2], sum(self._parts), -1).split_with_sizes(self._parts, 2)
        q, k = rotate(qk, *rotation, self._qk_gains, self._eps).split_with_sizes((self._heads, self._kv_heads), 2)
        out = attend(self._index, q, k, v, self._window)
        return self._out(sigmoid_gate(out, gate.flatten(2)) if self._parts[2] else out, residual=x)


def _rows_of_heads(layer: Any, head_size: int, rows: Tensor) -> Weights:
    picked = torch.arange(len(layer.weight)).view(-1, head_size)[:, rows].flatten()
    return Weights(layer.weight[picked], None if layer.bias is None else layer.bias[picked])
