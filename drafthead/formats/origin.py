"""The target that a stored head was made for: its name at once, and its files only if they are needed."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from drafthead.formats.stored import Stored
from drafthead.formats.stored_head import StoredHead
from drafthead.model import hub
from drafthead.model.source import TargetSource
from drafthead.runtime.errors import require
from drafthead.runtime.files import check_format, read_json, user_path, write_json

NOTE_FORMAT = 1
_NOTE = "target.json"


def note_target(run_folder: Path, source: TargetSource) -> None:
    """A head gets shared, so it holds no local path. Its run's folder keeps the way to a local target."""
    if not source.revision:
        parts = [str(path.resolve()) if (path := user_path(part)).exists() else part for part in source.name.split("+")]
        whole = user_path(source.name)
        write_json(
            run_folder / _NOTE,
            {"format": NOTE_FORMAT, "target": str(whole.resolve()) if whole.exists() else "+".join(parts)},
        )


class Origin:
    def __init__(self, stored: Stored, given: str | None = None) -> None:
        self._stored, self._recorded = stored, stored.about.get("target") or {}
        self._found = given or next(self._candidates(), None)
        self.name: str = hub.split_revision(self._found or self._recorded.get("name") or "TARGET")[0]
        self.is_found = self._found is not None
        self.is_on_hub = self.is_found and hub.is_id(self.name)
        if given:
            _ = self.source  # a wrong one is refused even by a format that would only name it

    def _candidates(self) -> Iterator[str]:
        stored, name = self._stored, self._recorded.get("name")
        if self._recorded.get("revision"):
            yield f"{hub.split_revision(str(name))[0]}@{self._recorded['revision']}"
        if (note := stored.folder.resolve().parent / _NOTE).is_file():
            content = read_json(note, "note of the run's target")
            check_format(content.get("format"), NOTE_FORMAT, note)
            if user_path(path := str(content.get("target"))).exists() or "+" in path:
                yield path
        if isinstance(stored, StoredHead):  # two layouts name their target
            verifier = (stored.config.get("speculators_config") or {}).get("verifier") or {}
            named = verifier.get("name_or_path") or stored.config.get("base_model_name_or_path")
            if isinstance(named, str) and (user_path(named).is_dir() or ("/" in named and hub.is_id(named))):
                yield named
        if name:
            nearby = (folder / name for folder in (Path(), *stored.folder.resolve().parents[:2]))
            yield from (str(folder.resolve()) for folder in nearby if (folder / "config.json").is_file())

    @cached_property
    def source(self) -> TargetSource:
        known = f"was trained on a local model, {self.name}, which is not in its place" if self._recorded else None
        require(
            self._found,
            f"This needs the target, and the head {self._stored.name} {known or 'does not name one'}. Give --target.",
        )
        assert self._found
        source = TargetSource(self._found)
        self._stored.check_fits(source)
        return source

    @property
    def layers(self) -> int:
        return int(self._recorded.get("layers") or self.source.config.num_hidden_layers)

    @property
    def model_type(self) -> str:
        return str(self._recorded.get("model_type") or self.source.config.model_type)

    @property
    def architectures(self) -> list[str]:
        return list(self.source.config.architectures or [])
