"""The registry of head families, by their `head.type`."""

from drafthead.heads.base import Head, TapSettings, default_taps
from drafthead.heads.dflash import DFlash
from drafthead.heads.draft_model import DraftModel
from drafthead.heads.eagle import Eagle
from drafthead.heads.eagle3 import Eagle3
from drafthead.heads.medusa import Medusa
from drafthead.heads.mtp import Mtp
from drafthead.runtime.errors import nearest, require

FAMILIES: dict[str, type[Head]] = {
    "eagle3": Eagle3,
    "eagle": Eagle,
    "medusa": Medusa,
    "mtp": Mtp,
    "dflash": DFlash,
    "draft_model": DraftModel,
}


def family(name: str) -> type[Head]:
    guess = nearest(name, FAMILIES)
    advice = f"Did you mean {guess}?" if guess else f"Use one of: {', '.join(FAMILIES)}."
    require(name in FAMILIES, f"Unknown head.type {name!r}. {advice}")
    return FAMILIES[name]


def default_taps_of_all_families(last_layer: int) -> set[int]:
    """The layers that a head of any family taps unless its recipe says otherwise."""
    tapping = [each.Settings for each in FAMILIES.values() if issubclass(each.Settings, TapSettings)]
    return {tap for settings in tapping for tap in default_taps(last_layer, settings.middle_tap)}
