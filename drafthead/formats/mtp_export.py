"""Serving a model's own MTP module. Engines read it from the model's checkpoint, so a tuned one is put back there."""

import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from drafthead.formats.engines import ENGINES, OWN_MTP, WEIGHTS, ExportFormat, Method, ServingConfig
from drafthead.formats.export import Export
from drafthead.formats.head import CONFIG
from drafthead.formats.model_folder import write_model_folder
from drafthead.formats.mtp_module import OWN_MODULE, SEVERAL_MODULES, ShippedModule, StoredModule, names_own_module
from drafthead.formats.servable import DEFAULT_CHAIN, MERGED_TARGET, Servable, name_in_report, target_to_give
from drafthead.formats.stored import StoredHead
from drafthead.model.info import ModelInfo
from drafthead.model.mtp_tensors import MtpTensors
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import write_json

_FOR_LLAMA_CPP = (
    "For llama.cpp, export it with --format vllm, convert that folder with convert_hf_to_gguf.py, and start "
    "llama-server with --spec-type draft-mtp."
)


def check_engine(engine: ExportFormat) -> None:
    others = ", ".join(each.name for each in ENGINES.values() if each.loads(OWN_MTP))
    require(
        engine.loads(OWN_MTP),
        f"A model's own MTP module is served from the model's folder, so it has no {engine.name} format. "
        f"{_FOR_LLAMA_CPP if engine.reads_gguf else f'Use one of: {others}.'}",
    )


def check_publishable(engine: ExportFormat | None) -> None:
    require(
        not engine,
        "In an engine's format, a tuned MTP module is a whole model, which publish does not upload. Leave the format "
        "out to publish the module alone, or run `drafthead export` and then `hf upload`.",
    )


class ServableModule(Servable):
    """All that engines need to know of it holds for any such module, so its weights stay unread."""

    @property
    def method(self) -> Method:
        return OWN_MTP

    @property
    def _block_length(self) -> None:
        return None

    def check(self, engine: ExportFormat) -> None:
        check_engine(engine)

    def keeps_our_layout(self, engine: ExportFormat) -> bool:
        return False


class ModuleExport(Export):
    """With an engine, the export is the whole model. The module that the target ships with needs none."""

    stored: StoredModule

    def __post_init__(self) -> None:
        if self.engine:
            check_engine(self.engine)
            require(
                not self.origin.is_adapter,
                "The target is an adapter. Merge it into its base, and give the result as --target.",
            )
        require(not self.dtype, "An MTP module keeps the types of its checkpoint. Leave --dtype out.")
        self._check_chain()

    @cached_property
    def servable(self) -> Servable:
        return ServableModule(self.stored, lambda: self.origin.model_info)

    def serving(self, head: str, target_gguf: str | None = None, shared: bool = False) -> ServingConfig:
        if isinstance(self.stored, ShippedModule):
            return _serving(self.chain, self.origin.shared_name if shared else self.origin.name, head, shared)
        return _serving(self.chain, head, head, shared)

    def warnings(self) -> list[str]:
        if self.stored.modules == 1 or isinstance(self.stored, ShippedModule):
            return []
        unchanged = "The others are unchanged, so an engine that runs them too may gain less beyond a chain of 1."
        return [f"{SEVERAL_MODULES.format(self.stored.modules)} {unchanged}"]

    def write(self, out: Path, serving: ServingConfig, metadata: Mapping[str, Any] | None = None) -> list[Path]:
        if isinstance(self.stored, ShippedModule):
            return []
        if not self.engine:
            return super().write(out, serving, metadata)
        model_info, ours = self.origin.model_info, self.stored.module_tensors
        self.stored.layout(model_info)  # refuses a target whose layers are not those of the module
        tensors = ours.read(ours.names)
        if theirs := MtpTensors.of_model(model_info):
            found = theirs.read(tensors.keys() & theirs.names.keys())
            fits = all(
                name in found and (found[name].shape, found[name].dtype) == (tensor.shape, tensor.dtype)
                for name, tensor in tensors.items()
            )
        else:
            fits = dict(model_info.quantization) == ours.quantization
        require(
            fits,
            f"{model_info.name} stores its weights under other names or in other types than the module in "
            f"{self.stored.name}. Export it for the checkpoint that it was tuned from, and then convert the export.",
        )
        return write_model_folder(model_info, tensors, out, self.engine.files(serving))

    def _write_head(
        self, stored: StoredHead, folder: Path, serving: ServingConfig, metadata: Mapping[str, Any]
    ) -> None:
        shutil.copyfile(self.stored.module_tensors.paths[0], folder / WEIGHTS)
        write_json(folder / CONFIG, {**stored.config, "drafthead": metadata})


def open_module(name: str, target: str | None) -> ShippedModule | None:
    """The target's own module, if that is what the drafter's `name` means."""
    model_info = ModelInfo(target) if target and name == OWN_MODULE else None
    if not names_own_module(name, model_info):
        return None
    require(model_info, f"{name} is the target's own MTP module. Give --target.")
    assert model_info
    return ShippedModule(model_info)


def refuse_shipped(export: Export) -> None:
    """Only a command that runs an engine has a use for the module that the target has already."""
    if isinstance(export.stored, ShippedModule):
        command = ENGINES["vllm"].command(export.serving(""))
        raise InputError(f"{export.stored.name} holds this MTP module already. Serve it as it is: {command}")


def _serving(chain: int | None, model: str, head: str, shared: bool = False) -> ServingConfig:
    return ServingConfig(OWN_MTP, chain or DEFAULT_CHAIN, model, head, shared=shared)


def module_commands(stored: StoredModule, chain: int, model_info: ModelInfo) -> dict[str, str]:
    """A report's shell script for each server, by its title."""
    name = name_in_report(model_info)
    engines = [engine for engine in ENGINES.values() if engine.loads(OWN_MTP)]
    if isinstance(stored, ShippedModule):
        serving = _serving(chain, MERGED_TARGET if model_info.adapter else name, ".")
        return {engine.title: engine.script(serving) for engine in engines}
    given = MERGED_TARGET if model_info.adapter else target_to_give(stored.metadata, name)
    return {engine.title: engine.export_script(_serving(chain, name, "HEAD"), given) for engine in engines}
