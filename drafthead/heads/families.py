"""Head families by the name that `head.type` gives them."""

from drafthead.heads.base import Head
from drafthead.heads.eagle3 import Eagle3
from drafthead.runtime.errors import nearest, require

FAMILIES: dict[str, type[Head]] = {"eagle3": Eagle3}


def family(name: str) -> type[Head]:
    guess = nearest(name, FAMILIES)
    advice = f"Did you mean {guess}?" if guess else f"Use one of: {', '.join(FAMILIES)}."
    require(name in FAMILIES, f"Unknown head.type {name!r}. {advice}")
    return FAMILIES[name]
