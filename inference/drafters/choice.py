"""Turning the names that users give into a drafter: built-in names, stored heads and draft models, or a merge."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from drafthead.formats.mtp_export import module_commands
from drafthead.formats.mtp_module import OWN_MODULE, SEVERAL_MODULES, ShippedModule, StoredModule, names_own_module
from drafthead.formats.origin import Origin
from drafthead.formats.servable import serving_commands
from drafthead.formats.stored import Stored, StoredHead, open_stored, warn_if_weights_differ
from drafthead.heads.base import Head
from drafthead.heads.parallel import ParallelHead
from drafthead.inference.drafters import BUILT_IN_DRAFTERS
from drafthead.inference.drafters.base import Drafter
from drafthead.inference.drafters.draft_model import ModelDrafter, seconds_per_pass
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.drafters.merged import MergedDrafter
from drafthead.inference.replay import RecordingTarget
from drafthead.model.device import dtype_name, pick_device
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.target import Target
from drafthead.runtime.errors import nearest, require
from drafthead.runtime.progress import warn

_COSTLY_DRAFT_STEP = 0.1  # a draft model whose pass takes more than this share of a target pass gets a warning


class DrafterChoice:
    """The drafters that a user named. The constructor checks them against the target, without the target's weights."""

    def __init__(self, names: Sequence[str], model_info: ModelInfo, draft_device: str | None = None) -> None:
        self._names = [name for name in dict.fromkeys(names) if name != "none"] or ["none"]
        self._built_in = {name: _built_in_class(name) for name in self._names if name in BUILT_IN_DRAFTERS}
        self._stored = {name: _open(name, model_info) for name in self._names if name not in self._built_in}
        self._heads: dict[str, Head] = {}
        for name, stored in self._stored.items():
            stored.check_fits(model_info)
            if isinstance(stored, StoredHead):
                self._heads[name] = stored.load(model_info)
            if isinstance(stored, ShippedModule) and stored.modules > 1:
                warn(SEVERAL_MODULES.format(stored.modules))
        require(
            draft_device is None or len(self._heads) < len(self._stored),
            "draft-device is for a separate draft model. A head reads the target's features, so it runs beside them.",
        )
        self._draft_device = None if draft_device is None else pick_device(draft_device, "draft-device")
        self._factories: dict[str, Callable[[], Drafter]] = {}  # for stored drafters, with their weights loaded
        self.remembers_replies = any(each.remembers_replies for each in self._built_in.values())
        self.replayable = all(each.replayable for each in self._built_in.values())
        self.folders: list[Path] = [stored.folder for stored in self._stored.values()]
        self.has_own_module = any(isinstance(stored, ShippedModule) for stored in self._stored.values())
        self.is_only_module = len(self._names) == 1 and isinstance(self._stored.get(self._names[0]), StoredModule)
        heads = list(self._heads.values())
        # Whether a short chain is always a prefix of a longer one. It is not for a parallel head with attention, whose
        # drafts depend on the length of the block.
        self.chains_nest = not any(isinstance(head, ParallelHead) and head.cache_layers for head in heads)

    @property
    def vocabulary(self) -> frozenset[int] | None:
        """The token ids that the heads can draft, or None if there are no heads or one can draft every token."""
        heads = self._heads.values()
        if not heads or any(head.shape.draft_vocab_size == head.shape.vocab_size for head in heads):
            return None
        return frozenset(token for head in heads for token in head.vocabulary.tolist())

    @property
    def template_args(self) -> dict[str, Any]:
        """The template arguments that the drafters were trained with. They change the prompt, so all must agree."""
        for name, stored in self._stored.items():
            if withheld := stored.metadata.get("withheld_template_args"):
                warn(
                    f"{name} was trained with template arguments that it does not hold: {withheld}. Give template-args."
                )
        stated = [stored.template_args for stored in self._stored.values() if stored.template_args]
        require(
            all(arguments == stated[0] for arguments in stated),
            f"The drafters were trained with different template arguments: {stated}. Give template-args.",
        )
        return stated[0] if stated else {}

    @cached_property
    def description(self) -> dict[str, str]:
        """Identifies the drafters in reports, by type and by a hash of the weights. It holds no local path."""
        kinds = "+".join(self._stored[name].head_type if name in self._stored else name for name in self._names)
        weights = "+".join(stored.fingerprint() for stored in self._stored.values())
        return {"type": kinds, "weights": weights} if weights else {"type": kinds}

    def serving_commands(self, chain: int, model_info: ModelInfo) -> dict[str, str]:
        """A shell script for each engine that can serve this choice. No engine merges drafters."""
        name, *others = self._names
        if others:
            return {}
        if isinstance(stored := self._stored.get(name, name), StoredModule):
            return module_commands(stored, chain, model_info)
        return serving_commands(stored, chain, model_info)

    def build(self, target: Target, measuring: bool = False, share_replies: bool = True) -> Drafter:
        """Make a fresh drafter. The first call loads the weights, so later calls must pass the same target.

        A drafter that remembers replies ignores those to the same prompt when `measuring`. Without `share_replies` it
        remembers none, because the speed of one client's reply could reveal what another client was told.
        """
        self._factories = self._factories or {name: self._load(name, target) for name in self._stored}
        drafters = [
            self._built_in[name].create(measuring, share_replies) if name in self._built_in else self._factories[name]()
            for name in self._names
        ]
        return drafters[0] if len(drafters) == 1 else MergedDrafter(*drafters)

    def _load(self, name: str, target: Target) -> Callable[[], Drafter]:
        stored = self._stored[name]
        if isinstance(stored, StoredHead):
            warn_if_weights_differ(stored, target.model_info)
            return lambda: head_drafter(self._heads[name], target, approximate=True)
        device = self._draft_device or target.device
        dtype = dtype_name(target.dtype) if device.type == target.device.type and not stored.model_info.gguf else "auto"
        model = load_target(stored.model_info, dtype, str(device), exact=False)
        if isinstance(target, RecordingTarget):  # its passes cannot be timed here, and replay counts only tokens
            return lambda: ModelDrafter(model, target, stored.sharpness)
        if (cost := seconds_per_pass(model) / seconds_per_pass(target)) > _COSTLY_DRAFT_STEP:
            warn(
                f"A step of the draft model {name} costs {cost:.0%} of a target pass. Above "
                f"{_COSTLY_DRAFT_STEP:.0%} it may well slow decoding down: measure it, or train a head."
            )
        return lambda: ModelDrafter(model, target, stored.sharpness, cost)


def named_target(drafters: Sequence[str], tokenizer: Any = None) -> ModelInfo:
    """The target of the first of these drafters that names one."""
    stored = (name for name in drafters if name not in BUILT_IN_DRAFTERS and not names_own_module(name, None))
    origins = [Origin(_open(name, None)) for name in stored]
    require(origins, "Give --target, or as --drafter a head, which names its own target.")
    return next((origin for origin in origins if origin.is_found), origins[0]).open(tokenizer)


def _built_in_class(name: str) -> type[Drafter]:
    drafter_class: type[Drafter] = resolve_name(f"{__package__}.{BUILT_IN_DRAFTERS[name]}")
    return drafter_class


def _open(name: str, model_info: ModelInfo | None) -> Stored:
    if model_info and names_own_module(name, model_info):
        return ShippedModule(model_info)
    known = [*BUILT_IN_DRAFTERS, OWN_MODULE]
    guess = nearest(name.lower(), known)
    require(
        not guess or "/" in name or os.path.exists(name),  # noqa: PTH110 (unlike Path.exists, it never raises)
        f"Unknown drafter {name!r}. Did you mean {guess}? "
        f"Use {', '.join(known)}, or the folder or Hub id of a head or a draft model.",
    )
    return open_stored(name)
