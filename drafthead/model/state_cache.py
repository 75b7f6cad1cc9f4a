"""The cache of a model with recurrent layers: pages for its attention layers, and a row of states for each sequence."""

import heapq
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from drafthead.kernels import huge_pages
from drafthead.model.architecture import is_recurrent
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.graphs import Arrays
from drafthead.runtime.memory import check_memory

_NULL_ROW = 0  # the sequences that pad a pass write here, as they do to the null page
_GROWTH = 1.5
_STATE_SIZE_KEYS = ("linear_key_head_dim", "linear_head_dim", "mamba_d_state", "ssm_state_size", "state_size")
_USUAL_STATE_SIZE, _CONVOLUTION_SIZE = 128, 12  # values for each channel

# By name, the shape of one sequence's part of a pool, whose first axis is the layers, and its dtype.
StateShapes = Mapping[Hashable, tuple[Sequence[int], torch.dtype]]


def estimated_cache(config: Any) -> tuple[float, int]:
    """For planning a run: the share of layers that have keys and values, and the bytes of one sequence's states.

    A recurrent layer is taken to have twice the model's width, which few exceed.
    """
    if not is_recurrent(config):
        return 1.0, 0
    layers = DynamicCache(config=config).layers
    attending = sum(hasattr(layer, "is_sliding") for layer in layers)
    recurrent = sum(hasattr(layer, "conv_states") for layer in layers)
    size = next(filter(None, (getattr(config, key, None) for key in _STATE_SIZE_KEYS)), _USUAL_STATE_SIZE)
    return attending / len(layers), recurrent * 2 * config.hidden_size * (size + _CONVOLUTION_SIZE) * 4


class StateCache(KVCache):
    """A row is not cleared for a new sequence, so a pass must take the states of one without tokens to be zeros."""

    def __init__(self, layout: CacheLayout, shapes: StateShapes) -> None:
        super().__init__(layout)
        self.shapes = dict(shapes)
        self.rows: dict[int, int] = {}  # by slot
        self._row_count = 1
        self._free_rows: list[int] = []  # a heap, since taking the lowest leaves a CPU's unused memory untouched
        self._states: dict[Hashable, Tensor] = {}

    @property
    def sequence_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.shapes.values())

    @property
    def capacity(self) -> int:
        return super().capacity + self._row_count * self.sequence_bytes

    @property
    def states(self) -> Mapping[Hashable, Tensor]:
        """The pools, [layers, rows, ...]. They are allocated here if rows have been added."""
        for name, ((layers, *rest), dtype) in self.shapes.items():
            old = self._states.get(name)
            if old is None or old.shape[1] < self._row_count:
                self._states[name] = self._new_pool((layers, self._row_count, *rest), dtype)
                if old is not None:
                    self._states[name][:, : old.shape[1]] = old
        return self._states

    def _new_pool(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=self.device)
        check_memory(math.prod(shape) * dtype.itemsize, "the states of recurrent layers")
        return huge_pages.empty(shape, dtype)

    def preallocate(self, sequences: int) -> None:
        self._add_rows(sequences)
        _ = self.states

    def _add_rows(self, count: int) -> None:
        self._free_rows += range(self._row_count, self._row_count + count)
        self._row_count += count

    def admit(self, slot: int) -> None:
        if slot not in self.rows:
            if not self._free_rows:
                self._add_rows(math.ceil(self._row_count * (_GROWTH - 1)))
            self.rows[slot] = heapq.heappop(self._free_rows)

    def table_arrays(self, slots: Sequence[int], new_tokens: int, padded: bool = False) -> Arrays:
        rows = np.array([self.rows.get(slot, _NULL_ROW) for slot in slots], np.int64)
        return super().table_arrays(slots, new_tokens, padded) | {"state_rows": rows}

    def release(self, slot: int) -> None:
        super().release(slot)
        if slot in self.rows:
            heapq.heappush(self._free_rows, self.rows.pop(slot))
