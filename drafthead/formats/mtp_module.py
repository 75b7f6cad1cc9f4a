"""A model's own MTP module as a stored head: where it lies in the checkpoint, or on its own after fine-tuning.

A tuned module keeps the checkpoint's tensor names and types, so that an export only has to put its bytes in place.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.engines import WEIGHTS
from drafthead.formats.head import CONFIG, changed_weights
from drafthead.formats.layouts import OUTPUT, Config
from drafthead.formats.mtp import MTP_MODULE
from drafthead.formats.stored import Stored, StoredHead, open_stored
from drafthead.formats.weights import WeightFiles, target_output_weight
from drafthead.heads.base import Head, HeadSettings
from drafthead.heads.mtp import MtpSettings
from drafthead.heads.shape import HeadShape
from drafthead.model.info import ModelInfo
from drafthead.model.mtp_tensors import MtpTensors
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import write_json
from drafthead.runtime.progress import warn
from drafthead.runtime.tensor_files import write_tensors

if TYPE_CHECKING:  # these import transformers' weight loader, which is slow, and every drafter's name is looked up here
    from drafthead.heads.own_mtp import OwnMtp
    from drafthead.model.mtp_layout import MtpLayout

OWN_MODULE = "mtp"  # as a drafter's name, and as a `head.type`
SEVERAL_MODULES = "The checkpoint has {} MTP modules, and drafthead uses the first at every depth."


class StoredModule(StoredHead):
    """A tuned module. It shares the target's layer class and output layer, so it loads only with its target."""

    def __init__(self, name: str, folder: Path, config: dict[str, Any], weights: WeightFiles) -> None:
        super().__init__(name, folder, config, weights)
        self.is_native = self.is_imported = False
        self._layout: MtpLayout | None = None

    def _convert_config(self) -> tuple[str, Config]:
        return OWN_MODULE, self.config

    @property
    def modules(self) -> int:
        """How many modules the checkpoint has, of which this is the first."""
        with self._reading_config():
            return int(self.config[MTP_MODULE]["modules"])

    @cached_property
    def module_tensors(self) -> MtpTensors:
        with self._reading_config():
            quantization = dict(self.config[MTP_MODULE]["quantization"])
        found = MtpTensors.of_files(dict.fromkeys(self._weights.shapes, self._weights.paths[0]), quantization)
        require(found, f"The weights of {self.name} are not those of an MTP module. Copy or train it again.")
        assert found
        return found

    def layout(self, model_info: ModelInfo | None) -> "MtpLayout":
        from drafthead.model.mtp_layout import MtpLayout

        assert model_info
        if not self._layout or self._layout.model_info is not model_info:
            self._layout = MtpLayout(self.module_tensors, model_info, self.name)
        return self._layout

    def shape(self, model_info: ModelInfo | None) -> HeadShape:
        from drafthead.heads.own_mtp import module_shape

        return module_shape(self.layout(model_info))

    def resolve_settings(self, wanted: HeadSettings | None, model_info: ModelInfo | None) -> HeadSettings:
        wanted = replace(wanted or MtpSettings(OWN_MODULE), **self._stored_settings)  # the model fixes its layer
        return replace(wanted, draft_vocab_size=self.shape(model_info).vocab_size)

    def without_weights(self, model_info: ModelInfo | None, settings: HeadSettings | None) -> "OwnMtp":
        from drafthead.heads.own_mtp import OwnMtp

        resolved = self.resolve_settings(settings, model_info)
        assert isinstance(resolved, MtpSettings)
        head = OwnMtp(resolved, layout := self.layout(model_info))
        require(
            not (settings and layout.attention.changes_scores),
            f"The MTP module of {self.name} has attention sinks or a soft cap, which training does not compute. "
            "Draft with it as it is (--drafter mtp), or train a new head without head.init.",
        )
        return head

    def load(self, model_info: ModelInfo | None, settings: HeadSettings | None = None) -> "OwnMtp":
        """With `settings`, it is loaded for training, in float32. Otherwise each tensor keeps its stored type."""
        from drafthead.model.mtp_layout import FINAL_NORM

        assert model_info
        self.check_fits(model_info)
        head, layout = self.without_weights(model_info, settings), self.layout(model_info)
        if changed := changed_weights(self.folder, self.metadata):
            warn(f"{changed} is damaged, or was changed. The output stays exact, but fewer drafts may be accepted.")
        dtype = torch.float32 if settings else None
        tensors = dict(layout.load(head.state_dict(), dtype))
        if OUTPUT not in tensors:
            tensors[OUTPUT] = target_output_weight(model_info).to(dtype=dtype)
        if FINAL_NORM not in tensors:  # such a module shares the model's own
            tensors |= {f"norm.{name}": each.clone() for name, each in layout.load_final_norm().state_dict().items()}
        if layout.conventions.reads_before_norm:
            head.undo_final_norm(layout.load_final_norm())
        head.load_state_dict(tensors, assign=True)
        head.sharpness = self._sharpness
        return head

    def training_note(self, model_info: ModelInfo) -> str:
        """What training leaves as it is, where a user might expect otherwise."""
        notes = [SEVERAL_MODULES.format(self.modules)] if self.modules > 1 else []
        if quantized := self.layout(model_info).quantized:
            notes.append(
                f"{len(quantized)} of the module's tensors are quantized, and are not trained, since rounding them "
                "again would undo it. To train all, tune the unquantized model, and quantize the export."
            )
        return " ".join(notes)

    def save(self, head: Head, folder: Path, model_info: ModelInfo, metadata: Mapping[str, Any]) -> None:
        """Write `head`, which was trained from this module."""
        trained = {name: weights for name, weights in head.named_parameters() if weights.requires_grad}
        write_tensors(folder / WEIGHTS, self.layout(model_info).to_stored(trained), {"format": "pt"}, checksum=False)
        module = {"modules": self.modules, "quantization": dict(self.module_tensors.quantization)}
        write_json(folder / CONFIG, {MTP_MODULE: module, "drafthead": dict(metadata)})


class ShippedModule(StoredModule):
    """The module as a model's checkpoint has it."""

    def __init__(self, model_info: ModelInfo) -> None:
        if not (found := MtpTensors.of_model(model_info)):
            raise InputError(
                f"{model_info.name} has no MTP module in its checkpoint. Train a head with `drafthead run eagle3 "
                "target=...`, or use --drafter suffix, which needs no training. If it is a fine-tune of a model that "
                "has one, which saving drops, `drafthead run mtp target=... head.init=THAT_MODEL` adapts that."
            )
        self.module_tensors, folder, config = found, next(iter(found.files.values())).parent, model_info.config
        sizes = {"hidden_size": config.hidden_size, "vocab_size": config.vocab_size}
        stated = {**sizes, "num_target_layers": config.num_hidden_layers, MTP_MODULE: {"modules": found.modules}}
        super().__init__(model_info.name, folder, stated, WeightFiles(folder, lambda _: None))

    def fingerprint(self) -> str:
        return self.module_tensors.fingerprint()


def names_own_module(name: str, model_info: ModelInfo | None) -> bool:
    """Whether a drafter's `name` means the target's module. A folder of that name is meant only if there is none."""
    if name != OWN_MODULE or not Path(name).is_dir():
        return name == OWN_MODULE
    if has_module := bool(model_info and MtpTensors.of_model(model_info)):
        warn(f"The drafter {name} is the target's own MTP module. The folder of that name is ./{name}.")
    return has_module


def open_init(settings: HeadSettings) -> Stored:
    """Open `head.init`. For `head.type=mtp`, a whole model stands for the module in its checkpoint."""
    assert settings.init
    stored = open_stored(settings.init)
    is_model = isinstance(stored, StoredDraftModel) and not stored.metadata
    return ShippedModule(ModelInfo(settings.init, "model")) if is_model and settings.type == OWN_MODULE else stored


def tunes_own_module(settings: HeadSettings) -> bool:
    return bool(settings.init) and settings.type == OWN_MODULE and isinstance(open_init(settings), StoredModule)
