"""Safetensors files, with the checksums that show whether a stored result can still be trusted."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from drafthead.runtime.errors import first_line
from drafthead.runtime.files import atomic
from drafthead.runtime.hashing import digest, once_per_version

if TYPE_CHECKING:
    from torch import Tensor

_METADATA, _CHECKSUM = "__metadata__", "checksum"
_LENGTH_BYTES = 8  # the file opens with the length of its JSON header
_CHUNK_BYTES, _THREADS = 4 << 20, 8


def write_tensors(
    path: Path, tensors: Mapping[str, "Tensor"], metadata: dict[str, str], private: bool = False, checksum: bool = True
) -> None:
    """Write atomically. An export has no `checksum`, since other programs may edit it and keep its metadata."""
    from safetensors.torch import save_file

    with atomic(path, private) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would leave the file readable by its owner only
        placeholder = {_CHECKSUM: digest()} if checksum else {}
        try:
            save_file({n: t.detach().cpu().contiguous() for n, t in tensors.items()}, scratch, metadata | placeholder)
        except SafetensorError as error:
            raise OSError(first_line(error)) from error
        scratch.chmod(mode)
        if checksum:
            _fill_in_checksum(scratch)


def _fill_in_checksum(path: Path) -> None:
    """Rewrite the header in place. It also sorts the metadata, so that equal results make identical files."""
    checksum = digest(tensor_hashes(path))
    with path.open("rb+") as file:
        header, start = _read_header(file)
        header[_METADATA] = dict(sorted((header[_METADATA] | {_CHECKSUM: checksum}).items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= start - _LENGTH_BYTES
        file.seek(_LENGTH_BYTES)
        file.write(text.ljust(start - _LENGTH_BYTES))


def overwrite_tensors(path: Path, tensors: Mapping[str, "Tensor"]) -> None:
    """Give some of a file's tensors other values of the same shape and type. Every other byte stays."""
    import torch

    with path.open("rb+") as file:
        header, start = _read_header(file)
        for name, tensor in tensors.items():
            first, end = header[name]["data_offsets"]
            assert end - first == tensor.nbytes
            file.seek(start + first)
            file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)


def is_whole_tensor_file(path: Path) -> bool:
    """Whether the file has a valid header and the length that the header states. No tensor is read."""
    try:
        with safe_open(path, "np"):
            return True
    except (OSError, SafetensorError):
        return False


def is_intact(path: Path) -> bool:
    """Whether the file is whole and, if it has a checksum, still holds the values that were written."""
    return is_whole_tensor_file(path) and (not has_checksum(path) or _matches_checksum(path))


def has_checksum(path: Path) -> bool:
    with safe_open(path, "np") as file:
        return _CHECKSUM in (file.metadata() or {})


@once_per_version
def _matches_checksum(path: Path) -> bool:
    with safe_open(path, "np") as file:
        return bool(file.metadata()[_CHECKSUM] == digest(tensor_hashes(path)))


def tensor_hashes(path: Path) -> dict[str, str]:
    """A hash of each tensor's type, shape and values. The file must be whole."""
    with path.open("rb") as file:
        header, start = _read_header(file)
    header.pop(_METADATA, None)

    def hash_of(entry: Mapping[str, Any]) -> str:
        state, (first, end) = hashlib.sha256(), entry["data_offsets"]
        with path.open("rb") as file:
            file.seek(start + first)
            for offset in range(first, end, _CHUNK_BYTES):
                state.update(file.read(min(_CHUNK_BYTES, end - offset)))
        return digest(entry["dtype"], entry["shape"], state.hexdigest())

    with ThreadPoolExecutor(_THREADS) as pool:  # reading and hashing both release the interpreter's lock
        return dict(zip(header, pool.map(hash_of, header.values()), strict=True))


def _read_header(file: IO[bytes]) -> tuple[dict[str, Any], int]:
    """The header, and the offset at which the values start."""
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    return json.loads(file.read(length)), _LENGTH_BYTES + length
