"""A target that is a peft adapter on a base model: `ADAPTER`, which names its own base, or `BASE+ADAPTER`."""

import os
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import nn

from drafthead.model import hub
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import read_json, user_path
from drafthead.runtime.hashing import digest, file_digest
from drafthead.runtime.tensor_files import is_whole_tensor_file

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# With any of these settings, an adapter does more than change the base model's weights, so it cannot be merged.
_NOT_MERGEABLE = (
    "num_virtual_tokens",
    "adapter_len",
    "alora_invocation_tokens",
    "layer_replication",
    "megatron_config",
)


def check_mergeable(config: Mapping[str, Any], name: str) -> None:
    for key in _NOT_MERGEABLE:
        require(
            not config.get(key),
            f"The adapter {name} sets {key}, so it cannot be merged into its base. Use a plain LoRA.",
        )


class Files(NamedTuple):
    """Where a model or an adapter is on disk, and the name under which the user gave it."""

    name: str
    folder: Path
    revision: str | None  # None for a local folder

    @classmethod
    def locate(cls, name: str, role: str) -> "Files":
        return cls(name, *hub.locate(name, role))

    @property
    def public_name(self) -> str:
        return self.name if self.revision else self.folder.resolve().name


class Adapter:
    def __init__(self, files: Files, base: Files | None) -> None:
        self.files, self.named = files, [base, files] if base else [files]
        require(
            (files.folder / _CONFIG).is_file(),
            f"{files.name} has no {_CONFIG}. After the + of BASE+ADAPTER, name a peft adapter.",
        )
        self._config = read_json(files.folder / _CONFIG, "adapter's configuration")
        check_mergeable(self._config, files.name)
        self.base = base or self._own_base()

    def _own_base(self) -> Files:
        name, fix = self._config.get("base_model_name_or_path"), f"Name both parts: BASE+{self.files.name}."
        require(isinstance(name, str) and name, f"The adapter {self.files.name} does not name its base model. {fix}")
        try:
            return Files.locate(str(name), "adapter's base model")
        except InputError as error:
            raise InputError(f"{error} {fix}") from error

    @cached_property
    def _weights(self) -> Path:
        name, folder, revision = self.files
        if revision:
            hub.download_weights(name, "adapter", revision, [_WEIGHTS])
        require(
            is_whole_tensor_file(folder / _WEIGHTS),
            f"The adapter {name} has no whole {_WEIGHTS}. Pickled weights are not read: save it with safetensors.",
        )
        return folder / _WEIGHTS

    @property
    def settings(self) -> dict[str, Any]:
        """Its configuration, without the keys that can differ between two saves of one adapter."""
        unstable = ("base_model_name_or_path", "revision", "peft_version", "target_modules")
        return {key: value for key, value in self._config.items() if key not in unstable}

    def fingerprint(self) -> str:
        scaling = {key: self._config.get(key) for key in ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")}
        return digest(scaling, file_digest(self._weights))

    def merged_into(self, model: Any) -> Any:
        """Merge the adapter into `model`. The result is an ordinary model, which the fused backend can run."""
        from peft import PeftConfig, PeftModel  # slow to import

        with safe_open(self._weights, "pt") as file:
            stored = file.keys()
        output = model.get_output_embeddings()
        tied = (output, model.get_input_embeddings())
        embeddings = [name for name, layer in model.named_modules() if layer in tied]
        if any(f".{embedding}." in name for embedding in embeddings for name in stored):
            # If the two share a weight, merging into one would change both.
            output.weight = nn.Parameter(output.weight.clone())
        with warnings.catch_warnings(action="ignore"):
            adapted = PeftModel(model, PeftConfig.from_pretrained(str(self.files.folder)))
            report = adapted.load_adapter(str(self.files.folder), "default", torch_device=str(model.device))
            stray = [*report.missing_keys, *report.unexpected_keys]
            require(
                not stray,
                f"The adapter {self.files.name} does not fit the base model {self.base.name}: {len(stray)} tensors "
                f"are missing or have no place, such as {''.join(stray[:1])}. Name the base that it was trained on.",
            )
            return adapted.eval().merge_and_unload()


def locate_parts(name: str, role: str) -> tuple[Files, Adapter | None]:
    """Resolve `MODEL`, `ADAPTER` or `BASE+ADAPTER` to the base model's files and the adapter, if there is one."""
    first, plus, second = name.rpartition("+")
    if plus and not os.path.exists(user_path(name)):  # noqa: PTH110 (never raises)
        adapter = Adapter(Files.locate(second, "adapter"), Files.locate(first, role))
    elif ((files := Files.locate(name, role)).folder / _CONFIG).is_file():
        adapter = Adapter(files, None)
    else:
        return files, None
    require(
        not (adapter.base.folder / _CONFIG).is_file(),
        f"The base model {adapter.base.name} holds an adapter itself. Keep each in a folder of its own.",
    )
    return adapter.base, adapter
