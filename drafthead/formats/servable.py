"""Which engines can serve a stored drafter, and with what settings. `export`, reports and cards all ask here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.engines import ENGINES, TARGET_GGUF, CacheFit, ExportFormat, Method, ServingConfig
from drafthead.formats.families import family_format, find_method
from drafthead.formats.origin import LOCAL_TARGET, without_revisions
from drafthead.formats.portability import (
    check_method,
    check_portable,
    copies_target_output,
    method_of,
    own_output_refusal,
    uses_target_output,
)
from drafthead.formats.stored import Stored, StoredHead
from drafthead.formats.target_cache import TargetCache, layer_shape
from drafthead.heads.autoregressive import AutoregressiveHead
from drafthead.heads.base import Head
from drafthead.heads.parallel import ParallelHead
from drafthead.heads.stack import StackSettings
from drafthead.model.architecture import MAX_NODES
from drafthead.model.info import ModelInfo
from drafthead.runtime.errors import InputError, require

DEFAULT_CHAIN = 3
ORIGINAL = "ORIGINAL_MODEL"  # what commands for other engines than llama.cpp and Ollama call a GGUF target
MERGED_TARGET = "MERGED_TARGET"  # what commands call a target whose adapter the user has yet to merge
_UNNAMED_HEAD = "HEAD"  # a report holds no local path


@dataclass(frozen=True)
class Servable:
    """A stored drafter as serving engines see it."""

    stored: Stored
    open_target: Callable[[], ModelInfo]  # called only for what the drafter does not record
    _heads: dict[str, Head] = field(default_factory=dict, init=False, compare=False, repr=False)  # by engine

    @cached_property
    def head(self) -> Head | None:
        """The loaded head, or None for a draft model."""
        if not isinstance(self.stored, StoredHead):
            return None
        return self.stored.load(None if self.stored.is_native else self.open_target())

    def head_in(self, engine: ExportFormat) -> Head:
        """The head as it is exported for the engine."""
        if engine.name not in self._heads:
            training = self.stored.metadata.get("training") or {}
            self._heads[engine.name] = family_format(self.stored.head_type).head_in(engine.name, self.head, training)
        return self._heads[engine.name]

    def is_approximated(self, engine: ExportFormat) -> bool:
        """Whether an export for the engine only comes close to the head's function."""
        return not self.method.in_target and self.head is not None and self.head_in(engine) is not self.head

    @property
    def method(self) -> Method:
        return method_of(self.head.settings) if self.head else find_method(self.stored.head_type)

    @property
    def _block_length(self) -> int | None:
        return self.head.settings.steps if isinstance(self.head, ParallelHead) else None

    @property
    def longest_chain(self) -> int:
        return self._block_length or MAX_NODES

    def check(self, engine: ExportFormat) -> None:
        """Refuse an engine that cannot load the drafter, or would compute other drafts with it."""
        if isinstance(self.stored, StoredDraftModel):
            check_method(engine, self.stored.head_type)
            self.stored.check_exportable(engine.reads_gguf)
            return
        assert self.head
        self._check_portable(engine, self.head_in(engine))
        if self.stored.is_imported and uses_target_output(engine, self.head.settings, self.head.shape):
            require(self._copies_target_output, own_output_refusal(engine))

    def _check_portable(self, engine: ExportFormat, head: Head) -> None:
        assert isinstance(self.stored, StoredHead)
        check_portable(engine, head.settings, head.shape, (self.stored.target or self.open_target().config).model_type)

    @cached_property
    def _copies_target_output(self) -> bool:
        """Reading the target's output layer is slow, so one answer serves all engines."""
        assert self.head
        return copies_target_output(self.head, self.open_target())

    def engines(self, written_for: ExportFormat | None = None) -> list[ExportFormat]:
        """Those that `check` accepts, and that can also take the head from its export for `written_for`."""
        changed = self.head_in(written_for) if written_for and self.is_approximated(written_for) else None
        return [engine for engine in ENGINES.values() if self._accepts(engine, changed)]

    def _accepts(self, engine: ExportFormat, changed: Head | None) -> bool:
        try:
            self.check(engine)
            if changed:
                self._check_portable(engine, changed)
        except InputError:
            return False
        return True

    def serving(
        self, chain: int | None, target: str, head: str, target_gguf: str = TARGET_GGUF, shared: bool = False
    ) -> ServingConfig:
        chain = min(chain or self._block_length or DEFAULT_CHAIN, self.longest_chain)
        taps = self.head.taps if self.head else ()
        return ServingConfig(self.method, chain, target, head, taps, target_gguf, self._cache_fit, shared, self._window)

    @property
    def _window(self) -> int | None:
        settings = self.head.settings if isinstance(self.head, AutoregressiveHead) else None
        return settings.sliding_window if isinstance(settings, StackSettings) and any(settings.windows) else None

    def keeps_our_layout(self, engine: ExportFormat) -> bool:
        """Whether an export for the engine leaves the drafter's configuration and tensors as they are."""
        family = family_format(self.stored.head_type)
        is_changed = self.head and family.needs_export(self.head.settings, engine.name)
        return self.method.loads_unexported and engine.name in ("vllm", "sglang", "trtllm") and not is_changed

    @cached_property
    def _cache_fit(self) -> CacheFit:
        if isinstance(self.stored, StoredDraftModel):
            config = self.stored.model_info.config
            shape, layers = layer_shape(config, 0), config.num_hidden_layers
        else:
            assert self.head
            shape, layers = self.head.shape, self.head.cache_layers
        target = self._target_cache() if layers else None
        return target.fit(shape, layers) if target else CacheFit()

    def _target_cache(self) -> TargetCache | None:
        """None only for a head that has not recorded it, and whose target is out of reach."""
        if recorded := self.stored.metadata.get("target_cache"):
            return TargetCache.from_json(recorded, self.stored.name)
        try:
            target = self.open_target()
        except InputError:
            return None
        return TargetCache.of(target.config)


def target_to_give(metadata: Mapping[str, Any], target: str) -> str | None:
    """`target`, unless a drafter with this metadata leads `export` to it from any machine."""
    recorded = metadata.get("target") or {}
    return None if recorded.get("revision") and without_revisions(recorded["name"]) == target else target


def name_in_report(model_info: ModelInfo) -> str:
    """What a report's commands call the target. A report holds no local path."""
    if model_info.gguf:
        return model_info.gguf.public_name
    return without_revisions(model_info.name) if model_info.identity.revision else LOCAL_TARGET


def serving_commands(drafter: Stored | str, chain: int, model_info: ModelInfo) -> dict[str, str]:
    """A report's shell script for each server, by its title. A drafter without weights is given by its name."""
    name = name_in_report(model_info)
    target = MERGED_TARGET if model_info.adapter else name
    target_gguf = name if model_info.gguf else TARGET_GGUF
    if isinstance(drafter, str):
        serving = ServingConfig(find_method(drafter), chain, target, ".", target_gguf=target_gguf)
        scripts = {engine: engine.script(serving) for engine in ENGINES.values() if engine.loads(serving.method)}
    else:
        servable, given = Servable(drafter, lambda: model_info), target_to_give(drafter.metadata, name)
        serving = servable.serving(chain, target, _UNNAMED_HEAD, target_gguf)
        scripts = {engine: engine.export_script(serving, given) for engine in servable.engines()}
    return {
        engine.title: script
        for engine, script in scripts.items()
        if engine.name != "speculators" and (engine.reads_gguf or not model_info.gguf)  # the first is not a server
    }
