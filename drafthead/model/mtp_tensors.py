"""Finding the tensors of a multi-token prediction (MTP) module, which transformers leaves in a model's checkpoint."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open
from torch import Tensor

from drafthead.model import hub
from drafthead.model.identity import full_hashes
from drafthead.model.info import ModelInfo
from drafthead.model.loaded_info import LoadedModelInfo
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import read_json
from drafthead.runtime.hashing import digest
from drafthead.runtime.tensor_files import is_whole_tensor_file

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
# Each pattern gives a module's number, if the name has one, and the tensor's name within that module.
_PLACES = (
    re.compile(r"(?:^|\.)mtp\.(?:layers\.(?P<number>\d+)\.)?(?P<name>.+)"),
    re.compile(r"(?:^|\.)mtp_(?:layers|block)\.(?P<number>\d+)\.(?P<name>.+)"),
    re.compile(r"(?:^|\.)(?P<part>mtp_[a-z_]+\.)(?P<number>\d+)\.(?P<name>.+)"),
)
# A module may also be stored as one more decoder layer. Only its further parts tell it from the others.
_FURTHER_LAYER = re.compile(r"(.*layers\.)(\d+)\.enorm\.")


@dataclass(frozen=True)
class MtpTensors:
    """The stored tensors of a checkpoint's first MTP module. Nothing is downloaded until one is read."""

    names: Mapping[str, str]  # by stored name, the name within the module
    modules: int  # how many the checkpoint has
    files: Mapping[str, Path]  # by stored name
    quantization: Mapping[str, Any]
    fetch: Callable[[Sequence[str]], None] = lambda _: None  # downloads the files of these names

    @classmethod
    def of_files(cls, files: Mapping[str, Path], *source: Any) -> Self | None:
        """`files` has the file of every stored tensor, and `source` the last fields."""
        if not (modules := _by_module(files)):
            return None
        names = modules[min(modules)]
        return cls(names, len(modules), {name: files[name] for name in names}, *source)

    @classmethod
    def of_model(cls, model_info: ModelInfo) -> Self | None:
        """The module of an adapter's base, or of the checkpoint that a loaded model came from."""
        checkpoint = model_info.checkpoint() if isinstance(model_info, LoadedModelInfo) else model_info
        if not checkpoint or checkpoint.gguf:
            return None

        def fetch(files: Sequence[str]) -> None:
            if checkpoint.revision:
                hub.download_weights(checkpoint.base.name, checkpoint.role, checkpoint.revision, files)

        return cls.of_files(tensor_files(checkpoint), checkpoint.quantization, fetch)

    @classmethod
    def is_known_of(cls, model_info: ModelInfo) -> bool:
        """Whether the files that are already here show a module. A plan is made without downloading any weights."""
        with suppress(InputError):
            return any((model_info.folder / name).is_file() for name in (INDEX, SINGLE_FILE)) and bool(
                cls.of_model(model_info)
            )
        return False

    @cached_property
    def paths(self) -> list[Path]:
        paths = sorted(set(self.files.values()))
        self.fetch([path.name for path in paths])
        for path in paths:
            require(
                is_whole_tensor_file(path),
                f"{path}, which holds the MTP module, is missing, truncated or damaged. Copy it again.",
            )
        return paths

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        """The tensors map their files, so values are read only as they are used."""
        tensors: dict[str, Tensor] = {}
        for path in self.paths:
            with safe_open(path, "pt") as file:
                wanted = {name for name in names if self.files[name] == path}
                absent = "".join(sorted(wanted.difference(file.keys()))[:1])
                require(not absent, f"{path} lacks {absent}, which {INDEX} places there. Copy the model again.")
                tensors |= {name: file.get_tensor(name) for name in wanted}
        return tensors

    def fingerprint(self) -> str:
        return digest({name: value for name, value in full_hashes(self.paths).items() if name in self.names})


def tensor_files(model_info: ModelInfo) -> dict[str, Path]:
    """The file of each stored tensor. With a shard index, no weights are downloaded for this."""
    folder = model_info.folder
    with model_info.reading("shard index"):
        listed = read_json(folder / INDEX, "shard index")["weight_map"] if (folder / INDEX).is_file() else {}
        # transformers takes the single file if it finds both, and the index may then be that of an older checkpoint.
        if listed and (SINGLE_FILE in listed.values() or not (folder / SINGLE_FILE).is_file()):
            require(
                all(Path(file).name == file and file.endswith(".safetensors") for file in listed.values()),
                f"{folder / INDEX} must map each tensor to a safetensors file beside it. Copy the model again.",
            )
            return {name: folder / file for name, file in listed.items()}
    with model_info.reading("weights"):
        return {name: path for path in model_info.weight_files for name in names_in(path)}


def names_in(path: Path) -> list[str]:
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _by_module(stored_names: Collection[str]) -> dict[int, dict[str, str]]:
    further = {
        match[0].removesuffix("enorm."): int(match[2]) for match in map(_FURTHER_LAYER.match, stored_names) if match
    }
    modules: dict[int, dict[str, str]] = defaultdict(dict)
    for stored in stored_names:
        if match := next(filter(None, (place.search(stored) for place in _PLACES)), None):
            modules[int(match["number"] or 0)][stored] = match.groupdict().get("part", "") + match["name"]
        elif prefix := next(filter(stored.startswith, further), None):
            modules[further[prefix]][stored] = stored.removeprefix(prefix)
    return modules
