"""The head of a run: what it starts as, and how it is saved."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.head import CONFIG, head_metadata, record_files, save_head
from drafthead.formats.origin import record_local_target
from drafthead.formats.stored import Stored, open_stored
from drafthead.formats.weights import WEIGHTS
from drafthead.heads.base import Head, HeadSettings
from drafthead.heads.families import family
from drafthead.heads.shape import HeadShape
from drafthead.model import hub
from drafthead.model.device import head_dtype
from drafthead.pipeline.data_stage import DataStage
from drafthead.pipeline.setup import Setup, section
from drafthead.publishing.card import write_local_card
from drafthead.publishing.privacy import shared_recipe
from drafthead.runtime.errors import require
from drafthead.runtime.files import staging, sync
from drafthead.runtime.ownership import FILES, free_number, is_ours, move_in, read_index
from drafthead.runtime.progress import say
from drafthead.runtime.tensor_files import is_whole_tensor_file
from drafthead.training.trainer import TrainingSummary


def check_init_type(init: Stored, wanted: HeadSettings) -> None:
    require(init.head_type == wanted.type, f"head.init is of type {init.head_type}, but head.type is {wanted.type}.")


class HeadStage:
    def __init__(self, setup: Setup) -> None:
        self._setup, self.folder = setup, setup.output / "head"
        wanted = setup.recipe.head
        self._init = open_stored(wanted.init) if wanted.init else None
        self.settings = self._settings_for_init() if self._init else wanted
        self.is_imported = bool(self._init and self._init.is_imported)
        self.shape: HeadShape | None = None  # a draft model has none of ours
        if not isinstance(self._init, StoredDraftModel):
            # A head that cannot be built or loaded is refused now, not after the replies.
            with torch.device("cpu" if self._init else "meta"):
                self.shape = self.initial().shape
        last_layer = setup.model_info.config.num_hidden_layers
        self.layers = sorted({*self.settings.layers(last_layer), last_layer})  # those that training reads

    def _settings_for_init(self) -> HeadSettings:
        init, wanted = self._init, self._setup.recipe.head
        assert init
        check_init_type(init, wanted)
        require(
            init.folder.resolve() != self.folder.resolve(),
            f"head.init is {self.folder}, where this run would put its own head. Choose another output.",
        )
        init.check_fits(self._setup.model_info)
        return init.resolve_settings(wanted, self._setup.model_info)

    def dependencies(self) -> dict[str, Any]:
        """Naming the weights of `head.init` fetches them."""
        depends = {**section("head", self.settings), "head.init": self._init.fingerprint() if self._init else None}
        if isinstance(self._init, StoredDraftModel):
            depends["head.init's weights in full"] = self._init.model_info.identity.all_weights
        return depends

    @property
    def is_saved(self) -> bool:
        about, weights = read_index(self.folder / CONFIG).get("drafthead"), self.folder / WEIGHTS
        if not (isinstance(about, dict) and is_whole_tensor_file(weights)):
            return False
        return FILES not in about or is_ours(weights, about[FILES])

    def initial(self) -> Head:
        settings, model_info = self.settings, self._setup.model_info
        if isinstance(self._init, StoredDraftModel):
            return self._init.load_for_training(model_info, settings, head_dtype(self._setup.dtype))
        if self._init:
            return self._init.load(model_info, settings)
        return family(settings.type)(settings, settings.shape_for(model_info.config))

    def save(self, head: Head, trained: TrainingSummary, data: DataStage) -> None:
        setup, model_info, manifest = self._setup, self._setup.model_info, data.store.manifest()
        training = asdict(trained) | {key: manifest[key] for key in ("replies", "self_prompts")}
        training["init"] = self._init.fingerprint() if self._init else None
        record = (model_info, data.chat.template_args, training)
        owner = self._init.model_info if isinstance(self._init, StoredDraftModel) else model_info  # of the licence
        more: dict[str, Any] = {
            "recipe": shared_recipe(asdict(replace(setup.recipe, head=self.settings)), data.chat.template_args),
            "license": hub.license_of(*owner.base),
            "imported": self.is_imported,
            "adapter": model_info.adapter is not None,
        }
        record_local_target(setup.output, model_info)
        with staging(self.folder) as staged:
            (new := staged / self.folder.name).mkdir()
            if isinstance(self._init, StoredDraftModel):
                self._init.save(head, new, head_metadata(head, *record) | more)
            else:
                save_head(head, new, *record, **more)
            write_local_card(new)
            record_files(new)
            self._put_in_place(new)

    def _put_in_place(self, new: Path) -> None:
        """Files of the same names are kept under a number: a damaged head cannot be told from one that was edited."""
        if not self.folder.exists():
            for path in new.iterdir():
                sync(path)
            new.replace(self.folder)
            return
        if taken := [self.folder / path.name for path in new.iterdir() if os.path.lexists(self.folder / path.name)]:
            kept = self.folder.with_suffix(f".{free_number(self.folder.parent, ['head.{}'])}")
            kept.mkdir()
            for path in taken:
                path.rename(kept / path.name)
            say(f"{self.folder} held a head that is damaged or was changed. Its files are now in {kept}.")
        move_in(new, self.folder, CONFIG)
