"""What identifies a target, so that a result made with one is never taken for another's."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from drafthead.runtime.hashing import digest, file_version, is_settled
from drafthead.runtime.memo import Memo
from drafthead.runtime.tensor_files import tensor_hashes

_SMALLEST_CACHED_BYTES = 1 << 24  # a smaller file is hashed in about ten milliseconds
_LAYER_NORM = re.compile(r"(?:model\.|language_model\.)*layers\.(\d+)\.input_layernorm\.weight")
_SAFETENSORS_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int64: "I64"}


@dataclass(frozen=True)
class TargetIdentity:
    """What a head records of its target. It holds no local path, since heads get shared."""

    name: str
    revision: str | None
    model_type: str
    hidden_size: int
    layers: int
    vocab_size: int
    tokenizer: str  # a hash of which text each id stands for
    weights: str  # a hash of the first row of every stored tensor
    all_weights: str | None = None  # a hash of every stored value; not all records have it

    def has_weights_of(self, other: "TargetIdentity") -> bool:
        """Compare by the strongest hash that both identities have."""
        if self.all_weights and other.all_weights:
            return self.all_weights == other.all_weights
        return self.weights == other.weights


def without_full_hash(identity: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that every stored `TargetIdentity` has."""
    return {key: value for key, value in identity.items() if key != "all_weights"}


def first_row_hashes(files: Sequence[Path]) -> dict[str, str]:
    hashes = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                # The tensor maps the file, so only the row is read. `get_slice` fails on four-bit floats.
                hashes[name] = _first_row_hash(file.get_tensor(name))
    return hashes


def stored_norms(files: Sequence[Path], layers: int, width: int) -> list[Tensor]:
    """The gains of the norm before each decoder layer. The list is empty if the checkpoint names them otherwise."""
    found = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for match in filter(None, map(_LAYER_NORM.fullmatch, file.keys())):
                found[int(match[1])] = file.get_tensor(match[0])
    gains = [found[layer] for layer in range(layers) if layer in found and found[layer].shape == (width,)]
    return gains if len(gains) == layers else []


def norms_hash(gains: Sequence[Tensor]) -> str | None:
    """For architectures that add 1 to a gain, GGUF holds that sum in float32. So only the sum is the same in both."""
    return digest([_bytes_hash(1 + gain.float()) for gain in gains]) if gains else None


def hashes_in_memory(tensors: Iterable[tuple[str, Tensor]]) -> tuple[dict[str, str], dict[str, str]]:
    """What `first_row_hashes` and `full_hashes` would give for a file of these tensors."""
    first_rows, everything = {}, {}
    for name, tensor in tensors:
        first_rows[name] = _first_row_hash(tensor)
        dtype = _SAFETENSORS_DTYPES.get(tensor.dtype, str(tensor.dtype))
        everything[name] = digest(dtype, list(tensor.shape), _bytes_hash(tensor))
    return first_rows, everything


def _first_row_hash(tensor: Tensor) -> str:
    return _bytes_hash(tensor[:1] if tensor.dim() > 1 else tensor)


def _bytes_hash(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data).hexdigest()


def full_hashes(files: Sequence[Path]) -> dict[str, str]:
    """Each tensor is hashed alone, so that the result does not depend on how the checkpoint is split into files."""
    return {name: value for path in files for name, value in _cached_tensor_hashes(path).items()}


def _cached_tensor_hashes(path: Path) -> dict[str, str]:
    """A large model takes minutes to read, so its hashes are kept for as long as its files stay untouched."""
    if path.stat().st_size < _SMALLEST_CACHED_BYTES or not is_settled(path):
        return tensor_hashes(path)
    return Memo("weights", str(path.resolve()), file_version(path)).get(lambda: tensor_hashes(path))
