"""Running work on a device with one upload, and as a CUDA graph. A round takes longer to launch than to compute.

A replay runs no Python. So whatever the host knows about a batch goes in as arrays, with one row for each sequence.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drafthead.kernels.build import acceleration_is_off
from drafthead.runtime.errors import first_line
from drafthead.runtime.progress import warn

Arrays = dict[str, np.ndarray]
Tensors = dict[str, Tensor]
Work = Callable[..., Mapping[Any, Tensor]]  # it takes `Tensors` for each of the `Arrays`, and returns tensors of B rows

_MAX_TOKENS = 1024  # a larger pass is not bound by launches, and its graph would hold much memory
_MAX_GRAPHS = 512
_MAX_ATTEMPTS = 2  # to capture one shape
_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is not aligned so


def padded_size(size: int) -> int:
    """One of 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160 and so on."""
    step = 32 if size > 64 else 16 if size > 32 else 8 if size > 8 else 1 << (size - 1).bit_length()
    return math.ceil(size / step) * step


def fits_graph(batch_size: int, width: int) -> bool:
    """Whether a pass over `width` tokens for each sequence is small enough to be captured."""
    return padded_size(batch_size) * width <= _MAX_TOKENS


def upload(groups: Sequence[Arrays], device: torch.device) -> list[Tensors]:
    """A CUDA device gets them in one copy, for which the host does not wait."""
    if device.type != "cuda" or not any(groups):
        return [{name: torch.from_numpy(array).to(device) for name, array in group.items()} for group in groups]
    return _unpack(_pack(groups).to(device, non_blocking=True), groups)


def _offsets(groups: Sequence[Arrays]) -> list[int]:
    sizes = (array.nbytes + -array.nbytes % _ALIGNMENT for group in groups for array in group.values())
    return list(accumulate(sizes, initial=0))


def _pack(groups: Sequence[Arrays]) -> Tensor:
    *starts, size = _offsets(groups)
    packed = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    memory = packed.numpy()
    for start, array in zip(starts, (array for group in groups for array in group.values()), strict=True):
        memory[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    return packed


def _unpack(packed: Tensor, groups: Sequence[Arrays]) -> list[Tensors]:
    starts = iter(_offsets(groups))

    def view(array: np.ndarray) -> Tensor:
        return packed.narrow(0, next(starts), array.nbytes).view(getattr(torch, array.dtype.name)).view(array.shape)

    return [{name: view(array) for name, array in group.items()} for group in groups]


def _with_rows(array: np.ndarray, rows: int) -> np.ndarray:
    """A row of zeros is a sequence with no tokens, whose pages are all the null page."""
    padded = np.zeros((rows, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    outputs: Mapping[Any, Tensor]


class Graphs:
    """Captures work the first time that it has a new shape, and replays it from then on. On other devices it just runs.

    That first time the work runs twice, which is harmless as long as it writes only uncommitted cache entries.
    """

    capture_seconds: ClassVar[float] = 0.0  # of all instances so far; it is spent once, so timings leave it out

    def __init__(self, device: torch.device, can_capture: bool = True) -> None:
        self.enabled = can_capture and device.type == "cuda" and not acceleration_is_off()
        self.counts = Counter[str]()  # of the runs that were "replayed", "captured" or "eager"
        self._device, self._capacity = device, 0
        self._graphs: dict[Hashable, _Graph] = {}
        self._failures = Counter[Hashable]()
        # The graphs share one memory pool. That is safe because a result is used up before the next graph runs.
        self._pool = torch.cuda.graph_pool_handle() if self.enabled else None
        self._stream = torch.cuda.Stream(device) if self.enabled else None

    def run(
        self, work: Work, key: Hashable, groups: Sequence[Arrays], width: int, capacity: int
    ) -> Mapping[Any, Tensor]:
        """The result is valid until the next call.

        `key` must name all that `work` depends on besides the arrays. `width` is the tokens per sequence in its largest
        pass. `capacity` is that of the caches, which move when it changes.
        """
        size = len(next(iter(groups[0].values())))
        if not self.enabled or not fits_graph(size, width):
            self.counts["eager"] += 1
            return work(*upload(groups, self._device))
        if capacity != self._capacity or len(self._graphs) >= _MAX_GRAPHS:
            self._capacity = capacity
            self._drop_graphs()
        groups = [{name: _with_rows(array, padded_size(size)) for name, array in group.items()} for group in groups]
        key = key, *((name, array.shape) for group in groups for name, array in group.items())
        with torch.cuda.device(self._device):
            if graph := self._graphs.get(key):
                self.counts["replayed"] += 1
                graph.inputs.copy_(_pack(groups), non_blocking=True)
                graph.graph.replay()
                outputs = graph.outputs
            elif self._failures[key] < _MAX_ATTEMPTS:
                self.counts["captured"] += 1
                outputs = self._capture(work, key, groups, size)
            else:
                self.counts["eager"] += 1
                outputs = work(*upload(groups, self._device))
        return {name: tensor[:size] for name, tensor in outputs.items()}

    def _capture(self, work: Work, key: Hashable, groups: Sequence[Arrays], size: int) -> Mapping[Any, Tensor]:
        assert self._stream
        started = time.perf_counter()
        inputs, graph = _pack(groups).to(self._device, non_blocking=True), torch.cuda.CUDAGraph()
        tensors = _unpack(inputs, groups)
        # This run compiles kernels and allocates the caches and the stream's cuBLAS workspace, as no capture may.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            expected = work(*tensors)
        torch.cuda.synchronize()
        try:
            # The outer context restores the current stream, which a failed capture would not do.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                outputs = work(*tensors)
            Graphs.capture_seconds += time.perf_counter() - started
            graph.replay()
            if not all(_agree(outputs[name][:size], tensor[:size]) for name, tensor in expected.items()):
                raise RuntimeError("a replay differs from the work itself")
        except RuntimeError as error:
            if not self._failures:
                warn(f"A CUDA graph could not be captured ({first_line(error)}), so some rounds are slower.")
            self._failures[key] += 1
            self._drop_graphs()  # a failed capture may leave their pool unusable
            return work(*tensors)  # this overwrites what a wrong replay left in the caches
        self._graphs[key] = _Graph(graph, inputs, outputs)
        return outputs

    def _drop_graphs(self) -> None:
        """They go together, because dropping one frees memory that the others use too."""
        self._graphs, self._pool = {}, torch.cuda.graph_pool_handle()


def _agree(replayed: Tensor, expected: Tensor) -> bool:
    """Both ran the same kernels on the same inputs, so they have the same bits."""
    return torch.allclose(replayed, expected, rtol=0, atol=0, equal_nan=True)
