"""Passes whose shape keeps coming back, replayed as CUDA graphs: launching a small one takes longer than its work."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.model.target import Features
from drafthead.model.tree import ForwardBatch
from drafthead.model.view import CacheView
from drafthead.runtime.errors import first_line
from drafthead.runtime.progress import warn

Pass = Callable[[ForwardBatch, CacheView, Collection[int]], Features]
Capture = Callable[[Callable[[], Features]], Callable[[], Features]]  # the result repeats the work on the same memory

_TIMES_BEFORE_CAPTURE = 3  # which costs about as much as that many passes
_MOST_GRAPHS, _MOST_HELD_TOKENS, _MOST_COUNTED = 128, 8192, 4096  # a graph holds its tokens' features
_MOST_TOKENS = 1024  # a larger pass keeps the GPU busy anyway
_TOLERANCE = 0.02


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], Features]


class GraphedPass:
    """A pass writes only rows that are not committed, so running it again does no harm."""

    def __init__(self, run: Pass, new_capture: Callable[[], Capture]) -> None:
        self._run, self._new_capture = run, new_capture
        self._capture: Capture | None = new_capture()
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen = Counter[Hashable]()

    @torch.inference_mode()
    def __call__(self, block: ForwardBatch, view: CacheView, layers: Collection[int]) -> Features:
        store = view.store  # a graph holds its address, not the tensor, so a dropped cache is freed
        key = (store.data_ptr(), store.shape, store.stride(), block.visible.shape, frozenset(layers))
        if graph := self._graphs.get(key):
            for held, given in zip(graph.inputs, _inputs(block, view), strict=True):
                held.copy_(given)
            return {layer: states.clone() for layer, states in graph.replay().items()}
        features = self._run(block, view, layers)
        if len(self._seen) >= _MOST_COUNTED:
            self._seen.clear()
        self._seen[key] += 1
        if self._seen[key] >= _TIMES_BEFORE_CAPTURE and block.tokens.numel() <= _MOST_TOKENS:
            del self._seen[key]
            self._add(key, block, view, features)
        return features

    def _add(self, key: Hashable, block: ForwardBatch, view: CacheView, expected: Features) -> None:
        if not self._capture:
            return
        held_tokens = sum(graph.inputs[0].numel() for graph in self._graphs.values())
        if len(self._graphs) >= _MOST_GRAPHS or held_tokens >= _MOST_HELD_TOKENS:
            # All go together, because dropping one graph frees the workspace that its fellows use too.
            self._capture, self._graphs = self._new_capture(), {}
        inputs, store, layers = [each.clone() for each in _inputs(block, view)], view.store, tuple(expected)
        held = replace(block, tokens=inputs[0], depths=inputs[1], visible=inputs[2])
        try:
            replay = self._capture(lambda: self._run(held, CacheView(store, inputs[3], held), layers))
            for layer, states in replay().items():
                if not (states - expected[layer]).float().norm() <= _TOLERANCE * expected[layer].float().norm():
                    raise RuntimeError("a replay differs from the pass itself")
        except RuntimeError as error:
            warn(f"CUDA graphs are off ({first_line(error)}), so decoding is slower.")
            self._capture, self._graphs = None, {}
            self._run(block, view, layers)  # over whatever the attempt wrote
            return
        self._graphs[key] = _Graph(inputs, replay)


def _inputs(block: ForwardBatch, view: CacheView) -> list[Tensor]:
    return [block.tokens, block.depths, block.visible, view.lengths]


def cuda_capture(device: torch.device) -> Capture:
    """The graphs share their memory. That is safe because they never run at once, and their results are copied."""
    pool, side = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(work: Callable[[], Features]) -> Callable[[], Features]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                work()  # libraries set up their workspace per stream, which they may not do during a capture
            torch.cuda.current_stream().wait_stream(side)
            # A capture that fails does not put the stream back by itself.
            with torch.cuda.stream(side), torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                results = work()

        def replay() -> Features:
            graph.replay()
            return results

        return replay

    return capture
