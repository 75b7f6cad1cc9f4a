"""Record the target's replies once, then count any drafter's rounds on them with no target pass.

This is exact because the output never depends on the drafter, and because only the accepted path's features
ever reach a drafter: they are the recorded ones. It cannot serve Lookahead, which reads the target's choices
off the path, nor the rejection rule, whose output does depend on the drafter.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.inference.drafters.base import AcceptedTokens, Drafter, DrafterWrapper, NoDrafter
from drafthead.inference.engine import Engine
from drafthead.inference.policy import Policy
from drafthead.inference.sequence import Request, SequenceState
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.packed import Packed
from drafthead.model.target import Features, Target
from drafthead.model.tree import Draft, ForwardBatch


class FeatureRecorder(DrafterWrapper):
    """Keeps what the target computed while it wrote, so that it need not run again."""

    def __init__(self, layers: Collection[int], drafter: Drafter | None = None, on_host: bool = True) -> None:
        """Copying to the host saves a GPU's memory, but would count against a drafter that is being timed."""
        super().__init__(drafter or NoDrafter())
        self.layers = tuple(dict.fromkeys([*layers, *self.layers]))
        self._on_host = on_host
        self._rows: dict[int, list[Tensor]] = {}

    def observe(self, commit: AcceptedTokens) -> None:
        super().observe(commit)
        if self.layers:
            states = torch.stack([commit.features[layer] for layer in self.layers], dim=2)
            states = states.cpu() if self._on_host else states
            for slot, run, rows in zip(commit.slots, commit.runs, states, strict=True):
                self._rows.setdefault(slot, []).append(rows[: len(run) - 1])

    def take(self, slot: int) -> Features | None:
        if not self.layers:
            return None
        rows = F.pad(torch.cat(self._rows.pop(slot)), (0, 0, 0, 0, 0, 1))  # the last token was never read
        return dict(zip(self.layers, rows.unbind(1), strict=True))


@dataclass(frozen=True)
class Recording:
    request: Request
    tokens: list[int]
    features: Features  # [prompt and reply, H]


def record(target: Target, requests: Iterable[Request], layers: Collection[int], batch_size: int) -> list[Recording]:
    recorder = FeatureRecorder({*layers, target.last_layer})
    replies = Engine(target, recorder, batch_size=batch_size).run(requests)
    return [Recording(reply.request, reply.tokens, recorder.take(reply.slot) or {}) for reply in replies]


class _RecordedTarget(Target):
    """Gives every node the features recorded at its position, which are right for the nodes that are accepted."""

    backend = "replay"

    def __init__(self, live: Target) -> None:
        vars(self).update(vars(live))
        self._live = live
        self.recordings: dict[int, Recording] = {}  # by slot

    def new_cache(self) -> KVCache:
        return KVCache(CacheLayout(0, 1, 1, self.dtype, self.device))  # it only counts tokens

    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        positions = cache.reserve(forward_batch).positions.cpu()
        rows = [(self.recordings[slot].features, at) for slot, at in zip(forward_batch.slots, positions, strict=True)]
        return {
            # Drafts may reach past the reply's end token.
            layer: torch.stack([kept[layer][at.clamp(max=len(kept[layer]) - 1)] for kept, at in rows]).to(self.device)
            for layer in layers
        }

    def features(self, packed: Packed, layers: Collection[int]) -> Features:
        return self._live.features(packed, layers)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden[..., :0]


class Replay(Engine):
    def __init__(self, target: Target, drafter: Drafter, policy: Policy, batch_size: int = 1) -> None:
        self._recorded = _RecordedTarget(target)
        super().__init__(self._recorded, drafter, policy, batch_size)

    def replay(self, recordings: Sequence[Recording]) -> list[SequenceState]:
        generations = [self.add(recording.request) for recording in recordings]
        self._recorded.recordings = {g.slot: recording for g, recording in zip(generations, recordings, strict=True)}
        for _ in self.steps(generations):
            pass
        return generations

    def _choose(
        self,
        logits: Tensor,
        batch: Sequence[SequenceState],
        accepted: Sequence[list[int]],
        drafts: Sequence[Draft | None],
    ) -> list[int]:
        replies = [self._recorded.recordings[generation.slot].tokens for generation in batch]
        return [
            reply[min(len(generation.tokens) + len(path), len(reply) - 1)]
            for reply, generation, path in zip(replies, batch, accepted, strict=True)
        ]
