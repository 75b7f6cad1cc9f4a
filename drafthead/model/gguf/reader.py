"""The metadata and the tensors of a GGUF file, or of the parts of a split one.

The gguf package's reader makes several arrays for each token, which takes seconds for a vocabulary, and it trusts every
count. So the header is parsed here. The package gives the block formats, and the tests compare the two readers.
"""

import math
import mmap
import re
import struct
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from drafthead.kernels.quantized import Quantized
from drafthead.runtime.errors import InputError, require

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_SCALARS = {
    GGUFValueType[name]: code
    for name, code in {
        **{"UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i"},
        **{"UINT64": "Q", "INT64": "q", "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?"},
    }.items()
}
_LENGTH = struct.Struct("<Q")
# Each is several times what the largest models need.
_MAX_HEADER_BYTES, _MAX_ENTRIES, _MAX_ARRAY_VALUES = 128 << 20, 1 << 15, 1 << 22
_MAX_AXES, _DEFAULT_ALIGNMENT = 4, 32


class StoredTensor(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    kind: GGMLQuantizationType

    @property
    def size(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // weights * size

    def rows(self, dtype: torch.dtype = torch.float32) -> Quantized:
        """All axes but the last become rows. The result maps the file, and gives those pages back when it is freed."""
        shape = (count := math.prod(self.shape[:-1])), self.size // count
        blocks = torch.from_numpy(np.memmap(self.path, np.uint8, "c", self.offset, shape))
        return Quantized(blocks, self.kind, self.shape[-1], dtype)

    def part(self, index: int) -> "StoredTensor":
        return self._replace(offset=self.offset + index * self.size // self.shape[0], shape=self.shape[1:])


class Contents(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    paths: list[Path]


def part_names(name: str) -> list[str]:
    """The names of all parts of the model that the file `name` belongs to, in order."""
    if not (part := _PART.fullmatch(name)) or not int(part[3]):
        return [name]
    return [f"{part[1]}-{number:05}-of-{part[3]}.gguf" for number in range(1, int(part[3]) + 1)]


def read_gguf(path: Path) -> Contents:
    """`path` may be any part of a split model. A lone file that has only the name of a part is read as it is."""
    metadata, tensors = _read_file(path)
    if metadata.get("split.count", 0) in (0, 1):
        return Contents(metadata, tensors, [path])
    paths, count = [path.with_name(name) for name in part_names(path.name)], metadata["split.count"]
    require(
        len(paths) == count,
        f"{path} is one of {count} parts, but is not named so. Keep the names that end in -00001-of-0000N.gguf.",
    )
    for part in paths:
        require(part.is_file(), f"{part} is missing. Put all {count} parts of the model in one folder.")
    parts = [(metadata, tensors) if part == path else _read_file(part) for part in paths]
    joined = {name: tensor for _, tensors in parts for name, tensor in tensors.items()}
    require(
        [each.get("split.no") for each, _ in parts] == list(range(count))
        and sum(len(tensors) for _, tensors in parts) == len(joined) == parts[0][0].get("split.tensors.count"),
        f"The parts of {paths[0]} do not belong together. Download or copy them again.",
    )
    return Contents(parts[0][0], joined, paths)


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    with path.open("rb") as file:
        start = file.read(64)
        require(
            not start.startswith(b"version https://git-lfs"),
            f"{path} is a Git LFS pointer, not the model. Fetch the file with `git lfs pull`.",
        )
        require(
            start.startswith(b"GGUF"),
            f"{path} is not a GGUF file. Name one, or the folder that holds a model's config.json.",
        )
        size = path.stat().st_size
        with mmap.mmap(file.fileno(), min(size, _MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
            try:
                metadata, tensors = _Header(data, path).parse()
            except (struct.error, OverflowError, ValueError) as error:
                reason = error if type(error) is ValueError else "its header cannot be read to the end"
                raise InputError(f"{path} is cut off or damaged: {reason}. Download or copy it again.") from error
    ordered = sorted(tensors.values(), key=lambda tensor: tensor.offset)
    require(
        all(first.offset + first.size <= second.offset for first, second in pairwise(ordered)),
        f"{path} is damaged: its tensors overlap. Download or copy it again.",
    )
    needed = ordered[-1].offset + ordered[-1].size if ordered else 0
    require(needed <= size, f"{path} is cut off: it has {size:,} of {needed:,} bytes. Download or copy it again.")
    return metadata, tensors


class _Header:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self._data, self._path, self._at, self._values_left = data, path, len(b"GGUF"), _MAX_ARRAY_VALUES

    def parse(self) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        version, tensor_count, key_count = self._unpack("IQQ")
        require(
            version in (2, 3),
            f"{self._path} is big-endian, or of GGUF version {version}. Use a little-endian file of version 2 or 3.",
        )
        _expect(max(tensor_count, key_count) <= _MAX_ENTRIES, f"it lists more than {_MAX_ENTRIES:,} keys or tensors")
        metadata = {self._strings(1)[0]: self._value() for _ in range(key_count)}
        tensors = dict(self._tensor() for _ in range(tensor_count))
        _expect((len(metadata), len(tensors)) == (key_count, tensor_count), "it lists a key or a tensor twice")
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        _expect(type(alignment) is int and alignment > 0 and alignment.bit_count() == 1, "its alignment is invalid")
        _expect(not any(tensor.offset % alignment for tensor in tensors.values()), "a tensor is not aligned")
        start = self._at + -self._at % alignment
        return metadata, {name: tensor._replace(offset=start + tensor.offset) for name, tensor in tensors.items()}

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _strings(self, count: int) -> list[str]:
        data, at, length_at, strings = self._data, self._at, _LENGTH.unpack_from, []
        for _ in range(count):
            start = at + _LENGTH.size
            at = start + length_at(data, at)[0]
            strings.append(data[start:at].decode(errors="replace"))
        _expect(at <= len(data), "a text runs past the end")
        self._at = at
        return strings

    def _value(self) -> Any:
        (kind,) = self._unpack("I")
        if is_array := kind == GGUFValueType.ARRAY:
            kind, count = self._unpack("IQ")
            self._values_left -= count
            _expect(self._values_left >= 0, f"its metadata has more than {_MAX_ARRAY_VALUES:,} values")
        else:
            count = 1
        _expect(kind == GGUFValueType.STRING or kind in _SCALARS, f"its metadata has a value of the type {kind}")
        values = self._strings(count) if kind == GGUFValueType.STRING else self._unpack(f"{count}{_SCALARS[kind]}")
        return list(values) if is_array else values[0]

    def _tensor(self) -> tuple[str, StoredTensor]:
        name, (axes,) = self._strings(1)[0], self._unpack("I")
        _expect(1 <= axes <= _MAX_AXES, f"the tensor {name[:80]!r} has {axes} axes")
        *shape, number, offset = self._unpack(f"{axes}QIQ")
        kind = None
        with suppress(ValueError):
            kind = GGMLQuantizationType(number)
        if kind is None:
            raise InputError(
                f"{self._path} stores {name[:80]!r} in the type {number}, which the gguf package does not know. "
                "Update that package, or use another quantization."
            )
        _expect(all(shape) and shape[0] % GGML_QUANT_SIZES[kind][0] == 0, f"{name[:80]!r} has the shape {shape}")
        return name, StoredTensor(self._path, offset, tuple(reversed(shape)), kind)


def _expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
