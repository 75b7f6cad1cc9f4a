"""From the names that users give to a drafter."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from drafthead.formats.stored import Stored, StoredHead, open_stored, warn_if_weights_differ
from drafthead.heads.base import Head
from drafthead.heads.parallel import ParallelHead
from drafthead.inference.drafters.base import Drafter, NoDrafter
from drafthead.inference.drafters.draft_model import ModelDrafter, seconds_per_pass
from drafthead.inference.drafters.heads import head_drafter
from drafthead.inference.drafters.lookahead import LookaheadDrafter
from drafthead.inference.drafters.merged import MergedDrafter
from drafthead.inference.drafters.ngram import NgramDrafter
from drafthead.inference.drafters.suffix import SuffixDrafter
from drafthead.model.device import dtype_name, pick_device
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.model.target import Target
from drafthead.runtime.errors import nearest, require
from drafthead.runtime.progress import warn

MakeDrafter = Callable[[bool], Drafter]  # a fresh one, told whether it is being measured

_BUILT_IN: dict[str, MakeDrafter] = {
    "none": lambda _: NoDrafter(),
    "ngram": lambda _: NgramDrafter(),
    "suffix": SuffixDrafter,
    "lookahead": lambda _: LookaheadDrafter(),
}
_COSTLY_DRAFT_STEP = 0.1  # of a target pass


class DrafterChoice:
    """Checked against the target before the target's weights are loaded. Several names are merged."""

    def __init__(self, names: Sequence[str], model_info: ModelInfo, draft_device: str | None = None) -> None:
        self._names = [name for name in dict.fromkeys(names) if name != "none"] or ["none"]
        self._stored = {name: _open(name) for name in self._names if name not in _BUILT_IN}
        self._heads: dict[str, Head] = {}
        for name, stored in self._stored.items():
            stored.check_fits(model_info)
            if isinstance(stored, StoredHead):
                self._heads[name] = stored.load(model_info)
        require(
            draft_device is None or len(self._heads) < len(self._stored),
            "draft-device is for a separate draft model. A head reads the target's features, so it runs beside them.",
        )
        self._draft_device = None if draft_device is None else pick_device(draft_device)
        self._makers: list[MakeDrafter] = []
        self.remembers_replies = "suffix" in self._names
        self.replayable = "lookahead" not in self._names
        self.folders: list[Path] = [stored.folder for stored in self._stored.values()]
        heads = list(self._heads.values())
        self.taps = heads[0].taps if len(heads) == 1 else ()
        # Whether a chain begins as any longer one does. The slots of a block that attends see where it ends.
        self.chains_nest = not any(isinstance(head, ParallelHead) and head.cache_layers for head in heads)

    @property
    def vocabulary(self) -> frozenset[int] | None:
        """The target's ids that the heads can draft, or None if there are no heads or one can draft them all."""
        heads = self._heads.values()
        if not heads or any(head.shape.draft_vocab_size == head.shape.vocab_size for head in heads):
            return None
        return frozenset(token for head in heads for token in head.vocabulary.tolist())

    @property
    def template_args(self) -> dict[str, Any]:
        """Those that the drafters were trained with. They change the prompt, so no drafter may overrule another."""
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
        """For reports, so without local paths."""
        kinds = "+".join(self._stored[name].head_type if name in self._stored else name for name in self._names)
        weights = "+".join(stored.fingerprint() for stored in self._stored.values())
        return {"type": kinds, "weights": weights} if weights else {"type": kinds}

    def build(self, target: Target, measuring: bool = False) -> Drafter:
        """A drafter that has seen nothing yet. Weights are loaded by the first call, for that target only."""
        self._makers = self._makers or [self._maker(name, target) for name in self._names]
        drafters = [make(measuring) for make in self._makers]
        return drafters[0] if len(drafters) == 1 else MergedDrafter(drafters)

    def _maker(self, name: str, target: Target) -> MakeDrafter:
        if name in _BUILT_IN:
            return _BUILT_IN[name]
        stored = self._stored[name]
        if isinstance(stored, StoredHead):
            warn_if_weights_differ(name, stored.target, target.model_info)
            return lambda _: head_drafter(self._heads[name], target, int8=True)
        device = self._draft_device or target.device
        dtype = dtype_name(target.dtype) if device.type == target.device.type else "auto"
        model = load_target(stored.model_info, dtype, str(device))
        if (cost := seconds_per_pass(model) / seconds_per_pass(target)) > _COSTLY_DRAFT_STEP:
            warn(
                f"A step of the draft model {name} costs {cost:.0%} of a target pass. Above "
                f"{_COSTLY_DRAFT_STEP:.0%} it may well slow decoding down: measure it, or train a head."
            )
        return lambda _: ModelDrafter(model, target, stored.sharpness, cost)


def _open(name: str) -> Stored:
    guess = nearest(name.lower(), _BUILT_IN)
    require(
        not guess or "/" in name or os.path.exists(name),  # noqa: PTH110 (never raises)
        f"Unknown drafter {name!r}. Did you mean {guess}? "
        f"Use {', '.join(_BUILT_IN)}, or the folder or Hub id of a head or a draft model.",
    )
    return open_stored(name)
