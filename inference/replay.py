"""Record the target's replies once, and then count any drafter's rounds on them without running the target.

Replay is exact because the output never depends on the drafter, and because a drafter only ever sees the features of
the accepted path, which are the recorded ones. It cannot serve a drafter that reads the target's output at other nodes
(see `Drafter.replayable`), nor the rejection rule, whose output does depend on the drafter.
"""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.inference.drafters.base import AcceptedTokens, DeviceDraft, Drafter, DrafterWrapper, DraftRequest
from drafthead.inference.engine import Engine
from drafthead.inference.kv_manager import KVManager
from drafthead.inference.policy import Policy, TreeConfig
from drafthead.inference.sampler import Sampler, SamplingSite
from drafthead.inference.sequence import Request, SequenceState
from drafthead.model.cache import CacheLayout, FeatureCache, KVCache
from drafthead.model.info import ModelInfo
from drafthead.model.packed import PackedBatch
from drafthead.model.target import Features, Target
from drafthead.model.tree import ForwardBatch
from drafthead.runtime.errors import require

NO_IMAGES_IN_SERVERS = (
    "Replies and features from a server are for text alone, and these prompts have images. Remove data.endpoint, "
    "data.engine and data.features, so that the run holds the target itself."
)


class FeatureRecorder(DrafterWrapper):
    """Keeps the features that the target computes while it decodes, so that it need not run over the text again."""

    def __init__(self, layers: Collection[int], drafter: Drafter | None = None, on_host: bool = True) -> None:
        """`on_host` saves a GPU's memory, but the copies would count against a drafter that is being timed."""
        super().__init__(drafter or Drafter())
        self.layers = tuple(dict.fromkeys([*layers, *self.layers]))
        self._on_host = on_host
        self._released: dict[int, Features] = {}  # by slot

    def attach(self, features: FeatureCache) -> None:
        super().attach(features)
        self._features = features

    def prepare(self, draft_requests: Sequence[DraftRequest]) -> DeviceDraft | None:
        return self.drafters[0].prepare(draft_requests)

    def release(self, slot: int) -> None:
        if self.layers:
            features = self._features.of_slot(slot).items()
            self._released[slot] = {layer: states.cpu() if self._on_host else states for layer, states in features}
        super().release(slot)

    def take(self, slot: int) -> Features | None:
        """Hand over a finished sequence's [T, H] features. The target never read its last token, which gets zeros."""
        if not self.layers:
            return None
        return {layer: F.pad(states, (0, 0, 0, 1)) for layer, states in self._released.pop(slot).items()}


@dataclass(frozen=True)
class Recording:
    request: Request
    tokens: list[int]  # the reply
    features: Features  # [T, H] over the prompt and the reply


class RecordingTarget(Target):
    """A target that runs elsewhere. It verifies no drafts, but it gives whole recordings, which can be replayed."""

    @abstractmethod
    def record(self, requests: Sequence[Request], layers: Collection[int]) -> list[Recording]: ...

    def new_cache(self) -> KVCache:
        return _empty_cache(self)

    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        raise AssertionError("A target that runs elsewhere is only replayed.")


def record(target: Target, requests: Iterable[Request], layers: Collection[int], batch_size: int) -> list[Recording]:
    if isinstance(target, RecordingTarget):
        requests = list(requests)
        require(not any(request.images for request in requests), NO_IMAGES_IN_SERVERS)
        return target.record(requests, {*layers, target.last_layer})
    recorder = FeatureRecorder({*layers, target.last_layer})
    sequences = Engine(target, recorder, batch_size=batch_size).run(requests)
    return [Recording(each.request, each.tokens, recorder.take(each.slot) or {}) for each in sequences]


class Replay(Engine):
    """The ordinary engine, with a target that looks up recorded features and a sampler that looks up tokens."""

    def __init__(self, target: Target, drafter: Drafter, policy: Policy, batch_size: int = 1) -> None:
        self._recordings: dict[int, Recording] = {}  # by slot, shared with the target and the sampler
        sampler = _RecordedSampler(target.model_info, self._recordings)
        super().__init__(_RecordedTarget(target, self._recordings), drafter, policy, batch_size, sampler)
        self.runner.encodes_images = False

    def replay(self, recordings: Sequence[Recording]) -> list[SequenceState]:
        sequences = [self.add(recording.request) for recording in recordings]
        self._recordings.clear()
        self._recordings.update(zip([sequence.slot for sequence in sequences], recordings, strict=True))
        return self.finish(sequences)


class DrafterFeed:
    """Gives a drafter a text and its features without an engine, so that it can be asked for a tree at any point."""

    def __init__(self, drafter: Drafter, target: Target, max_tree: TreeConfig) -> None:
        self._drafter, self._kv = drafter, KVManager(_RecordedTarget(target, {}), drafter, max_tree)

    def extend(self, slot: int, span: Sequence[int], features: Features) -> None:
        """`span` is as in `AcceptedTokens`, and the [T, H] `features` are those of all its tokens but the last."""
        kv, count = self._kv, len(span) - 1
        kv.reserve(slot, kv.cache.lengths.get(slot, 0) + count)
        kv.features.write(kv.cache.table([slot], count), {layer: states[None] for layer, states in features.items()})
        kv.cache.commit([slot], [count])
        self._drafter.observe(AcceptedTokens([slot], [span]))
        self._drafter.catch_up(self._drafter.lagging([slot]), math.inf)

    def release(self, slot: int) -> None:
        self._kv.free(slot)


def _empty_cache(target: Target) -> KVCache:
    return KVCache(CacheLayout(0, 1, 1, target.dtype, target.device))  # with no layers, it only counts tokens


class _RecordedTarget(Target):
    """Gives every node the features that were recorded at its position. They are right for the accepted nodes."""

    backend = "replay"

    def __init__(self, live: Target, recordings: Mapping[int, Recording]) -> None:
        super().__init__(live.model_info, live.embed, live.output)
        self._live, self._recordings, self.chains_only = live, recordings, live.chains_only

    def new_cache(self) -> KVCache:
        return _empty_cache(self)

    def extend(self, forward_batch: ForwardBatch, cache: KVCache, layers: Collection[int]) -> Features:
        positions = cache.view(forward_batch).positions.cpu()  # [B, N]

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

    def needs_host(self, sequences: Sequence[SequenceState], device: torch.device) -> bool:
        return True

    def sample(self, logits: Tensor, sites: Sequence[SamplingSite]) -> list[int]:
        replies = [(self._recordings[site.sequence.slot].tokens, site.reply_length) for site in sites]
        return [reply[min(index, len(reply) - 1)] for reply, index in replies]
