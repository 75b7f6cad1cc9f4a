"""Attention in training: many drafts start in one packed row, and each sees only what it would in decoding."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.heads.layers import Context
from drafthead.model.attention import additive_mask, grouped_attention
from drafthead.model.packed import SHAPE_STEP, Packed

_CPU_QUERIES, _GPU_QUERIES = 160, 1280  # per chunk, at most; its rows are a power of two
_LONGEST_KEPT = 512  # a chunk with more keys is computed again for its gradient, so that memory stays linear

KeysAndValues = tuple[Tensor, Tensor]


class Starts:
    """The R rows that drafts start from. Each sees its sample up to itself, and keys of its own."""

    def __init__(self, packed: Packed, rows: Tensor) -> None:
        self._rows, self._firsts = rows, rows - packed.positions[rows]
        self._bounds = torch.stack([self._firsts, rows]).tolist()

    def attend(self, q: Tensor, context: KeysAndValues, own: KeysAndValues) -> Tensor:
        """From [R, N, A, d] to the [T, G, d] `context` and each row's [R, M, G, d], giving [R, N, A * d].

        Rows go in chunks that meet only their own samples' keys, so no mask is as large as the batch squared.
        """
        size = 1 << (max((_CPU_QUERIES if q.is_cpu else _GPU_QUERIES) // q.shape[1], 1).bit_length() - 1)
        chunks = zip(*(x.split(size) for x in (self._firsts, self._rows, q, *own)), strict=True)
        outputs = []
        for start, chunk in zip(range(0, len(q), size), chunks, strict=True):
            firsts, rows = (bounds[start : start + size] for bounds in self._bounds)
            span = slice(firsts[0] // SHAPE_STEP * SHAPE_STEP, (rows[-1] // SHAPE_STEP + 1) * SHAPE_STEP)
            arguments: tuple[Any, ...] = (span.start, context[0][span], context[1][span], *chunk)
            if span.stop - span.start > _LONGEST_KEPT and q.requires_grad:
                outputs.append(checkpoint(_attend_chunk, *arguments, use_reentrant=False, preserve_rng_state=False))
            else:
                outputs.append(_attend_chunk(*arguments))
        return torch.cat(outputs)


def _attend_chunk(
    start: int, keys: Tensor, values: Tensor, firsts: Tensor, rows: Tensor, q: Tensor, own_k: Tensor, own_v: Tensor
) -> Tensor:
    """The rows' own keys are laid end to end after the context, so that all share one copy of it."""
    columns = torch.arange(start, start + len(keys), device=q.device)
    itself = torch.eye(len(q), dtype=torch.bool, device=q.device).repeat_interleave(own_k.shape[1], 1)
    visible = torch.cat([(columns >= firsts[:, None]) & (columns <= rows[:, None]), itself], dim=1)
    mask = additive_mask(visible.repeat_interleave(q.shape[1], 0), q.dtype).repeat(1, 1, q.shape[2] // keys.shape[1], 1)
    keys, values = (
        torch.cat([shared, own.flatten(0, 1)])[None].transpose(1, 2) for shared, own in ((keys, own_k), (values, own_v))
    )
    return grouped_attention(q.flatten(0, 1)[None], keys, values, mask).view(*q.shape[:2], -1)


@dataclass
class UnrollStep:
    """One step of a stepwise head. It never changes what earlier steps left, so it can be computed twice."""

    starts: Starts
    positions: Tensor
    earlier: tuple[dict[int, KeysAndValues], ...] = ()  # by step, then by layer
    written: dict[int, KeysAndValues] = field(default_factory=dict)

    def following(self, positions: Tensor) -> "UnrollStep":
        return UnrollStep(self.starts, positions, (*self.earlier, dict(self.written)))

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.written[layer] = keys[0], values[0]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The first step's keys are those of all packed rows; a later step's belong to their own row alone."""
        self.write(layer, k, v)
        context, *later = (step[layer] for step in (*self.earlier, self.written))
        none = k.new_empty(q.shape[1], 0, *k.shape[2:])
        keys, values = (torch.cat([none, *(step[side][:, None] for step in later)], dim=1) for side in (0, 1))
        return self.starts.attend(q.transpose(0, 1), context, (keys, values)).transpose(0, 1)


class Blocks:
    """Many blocks over one packed row. Each sees its own slots, and its sample strictly before its anchor."""

    def __init__(self, packed: Packed, rows: Tensor) -> None:
        self.positions = packed.positions[None]
        self._starts, self._anchor_positions = Starts(packed, rows), packed.positions[rows, None] + 1
        self._context: dict[int, KeysAndValues] = {}

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._context[layer] = keys[0], values[0]

    def open(self, tokens: Tensor) -> Context:
        self.positions = self._anchor_positions + torch.arange(tokens.shape[1], device=tokens.device)
        return self

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._starts.attend(q, self._context[layer], (k, v))
