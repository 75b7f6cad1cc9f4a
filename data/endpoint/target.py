"""A target whose layers run in vLLM. This process holds only its embedding, final norm and output layer."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from drafthead.data.endpoint.vllm import VllmEndpoint
from drafthead.inference.replay import Recording, RecordingTarget
from drafthead.inference.sequence import Request
from drafthead.model.packed import PackedBatch, to_device
from drafthead.model.target import Features
from drafthead.runtime.errors import RunError

Fetch = Future[tuple[list[int], Features]]


class ServedTarget(RecordingTarget):
    backend = "vllm"

    def __init__(self, endpoint: VllmEndpoint, prefetch_bytes: float) -> None:
        assert endpoint.extraction
        outer, layers = endpoint.extraction.outer, endpoint.extraction.layers
        super().__init__(endpoint.model_info, outer.embed, outer.output)
        # A server may compute in float32, and its files hold the states in that type.
        self.prefetch_tokens = prefetch_bytes / (len(layers) * self.model_info.config.hidden_size * 4)
        self._endpoint = endpoint
        self._prefetched: dict[tuple[int, ...], deque[Fetch]] = defaultdict(deque)  # by a sample's tokens

    @property
    def failure(self) -> RunError | None:
        """Why no server will answer again, if that is known."""
        return self._endpoint.pool.failure

    def record(self, requests: Sequence[Request], layers: Collection[int]) -> list[Recording]:
        answers = self._endpoint.complete_all(requests, layers)
        return [Recording(request, *answer) for request, answer in zip(requests, answers, strict=True)]

    def prefetch(self, tokens: Tensor, layers: Collection[int]) -> Fetch:
        """Start to fetch a sample's features, for one later call of `features`."""
        self._prefetched[key := tuple(tokens.tolist())].append(fetch := self._fetch(key, layers, is_ahead=True))
        return fetch

    def drop_prefetched(self) -> None:
        for fetches in self._prefetched.values():
            for fetch in fetches:
                fetch.cancel()
        self._prefetched.clear()

    def features(self, packed: PackedBatch, layers: Collection[int]) -> Features:
        samples = [tuple(packed.host_tokens[start:end].tolist()) for start, end in packed.spans]
        features = {
            layer: torch.zeros(len(packed.tokens), self._width(layer), dtype=self.dtype, device=self.device)
            for layer in layers
        }
        # A sample of one token has no features: nothing follows it, so there is nothing to predict.
        fetches = {
            start: self._take(tokens) or self._fetch(tokens, layers)
            for tokens, (start, _) in zip(samples, packed.spans, strict=True)
            if len(tokens) > 1
        }
        for start, fetch in fetches.items():
            states = {layer: to_device(fetch.result()[1][layer], self.device) for layer in layers}
            for layer, hidden in self._endpoint.as_features(states, self.device).items():
                features[layer][start : start + len(hidden)] = hidden
        return features

    def _width(self, layer: int) -> int:
        return int(self.output.weight.shape[1] if layer == self.last_layer else self.model_info.config.hidden_size)

    def _take(self, tokens: tuple[int, ...]) -> Fetch | None:
        if not (fetches := self._prefetched.get(tokens)):
            return None
        if len(fetches) == 1:
            del self._prefetched[tokens]
        return fetches.popleft()

    def _fetch(self, tokens: Sequence[int], layers: Collection[int], is_ahead: bool = False) -> Fetch:
        """The server writes one token in the place of the sample's last, whose features nothing reads."""
        job = partial(self._endpoint.complete_or_refuse, Request(list(tokens[:-1]), 1), layers)
        return self._endpoint.pool.submit(job, is_ahead)
