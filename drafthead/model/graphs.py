"""Running work with one upload, and as a CUDA graph or a CPU's recording. Launching it takes as long as computing it.

A replay runs no Python. So whatever the host knows about a batch goes in as arrays, with one row for each sequence.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drafthead.kernels.build import acceleration_is_off
from drafthead.kernels.library import kernels_run_in
from drafthead.kernels.recording import MemoryPool, Recording
from drafthead.runtime.errors import first_line
from drafthead.runtime.progress import warn

Arrays = dict[str, np.ndarray]
Tensors = dict[str, Tensor]
Work = Callable[..., Mapping[Any, Tensor]]  # it takes `Tensors` for each of the `Arrays`, and returns tensors of B rows

_MAX_TOKENS = 1024  # a larger pass is not bound by launches, and its graph would hold much memory
_MAX_CPU_TOKENS = 64
SMALL_CPU_BATCH = 4  # in a larger one, new shapes keep coming, and the Python between kernels is a small part of a pass
_MAX_GRAPHS, _MAX_RECORDINGS = 512, 2048
_MAX_RECORDED_BYTES = 512 << 20  # each recording may keep logits of its own; further shapes run unrecorded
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


class _Recorded(NamedTuple):
    recording: Recording
    arrays: Sequence[np.ndarray]  # the memory of its inputs
    tensors: Tensors
    outputs: Mapping[Any, Tensor]


class Graphs:
    """Captures work that has a new shape, and replays it from then on. Where neither kind of graph exists it just runs.

    On CUDA the work runs twice that first time, which is harmless as long as it writes only uncommitted cache entries.
    """

    capture_seconds: ClassVar[float] = 0.0  # of all instances so far; it is spent once, so timings leave it out
    first_runs: ClassVar[int] = 0  # those that were far slower than their shape's later ones will be

    def __init__(self, device: torch.device, can_capture: bool = True, max_cpu_batch: int = _MAX_CPU_TOKENS) -> None:
        self._max_cpu_batch = max_cpu_batch
        self.enabled = can_capture and device.type == "cuda" and not acceleration_is_off()
        # A CPU records each size as it is, because padding would cost it time.
        self.records = can_capture and device.type == "cpu" and kernels_run_in(torch.float32)
        self.counts = Counter[str]()  # of the runs that were "replayed", "captured" or "eager"
        self._recorded: dict[Hashable, _Recorded] = {}
        self._seen, self._cpu_pool, self._recorded_bytes = set[Hashable](), MemoryPool(), 0
        self._device, self._capacity = device, 0
        self._graphs: dict[Hashable, _Graph] = {}
        self._failures = Counter[Hashable]()
        # The graphs share one memory pool. That is safe because a result is used up before the next graph runs.
        self._pool = torch.cuda.graph_pool_handle() if self.enabled else None
        self._stream = torch.cuda.Stream(device) if self.enabled else None

    @property
    def pads_tables(self) -> bool:
        """Whether page tables should have one of a few widths."""
        return self.enabled or self.records

    def run(
        self, work: Work, key: Hashable, groups: Sequence[Arrays], width: int, capacity: int, **tensors: Tensor
    ) -> Mapping[Any, Tensor]:
        """The result is valid until the next call, which may take it as `tensors` unless it is on CUDA graphs.

        `key` must name all that `work` depends on besides its inputs. `width` is the tokens per sequence in its largest
        pass. `capacity` is that of the caches, which move when it changes.
        """
        size = len(next(iter(groups[0].values())))
        fits = size <= self._max_cpu_batch and size * width <= _MAX_CPU_TOKENS
        if self.records and fits and torch.is_inference_mode_enabled():
            return self._run_recorded(work, key, groups, capacity, tensors)
        if not self.enabled or not fits_graph(size, width):
            self.counts["eager"] += 1
            return work(*upload(groups, self._device), **tensors)
        assert not tensors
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

    def _run_recorded(
        self, work: Work, key: Hashable, groups: Sequence[Arrays], capacity: int, tensors: Tensors
    ) -> Mapping[Any, Tensor]:
        if capacity != self._capacity or len(self._seen) >= _MAX_RECORDINGS:
            self._capacity, self._recorded, self._seen, self._recorded_bytes = capacity, {}, set(), 0
        shapes = [(name, each.shape) for group in (*groups, tensors) for name, each in group.items()]  # type: ignore
        if recorded := self._recorded.get(key := (key, *shapes)):
            self.counts["replayed"] += 1
            for own, array in zip(recorded.arrays, [each for group in groups for each in group.values()], strict=True):
                own[...] = array
            for name, tensor in tensors.items():
                recorded.tensors[name].copy_(tensor)
            recorded.recording.replay()
            return recorded.outputs
        is_full = self._recorded_bytes >= _MAX_RECORDED_BYTES
        Graphs.first_runs += not is_full and len(next(iter(groups[0].values()))) <= SMALL_CPU_BATCH
        if is_full or key not in self._seen:  # a first run may allocate the caches, and many a shape never comes again
            self._seen.add(key)
            self.counts["eager"] += 1
            return work(*upload(groups, self._device), **tensors)

        self.counts["captured"] += 1
        recording = Recording(self._cpu_pool)
        groups = [{name: array.copy() for name, array in group.items()} for group in groups]
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        outputs = recording.record(partial(work, *upload(groups, self._device), **tensors))
        # An operator takes longer to replay than to run, so a forward that is mostly PyTorch's stays as it is.
        self.records = not recording.reads_values and recording.operators <= 2 * recording.launches
        if self.records:
            arrays = [array for group in groups for array in group.values()]
            self._recorded[key] = _Recorded(recording, arrays, tensors, outputs)
            self._recorded_bytes += recording.bytes + sum(tensor.nbytes for tensor in tensors.values())
        else:
            self._recorded = {}  # they would keep the caches' pools alive after those have grown
        return outputs

    def _capture(self, work: Work, key: Hashable, groups: Sequence[Arrays], size: int) -> Mapping[Any, Tensor]:
        assert self._stream
        Graphs.first_runs += 1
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
