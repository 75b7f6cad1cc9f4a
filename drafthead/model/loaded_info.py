"""The `ModelInfo` of a model that the caller has loaded. It describes the model as it is in memory."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from drafthead.model import hub
from drafthead.model.borrowing import BorrowedModel, is_peft_model, without_compilation
from drafthead.model.generation_settings import GenerationSettings
from drafthead.model.identity import TargetIdentity, first_row_hashes, full_hashes, hashes_in_memory
from drafthead.model.info import ModelInfo, T
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.hashing import digest


def is_loaded_model(model: object) -> bool:
    if not isinstance(plain := without_compilation(model), torch.nn.Module):  # a name must import no modelling code
        return False
    return isinstance(plain, transformers.PreTrainedModel) or is_peft_model(plain)


class LoadedModelInfo(ModelInfo):
    """It serves decoding only: it has no `folder` or `base`, and no fingerprint for a run to store results under."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        model = without_compilation(model)
        self._origin: str = model.name_or_path  # empty for a model that was built in memory
        self.name, self.role = f"{self._origin or type(model).__name__} (in memory)", "target"
        self.adapter, self.revision, self.weight_files = None, None, []
        self._borrowed: BorrowedModel | None = BorrowedModel(model, self.name)
        plain = self.borrowed.model
        require(
            plain.can_generate() and plain.get_output_embeddings() is not None,
            f"The target {self.name} is a {type(plain).__name__}, which writes no text. "
            "Load it with AutoModelForCausalLM.",
        )
        self._describe(copy.deepcopy(plain.config), tokenizer)
        self.stored_dtype, self.is_quantized = self.borrowed.dtype, self.borrowed.is_quantized
        self.device, self.customization = self.borrowed.device, self.borrowed.customization
        self.has_exact_identity = not self.borrowed.is_peft  # a stored adapter is identified by its file
        with self.reading("generation settings"):
            self.generation = GenerationSettings.of(plain.generation_config, "generation_config")
        # PyTorch counts the in-place changes of every tensor, except of those that were made in inference mode.
        self._versions = [(weakref.ref(each), each._version) for each in model.parameters() if not each.is_inference()]

    @property
    def borrowed(self) -> BorrowedModel:
        assert self._borrowed, "the model was released"
        return self._borrowed

    def _remembered(self, fact: str, find: Callable[[], T]) -> T:
        return find()  # its class may be the caller's own

    def release(self) -> None:
        self._borrowed = None

    def check_unchanged(self) -> None:
        require(
            all((parameter := alive()) is None or parameter._version == version for alive, version in self._versions),
            f"The weights of {self.name} have changed since drafthead.load read them. Call it again.",
        )

    def checkpoint(self) -> ModelInfo | None:
        """The files that it was loaded from, if they can still be found. They may hold more than the model does."""
        try:
            return ModelInfo(self._origin, tokenizer=self.tokenizer) if self._origin else None
        except InputError:
            return None

    def _folder_with(self, file: str) -> Path:
        fix = "Give its tokenizer: load(model, tokenizer=...)."
        require(self._origin, f"The target {self.name} was not loaded from files. {fix}")
        try:
            folder = hub.locate(self._origin, self.role)[0]
        except InputError as error:
            raise InputError(f"The files of the target {self.name} are gone. {fix}") from error
        require((folder / file).is_file(), f"The target {self.name} was saved without {file}. {fix}")
        return folder

    @cached_property
    def identity(self) -> TargetIdentity:
        """That of its checkpoint, in whatever dtype it was loaded, or else that of the files that it would save."""
        model = self.borrowed.model
        with self.reading("weights"):
            checkpoints = (hub.weight_files_in(folder) for folder in hub.local_folders(self._origin))
            if files := next((files for files in checkpoints if _holds_weights_of(files, model)), None):
                first_rows, everything = first_row_hashes(files), full_hashes(files)
            else:
                first_rows, everything = hashes_in_memory(_as_saved(model))
        name = Path(self._origin).name or type(model).__name__
        return self._identity(name, None, digest(first_rows), digest(everything, None))


def _as_saved(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensors with a checkpoint's names and shapes. Converting may copy them, so it goes layer by layer."""
    layers: dict[tuple[str, ...], dict[str, Tensor]] = defaultdict(dict)
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and id(tensor) not in seen:  # a tied weight is saved once
            seen.add(id(tensor))
            parts = name.split(".")
            outer = list(takewhile(lambda part: not part.isdigit(), parts))
            layers[tuple(parts[: len(outer) + 1])][name] = tensor.detach()
    for tensors in layers.values():
        from transformers.core_model_loading import revert_weight_conversion  # slow to import

        yield from revert_weight_conversion(model, tensors).items()


def _holds_weights_of(files: list[Path], model: Any) -> bool:
    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(path, "pt")) for path in files]
        file_of = {name: file for file in opened for name in file.keys()}  # noqa: SIM118 (not a dict)
        for name, tensor in _as_saved(model):
            key = name if name in file_of else name.removeprefix(f"{model.base_model_prefix}.")
            if key not in file_of or not torch.equal(file_of[key].get_tensor(key).to(tensor), tensor):
                return False
    return True
