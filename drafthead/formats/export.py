"""Write a head for an engine, read it back as a stranger's, and keep it only if the two agree."""

import filecmp
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.engines import GGUF_FILE, TARGET_GGUF, ExportFormat, Serving
from drafthead.formats.head import (
    CONFIG,
    FILES_OF_A_MODEL,
    HEAD_FORMAT,
    SPECIAL_TOKENS,
    head_config,
    head_metadata,
    head_tensors,
    public_template_args,
    record_files,
    recorded_files,
)
from drafthead.formats.layouts import Layout, as_served, convert_to
from drafthead.formats.origin import Origin
from drafthead.formats.portability import (
    borrows_output,
    check_method,
    check_output_layer,
    check_portable,
    engine_kind,
    vocabulary_warning,
)
from drafthead.formats.stored import Stored, StoredHead, open_stored
from drafthead.formats.weights import Tensors
from drafthead.heads.base import Head
from drafthead.heads.families import family
from drafthead.heads.parallel import ParallelHead
from drafthead.heads.shape import HeadShape
from drafthead.model.architecture import MAX_NODES
from drafthead.runtime.errors import InputError, RunError, require
from drafthead.runtime.files import make_folder, read_json, staging, write_json, write_text
from drafthead.runtime.ownership import FILES, Checksums, is_ours, move_in, read_index, refuse_foreign
from drafthead.runtime.progress import warn
from drafthead.runtime.tensor_files import write_tensors

DEFAULT_CHAIN = 3
MERGED_TARGET = "MERGED_TARGET"


@dataclass(frozen=True)
class Export:
    """With no engine, the files are in our own layout."""

    stored: Stored
    origin: Origin
    engine: ExportFormat | None
    chain: int | None = None
    dtype: torch.dtype | None = None  # by default the narrowest that rounds nothing

    def __post_init__(self) -> None:
        """Refuses all that the engine cannot represent."""
        if self.engine and self.head:
            check_portable(self.engine, self.head.settings, self.head.shape, self.origin.model_type)
            if self.stored.is_imported:
                check_output_layer(self.engine, self.head, self.origin.model_info)
        elif self.engine:
            check_method(self.engine, self.stored.head_type)
        copies_files = not self.head and not (self.engine and self.engine.reads_gguf)
        require(not (self.dtype and copies_files), "A draft model is copied as it is stored. Leave --dtype out.")
        longest = self._block or MAX_NODES
        require(
            self.chain is None or 1 <= self.chain <= longest, f"chain must be from 1 to {longest}, not {self.chain}."
        )

    @classmethod
    def open(
        cls,
        name: str,
        target: str | None = None,
        engine: ExportFormat | None = None,
        chain: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Export":
        """Open the drafter `name`. Without a `target`, the one that the drafter records is used."""
        stored = open_stored(name)
        return cls(stored, Origin(stored, target), engine, chain, dtype)

    @cached_property
    def head(self) -> Head | None:
        if not isinstance(self.stored, StoredHead):
            return None
        return self.stored.load(None if self.stored.is_native else self.origin.model_info)

    @property
    def _block(self) -> int | None:
        return self.head.settings.steps if isinstance(self.head, ParallelHead) else None

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The `drafthead` entry, without the user's own text. A head from elsewhere gains one."""
        if self.head and not self.stored.metadata:
            return head_metadata(self.head, self.origin.model_info, {}, {}) | {"imported": True}
        metadata = {key: value for key, value in self.stored.metadata.items() if key not in ("layout", FILES)}
        arguments = metadata.get("template_args", {})
        metadata["template_args"] = public_template_args(arguments)
        if withheld := sorted(arguments.keys() - metadata["template_args"].keys()):
            metadata["withheld_template_args"] = withheld
        return metadata

    def serving(self, head: str, target_gguf: str = TARGET_GGUF, shared: bool = False) -> Serving:
        """What is to be `shared` names no local target."""
        origin = self.origin
        target = MERGED_TARGET if origin.is_adapter else origin.shared_name if shared else origin.name
        kind, taps = (engine_kind(self.head.settings), self.head.taps) if self.head else (self.stored.head_type, ())
        return Serving(kind, self.chain or self._block or DEFAULT_CHAIN, target, head, taps, target_gguf)

    def suits(self, engine: ExportFormat) -> bool:
        try:
            if self.head:
                check_portable(engine, self.head.settings, self.head.shape, self.origin.model_type)
            check_method(engine, self.serving("").kind)
        except InputError:
            return False
        return True

    def warnings(self) -> list[str]:
        head, engine = self.head, self.engine
        found = [vocabulary_warning(engine, head.settings, head.shape)] if head and engine else []
        if engine and engine.name == "vllm" and self.stored.head_type == "medusa":
            found.append("vLLM has Medusa only up to release 0.32.")
        if engine and engine.name == "sglang" and self.serving("").kind == "dspark" and self.chain:
            found.append("SGLang drafts this head's whole block, whatever --chain says.")
        if engine and self.origin.is_adapter:
            found.append(f"The target is an adapter. Merge it into its base, and put that in place of {MERGED_TARGET}.")
        return [warning for warning in found if warning]

    def write(self, out: Path, serving: Serving, metadata: Mapping[str, Any] | None = None) -> list[Path]:
        """An earlier export in `out` is replaced, once the new one has passed. Nothing else there is touched."""
        require(
            out.resolve() != self.stored.folder.resolve(), f"{out} is the head that is being exported. Change --out."
        )
        make_folder(out, "--out")
        earlier = _earlier_export(out, self.engine)
        metadata = {
            **(self.metadata if metadata is None else metadata),
            **({"layout": self.engine.name} if self.engine else {}),
        }
        if withheld := metadata.get("withheld_template_args"):
            warn(
                f"The template arguments {', '.join(withheld)} hold text, so they are left out of the files. "
                "Whoever uses those must give the same arguments to their engine, or to drafthead's --template-args."
            )
        with staging(out / CONFIG) as staged:
            if isinstance(self.stored, StoredDraftModel):
                self._write_model(self.stored, staged, metadata)
            else:
                self._write_head(staged, serving, metadata)
            for file, text in (self.engine.files(serving) if self.engine else {}).items():
                write_text(staged / file, text)
            record_files(staged)
            # Nothing is lost by replacing a file with the very same bytes, whoever wrote it.
            differing = (path for path in staged.iterdir() if not _is_same_file(path, out / path.name))
            refuse_foreign([out / path.name for path in differing], earlier, "--out")
            for name in earlier.keys() - {CONFIG}:
                if is_ours(out / name, earlier):
                    (out / name).unlink()
            return move_in(staged, out, CONFIG)

    def _write_head(self, folder: Path, serving: Serving, metadata: Mapping[str, Any]) -> None:
        head, engine, origin = self.head, self.engine, self.origin
        assert head and isinstance(self.stored, StoredHead)
        dtype = self.dtype or _narrowest(head)
        tokens = {key: self.stored.config[key] for key in SPECIAL_TOKENS if key in self.stored.config}
        served = written = Layout(head_config(head, dtype) | tokens, head_tensors(head, dtype))
        if not self.stored.is_native:  # SGLang refuses a head whose context is shorter than its target's
            longest = max(head.shape.max_positions, origin.model_info.context)
            served = written = served.changed(max_position_embeddings=longest)
        if engine:
            served = as_served(served, engine, serving.kind, borrows_output(engine, head.settings, head.shape), origin)
            written = served if engine.reads_gguf else convert_to(served, engine, serving, origin)
        write_json(folder / CONFIG, {**written.config, "drafthead": metadata})
        if engine and engine.reads_gguf:
            from drafthead.formats.gguf_head import write_head

            write_head(folder / GGUF_FILE, head.settings.type, written.config, written.tensors, origin.model_info)
        else:
            write_tensors(folder / written.file, written.tensors, {"format": "pt"}, checksum=False)
        check_head_files(folder, head.settings.type, served)

    def _write_model(self, model: StoredDraftModel, folder: Path, metadata: Mapping[str, Any]) -> None:
        require(
            not model.model_info.adapter, f"The draft model {model.name} is an adapter. Merge it into its base first."
        )
        config = read_json(model.folder / CONFIG, "draft model's configuration")
        config.pop("_name_or_path", None)
        write_json(
            folder / CONFIG, {**config, "drafthead": {"format": HEAD_FORMAT, "type": model.head_type, **metadata}}
        )
        if self.engine and self.engine.reads_gguf:
            from drafthead.formats.gguf_file import NAMES, GgufFile, write_model

            dtype = self.dtype or model.model_info.stored_dtype or torch.float32
            tensors = write_model(model.model_info, folder / GGUF_FILE, dtype)
            check_same_tensors(GgufFile(folder / GGUF_FILE).weights(NAMES), tensors)
            return
        assert model.model_info.weight_files  # which downloads them
        for path in {path for pattern in FILES_OF_A_MODEL for path in model.folder.glob(pattern)}:
            if not _is_same_file(path, Path(shutil.copyfile(path, folder / path.name))):
                raise RunError(f"The copy of {path} differs from it. Check the disk.")


def _is_same_file(path: Path, other: Path) -> bool:
    return other.is_file() and not other.is_symlink() and filecmp.cmp(path, other, shallow=False)


def _narrowest(head: Head) -> torch.dtype:
    weights = head.state_dict().values()
    exact = (t for t in (torch.bfloat16, torch.float16) if all(torch.equal(w.to(t).float(), w) for w in weights))
    return next(exact, torch.float32)


def _earlier_export(out: Path, engine: ExportFormat | None) -> Checksums:
    """The files in `out` that an export in the same format wrote. A head that was trained there is no export."""
    config = read_index(out / CONFIG)
    metadata = config.get("drafthead")
    if not (engine and isinstance(metadata, dict) and "layout" in metadata):
        return {}
    require(
        metadata["layout"] == engine.name,
        f"{out} holds an export in the format {metadata['layout']}, which this one would remove. Change --out.",
    )
    return recorded_files(config, [path.name for path in out.iterdir()])


_SIZES_OF_MEDUSA = ("hidden_size", "vocab_size", "draft_vocab_size")


def check_head_files(folder: Path, kind: str, served: Layout) -> None:
    copy = open_stored(str(folder))
    _require(isinstance(copy, StoredHead) and copy.head_type == kind, f"it is taken for a {copy.head_type}")
    assert isinstance(copy, StoredHead)
    shape = copy.shape(None)
    found = asdict(copy.resolve_settings(None, None)) | asdict(shape)
    wanted = asdict(HeadShape.from_config(served.config, shape.target_layers))
    del wanted["own_embedding"]  # which the tensors tell
    if kind == "medusa":
        wanted = {size: wanted[size] for size in _SIZES_OF_MEDUSA}
    for key, value in (wanted | family(kind).stored_settings(served.config)).items():
        _require(found[key] == value, f"its {key} is {found[key]}, not {value}")
    tensors = copy.tensors()
    check_same_tensors(tensors, {name: t for name, t in served.tensors.items() if name != "t2d" or name in tensors})


def check_same_tensors(found: Tensors, wanted: Tensors) -> None:
    for name in sorted(found.keys() | wanted.keys()):
        _require(name in found and name in wanted, f"{name} is {'extra' if name in found else 'missing'}")
        _require(torch.equal(found[name].to(wanted[name].dtype), wanted[name]), f"{name} has other values")


def _require(condition: object, difference: str) -> None:
    if not condition:
        raise RunError(f"The export was read back and differs from its source: {difference}. It was not kept.")
