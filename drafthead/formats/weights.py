"""Reading tensors: a head's, from whichever files hold them, and the two matrices that heads share with a target."""

import pickle
import zipfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from drafthead.formats.engines import GGUF_FILE, TGI_WEIGHTS, WEIGHTS
from drafthead.kernels.quantized import Quantized
from drafthead.model.info import ModelInfo
from drafthead.model.loaded_info import LoadedModelInfo
from drafthead.model.loading import load_hf_model
from drafthead.model.readout import Readout, dense_weights, is_plain_linear
from drafthead.model.skeleton import build_skeleton
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import read_json
from drafthead.runtime.hashing import digest, file_digest
from drafthead.runtime.tensor_files import is_whole_tensor_file

_INDEX = ".index.json"
_SAMPLED_ROWS = 2048
_READ_BY_THEIR_LIBRARY = ("torchao", "bitsandbytes")  # an output layer in these formats takes loading the model
# Pairs of download patterns and file names, in order of preference. Pickles are downloaded only as a last resort.
_GROUPS = (
    (("model*.safetensors", TGI_WEIGHTS), (WEIGHTS, WEIGHTS + _INDEX, TGI_WEIGHTS)),
    (
        ("pytorch_model*.bin", "medusa_lm_head.pt", GGUF_FILE),
        ("pytorch_model.bin", "pytorch_model.bin" + _INDEX, "medusa_lm_head.pt", GGUF_FILE),
    ),
)

Shapes = dict[str, list[int]]
Tensors = dict[str, Tensor]
Fetch = Callable[[tuple[str, ...]], None]  # downloads the files that match some patterns


class WeightFiles:
    """The weight files in a head's folder. They are downloaded when first needed."""

    def __init__(self, folder: Path, fetch: Fetch) -> None:
        self._folder, self._fetch = folder, fetch

    @cached_property
    def paths(self) -> list[Path]:
        for patterns, names in _GROUPS:
            self._fetch(patterns)
            for name in names:
                if (path := self._folder / name).is_file():
                    return self._shards(path) if name.endswith(_INDEX) else [path]
        raise InputError(
            f"The weights {self._folder / WEIGHTS} are missing, and no shard index, pytorch_model.bin or "
            "medusa_lm_head file is there instead. Copy or train the head again."
        )

    def _shards(self, index: Path) -> list[Path]:
        listed = read_json(index, "shard index").get("weight_map")
        require(
            isinstance(listed, dict)
            and listed
            and all(isinstance(n, str) and Path(n).name == n for n in listed.values()),
            f"The shard index {index} must map each tensor to a file beside it. Copy the head again.",
        )
        assert isinstance(listed, dict)
        paths = [self._folder / name for name in sorted(set(listed.values()))]
        for path in paths:
            require(path.is_file(), f"The shard {path}, which {index.name} lists, is missing. Copy the head again.")
        return paths

    @cached_property
    def shapes(self) -> Shapes:
        found: Shapes = {}
        for path in self.paths:
            shapes = _shapes(path)
            repeated = sorted(found.keys() & shapes.keys())
            require(
                not repeated,
                f"{path} repeats the tensor {''.join(repeated[:1])} of another shard. Copy the head again.",
            )
            found |= shapes
        return found

    def tensors(self) -> Tensors:
        return {name: tensor for path in self.paths for name, tensor in _read(path).items()}

    def fingerprint(self) -> str:
        digests = [file_digest(path) for path in self.paths]
        return digests[0] if len(digests) == 1 else digest(digests)


def _damaged(path: Path) -> str:
    return f"The weights {path} are truncated or damaged. Copy or train the head again."


def _shapes(path: Path) -> Shapes:
    if path.suffix != ".safetensors":
        return {name: list(tensor.shape) for name, tensor in _read(path).items()}
    require(is_whole_tensor_file(path), _damaged(path))
    with safe_open(path, "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def _read(path: Path) -> Tensors:
    require(path.suffix != ".gguf", f"{path} was not written by drafthead. Name the head that it was made from.")
    if path.suffix == ".safetensors":
        require(is_whole_tensor_file(path), _damaged(path))
        return load_file(path)
    try:  # `weights_only` builds tensors and plain containers, and runs no code
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"The weights {path} are damaged, or hold more than tensors. Such a pickle can run code, so it is "
            "not read: ask for the head as safetensors."
        ) from error
    except (RuntimeError, EOFError, OSError, ValueError, KeyError, IndexError) as error:
        raise InputError(f"{_damaged(path)} ({first_line(error)[:100]})") from error
    require(
        isinstance(content, dict) and all(isinstance(n, str) and isinstance(t, Tensor) for n, t in content.items()),
        f"The weights {path} are not a plain map from names to tensors. Save the head's state_dict() alone.",
    )
    return dict(content)


def target_embedding(model_info: ModelInfo) -> Tensor:
    """The target's [V, H] embedding in its stored type, read without loading the model where that is possible."""
    return _target_matrix(model_info, "get_input_embeddings")


def target_output_weight(model_info: ModelInfo) -> Tensor:
    """The [V, H] weight of the target's output layer, read in the same way."""
    return _target_matrix(model_info, "get_output_embeddings")


def target_output_rows(model_info: ModelInfo, tokens: Tensor) -> Tensor:
    """Those rows of a GGUF target's output layer, in float32. No others are read."""
    return _gguf_matrix(model_info, "get_output_embeddings")[tokens].widened()


def _gguf_matrix(model_info: ModelInfo, getter: str) -> Quantized:
    from drafthead.model.gguf.info import GgufInfo  # only GGUF needs the gguf package

    assert isinstance(model_info, GgufInfo)
    matrix: Quantized = getattr(model_info.stored_model(torch.float32), getter)().weight
    return matrix


def _target_matrix(model_info: ModelInfo, getter: str) -> Tensor:
    if model_info.gguf:
        return _gguf_matrix(model_info, getter).widened()
    cpu = torch.device("cpu")
    if not (model_info.adapter or isinstance(model_info, LoadedModelInfo)):  # no file holds the matrices that these use
        from drafthead.model.module_loader import ModuleLoader  # transformers' weight loader is slow to import

        model = build_skeleton(model_info)
        try:
            ModuleLoader(model_info, model, None, cpu).load(layer := getattr(model, getter)())
            return torch.detach(layer.weight)
        except InputError:
            if model_info.quantization.get("quant_method") not in _READ_BY_THEIR_LIBRARY:
                raise
    model = load_hf_model(model_info, model_info.stored_dtype or torch.float32, model_info.device or cpu)
    layer = getattr(model, getter)()
    if model_info.is_quantized and isinstance(layer, nn.Linear) and not is_plain_linear(layer):
        return dense_weights(layer, Readout.of(model)[1])[0].cpu()
    return torch.detach(layer.weight).cpu()


def are_copies(ours: Tensor, theirs: Tensor, up_to_scale: bool = False) -> bool:
    """Whether two matrices are equal apart from rounding to 16 bits, judged by evenly spaced rows."""
    step = max(len(ours) // _SAMPLED_ROWS, 1)
    ours, theirs = ours[::step].float(), theirs[::step].float()
    if up_to_scale:
        ours = ours * (theirs.norm() / ours.norm())
    return bool((ours - theirs).norm() <= 0.01 * theirs.norm())
