"""Heads that draft one position at a time, and their training: the unroll of EAGLE-3's training-time test."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from drafthead.heads.base import Head, Predictions
from drafthead.heads.layers import Context
from drafthead.model.attention import additive_mask, grouped_attention
from drafthead.model.packed import SHAPE_STEP, Packed
from drafthead.model.target import Embed, Features

_QUERIES_PER_CHUNK = 2 * SHAPE_STEP


class StepwiseHead(Head):
    """Row i pairs the target's features at i with token i + 1, stands at position i, and predicts token i + 2.

    Each further step pairs the row's own output with the next token, one position on.
    """

    @abstractmethod
    def first_state(self, features: Features) -> Tensor:
        """[B, N, H] from the target's features."""

    @abstractmethod
    def step(self, state: Tensor, embedded: Tensor, context: Context, rows: Tensor | None = None) -> Tensor:
        """The next state. With `rows`, the other rows only leave their keys and values."""

    @abstractmethod
    def readout(self, state: Tensor) -> Tensor:
        """What the output layer reads."""

    def forward(self, packed: Packed, features: Features, embed: Embed) -> Predictions:
        distances = range(2, 2 + self.settings.steps)
        rows, counted = packed.rows_predicting(distances)
        unroll, predicted = _Unroll(packed, rows), packed.ahead(rows, distances)
        state = self.first_state({layer: features[layer][None] for layer in self.taps})
        state = self.step(state, embed(packed.tokens.roll(-1))[None], unroll, rows)
        states = [state]
        for step in range(1, self.settings.steps):
            unroll.positions = packed.positions[None, rows] + step
            state = self.step(state, embed(packed.tokens[predicted[step - 1]])[None], unroll)
            states.append(state)
        return Predictions(self.readout(torch.cat(states)), predicted, counted)


@dataclass(frozen=True)
class _Chunk:
    queries: slice  # among the unrolled rows
    keys: slice  # among all packed rows
    visible: Tensor


class _Unroll:
    """Each row sees what a chain drafted from it would: its sample up to itself, then its own earlier steps.

    Queries go in chunks that meet only their own samples' keys, so no mask is as large as the batch squared.
    """

    def __init__(self, packed: Packed, rows: Tensor) -> None:
        self.positions = packed.positions[None]
        self._keys: list[Tensor] = []  # by step, [1, G, rows, d]
        self._values: list[Tensor] = []
        self._chunks = []
        for start in range(0, len(rows), _QUERIES_PER_CHUNK):
            queries = slice(start, start + _QUERIES_PER_CHUNK)
            self._chunks.append(_Chunk(queries, *packed.context_of(rows[queries])))

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._keys.append(keys.transpose(1, 2))
        self._values.append(values.transpose(1, 2))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.write(layer, k, v)
        outputs = []
        for chunk in self._chunks:
            keys, values = (
                torch.cat([first[:, :, chunk.keys], *(own[:, :, chunk.queries] for own in later)], dim=2)
                for first, *later in (self._keys, self._values)
            )
            itself = torch.eye(len(chunk.visible), dtype=torch.bool, device=q.device)
            visible = torch.cat([chunk.visible, *[itself] * (len(self._keys) - 1)], dim=1)
            mask = additive_mask(visible, q.dtype).repeat(1, 1, q.shape[2] // k.shape[2], 1)
            outputs.append(grouped_attention(q[:, chunk.queries], keys, values, mask))
        return torch.cat(outputs, dim=1)
