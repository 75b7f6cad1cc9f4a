"""Heads that draft one position at a time, and their training: the unroll of EAGLE-3's training-time test."""

from abc import abstractmethod

import torch
from torch import Tensor

from drafthead.heads.base import Head, Predictions
from drafthead.heads.layers import Context
from drafthead.heads.unroll import Starts, UnrollStep
from drafthead.model.packed import Packed
from drafthead.model.target import Embed, Features


class AutoregressiveHead(Head):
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
        embed = self.embedder(embed)
        distances = range(2, 2 + self.settings.steps)
        rows, counted = packed.rows_predicting(distances)
        step, predicted = UnrollStep(Starts(packed, rows), packed.positions[None]), packed.ahead(rows, distances)
        state = self.first_state({layer: features[layer][None] for layer in self.taps})
        states = [self.step(state, embed(packed.tokens.roll(-1))[None], step, rows)]
        for depth in range(1, self.settings.steps):
            step = step.following(packed.positions[None, rows] + depth)
            states.append(self.step(states[-1], embed(packed.tokens[predicted[depth - 1]])[None], step))
        return Predictions(self.readout(torch.cat(states)), predicted, counted)
