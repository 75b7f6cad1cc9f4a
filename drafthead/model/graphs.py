"""CUDA graphs for forward passes whose shape recurs. A small pass takes longer to launch than to compute."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.model.attention import CacheView
from drafthead.model.target import Features
from drafthead.model.tree import ForwardBatch
from drafthead.runtime.errors import first_line
from drafthead.runtime.progress import warn

Pass = Callable[[ForwardBatch, CacheView, Collection[int]], Features]
# It captures a function, and returns one that replays its work on the same input and output tensors.
Capture = Callable[[Callable[[], Features]], Callable[[], Features]]

_CALLS_BEFORE_CAPTURE = 3  # a capture costs about as much as this many passes
_MAX_GRAPHS, _MAX_TOKENS_IN_GRAPHS, _MAX_SHAPES = 128, 8192, 4096  # a graph keeps its output in memory
_MAX_TOKENS_PER_PASS = 1024  # a larger pass is not bound by launches
_TOLERANCE = 0.02


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], Features]


class GraphedPass:
    """Runs a pass eagerly until its shape has recurred, and from then on replays a graph of it.

    Capturing runs the pass again. That is harmless, since a pass writes only cache entries that are not committed yet.
    """

    def __init__(self, run: Pass, new_capture: Callable[[], Capture]) -> None:
        self._run, self._new_capture = run, new_capture
        self._capture: Capture | None = new_capture()
        self._graphs: dict[Hashable, _Graph] = {}
        self._calls = Counter[Hashable]()

    @torch.inference_mode()
    def __call__(self, forward_batch: ForwardBatch, view: CacheView, layers: Collection[int]) -> Features:
        store = view.store  # the key has only its address, so that a cache that is dropped can be freed
        key = (store.data_ptr(), store.shape, store.stride(), forward_batch.visible.shape, frozenset(layers))
        if graph := self._graphs.get(key):
            for static, given in zip(graph.inputs, _inputs(forward_batch, view), strict=True):
                static.copy_(given)
            return {layer: states.clone() for layer, states in graph.replay().items()}
        features = self._run(forward_batch, view, layers)
        if len(self._calls) >= _MAX_SHAPES:
            self._calls.clear()
        self._calls[key] += 1
        if self._calls[key] >= _CALLS_BEFORE_CAPTURE and forward_batch.tokens.numel() <= _MAX_TOKENS_PER_PASS:
            del self._calls[key]
            self._add(key, forward_batch, view, features)
        return features

    def _add(self, key: Hashable, forward_batch: ForwardBatch, view: CacheView, expected: Features) -> None:
        if not self._capture:
            return
        tokens_in_graphs = sum(graph.inputs[0].numel() for graph in self._graphs.values())
        if len(self._graphs) >= _MAX_GRAPHS or tokens_in_graphs >= _MAX_TOKENS_IN_GRAPHS:
            # All graphs are dropped together, because dropping one frees a workspace that the others use too.
            self._capture, self._graphs = self._new_capture(), {}
        inputs, store, layers = [each.clone() for each in _inputs(forward_batch, view)], view.store, tuple(expected)
        static = replace(forward_batch, tokens=inputs[0], depths=inputs[1], visible=inputs[2])
        try:
            replay = self._capture(lambda: self._run(static, CacheView(store, inputs[3], static), layers))
            for layer, states in replay().items():
                if not (states - expected[layer]).float().norm() <= _TOLERANCE * expected[layer].float().norm():
                    raise RuntimeError("a replay differs from the pass itself")
        except RuntimeError as error:
            warn(f"CUDA graphs are off ({first_line(error)}), so decoding is slower.")
            self._capture, self._graphs = None, {}
            self._run(forward_batch, view, layers)  # this overwrites what the failed capture left in the cache
            return
        self._graphs[key] = _Graph(inputs, replay)


def _inputs(forward_batch: ForwardBatch, view: CacheView) -> list[Tensor]:
    return [forward_batch.tokens, forward_batch.depths, forward_batch.visible, view.lengths]


def cuda_capture(device: torch.device) -> Capture:
    """All graphs share one memory pool. That is safe because they never run at once, and their outputs are copied."""
    pool, side = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(work: Callable[[], Features]) -> Callable[[], Features]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                work()  # cuBLAS allocates a workspace per stream, which is forbidden during a capture
            torch.cuda.current_stream().wait_stream(side)
            # The outer context restores the current stream, which a failed capture would not do.
            with torch.cuda.stream(side), torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                results = work()

        def replay() -> Features:
            graph.replay()
            return results

        return replay

    return capture
