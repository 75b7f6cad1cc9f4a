"""The `publish` section of a recipe, and the options of `drafthead publish`."""

import re
from dataclasses import dataclass

from drafthead.formats.engines import ExportFormat, find_engine
from drafthead.model.hub import is_valid_id
from drafthead.runtime.errors import require


@dataclass(frozen=True)
class PublishSettings:
    repo_id: str | None = None
    format: str | None = None  # the engine that the head is for; with none, our own layout
    public: bool = False
    license: str | None = None  # by default the target's

    def __post_init__(self) -> None:
        require(
            self.repo_id is None or ("/" in self.repo_id and is_valid_id(self.repo_id)),
            f"The repository (publish.repo_id) must be OWNER/NAME, in letters, digits, '-', '_' and '.', "
            f"not {self.repo_id!r}.",
        )
        require(
            self.license is None or re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", self.license),
            f"The licence must be one of the Hub's identifiers, such as apache-2.0 or mit, not {self.license!r}.",
        )
        _ = self.engine

    @property
    def engine(self) -> ExportFormat | None:
        return None if self.format is None else find_engine(self.format)
