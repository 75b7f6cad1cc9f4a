"""The CPU's twin of a CUDA graph: a forward's kernel calls, recorded once and replayed in one parallel region.

The forward stays in Python. Its PyTorch operators are recorded too: views cost nothing, copies and sums become kernel
calls with the same bits, and any other operator is called again between two regions.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from drafthead.kernels.copies import strided_copy
from drafthead.kernels.library import library, on_launch
from drafthead.kernels.rows import add_into

# What follows one of these may depend on a tensor's values, which a replay would not see.
_HOST_READS = {"tolist", "item", "numpy", "equal", "allclose", "nonzero", "unique", "unique_consecutive"}
_HOST_READS |= {"masked_select", "__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__"}
_IN_PLACE = {"__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__", "__ifloordiv__"}
_IN_PLACE |= {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__imod__", "__ipow__"}
_CONSTANTS = {"arange", "eye", "zeros", "ones", "full", "zeros_like", "full_like", "new_zeros", "new_full"}
_ALIGNMENT = 64


class MemoryPool:
    """The kernels' outputs. A block is used again once its tensor is gone, so a pass stays in the processor's caches.

    Recordings that share a pool overwrite each other's results.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}  # by address
        self._free: dict[int, list[np.ndarray]] = {}  # by size

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        free = self._free.setdefault(capacity := max(1 << (size - 1).bit_length(), _ALIGNMENT), [])
        if not free:
            free.append(block := torch.empty(capacity, dtype=torch.uint8).numpy())
            self._blocks[block.ctypes.data] = block
        lease = (block := free.pop())[:]  # the tensor and all its views keep this array alive
        weakref.finalize(lease, free.append, block).atexit = False
        return torch.from_numpy(lease)[:size].view(dtype).view(shape)

    def holds(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._blocks

    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory, without a claim on it."""
        if (block := self._blocks.get(_address(tensor))) is None:
            return tensor
        whole = torch.from_numpy(block).view(tensor.dtype)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Recording(TorchFunctionMode):
    """Work that runs inside this context also runs as usual. A replay reads and writes the same tensors."""

    def __init__(self, pool: MemoryPool) -> None:
        super().__init__()
        self.reads_values = False  # if so, it cannot be replayed
        self.launches = self.operators = 0  # the kernel calls, and the calls of PyTorch between them
        self._pool, self._steps, self._kept = pool, list[Callable[[], object]](), list[Tensor]()
        self._calls, self._work = bytearray(), 0  # since the last operator

    def record(self, work: Callable[[], Mapping[Any, Tensor]]) -> dict[Any, Tensor]:
        token = on_launch.set(self._add_call)
        try:
            with self:
                outputs = work()
        finally:
            on_launch.reset(token)
        self._end_region()
        return {name: self._pool.alias(tensor) for name, tensor in outputs.items()}

    def replay(self) -> None:
        for step in self._steps:
            step()

    def _add_call(self, call: bytes, work: int, tensors: Sequence[Tensor | None]) -> None:
        self._calls += call
        self._work, self.launches = self._work + work, self.launches + 1
        self._kept += (each for each in tensors if each is not None and not self._pool.holds(each))

    def _end_region(self) -> None:
        if self._calls:
            self._steps.append(partial(library().run, bytes(self._calls), self._work))
            self._calls, self._work = bytearray(), 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "new_empty" and isinstance(args[-1], tuple) and not self.reads_values:
            return self._pool.empty(args[1], kwargs.get("dtype", args[0].dtype))
        result = func(*args, **kwargs)
        # A single number or a mask in a tensor is read when it serves as an index.
        indices = _tensors(args[1]) if name in ("__getitem__", "__setitem__") else ()
        self.reads_values |= name in _HOST_READS or any(not each.dim() or each.dtype == torch.bool for each in indices)
        if self.reads_values or not (result is None or isinstance(result, Tensor | tuple | list)):
            return result
        again = partial(func, *args, **kwargs)
        if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or "out" in kwargs:
            if not _as_kernels(name, result, *args, **kwargs):
                self._add_operator(again)
        elif outputs := [each for each in _tensors(result) if each.numel()]:
            inputs = set(map(_address, _tensors([args, list(kwargs.values())])))
            is_view = all(_address(each) in inputs for each in outputs)
            if not (is_view or _as_kernels(name, result, *args, **kwargs)):
                self._add_operator(partial(_copy_results, list(_tensors(result)), again))
        return result

    def _add_operator(self, step: Callable[[], object]) -> None:
        self._end_region()
        self._steps.append(step)
        self.operators += 1


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _tensors(each)


def _copy_results(outputs: Sequence[Tensor], operator: Callable[[], Any]) -> None:
    results = operator()
    for output, result in zip(outputs, [results] if isinstance(results, Tensor) else _tensors(results), strict=True):
        output.copy_(result)


def _as_kernels(name: str, result: Any, *args: Any, **kwargs: Any) -> bool:
    """Compute an operator's `result` again by kernel calls, if there are any for it."""
    match name, args:
        case _ if name in _CONSTANTS:
            return strided_copy(result, result.clone())
        case (("contiguous" | "clone" | "reshape" | "flatten"), [source, *_]) if result.is_contiguous():
            return strided_copy(result.view(source.shape), source)
        case (("cat" | "stack"), [parts, *rest]):
            axis = rest[0] if rest else kwargs.get("dim", 0)
            places = (
                result.unbind(axis) if name == "stack" else result.split([each.shape[axis] for each in parts], axis)
            )
            return all(map(strided_copy, places, parts))
        case "gather", [source, axis, index]:
            return strided_copy(result, source, index, axis % source.dim())
        case "index_select", [source, axis, index]:
            return strided_copy(result, source, _along(index, axis, result), axis % source.dim())
        case "index_copy_", [_, axis, index, source]:
            return strided_copy(result, source, _along(index, axis, source), axis % source.dim(), scatters=True)
        case "embedding", [tokens, weight] if kwargs.get("max_norm") is None:
            source = weight[(None,) * (tokens.dim() - 1)].expand(*tokens.shape[:-1], -1, -1)
            return strided_copy(result, source, tokens[..., None].expand_as(result), tokens.dim() - 1)
        case "add", [Tensor() as a, Tensor() as b] if not kwargs:
            return add_into(result, a, b)
    return False


def _along(index: Tensor, axis: int, like: Tensor) -> Tensor:
    return index.view(-1, *[1] * (like.dim() - 1 - axis % like.dim())).expand_as(like)
