"""Gated DeltaNet between its two matmuls. A program holds one head's state in registers, and steps through tokens.

One launch advances the states over the pending tokens and a prompt's chunk. For a tree, a second one gives each node a
program that walks the node's own path. Both run one binary, so a token's bits do not depend on the pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.delta import DeltaPass, DeltaWeights
from drafthead.kernels.gpu.common import aligned, launch

_STATE_PER_WARP = 2048  # values, which is 64 registers for each thread


def delta_rule(x: Tensor, weights: DeltaWeights, states: Tensor, recent: Tensor, step: DeltaPass) -> Tensor:
    x, sizes, (batch, nodes, _), ring = aligned(x), weights.sizes, x.shape, recent.shape[1]
    rows, lengths, pending, counts, parents = map(aligned, step[:-1])
    # The ring's tokens come first, of which only the pending ones are filled in.
    tokens = x.new_empty((batch, ring + nodes, sizes.kept), dtype=torch.float32)
    key_block, value_block = map(triton.next_power_of_2, (sizes.key_size, sizes.value_size))
    grid = (batch * (ring + nodes), 2 * sizes.key_heads + sizes.value_heads)
    tensors = x, recent, weights.taps, weights.decay_rates, weights.decay_bias, rows, lengths, pending, parents, tokens
    launch(_activate, grid, *tensors, nodes, ring, *sizes, max(key_block, value_block), num_warps=1)

    out, is_tree = x.new_zeros((batch, nodes, sizes.values)), step.visible is not None
    visible = x.new_empty(1, dtype=torch.bool) if step.visible is None else aligned(step.visible)
    tensors = tokens, x, states, weights.gain, rows, lengths, pending, counts, visible, out
    warps = min(max(key_block * value_block // _STATE_PER_WARP, 1), 16)
    for walks_paths in range(1 + is_tree):
        grid = (batch * (nodes if walks_paths else 1), sizes.value_heads)
        numbers = weights.eps, nodes, ring, walks_paths
        launch(_scan, grid, *tensors, *numbers, *sizes[1:], key_block, value_block, num_warps=warps)
    return out


@triton.jit(do_not_specialize=["nodes", "ring"])
def _activate(
    x: tl.tensor,
    recent: tl.tensor,
    taps: tl.tensor,
    decay_rates: tl.tensor,
    decay_bias: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    pending: tl.tensor,
    parents: tl.tensor,
    tokens: tl.tensor,
    nodes: tl.int32,
    ring: tl.int32,
    TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One head of q, k or v for one token. A head of v also gets its beta and its decay."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE
    KEPT: tl.constexpr = CHANNELS + 2 * VALUE_HEADS
    WIDTH: tl.constexpr = KEPT + VALUE_HEADS * VALUE_SIZE
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, offset = token // (ring + nodes), token % (ring + nodes) - ring
    if offset >= -tl.load(pending + sequence):
        length, value_head = tl.load(lengths + sequence), head - 2 * KEY_HEADS
        new, old = x + sequence * nodes * WIDTH, recent + tl.load(rows + sequence) * ring * KEPT
        first = tl.where(value_head < 0, head * KEY_SIZE, 2 * KEY_HEADS * KEY_SIZE + value_head * VALUE_SIZE)
        channels = first + tl.arange(0, BLOCK)
        inside = tl.arange(0, BLOCK) < tl.where(value_head < 0, KEY_SIZE, VALUE_SIZE)
        mixed, at = tl.zeros((BLOCK,), tl.float32), offset
        for back in tl.static_range(TAPS):
            weights = tl.load(taps + (TAPS - 1 - back) * CHANNELS + channels, inside, 0.0)
            mixed += weights * _projection(new + channels, old + channels, inside, at, length, ring, WIDTH, KEPT)
            at = tl.where(at < 0, at - 1, tl.load(parents + sequence * nodes + at, at >= 0, 0))
        mixed *= tl.sigmoid(mixed)
        scale = tl.rsqrt(tl.sum(mixed * mixed, 0) + 1e-6) * tl.where(head < KEY_HEADS, KEY_SIZE**-0.5, 1.0)
        tl.store(tokens + token * KEPT + channels, mixed * tl.where(value_head < 0, scale, 1.0), inside)
        if value_head >= 0:
            pair = tl.arange(0, 2)
            places = CHANNELS + value_head + pair * VALUE_HEADS
            gates = _projection(new + places, old + places, pair < 2, offset, length, ring, WIDTH, KEPT)
            time_step = gates + tl.load(decay_bias + value_head)
            softplus = tl.maximum(time_step, 0.0) + tl.log(1 + tl.exp(-tl.abs(time_step)))
            decay = tl.exp(-tl.load(decay_rates + value_head) * softplus)
            tl.store(tokens + token * KEPT + places, tl.where(pair == 0, tl.sigmoid(gates), decay))


@triton.jit
def _projection(
    new: tl.tensor,
    old: tl.tensor,
    inside: tl.tensor,
    offset: tl.tensor,
    length: tl.tensor,
    ring: tl.tensor,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
) -> tl.tensor:
    """From the pass or from the ring, and zeros before the start of the text."""
    offset += tl.zeros(inside.shape, tl.int64)  # the interpreter cannot broadcast a scalar comparison into a mask
    in_pass = tl.load(new + offset * WIDTH, inside & (offset >= 0), 0.0)
    in_ring = tl.load(old + (length + offset) % ring * KEPT, inside & (offset < 0) & (length + offset >= 0), 0.0)
    return in_pass.to(tl.float32) + in_ring.to(tl.float32)


@triton.jit(do_not_specialize=["nodes", "ring", "walks_paths"])
def _scan(
    tokens: tl.tensor,
    x: tl.tensor,
    states: tl.tensor,
    gain: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    pending: tl.tensor,
    counts: tl.tensor,
    visible: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    nodes: tl.int32,
    ring: tl.int32,
    walks_paths: tl.int32,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    KEPT: tl.constexpr = 2 * KEYS + VALUES + 2 * VALUE_HEADS
    program, head, in_tree = tl.program_id(0).to(tl.int64), tl.program_id(1), walks_paths != 0
    sequence, node = tl.where(in_tree, program // nodes, program), program % nodes
    down, across = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    is_key, is_value = down < KEY_SIZE, across < VALUE_SIZE
    keys, values = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + down, head * VALUE_SIZE + across
    stored = states + (tl.load(rows + sequence) * VALUE_HEADS + head) * KEY_SIZE * VALUE_SIZE
    places, inside = down[:, None] * VALUE_SIZE + across[None, :], is_key[:, None] & is_value[None, :]
    filled = tl.where(tl.load(lengths + sequence) > 0, KEY_SIZE, 0)  # a new sequence's row may hold anything
    state = tl.load(stored + places, inside & (down[:, None] < filled), 0.0)
    offset = tl.where(in_tree, 0, -tl.load(pending + sequence))
    end = tl.where(in_tree, node + 1, tl.load(counts + sequence))
    while offset < end:
        if tl.load(visible + program * nodes + offset, in_tree, 1) != 0:
            token = tokens + (sequence * (ring + nodes) + ring + offset) * KEPT
            k, gates = tl.load(token + KEYS + keys, is_key, 0.0)[:, None], token + 2 * KEYS + VALUES + head
            state *= tl.load(gates + VALUE_HEADS)
            delta = (tl.load(token + 2 * KEYS + values, is_value, 0.0) - tl.sum(state * k, 0)) * tl.load(gates)
            state += k * delta[None, :]
            if offset >= tl.where(in_tree, node, 0):
                read, row = tl.sum(state * tl.load(token + keys, is_key, 0.0)[:, None], 0), sequence * nodes + offset
                read *= tl.rsqrt(tl.sum(read * read, 0) / VALUE_SIZE + eps) * tl.load(gain + across, is_value, 0.0)
                gate = tl.load(x + row * (KEPT + VALUES) + KEPT + values, is_value, 0.0).to(tl.float32)
                tl.store(out + row * VALUES + values, read * gate * tl.sigmoid(gate), is_value)
        offset += 1
    if walks_paths == 0:
        tl.store(stored + places, state, inside)
