"""A fake CUDA device, so that the product's CUDA branches run on a machine without a GPU.

Tensors stay CPU tensors, and a mark on the storage says that they are on the device. A function mode answers `.device`
and places what is made or moved. A dispatch mode sees every operator: it refuses what CUDA refuses, counts launches and
host waits, and records graphs. Both modes act only in the thread that entered `FakeCuda`.

It has the CPU's kernels and autocast rules, a plain stand-in for FlashAttention's variable-length operators, one
stream, no Triton and no NCCL. Outside inference mode, an operator that only CUDA fuses, such as `rms_norm`, counts as
the several launches that a CPU makes of it.
"""

import os
import sys
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from itertools import count, pairwise
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch
from weakref import WeakSet

import torch
import torch._dynamo  # it keeps the classes that torch.cuda has when it is imported, so that must not happen later
import torch.nn.functional as F
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns
from transformers.utils import is_torch_cuda_available

CUDA = torch.device("cuda", 0)
NAME, CAPABILITY = "Fake CUDA device", (9, 0)

_no_function_mode, _no_dispatch_mode = torch._C.DisableTorchFunction, torch._C._DisableTorchDispatch
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BACKENDS = ("flash", "mem_efficient", "cudnn", "math")


class AttentionCall(NamedTuple):
    operator: str
    backward: bool
    shapes: tuple  # of the queries, keys and values, and of the mask if there is one
    backends: frozenset  # those of "flash", "mem_efficient", "cudnn" and "math" that were enabled


class FakeCuda:
    """`with FakeCuda() as cuda:` gives the process one GPU, with `memory` bytes.

    `counts` has "host_waits", "eager_launches", "graph_launches" (the operators replayed), "replays" and "captures".
    A blocking copy is a wait and no launch. `sites` counts the waits by file and line, and `shapes` is a set of
    `AttentionCall`s.
    """

    def __init__(self, memory=8 << 30):
        self.counts, self.sites, self.shapes = Counter(), Counter(), set()
        self.memory, self.allocated, self.peak = memory, 0, 0
        self.capturing = None  # the graph that is being captured
        self.pools = defaultdict(WeakSet)  # the graphs of each memory pool
        self.unfinished_events = set()
        self.downloads = []  # copies to pinned memory, as (destination, values), which land at the next wait
        # An operator has no way to tell where a new tensor belongs, so the function mode leaves these two for it.
        self.asked_for_device, self.operands = None, ()

    def __enter__(self):
        functions = _Functions(self)
        with ExitStack() as stack:
            for name, value in _replacements(self, functions).items():
                stack.enter_context(patch(name, value))
            # transformers would load weights in threads of its own, where no mode is on.
            stack.enter_context(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
            # Checkpointing notes a tensor's device inside an operator, where no mode is on, and compares it outside.
            stack.enter_context(patch.dict(_allowed_determinism_checks_to_fns, default=lambda x: (x.shape, x.dtype)))
            is_torch_cuda_available.cache_clear()
            stack.callback(is_torch_cuda_available.cache_clear)
            stack.enter_context(_Operators(self))
            stack.enter_context(functions)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def reset(self):
        for record in (self.counts, self.sites, self.shapes):
            record.clear()

    def wait(self, *_, **__):
        if self.capturing:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing (a wait at {_site()})")
        self.counts["host_waits"] += 1
        self.sites[_site()] += 1
        self.finish()

    def finish(self):
        """Let the device catch up with the host."""
        self.unfinished_events.clear()
        if self.downloads:
            with _plain_cpu():
                for destination, values in self.downloads:
                    destination.copy_(values)
            self.downloads.clear()

    def download(self, destination, source):
        self.downloads.append((destination, source.clone()))

    def allocate(self, tensor):
        storage = tensor.untyped_storage()
        if not hasattr(storage, "on_device"):
            if (size := storage.nbytes()) > self.memory - self.allocated:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes at {_site()}.")
            storage.on_device = _Allocation(self, size)
            if self.capturing:
                self.capturing.own(storage)

    def note_attention(self, operator, backward, tensors):
        shapes = tuple(tuple(each.shape) for each in tensors if each is not None)
        self.shapes.add(AttentionCall(operator, backward, shapes, _enabled_backends()))


class _Allocation:
    """The mark of a storage on the device, which dies with it."""

    def __init__(self, cuda, size):
        self._cuda, self._size = cuda, size
        cuda.allocated += size
        cuda.peak = max(cuda.peak, cuda.allocated)

    def __del__(self):
        self._cuda.allocated -= self._size


def _on_device(tensor):
    try:
        return hasattr(tensor.untyped_storage(), "on_device")
    except NotImplementedError:  # oneDNN's prepacked weights have no storage
        return False


def _is_pinned(tensor, *_):
    return hasattr(tensor.untyped_storage(), "pinned")


def _pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _names_cuda(device):
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return isinstance(device, int) or str(device).startswith("cuda")


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def _enabled_backends():
    return frozenset(name for name in _BACKENDS if getattr(torch.backends.cuda, f"{name}_sdp_enabled")())


def _site():
    """The product's innermost line on the stack, or else the innermost outside PyTorch."""
    frame, outside = sys._getframe(), None
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("drafthead."):
            return f"{module.replace('.', '/')}.py:{frame.f_lineno}"
        if not outside and module != __name__ and module.partition(".")[0] != "torch":
            outside = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return outside


@contextmanager
def _plain_cpu():
    with _no_function_mode(), torch.inference_mode(), _no_dispatch_mode(), torch._C._DisableAutocast():
        yield


_VIEWS = "view view_as t transpose permute squeeze unsqueeze expand expand_as narrow select unflatten chunk unbind"
_VIEWS += " split_with_sizes detach"


class _Functions(TorchFunctionMode):
    """The Python API: where a tensor says that it is, and the calls that name a device or that reach no operator."""

    def __init__(self, cuda):
        super().__init__()
        self._cuda, self._constructors = cuda, default_device._device_constructors()
        self._handlers = {
            Tensor.device.__get__: lambda tensor: CUDA if _on_device(tensor) else tensor.device,
            Tensor.is_cuda.__get__: _on_device,
            Tensor.is_cpu.__get__: lambda tensor: tensor.is_cpu and not _on_device(tensor),
            Tensor.get_device: lambda tensor: 0 if _on_device(tensor) else -1,
            Tensor.is_pinned: _is_pinned,
            Tensor.pin_memory: self._pin,
            Tensor.to: self._to,
            Tensor.type_as: self._to,
            Tensor.cpu: lambda tensor, **options: self._to(tensor, "cpu", **options),
            Tensor.cuda: lambda tensor, device=None, **options: self._to(tensor, CUDA, **options),
            Tensor.new_tensor: self._new_tensor,
            Tensor.tolist: self._tolist,
            Tensor.__deepcopy__: self._deepcopy,
            Tensor.record_stream: lambda *_: None,
            F.scaled_dot_product_attention: self._attention,
            # Only CUDA counts integers, as transformers does for a layer's experts.
            torch.histc: lambda tensor, **options: self._call(torch.histc, (tensor.float(),), options).to(tensor.dtype),
            torch._C._nn._parse_to: torch._C._nn._parse_to,
        }
        for read in (Tensor.numpy, Tensor.__array__):
            self._handlers[read] = partial(self._numpy, read)
        for make in (torch.tensor, torch.as_tensor, torch.asarray):
            self._handlers[make] = partial(self._from_data, make)
        # The rest only save time: half of all calls are views or ask for metadata.
        for ask in (Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.size, Tensor.dim, Tensor.stride, Tensor.numel):
            self._handlers[ask] = ask
        for name in _VIEWS.split():
            self._handlers[getattr(Tensor, name)] = partial(self._view, getattr(Tensor, name))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if handler := self._handlers.get(func):
            return handler(*args, **kwargs)
        device = kwargs.get("device")
        if device is None and func in self._constructors:
            device = default_device.CURRENT_DEVICE or "cpu"
        asked = None if device is None else _names_cuda(device)
        if asked:
            kwargs = {**kwargs, "device": "cpu"}
        if kwargs.get("pin_memory"):
            return _pinned(self._call(func, args, {**kwargs, "pin_memory": False}, asked))
        out = self._call(func, args, kwargs, asked)
        generator = kwargs.get("generator")
        if generator is not None and (generator.device.type == "cuda") != _on_device(out):
            raise RuntimeError(f"Expected a generator on the tensor's device, not on {generator.device}, at {_site()}")
        return out

    def _call(self, func, args, kwargs, asked_for_device=None):
        cuda = self._cuda
        outer = cuda.asked_for_device, cuda.operands
        cuda.asked_for_device, cuda.operands = asked_for_device, args
        try:
            return func(*args, **kwargs)
        finally:
            cuda.asked_for_device, cuda.operands = outer

    def _view(self, func, *args, **kwargs):
        with _no_dispatch_mode():
            return func(*args, **kwargs)

    def _to(self, tensor, *args, device=None, dtype=None, non_blocking=False, copy=False, **options):
        flags = []
        for value in args:
            if isinstance(value, Tensor):
                device, dtype = CUDA if _on_device(value) else value.device, value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, bool):
                flags.append(value)
            elif value is not None:
                device = value
        non_blocking, copy = (*flags, *(non_blocking, copy)[len(flags) :])
        dtype, was_on_device = dtype or tensor.dtype, _on_device(tensor)
        to_device = was_on_device if device is None else _names_cuda(device)
        if to_device == was_on_device:
            return tensor.to(None if to_device else device, dtype, copy=copy, **options)
        options |= {"dtype": dtype, "device": "cpu" if to_device else device}
        out = self._call(torch.empty_like, (tensor,), options, to_device)
        if non_blocking and not to_device:
            _pinned(out)
        return out if out.is_meta else out.copy_(tensor, non_blocking)

    def _from_data(self, make, data, dtype=None, device=None, pin_memory=False, requires_grad=False, **options):
        device = default_device.CURRENT_DEVICE if device is None else device
        if isinstance(data, (list, tuple)) and data and isinstance(data[0], Tensor):
            data = [self._tolist(each) if isinstance(each, Tensor) else each for each in data]
        out = self._to(make(data, dtype=dtype, device="cpu", **options), device=device)
        if requires_grad:
            out.requires_grad_()
        return _pinned(out) if pin_memory else out

    def _new_tensor(self, tensor, data, dtype=None, device=None, **options):
        own = CUDA if _on_device(tensor) else tensor.device
        return self._from_data(torch.tensor, data, dtype or tensor.dtype, own if device is None else device, **options)

    def _pin(self, tensor):
        if _on_device(tensor):
            raise RuntimeError(f"cannot pin a CUDA tensor: only dense CPU tensors can be pinned, at {_site()}")
        return tensor if _is_pinned(tensor) else _pinned(tensor.clone())

    def _tolist(self, tensor):
        if _on_device(tensor):
            self._cuda.wait()
        with _no_dispatch_mode():
            return tensor.tolist()

    def _numpy(self, read, tensor, *args, **kwargs):
        if _on_device(tensor):
            if not kwargs.get("force"):
                raise TypeError(f"can't convert cuda:0 device type tensor to numpy, at {_site()}. Use Tensor.cpu().")
            tensor = self._to(tensor, "cpu")
        with _no_dispatch_mode():
            return read(tensor, *args, **kwargs)

    def _deepcopy(self, tensor, memo):
        with _no_dispatch_mode():
            out = tensor.__deepcopy__(memo)
        if _on_device(tensor):
            self._cuda.allocate(out)
        return out

    def _attention(self, query, key, value, attn_mask=None, *args, **kwargs):
        operands = query, key, value, attn_mask
        attend = partial(self._call, F.scaled_dot_product_attention, (*operands, *args), kwargs)
        if not _on_device(query):
            return attend()
        is_16_bit = query.dtype.itemsize == 2 or torch.is_autocast_enabled("cpu")
        can_run = {
            "flash": is_16_bit and attn_mask is None and query.dim() == 4,
            "mem_efficient": query.dim() == 4 and query.shape[1] == key.shape[1],
            "cudnn": is_16_bit and query.dim() == 4,
            "math": True,
        }
        if not any(can_run[name] for name in _enabled_backends()):
            raise RuntimeError(f"No available kernel among {sorted(_enabled_backends())} for attention at {_site()}")
        self._cuda.note_attention("scaled_dot_product_attention", False, operands)
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # the two that a CPU has
            out = attend()
        if out.requires_grad:
            shapes = [SimpleNamespace(shape=each.shape) for each in operands if each is not None]
            out.register_hook(lambda _: self._cuda.note_attention("scaled_dot_product_attention", True, shapes))
        return out


_ALLOCATING = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_has_compatible_shallow_copy_type"}
_UNDECLARED_VIEWS |= {"is_same_size"}
_ONE_KERNEL = {"linear", "rms_norm", "_fused_rms_norm", "scaled_dot_product_attention", "one_hot"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_UNDECLARED_READS = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd"}  # they read the solver's status


class _Operator(NamedTuple):
    name: str
    is_free: bool  # it only ever changes metadata
    may_be_view: bool  # like `reshape`, it copies only if it must
    decomposes: bool
    is_factory: bool
    reads_values: bool  # its result, or its result's shape, goes to the host
    written: tuple  # the position and name of each argument that it writes


@cache
def _describe(func):
    name, arguments = func._schema.name.partition("::")[2], func._schema.arguments
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    is_composite = torch._C._dispatch_has_kernel(func.name()) and has_kernel(_COMPOSITE) and not has_kernel("CPU")
    reading = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return _Operator(
        name,
        is_free=(func.is_view and not is_composite) or torch.Tag.inplace_view in func.tags or name in _UNDECLARED_VIEWS,
        may_be_view=func.is_view,
        decomposes=is_composite and name not in _ONE_KERNEL,
        is_factory=any(argument.name == "device" for argument in arguments),
        reads_values=(bool(reading & set(func.tags)) and name != "one_hot") or name in _UNDECLARED_READS,
        written=tuple((at, each.name) for at, each in enumerate(arguments) if each.is_write),
    )


class _Operators(TorchDispatchMode):
    """What a device does with each operator, in the forward and the backward pass."""

    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard would slow every operator

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with _no_function_mode():
            return self._run(func, _describe(func), args, kwargs or {})

    def _run(self, func, operator, args, kwargs):
        cuda = self._cuda
        if operator.is_free:
            return func(*args, **kwargs)
        if operator.may_be_view:
            out = func(*args, **kwargs)
            if isinstance(out, Tensor) and not torch._C._is_alias_of(out, args[0]) and _on_device(args[0]):
                self._launch(func, operator, args, kwargs, out)
            return out
        inputs = _tensors((*args, *kwargs.values()))
        on_host = [tensor for tensor in inputs if not _on_device(tensor)]
        on_device = len(on_host) < len(inputs)
        if operator.is_factory and cuda.asked_for_device is not None:
            on_device = cuda.asked_for_device
        elif operator.is_factory and not inputs:  # C++ makes a temporary, which belongs where its operands are
            on_device = any(map(_on_device, _tensors(cuda.operands)))
        if not on_device:
            return func(*args, **kwargs)
        if operator.decomposes:
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        written = operator.written and _tensors(
            args[at] if at < len(args) else kwargs.get(name) for at, name in operator.written
        )
        if on_host and operator.name == "copy_":
            return self._transfer(*args, **kwargs)
        if on_host and not operator.is_factory:
            self._check_host_operands(operator, args, on_host, written)
        if self._waits(operator, args, kwargs):
            cuda.wait()
        if cuda.capturing:
            cuda.capturing.save(written)
        if operator.name in _CUDA_ONLY:
            func, backward = _CUDA_ONLY[operator.name], operator.name.endswith("backward")
            cuda.note_attention(operator.name, backward, inputs[1:4] if backward else inputs[:3])
        out = func(*args, **kwargs)
        self._launch(func, operator, args, kwargs, out, written)
        return out

    def _launch(self, func, operator, args, kwargs, out, written=()):
        cuda, outputs = self._cuda, [] if written else _tensors(out if isinstance(out, (list, tuple)) else (out,))
        for tensor in outputs:
            cuda.allocate(tensor)
        if operator.name in _ALLOCATING or not any(tensor.numel() for tensor in written or outputs):
            return
        if cuda.capturing:
            cuda.capturing.record(func, args, kwargs, outputs)
        else:
            cuda.counts["eager_launches"] += 1

    def _transfer(self, destination, source, non_blocking=False):
        cuda, is_upload = self._cuda, _on_device(destination)
        if not destination.numel():
            return destination
        if not (non_blocking and _is_pinned(source if is_upload else destination)):
            cuda.wait()
            return destination.copy_(source)
        copy = Tensor.copy_ if is_upload else cuda.download
        if cuda.capturing:
            cuda.capturing.record(copy, (destination, source), {}, [])
        else:
            cuda.counts["eager_launches"] += 1
            copy(destination, source)
        return destination

    def _check_host_operands(self, operator, args, on_host, written):
        """A kernel takes a scalar from the host as an argument. Indices may be there too, and are uploaded."""
        indices = _tensors(args[1]) if operator.name in _INDEXING and _on_device(args[0]) else []
        strays = [tensor for tensor in on_host if tensor.dim() and not any(tensor is index for index in indices)]
        if strays or not all(map(_on_device, written)):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu "
                f"({operator.name} at {_site()})"
            )

    def _waits(self, operator, args, kwargs):
        if operator.name not in _INDEXING:
            return operator.reads_values and kwargs.get("output_size") is None
        indices = _tensors(args[1])
        has_mask = any(index.dtype == torch.bool for index in indices)
        puts_host_scalar = operator.name != "index" and not _on_device(args[2])
        if has_mask and puts_host_scalar and len(indices) == 1 and _on_device(indices[0]):
            return False  # PyTorch turns this into masked_fill_
        return has_mask or puts_host_scalar or not all(map(_on_device, indices))


def _flash_sequences(q, k, v, q_offsets, k_offsets, max_q, max_k, dropout, is_causal, scale, left, right):
    """For each sequence: its queries' and keys' rows, their [A, N, d] values in float32, and the masked scores."""
    is_supported = q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2 and q.shape[-1] % 8 == 0
    if not (is_supported and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1 and q.shape[1] % k.shape[1] == 0):
        raise RuntimeError("FlashAttention needs one 16-bit type, and contiguous heads whose size is a multiple of 8")
    if dropout or q_offsets is None:
        raise NotImplementedError("The fake device has FlashAttention only for packed sequences, without dropout")
    if not q_offsets.dtype == k_offsets.dtype == torch.int32:
        raise RuntimeError("cu_seqlens must have dtype int32")
    for q_span, k_span in zip(pairwise(q_offsets.tolist()), pairwise(k_offsets.tolist()), strict=True):
        rows, columns = slice(*q_span), slice(*k_span)
        queries = q[rows].float().transpose(0, 1)
        keys, values = (
            x[columns].float().transpose(0, 1).repeat_interleave(len(queries) // k.shape[1], 0) for x in (k, v)
        )
        new, total = queries.shape[1], keys.shape[1]
        if new > max_q or total > max_k:
            raise RuntimeError(f"A sequence of {new} queries and {total} keys exceeds max_q={max_q} or max_k={max_k}")
        ahead = torch.arange(total) - torch.arange(total - new, total)[:, None]  # the queries are the last positions
        farthest = 0 if is_causal else total if right is None or right < 0 else right
        hidden = (ahead > farthest) | (-ahead > (total if left is None or left < 0 else left))
        yield rows, columns, queries, keys, values, (queries @ keys.mT * scale).masked_fill(hidden, -torch.inf)


def _flash_forward(q, k, v, *layout, scale=None, window_size_left=None, window_size_right=None):
    options = scale or q.shape[-1] ** -0.5, window_size_left, window_size_right
    # The kernel leaves rows outside every sequence unwritten.
    out, lse = torch.full_like(q, torch.nan), torch.full((q.shape[1], len(q)), torch.nan)
    for rows, _, _, _, values, scores in _flash_sequences(q, k, v, *layout[:6], *options):
        out[rows], lse[:, rows] = (scores.softmax(-1) @ values).transpose(0, 1), scores.logsumexp(-1)
    return out, lse, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), q.new_empty(0)


def _flash_backward(gradient, q, k, v, out, lse, *layout, scale=None, window_size_left=None, window_size_right=None):
    """Like the kernel, it derives the softmax from `out` and `lse`, whatever they came from."""
    options = (scale := scale or q.shape[-1] ** -0.5), window_size_left, window_size_right
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
    for rows, columns, queries, keys, values, scores in _flash_sequences(q, k, v, *layout[:6], *options):
        d_out, weights = gradient[rows].float().transpose(0, 1), (scores - lse[:, rows, None]).exp()
        d_scores = scale * weights * (d_out @ values.mT - (d_out * out[rows].transpose(0, 1)).sum(-1, keepdim=True))
        dq[rows] = (d_scores @ keys).transpose(0, 1)
        for result, by_head in ((dk, d_scores.mT @ queries), (dv, weights.mT @ d_out)):
            result[columns] = by_head.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
    return dq, dk, dv


_CUDA_ONLY = {"_flash_attention_forward": _flash_forward, "_flash_attention_backward": _flash_backward}


class _Graph:
    """Replays the operators of its capture on the same addresses, with every host value as it was then.

    A real capture runs nothing. This one must run to learn the shapes, so it undoes its writes and spoils its results.
    """

    _numbers = count()

    def __init__(self, cuda, keep_graph=False):
        self._cuda = cuda
        self.reset()

    def reset(self):
        self._steps, self._events, self._saved, self._results, self._is_whole = [], [], [], [], False
        self._owned, self._borrowed = {}, {}  # by address: storages made in the capture, and weakly the others

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if self._cuda.capturing or self._is_whole:
            raise RuntimeError("CUDA error: a capture is under way, or this graph has been captured already")
        self._number, self._pool = next(self._numbers), pool or object()
        self._cuda.capturing = self

    def capture_end(self):
        self._cuda.capturing = None
        with _plain_cpu():
            for tensor, values in reversed(self._saved):
                tensor.copy_(values)
        self._saved, self._is_whole = [], True
        self._results = [each for each in self._owned.values() if torch._C._storage_Use_Count(each._cdata) > 1]
        self._spoil_results()
        self._cuda.pools[self._pool].add(self)
        self._cuda.counts["captures"] += 1

    def pool(self):
        return self._pool

    def replay(self):
        cuda = self._cuda
        if cuda.capturing or not self._is_whole:
            raise RuntimeError("Called CUDAGraph::replay during a capture, or without a preceding successful capture")
        for storage, site in self._borrowed.values():
            if storage.expired():
                raise RuntimeError(f"CUDA error: a graph uses memory that has been freed (first at {site})")
        # What this graph freed during its capture, later graphs of the pool may have taken for their results.
        for other in cuda.pools[self._pool]:
            if other._has_results and other._number > self._number:
                other._spoil_results()
        events = iter(self._events)
        with _plain_cpu():
            for func, args, kwargs, outputs in self._steps:
                if func is None:
                    next(events).record()
                    continue
                out = func(*args, **kwargs)
                if outputs:
                    for kept, new in zip(outputs, (out,) if isinstance(out, Tensor) else _tensors(out), strict=True):
                        kept.copy_(new)
        self._has_results = True
        cuda.counts.update(replays=1, graph_launches=len(self._steps) - len(self._events))

    def own(self, storage):
        self._owned[storage._cdata] = storage

    def save(self, written):
        older = (tensor for tensor in written if tensor.untyped_storage()._cdata not in self._owned)
        self._saved += [(tensor.detach(), tensor.clone()) for tensor in older]

    def record(self, func, args, kwargs, outputs):
        kwargs = {name: self._frozen(value) for name, value in kwargs.items()}
        self._steps.append((func, self._frozen(args), kwargs, self._frozen(outputs)))

    def record_event(self, event):
        self._events.append(event)
        self._steps.append((None, (), {}, ()))

    def _frozen(self, value):
        """A tensor becomes its bare address, which keeps no memory alive, and a scalar on the host its value."""
        if isinstance(value, (list, tuple)):
            return [self._frozen(each) for each in value]
        if not isinstance(value, Tensor):
            return value
        if not (value.numel() and (_on_device(value) or _is_pinned(value))):
            return value.clone()
        storage = value.untyped_storage()
        if storage._cdata not in self._owned and storage._cdata not in self._borrowed:
            self._borrowed[storage._cdata] = StorageWeakRef(storage), _site()
        memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
        return value.new_empty(0).set_(memory, value.storage_offset(), value.shape, value.stride())

    def _spoil_results(self):
        self._has_results = False
        with _plain_cpu():
            for storage in self._results:
                storage.fill_(255)  # NaN in every float type, and -1 in the integers


@contextmanager
def _capture(cuda, graph, pool=None, stream=None, capture_error_mode="global"):
    cuda.wait()  # as torch.cuda.graph does
    graph.capture_begin(pool, capture_error_mode)
    try:
        yield
    except BaseException:
        graph.capture_end()
        graph.reset()
        raise
    graph.capture_end()


class _Event:
    def __init__(self, cuda, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._cuda, self._enable_timing, self._external, self._time = cuda, enable_timing, external, None

    def record(self, stream=None):
        if not self._cuda.capturing:
            self._time = time.perf_counter()
            self._cuda.unfinished_events.add(self)
        elif self._external:  # any other event in a capture only orders its streams
            self._cuda.capturing.record_event(self)

    def wait(self, stream=None):
        """There is one stream, so everything is in order already."""

    def synchronize(self):
        self._cuda.wait()

    def query(self):
        self._cuda.finish()
        return True

    def elapsed_time(self, end):
        if not all(event._enable_timing and event._time for event in (self, end)):
            raise ValueError("Both events must have enable_timing=True and be recorded before calculating elapsed time")
        if self._cuda.unfinished_events & {self, end}:
            raise RuntimeError("Both events must be completed before calculating elapsed time")
        return 1000 * (end._time - self._time)


class _Stream(nullcontext):
    device = CUDA

    def __init__(self, cuda, device=None, priority=0):
        super().__init__(self)
        self._cuda, self.synchronize = cuda, cuda.wait

    def wait_stream(self, other):
        """There is one stream, so everything is in order already."""

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or _Event(self._cuda)
        event.record()
        return event

    def is_capturing(self):
        return bool(self._cuda.capturing)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    device = property(lambda self: self._device)


def _bound(kind, cuda):
    """A class and not a partial, since annotations such as `torch.cuda.Event | None` are evaluated on import."""
    return type(kind.__name__, (kind,), {"__init__": lambda *args, **kw: kind.__init__(args[0], cuda, *args[1:], **kw)})


def _replacements(cuda, functions):
    """What stands in for the parts of PyTorch that no mode sees, by name."""

    def constant(value):
        return lambda *_, **__: value

    def as_cpu(func):
        return lambda device_type="cuda": func("cpu" if device_type == "cuda" else device_type)

    def autocast(self, device_type, dtype=None, *args, init=torch.autocast.__init__, **kwargs):
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        init(self, device_type, dtype, *args, **kwargs)

    def run_backward(*args, run=torch.autograd._engine_run_backward, **kwargs):
        with functions:  # a mode is off inside the call that it handles, but a backward pass runs the product's code
            return run(*args, **kwargs)

    def group_tensors(*args, group=torch._C._group_tensors_by_device_and_dtype):
        return {(lists[0][0].device, dtype): (lists, rest) for (_, dtype), (lists, rest) in group(*args).items()}

    def reset_peak(device=None):
        cuda.peak = cuda.allocated

    stream, pools = _Stream(cuda), count(1)
    properties = SimpleNamespace(
        name=NAME,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        total_memory=cuda.memory,
        multi_processor_count=132,
    )
    properties.major, properties.minor = CAPABILITY
    common = {
        "is_available": constant(True),
        "device_count": constant(1),
        "synchronize": cuda.wait,
        "current_stream": constant(stream),
        "empty_cache": constant(None),
        "memory_allocated": lambda device=None: cuda.allocated,
        "memory_reserved": lambda device=None: cuda.allocated,
        "max_memory_allocated": lambda device=None: cuda.peak,
        "max_memory_reserved": lambda device=None: cuda.peak,
        "reset_peak_memory_stats": reset_peak,
    }
    of_cuda = {
        "current_device": constant(0),
        "set_device": constant(None),
        "device": _bound(_Stream, cuda),
        "stream": lambda stream: nullcontext(),
        "default_stream": constant(stream),
        "get_device_name": constant(NAME),
        "get_device_capability": constant(CAPABILITY),
        "get_device_properties": constant(properties),
        "is_bf16_supported": constant(True),
        "mem_get_info": lambda device=None: (cuda.memory - cuda.allocated, cuda.memory),
        "is_current_stream_capturing": stream.is_capturing,
        "graph_pool_handle": lambda: (0, next(pools)),
        "graph": partial(_capture, cuda),
        "CUDAGraph": _bound(_Graph, cuda),
        "Event": _bound(_Event, cuda),
        "Stream": _bound(_Stream, cuda),
    }
    of_accelerator = {"current_accelerator": constant(torch.device("cuda")), "current_device_index": constant(0)}
    return {
        "drafthead.kernels.gpu.is_available": constant(False),
        **{f"torch.cuda.{name}": value for name, value in (common | of_cuda).items()},
        **{f"torch.accelerator.{name}": value for name, value in (common | of_accelerator).items()},
        "torch.Generator": _Generator,
        "torch.autocast.__init__": autocast,
        "torch.is_autocast_enabled": as_cpu(torch.is_autocast_enabled),
        "torch.get_autocast_dtype": as_cpu(torch.get_autocast_dtype),
        "torch.autograd._engine_run_backward": run_backward,
        "torch._C._group_tensors_by_device_and_dtype": group_tensors,
    }
