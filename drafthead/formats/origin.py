"""Finding the target that a stored drafter was trained for."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from drafthead.formats.engines import ENGINES, TARGET_GGUF, ExportFormat
from drafthead.formats.head import TARGET_FILE
from drafthead.formats.stored import Stored, StoredHead, warn_if_weights_differ
from drafthead.model import hub
from drafthead.model.gguf.names import OLLAMA
from drafthead.model.gguf.source import names_gguf
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import require
from drafthead.runtime.files import check_format, read_json, user_path, write_json

LOCAL_TARGET = "TARGET"  # what shared files call a target that is not on the Hub
_TARGET_FILE, _TARGET_FILE_FORMAT = "target.json", 1


def is_on_hub(target: str) -> bool:
    """Whether `target` is a Hub id. In BASE+ADAPTER, both parts must be."""
    return not user_path(target).exists() and all(map(hub.is_id, target.split("+")))


def without_revisions(target: str) -> str:
    return "+".join(hub.split_revision(part)[0] for part in target.split("+"))


def record_local_target(run_folder: Path, model_info: ModelInfo) -> None:
    """Write a local target's path to the run's folder. The head itself may be shared, so it holds no local path."""
    parts = model_info.adapter.named if model_info.adapter else [model_info.base]
    if not all(part.revision for part in parts):
        names = [part.name if part.revision else str(part.folder.resolve()) for part in parts]
        if source := model_info.gguf:
            names = [source.public_name if source.ollama_layers else str(source.path)]
        write_json(run_folder / _TARGET_FILE, {"format": _TARGET_FILE_FORMAT, "target": "+".join(names)})


class Origin:
    """A stored drafter's target: the `given` one, or the one that it records. Its files are opened only on demand."""

    def __init__(self, stored: Stored, given: str | None = None) -> None:
        self._stored, self._recorded = stored, stored.metadata.get("target") or {}
        require(isinstance(self._recorded, dict), f"The config.json of {stored.name} has a bad target. Copy it again.")
        self._found = given or next(self._candidates(), None)
        self.name = without_revisions(str(self._found or self._recorded.get("name") or LOCAL_TARGET))
        self.is_found = self._found is not None
        self.is_on_hub = self.is_found and is_on_hub(self.name)
        self.shared_name = self.name if self.is_on_hub else LOCAL_TARGET
        self.is_gguf = names_gguf(self._found) if self._found else TARGET_FILE in stored.metadata
        # A given target is opened at once, so that a wrong one is refused even if the export would only name it.
        self.is_adapter = bool(self.model_info.adapter if given else stored.metadata.get("adapter"))
        if given and isinstance(stored, StoredHead):
            warn_if_weights_differ(stored, self.model_info)

    def gguf_name(self, engine: ExportFormat | None, shared: bool) -> str:
        """What a command calls the target's GGUF file. A `shared` one has no path, and Ollama knows its own models."""
        if not self.is_gguf:
            return TARGET_GGUF
        if not self._found:
            recorded = str(self._stored.metadata[TARGET_FILE])  # a head may come from anybody
            return recorded if re.fullmatch(r"\w[\w.+:/-]*", recorded) and ".." not in recorded else TARGET_GGUF
        if shared and self.is_on_hub:
            return self.name
        source = self.model_info.gguf
        assert source
        is_named = shared or (source.ollama_layers and engine is ENGINES["ollama"])
        return source.public_name if is_named else str(self.model_info.weight_files[0])

    def _candidates(self) -> Iterator[str]:
        """The recorded Hub revision, then the path in the run's folder, then the name in an engine's layout."""
        stored, name = self._stored, self._recorded.get("name")
        # A head may come from anybody, so the name that it records counts only as a Hub id, and never as a path.
        pinned = f"{without_revisions(str(name))}@{self._recorded.get('revision')}"
        if self._recorded.get("revision") and is_on_hub(pinned):
            yield pinned
        run = stored.folder.resolve().parent
        if (run / "run.json").is_file() and (file := run / _TARGET_FILE).is_file():
            content = read_json(file, "note of the run's target")
            check_format(content.get("format"), _TARGET_FILE_FORMAT, file)
            if user_path(path := str(content.get("target"))).exists() or "+" in path or path.startswith(OLLAMA):
                yield path
        if isinstance(stored, StoredHead):  # the layouts of speculators and TGI name their target
            verifier = (stored.config.get("speculators_config") or {}).get("verifier") or {}
            named = verifier.get("name_or_path") or stored.config.get("base_model_name_or_path")
            if isinstance(named, str) and (user_path(named).is_dir() or ("/" in named and hub.is_id(named))):
                yield named

    @cached_property
    def model_info(self) -> ModelInfo:
        return self.open()

    def open(self, tokenizer: Any = None) -> ModelInfo:
        known = f"was trained on a local model, {self.name}, which is not in its place" if self._recorded else None
        require(
            self._found,
            f"This needs the target, and the head {self._stored.name} {known or 'does not name one'}. Give --target.",
        )
        assert self._found
        model_info = ModelInfo(self._found, tokenizer=tokenizer)
        self._stored.check_fits(model_info)
        return model_info
