"""While the policy has paused drafting, a head or a draft model need not run. It reads what it missed on resuming."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.inference.drafters.base import AcceptedTokens, Drafter

_TOKENS_PER_PASS = 1024


class _Pending(NamedTuple):
    """What the drafter has not observed of one sequence. As in `AcceptedTokens`, the last token has no features."""

    span: list[int]
    features: list[Tensor]  # consecutive pieces, each [tokens, layers, H]; empty if the drafter reads no features


class DeferredPrefill:
    def __init__(self, drafter: Drafter) -> None:
        self._drafter, self._layers = drafter, tuple(drafter.layers)
        self.pending: dict[int, _Pending] = {}  # by slot

    def defer(self, accepted: AcceptedTokens) -> None:
        """Keep tokens and features for `catch_up`. A drafter that is not deferrable observes them at once."""
        if not self._drafter.deferrable:
            self._drafter.observe(accepted)
            return
        states = torch.stack([accepted.features[layer] for layer in self._layers], dim=2) if self._layers else None
        for row, (slot, span) in enumerate(zip(accepted.slots, accepted.spans, strict=True)):
            pending = self.pending.setdefault(slot, _Pending([span[0]], []))
            pending.span.extend(span[1:])
            if states is not None:
                pending.features.append(states[row, : len(span) - 1].clone())  # a view would keep the whole batch alive

    def catch_up(self, slots: Sequence[int], max_tokens: float) -> bool:
        """Let the drafter observe up to `max_tokens` pending tokens of `slots`. Returns whether none are left."""
        for slot in slots:
            while slot in self.pending:
                if max_tokens < 1:
                    return False
                max_tokens -= self._observe_chunk(slot, int(min(max_tokens, _TOKENS_PER_PASS)))
        return True

    def release(self, slot: int) -> None:
        self.pending.pop(slot, None)

    def _observe_chunk(self, slot: int, max_tokens: int) -> int:
        span, pieces = self.pending.pop(slot)
        count = min(max_tokens, len(span) - 1)
        pieces = [torch.cat(pieces)] if pieces else []
        features = {layer: pieces[0][None, :count, index] for index, layer in enumerate(self._layers)}
        self._drafter.observe(AcceptedTokens([slot], [span[: count + 1]], features))
        if count < len(span) - 1:
            self.pending[slot] = _Pending(span[count:], [piece[count:] for piece in pieces])
        return count
