"""From the names that users give to a drafter."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from drafthead.formats.fit import warn_of_other_weights
from drafthead.formats.head import StoredHead
from drafthead.heads.stepwise import StepwiseHead
from drafthead.inference.drafters.base import Drafter, NoDrafter
from drafthead.inference.drafters.ngram import NgramDrafter
from drafthead.inference.drafters.stepwise import StepwiseDrafter
from drafthead.model.source import TargetSource
from drafthead.model.target import Target
from drafthead.runtime.errors import nearest, require

_BUILT_IN: dict[str, Callable[[], Drafter]] = {"none": NoDrafter, "ngram": NgramDrafter}


class DrafterChoice:
    """Checked against the target before the target's weights are loaded."""

    def __init__(self, names: Sequence[str], source: TargetSource) -> None:
        require(len(names) <= 1, f"Name one drafter, not {len(names)}.")
        self.name = names[0] if names else "none"
        self.template_args: dict[str, Any] = {}
        self.description = {"type": self.name}  # for reports, so without local paths
        self._head = None
        if self.name not in _BUILT_IN:
            guess = nearest(self.name.lower(), _BUILT_IN)
            require(
                "/" in self.name or Path(self.name).exists(),
                f"Unknown drafter {self.name!r}. {f'Did you mean {guess}? ' if guess else ''}"
                f"Use {', '.join(_BUILT_IN)}, or the folder or Hub id of a head.",
            )
            self._stored = stored = StoredHead(self.name)
            self._head, self.template_args = stored.load(source), stored.template_args
            self.description = {"type": stored.settings.type, "weights": stored.fingerprint()}

    def build(self, target: Target) -> Drafter:
        if self._head is None:
            return _BUILT_IN[self.name]()
        warn_of_other_weights(self.name, self._stored.target, target.source)
        assert isinstance(self._head, StepwiseHead)
        return StepwiseDrafter(self._head, target)
