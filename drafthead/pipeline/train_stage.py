"""The stage `train`: it builds or loads the initial head, trains it, and saves it to `head/`."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.engines import WEIGHTS
from drafthead.formats.head import CONFIG, head_metadata, record_files, save_head
from drafthead.formats.mtp_module import StoredModule, open_init
from drafthead.formats.origin import record_local_target
from drafthead.formats.stored import Stored, open_stored
from drafthead.heads.base import Head, HeadSettings
from drafthead.heads.families import family
from drafthead.heads.shape import HeadShape
from drafthead.model.device import head_dtype
from drafthead.pipeline.context import RunContext, dotted_keys
from drafthead.pipeline.data_stages import DataStages
from drafthead.pipeline.estimate import check_init_type
from drafthead.publishing.local_card import write_local_card
from drafthead.publishing.privacy import shared_recipe
from drafthead.runtime.errors import require
from drafthead.runtime.files import staging, sync
from drafthead.runtime.hashing import derive_seed
from drafthead.runtime.memory import check_memory
from drafthead.runtime.ownership import FILES, free_number, is_ours, move_in, read_index
from drafthead.runtime.progress import say
from drafthead.runtime.tensor_files import is_whole_tensor_file
from drafthead.runtime.tracking import Log
from drafthead.training.batches import BatchLoader, EarlierTraining
from drafthead.training.checkpoint import Checkpoint, CheckpointFolder
from drafthead.training.cost import HeadCost
from drafthead.training.trainer import Trainer, TrainingSummary
from drafthead.training.zero_config import zero_stage

# These `train` settings may change in the middle of a run: they decide how it is computed and logged, not its result.
_CHANGEABLE = (
    "micro_batch_tokens",
    "activation_checkpointing",
    "keep_checkpoints",
    "checkpoint_every",
    "validate_every",
    "log_every",
)


class TrainStage:
    def __init__(self, context: RunContext, zero_config: Mapping[str, Any] | None) -> None:
        """A head that cannot be built or loaded is refused here, and not after the replies are written."""
        self._context, self._zero_config, self.head_folder = context, zero_config, context.output / "head"
        self.head_settings, model_info = context.recipe.head, context.model_info
        self._init = init = open_init(self.head_settings) if self.head_settings.init else None
        if init:
            check_init_type(init, self.head_settings)
            require(
                init.folder.resolve() != self.head_folder.resolve(),
                f"head.init is {self.head_folder}, where this run would put its own head. Choose another output.",
            )
            init.check_fits(model_info)
            self.head_settings = init.resolve_settings(self.head_settings, model_info)
        self.is_imported = bool(init and init.is_imported)  # whether `head.init` was trained by another project
        self.head_shape: HeadShape | None = None  # it stays None for a draft model
        self.tunes_own_module = isinstance(init, StoredModule)
        if isinstance(init, StoredModule):  # its weights may be many gigabytes, and are read only to be trained
            self.head_shape = init.without_weights(model_info, self.head_settings).shape
        elif not isinstance(init, StoredDraftModel):
            with torch.device("cpu" if init else "meta"):
                self.head_shape = self.initial_head().shape
        last_layer = model_info.config.num_hidden_layers
        self.feature_layers = sorted({*self.head_settings.layers(last_layer), last_layer})  # the loss reads the last
        require(
            not zero_config or self.head_settings.type != "draft_model",
            "ZeRO is not tested with head.type=draft_model, whose LoRA has little to shard. Use DDP.",
        )

    def dependencies(self) -> dict[str, Any]:
        """The settings that the trained head depends on. Hashing the weights of `head.init` downloads them."""
        depends = dotted_keys("head", self.head_settings)
        depends["head.init"] = self._init.fingerprint() if self._init else None
        if isinstance(self._init, StoredDraftModel):
            depends["head.init's weights in full"] = self._init.model_info.identity.all_weights
        return depends | dotted_keys("train", self._context.recipe.train, exclude=_CHANGEABLE)

    @property
    def has_saved_head(self) -> bool:
        metadata, weights = read_index(self.head_folder / CONFIG).get("drafthead"), self.head_folder / WEIGHTS
        if not (isinstance(metadata, dict) and is_whole_tensor_file(weights)):
            return False
        return FILES not in metadata or is_ours(weights, metadata[FILES])  # the first release recorded no checksums

    def summary(self) -> dict[str, Any]:
        """What the saved head says about its training, or nothing if there is none."""
        return dict(read_index(self.head_folder / CONFIG)["drafthead"]["training"]) if self.has_saved_head else {}

    def earlier_training(self) -> EarlierTraining:
        if not (summary := self.summary()):
            return EarlierTraining()
        recipe = read_index(self.head_folder / CONFIG)["drafthead"].get("recipe", {})
        epochs = recipe.get("train", {}).get("epochs", self._context.recipe.train.epochs)
        return EarlierTraining(summary["steps"], summary["reply_tokens"], epochs)

    def is_done(self, reply_tokens: int) -> bool:
        """Whether the saved head has learnt from that many reply tokens, for all the epochs that are asked for."""
        earlier = self.earlier_training()
        return earlier.reply_tokens == reply_tokens > 0 and earlier.epochs >= self._context.recipe.train.epochs

    def was_interrupted(self, reply_tokens: int) -> bool:
        """Whether there are checkpoints of a training on that many reply tokens, whose head is not saved yet."""
        first_step = self.earlier_training().steps
        newest = CheckpointFolder(self._context.output / "train", 1, first_step, reply_tokens).newest(quietly=True)
        return bool(newest and Checkpoint(newest).step > first_step)

    def initial_head(self) -> Head:
        return self._load(self._init, self.head_settings)

    def _load(self, stored: Stored | None, settings: HeadSettings) -> Head:
        model_info = self._context.model_info
        if isinstance(stored, StoredDraftModel):
            return stored.load_for_training(model_info, settings, head_dtype(self._context.dtype))
        if stored:
            return stored.load(model_info, settings)
        return family(settings.type)(settings, settings.shape_for(model_info.config))

    def train(self, data: DataStages, log: Log) -> None:
        context, settings, ranks = self._context, self._context.recipe.train, self._context.ranks
        if ranks.on_main_process(lambda: self.is_done(data.written)):
            say(f"Training is done: the head is in {self.head_folder}.")
            return
        target, seed = context.target, context.recipe.seed
        torch.manual_seed(derive_seed(seed, "weights"))
        earlier, start, head_settings = ranks.on_main_process(self.earlier_training), self._init, self.head_settings
        if earlier.reply_tokens:
            say(f"Training on from {self.head_folder}, which has learnt from {earlier.reply_tokens:,} reply tokens.")
            start = open_stored(str(self.head_folder))
            head_settings = start.resolve_settings(replace(head_settings, init=start.name), context.model_info)
        head = self._load(start, head_settings)
        # More replies show better which tokens are frequent. The output rows of `head.init` may not be the target's.
        refits_vocabulary = bool(earlier.reply_tokens) and head.may_change_vocabulary and not self._init
        if isinstance(start, StoredModule) and (note := start.training_note(context.model_info)):
            say(note)
        if ranks.device.type == "cpu":
            tokens = min(settings.micro_batch_tokens, settings.batch_tokens // ranks.world_size)
            cost = HeadCost(head, settings, context.dtype)
            check_memory(sum(cost.memory(tokens, ranks.world_size, zero_stage(self._zero_config))), "a step")
        loader = BatchLoader(data.store, target, self.feature_layers, ranks, seed, settings.micro_batch_tokens)
        trainer = Trainer(head, loader, settings, context.output, self._zero_config, log, earlier, refits_vocabulary)
        summary = trainer.train()
        ranks.on_main_process(lambda: self._save(head, summary, data))

    def _save(self, head: Head, summary: TrainingSummary, data: DataStages) -> None:
        context, model_info, manifest = self._context, self._context.model_info, data.store.manifest()
        training = asdict(summary) | {key: manifest[key] for key in ("replies", "self_prompts")}
        training["init"] = self._init.fingerprint() if self._init else None
        record = (model_info, data.chat.template_args, training)
        licensor = self._init.model_info if isinstance(self._init, StoredDraftModel) else model_info
        recipe = replace(context.recipe, head=self.head_settings)
        extra: dict[str, Any] = {
            "recipe": shared_recipe(recipe.settings(), data.chat.template_args),
            "license": licensor.license,
            "imported": self.is_imported,
            "adapter": model_info.adapter is not None,
        }
        record_local_target(context.output, model_info)
        with staging(self.head_folder) as staged:
            (new := staged / self.head_folder.name).mkdir()
            if isinstance(self._init, StoredDraftModel):
                self._init.save(head, new, head_metadata(head, *record) | extra)
            elif isinstance(self._init, StoredModule):
                self._init.save(head, new, model_info, head_metadata(head, *record) | extra)
            else:
                save_head(head, new, *record, **extra)
            record_files(new)
            write_local_card(new)  # it changes after each evaluation, so it is not among the recorded files
            _move_into_place(new, self.head_folder, was_intact=self.has_saved_head)


def _move_into_place(new: Path, folder: Path, was_intact: bool) -> None:
    """Move a new head to `folder`. The earlier head goes to `head.N/`, even if it is damaged: it may be edited."""
    if not folder.exists():
        for path in new.iterdir():
            sync(path)
        new.replace(folder)
        return
    if taken := [folder / path.name for path in new.iterdir() if os.path.lexists(folder / path.name)]:
        kept = folder.with_suffix(f".{free_number(folder.parent, ['head.{}'])}")
        kept.mkdir()
        for path in taken:
            path.rename(kept / path.name)
        which = "the earlier head" if was_intact else "a head that is damaged or was changed"
        say(f"{folder} held {which}. Its files are now in {kept}.")
    move_in(new, folder, CONFIG)
