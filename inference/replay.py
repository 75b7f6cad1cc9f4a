"""Record the target's replies once, and then count any drafter's rounds on them without running the target.

Replay is exact because the output never depends on the drafter, and because a drafter only ever sees the features of
the accepted path, which are the recorded ones. It cannot serve a drafter that reads the target's output at other nodes
(see `Drafter.replayable`), nor the rejection rule, whose output does depend on the drafter.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.inference.drafters.base import AcceptedTokens, Drafter, DrafterWrapper
from drafthead.inference.engine import Engine
from drafthead.inference.policy import Policy
from drafthead.inference.sampler import Sampler, SamplerOutput, SamplingSite
from drafthead.inference.sequence import Request, SequenceState
from drafthead.model.cache import CacheLayout, KVCache
from drafthead.model.info import ModelInfo
from drafthead.model.packed import PackedBatch
from drafthead.model.target import Features, Target
from drafthead.model.tree import ForwardBatch


class FeatureRecorder(DrafterWrapper):
    """Keeps the features that the target computes while it decodes, so that it need not run over the text again."""

    def __init__(self, layers: Collection[int], drafter: Drafter | None = None, on_host: bool = True) -> None:
        """`on_host` saves a GPU's memory, but the copies would count against a drafter that is being timed."""
        super().__init__(drafter or Drafter())
        self.layers = tuple(dict.fromkeys([*layers, *self.layers]))
        self._on_host = on_host
        self._pieces: dict[int, list[Tensor]] = {}  # by slot, each [tokens, layers, H]

    def observe(self, accepted: AcceptedTokens) -> None:
        super().observe(accepted)
        if self.layers:
            states = torch.stack([accepted.features[layer] for layer in self.layers], dim=2)
            states = states.cpu() if self._on_host else states
            for slot, span, piece in zip(accepted.slots, accepted.spans, states, strict=True):
                self._pieces.setdefault(slot, []).append(piece[: len(span) - 1])

    def take(self, slot: int) -> Features | None:
        """Hand over a finished sequence's [T, H] features. The target never read its last token, which gets zeros."""
        if not self.layers:
            return None
        states = F.pad(torch.cat(self._pieces.pop(slot)), (0, 0, 0, 0, 0, 1))
        return dict(zip(self.layers, states.unbind(1), strict=True))


@dataclass(frozen=True)
class Recording:
    request: Request
    tokens: list[int]  # the reply
    features: Features  # [T, H] over the prompt and the reply


def record(target: Target, requests: Iterable[Request], layers: Collection[int], batch_size: int) -> list[Recording]:
    recorder = FeatureRecorder({*layers, target.last_layer})
    sequences = Engine(target, recorder, batch_size=batch_size).run(requests)
    return [Recording(each.request, each.tokens, recorder.take(each.slot) or {}) for each in sequences]


class Replay(Engine):
    """The ordinary engine, with a target that looks up recorded features and a sampler that looks up tokens."""

    def __init__(self, target: Target, drafter: Drafter, policy: Policy, batch_size: int = 1) -> None:
        self._recordings: dict[int, Recording] = {}  # by slot, shared with the target and the sampler
        sampler = _RecordedSampler(target.model_info, self._recordings)
        super().__init__(_RecordedTarget(target, self._recordings), drafter, policy, batch_size, sampler)

    def replay(self, recordings: Sequence[Recording]) -> list[SequenceState]:
        sequences = [self.add(recording.request) for recording in recordings]
        self._recordings.clear()
        self._recordings.update(zip([sequence.slot for sequence in sequences], recordings, strict=True))
        return self.finish(sequences)


class _RecordedTarget(Target):
    """Gives every node the features that were recorded at its position. They are right for the accepted nodes."""

    backend = "replay"

    def __init__(self, live: Target, recordings: Mapping[int, Recording]) -> None:
        super().__init__(live.model_info, live.embed, live.output)
        self._live, self._recordings = live, recordings

    def new_cache(self) -> KVCache:
        return KVCache(CacheLayout(0, 1, 1, self.dtype, self.device))  # with no layers, it only counts tokens

    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        positions = cache.reserve(forward_batch).positions.cpu()  # [B, N]

        def look_up(layer: int) -> Tensor:
            recorded = [self._recordings[slot].features[layer] for slot in forward_batch.slots]
            # Positions are clamped because drafts may reach past the reply's end token.
            rows = [states[at.clamp(max=len(states) - 1)] for states, at in zip(recorded, positions, strict=True)]
            return torch.stack(rows).to(self.device)

        return {layer: look_up(layer) for layer in layers}

    def features(self, packed: PackedBatch, layers: Collection[int]) -> Features:
        return self._live.features(packed, layers)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden[..., :0]  # the sampler does not read them


class _RecordedSampler(Sampler):
    def __init__(self, model_info: ModelInfo, recordings: Mapping[int, Recording]) -> None:
        super().__init__(model_info)
        self._recordings = recordings

    def sample(self, logits: Tensor, sites: Sequence[SamplingSite]) -> SamplerOutput:
        replies = [(self._recordings[site.sequence.slot].tokens, site.reply_length) for site in sites]
        return SamplerOutput([reply[min(index, len(reply) - 1)] for reply, index in replies])
