"""The host's side of tree attention over pages. It reads no tensor's values, so one CUDA graph serves all lengths."""

from itertools import product

import torch
import triton
from torch import Tensor

from drafthead.kernels.attention import PAGE_SIZE, PageTable
from drafthead.kernels.gpu.common import launch, with_head_stride
from drafthead.kernels.gpu.split_kv import BLOCK_M, SPLIT, attend_splits, locate_paths, merge_splits, write_cache

_MAX_SCRATCH = 2**26  # float32 values; a pass whose splits need more runs in slices
_NO_WINDOW = 2**30
# The bytes in a block of keys, by the size of an element. A product in float32 is three, and needs more registers.
_BLOCK_BYTES = {2: 2**14, 4: 2**12}
# A table is as wide as its longest sequence, so in a large batch most splits are empty. A program then takes several.
_ENOUGH_PROGRAMS, _MIN_LANES = 2048, 4


class TritonAttention:
    def __init__(
        self, pool: Tensor, table: PageTable, visible: Tensor, is_causal: bool, widening: Tensor | None = None
    ) -> None:
        """Works out where each node's path lies in the pool, which is the same in every layer."""
        batch, new, tail = visible.shape
        assert batch == len(table.lengths) == len(table.pages) and pool.is_contiguous()
        assert (table.pages.dtype, table.lengths.dtype, visible.dtype) == (torch.int32, torch.int64, torch.bool)
        self._pool, self._tail, self._is_causal = pool, tail, int(is_causal)
        self._pages, self._lengths = table.pages.contiguous(), table.lengths.contiguous()
        self._positions, self._locations = self._pages.new_empty((2, batch, new))
        self._paths = self._pages.new_empty(1 if is_causal else visible.numel())
        tensors = self._pages, self._lengths, visible.view(torch.uint8), self._positions, self._locations, self._paths
        sizes = self._pages.shape[1], new, tail, self._is_causal
        launch(locate_paths, (new, batch), *tensors, *sizes, *visible.stride(), num_warps=1)
        # A query's window is counted back from its origin.
        self._origins = self._positions if widening is None else (self._positions - widening).int().contiguous()

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        batch, new, heads, size = q.shape
        groups, (layers, _, pool_groups, capacity, pool_size) = k.shape[2], self._pool.shape
        assert k.shape == v.shape == (*self._positions.shape, groups, size) and q.shape[:2] == k.shape[:2]
        assert q.dtype == k.dtype == v.dtype == self._pool.dtype and layer < layers
        assert groups <= pool_groups and size <= pool_size
        if heads // groups > BLOCK_M.value:
            raise ValueError(f"more than {BLOCK_M.value} query heads share their keys")
        (q, q_stride), (k, k_stride), (v, v_stride) = map(with_head_stride, (q, k, v))
        block_d = max(triton.next_power_of_2(size), 16)
        block_n = min(max(_BLOCK_BYTES[q.element_size()] // (block_d * q.element_size()), 16), 64)
        planes = 2 * layer * pool_groups, pool_groups, capacity, pool_size
        entries = k, v, self._locations, k_stride, v_stride
        launch(write_cache, (batch * new, groups), self._pool, *entries, *planes, size, block_d, num_warps=1)

        out, splits = (
            q.new_empty((batch, new, heads * size)),
            triton.cdiv(self._pages.shape[1] * PAGE_SIZE, SPLIT.value),
        )
        tile_nodes = BLOCK_M.value // (heads // groups)
        max_sequences, max_nodes = _slice_shape(batch, new, tile_nodes, _MAX_SCRATCH // (heads * splits * size))
        partials = q.new_empty((max_sequences * max_nodes, heads, splits, size), dtype=torch.float32)
        statistics = partials.new_empty((*partials.shape[:3], 2))
        for first_sequence, first_node in product(range(0, batch, max_sequences), range(0, new, max_nodes)):
            sequences, nodes = min(max_sequences, batch - first_sequence), min(max_nodes, new - first_node)
            tiles = triton.cdiv(nodes, tile_nodes)
            lanes = min(splits, max(_ENOUGH_PROGRAMS // (tiles * groups * sequences), _MIN_LANES))
            grid = (tiles * lanes + (0 if self._is_causal else nodes), groups, sequences)
            shared = (
                partials,
                statistics,
                self._positions,
                self._origins,
                first_sequence,
                first_node,
                nodes,
                new,
                splits,
            )
            shared_sizes = window or _NO_WINDOW, heads, size, block_d
            table = self._pages, self._lengths, self._paths, self._pages.shape[1], self._tail, self._is_causal
            own = q, q_stride, self._pool, *planes, *table, lanes, heads // groups, block_n
            launch(attend_splits, grid, *shared, *shared_sizes, *own, num_warps=4, num_stages=3)
            launch(merge_splits, (sequences * nodes, heads), *shared, *shared_sizes, out, num_warps=2)
        return out


def _slice_shape(batch: int, new: int, tile_nodes: int, max_tokens: int) -> tuple[int, int]:
    """How many sequences and nodes go in a slice of about `max_tokens`. It holds whole tiles, and at least one."""
    nodes = min(new, max(max_tokens // (batch * tile_nodes), 1) * tile_nodes)
    return min(batch, max(max_tokens // nodes, 1)), nodes
