"""The kernels of tree attention: flash-decoding (Dao et al., 2023), arranged so that it is batch-invariant.

A query reads its keys in the order of its own text, in blocks and splits that begin at fixed positions, and always in
a tile of one shape. A block that it cannot see leaves its sums as they are. So its bits depend on its text alone, and
not on the tree, the batch or the table's width, or on whether it comes in a prefill chunk or a decoding step.
"""

import triton
import triton.language as tl

from drafthead.kernels.attention import PAGE_SIZE
from drafthead.kernels.gpu.common import dot

SPLIT = tl.constexpr(256)  # positions
BLOCK_M = tl.constexpr(64)  # rows of a tile: the query heads of one KV head, for as many nodes as fit
_PAGE = tl.constexpr(PAGE_SIZE)
_BLOCK_TAIL = tl.constexpr(64)
_BLOCK_SPLITS = tl.constexpr(16)
_NO_SCORE = tl.constexpr(-1e30)  # it is finite, so that a row that has seen no key yet is rescaled by 1 and not NaN
_LOG2_E = tl.constexpr(1.4426950408889634)

_TABLE = ["pages", "lengths", "paths", "table_width", "tail", "is_causal"]
_PLANES = ["first_plane", "pool_groups", "capacity"]
_SLICE = ["positions", "origins", "first_sequence", "first_node", "nodes", "new", "splits", "window"]


@triton.jit(
    do_not_specialize=[
        *_TABLE,
        *("visible", "positions", "locations", "new", "sequence_stride", "node_stride", "entry_stride"),
    ]
)
def locate_paths(
    pages: tl.tensor,
    lengths: tl.tensor,
    visible: tl.tensor,
    positions: tl.tensor,
    locations: tl.tensor,
    paths: tl.tensor,
    table_width: tl.int32,
    new: tl.int32,
    tail: tl.int32,
    is_causal: tl.int32,
    sequence_stride: tl.int32,
    node_stride: tl.int32,
    entry_stride: tl.int32,
) -> None:
    """Store each node's position, its location in the pool, and those of the uncommitted entries that it sees."""
    node, sequence = tl.program_id(0), tl.program_id(1)
    token, table = sequence * new + node, pages + sequence * table_width
    length, own = tl.load(lengths + sequence).to(tl.int32), tail - new + node
    tl.store(locations + token, _locate(table, length + own, True))
    seen = tl.where(is_causal != 0, own + 1, 0)
    mask = visible + sequence.to(tl.int64) * sequence_stride + node.to(tl.int64) * node_stride
    for start in range(0, tl.where(is_causal != 0, 0, tail), _BLOCK_TAIL):
        entries = start + tl.arange(0, _BLOCK_TAIL)
        is_seen = tl.load(mask + entries * entry_stride, entries < tail, 0) != 0
        steps = seen + tl.cumsum(is_seen.to(tl.int32), 0) - 1
        tl.store(paths + token.to(tl.int64) * tail + steps, _locate(table, length + entries, is_seen), is_seen)
        seen += tl.sum(is_seen.to(tl.int32), 0)
    tl.store(positions + token, length + seen - 1)


@triton.jit(do_not_specialize=["locations", "k_stride", "v_stride", *_PLANES])
def write_cache(
    pool: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    locations: tl.tensor,
    k_stride: tl.int32,
    v_stride: tl.int32,
    first_plane: tl.int32,
    pool_groups: tl.int32,
    capacity: tl.int32,
    POOL_D: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token, group, channels = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_D)
    keys, values = _planes(pool, first_plane + group, pool_groups, capacity, POOL_D)
    inside, offsets = channels < D, tl.load(locations + token).to(tl.int64) * POOL_D + channels
    key = tl.load(k + (token * k_stride + group) * D + channels, inside)
    value = tl.load(v + (token * v_stride + group) * D + channels, inside)
    tl.store(keys + offsets, key, inside)
    tl.store(values + offsets, value, inside)


@triton.jit(do_not_specialize=[*_SLICE, "q_stride", *_PLANES, *_TABLE, "lanes"])
def attend_splits(
    partials: tl.tensor,
    statistics: tl.tensor,
    positions: tl.tensor,
    origins: tl.tensor,
    first_sequence: tl.int32,
    first_node: tl.int32,
    nodes: tl.int32,
    new: tl.int32,
    splits: tl.int32,
    window: tl.int32,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    q: tl.tensor,
    q_stride: tl.int32,
    pool: tl.tensor,
    first_plane: tl.int32,
    pool_groups: tl.int32,
    capacity: tl.int32,
    POOL_D: tl.constexpr,
    pages: tl.tensor,
    lengths: tl.tensor,
    paths: tl.tensor,
    table_width: tl.int32,
    tail: tl.int32,
    is_causal: tl.int32,
    lanes: tl.int32,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Store each split's weighted sum of values in `partials`, and its top score and sum of weights in `statistics`.

    The first programs each take a tile of nodes, and every `lanes`-th of the splits that all nodes read alike: those
    inside the committed prefix, or all in a causal pass. The others each take one node, and the splits with its path.
    """
    program, group, sequence = tl.program_id(0), tl.program_id(1), first_sequence + tl.program_id(2)
    tile_programs = tl.cdiv(nodes, BLOCK_M // GROUP) * lanes
    is_tile = program < tile_programs
    first = tl.where(is_tile, program // lanes * (BLOCK_M // GROUP), program - tile_programs)
    count = tl.where(is_tile, tl.minimum(nodes - first, BLOCK_M // GROUP), 1)
    rows, channels = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    is_live, heads = rows < count * GROUP, group * GROUP + rows % GROUP
    token = (sequence * new + first_node + first).to(tl.int64)
    inside = is_live[:, None] & (channels < D)
    queries = tl.load(q + ((token + rows // GROUP) * q_stride + heads)[:, None] * D + channels, inside, 0.0)

    length = tl.load(lengths + sequence).to(tl.int32)
    newest = tl.load(positions + token + rows // GROUP, is_live, -1)
    end = tl.max(newest, 0) + 1
    origin = tl.load(origins + token + rows // GROUP, is_live, -1)
    start = tl.maximum(tl.min(tl.where(is_live, origin, end), 0) - window + 1, 0)
    reach = (window + newest - origin).to(tl.uint32)
    in_order = tl.where(is_causal != 0, end, length)  # up to here, a position is also an index into the page table
    shared_end = tl.where(is_causal != 0, end, length // SPLIT * SPLIT)
    start, end = tl.where(is_tile, start, tl.maximum(start, shared_end)), tl.where(is_tile, shared_end, end)

    keys, values = _planes(pool, first_plane + group, pool_groups, capacity, POOL_D)
    table, path = pages + sequence * table_width, paths + token * tail
    results = ((tl.program_id(2) * nodes + first + rows // GROUP) * HEADS + heads) * splits
    first_split = start // SPLIT + tl.where(is_tile, program % lanes, 0)
    # Hoisting the stores' addresses out of this loop would hold them in registers, of which the inner loop needs all.
    for split in tl.range(first_split, tl.cdiv(end, SPLIT), tl.where(is_tile, lanes, 1), disable_licm=True):
        top, total = tl.full((BLOCK_M,), _NO_SCORE, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
        sums = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        split_start = tl.maximum(split * SPLIT, start // BLOCK_N * BLOCK_N)
        for block in range(split_start, tl.minimum((split + 1) * SPLIT, end), BLOCK_N):
            columns = block + tl.arange(0, BLOCK_N)
            # What no row may see is not loaded, since a stale NaN would survive a weight of 0.
            is_read = (columns >= start) & (columns < end)
            on_path = tl.load(path + (columns - length), is_read & (columns >= in_order), 0)
            locations = tl.where(columns < in_order, _locate(table, columns, is_read & (columns < in_order)), on_path)
            offsets, is_loaded = locations.to(tl.int64)[:, None] * POOL_D + channels, is_read[:, None] & (channels < D)
            block_keys, block_values = (
                tl.load(keys + offsets, is_loaded, 0.0),
                tl.load(values + offsets, is_loaded, 0.0),
            )

            scores = dot(queries, tl.trans(block_keys), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)) * (_LOG2_E * D**-0.5)
            ages = (newest[:, None] - columns[None, :]).to(tl.uint32)  # a later key's wraps around, past any window
            scores = tl.where(ages < reach[:, None], scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, rescale = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * rescale + tl.sum(weights, 1)
            sums = dot(weights.to(block_values.dtype), block_values, sums * rescale[:, None])
        tl.store(partials + (results + split)[:, None] * D + channels, sums, inside)
        tl.store(statistics + 2 * (results + split), top, is_live)
        tl.store(statistics + 2 * (results + split) + 1, total, is_live)


@triton.jit(do_not_specialize=_SLICE)
def merge_splits(
    partials: tl.tensor,
    statistics: tl.tensor,
    positions: tl.tensor,
    origins: tl.tensor,
    first_sequence: tl.int32,
    first_node: tl.int32,
    nodes: tl.int32,
    new: tl.int32,
    splits: tl.int32,
    window: tl.int32,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    out: tl.tensor,
) -> None:
    """Combine the splits that one query head has seen. The others were never written."""
    index, head, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_D)
    token = (first_sequence + index // nodes) * new + first_node + index % nodes
    first_split = tl.maximum(tl.load(origins + token) + 1 - window, 0) // SPLIT
    end_split = tl.cdiv(tl.load(positions + token) + 1, SPLIT)
    top, total, sums = tl.full((), _NO_SCORE, tl.float32), tl.zeros((), tl.float32), tl.zeros((BLOCK_D,), tl.float32)
    for block in range(first_split // _BLOCK_SPLITS * _BLOCK_SPLITS, end_split, _BLOCK_SPLITS):
        split = block + tl.arange(0, _BLOCK_SPLITS)
        results, is_seen = (index * HEADS + head) * splits + split, (split >= first_split) & (split < end_split)
        tops = tl.load(statistics + 2 * results, is_seen, float("-inf"))
        totals = tl.load(statistics + 2 * results + 1, is_seen, 0.0)
        inside = is_seen[:, None] & (channels[None, :] < D)
        parts = tl.load(partials + results[:, None] * D + channels[None, :], inside, 0.0)
        new_top = tl.maximum(top, tl.max(tops, 0))
        weights, rescale = tl.exp2(tops - new_top), tl.exp2(top - new_top)
        top, total = new_top, total * rescale + tl.sum(totals * weights, 0)
        sums = sums * rescale + tl.sum(parts * weights[:, None], 0)
    # A row of padding may see no key at all.
    attended = sums / tl.where(total == 0, 1.0, total)
    tl.store(out + (token.to(tl.int64) * HEADS + head) * D + channels, attended, channels < D)


@triton.jit
def _locate(table: tl.tensor, indices: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(table + indices // _PAGE, mask, 0) * _PAGE + indices % _PAGE


@triton.jit
def _planes(
    pool: tl.tensor, plane: tl.tensor, pool_groups: tl.tensor, capacity: tl.tensor, POOL_D: tl.constexpr
) -> tl.tuple:
    """The keys and the values of one KV head. Offsets have 64 bits, since a pool can exceed 2**31 elements."""
    size = capacity.to(tl.int64) * POOL_D
    return pool + plane * size, pool + (plane + pool_groups) * size
