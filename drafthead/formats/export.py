"""Exporting a drafter: write it for an engine, read it back with the importer, and keep it only if the two agree."""

import filecmp
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.engines import GGUF_FILE, WEIGHTS, ExportFormat, Method, ServingConfig
from drafthead.formats.families import family_format
from drafthead.formats.head import (
    CONFIG,
    DRAFT_MODEL_FILES,
    HEAD_FORMAT,
    SPECIAL_TOKENS,
    changed_weights,
    head_layout,
    head_metadata,
    public_template_args,
    record_files,
    recorded_files,
)
from drafthead.formats.layouts import OUTPUT, Destination, Layout
from drafthead.formats.mtp_module import StoredModule
from drafthead.formats.origin import Origin
from drafthead.formats.portability import uses_target_output, vocabulary_warning
from drafthead.formats.servable import MERGED_TARGET, ORIGINAL, Servable
from drafthead.formats.stored import Stored, StoredHead, open_stored
from drafthead.formats.weights import Tensors
from drafthead.heads.base import Head
from drafthead.heads.layers import Attention
from drafthead.heads.shape import HeadShape
from drafthead.runtime.errors import InputError, RunError, require
from drafthead.runtime.files import make_folder, read_json, staging, write_json, write_text
from drafthead.runtime.ownership import FILES, Checksums, is_ours, move_in, read_index, refuse_foreign
from drafthead.runtime.progress import warn
from drafthead.runtime.tensor_files import write_tensors


@dataclass(frozen=True)
class Export:
    """A stored drafter on its way to an engine. Building one refuses anything that the engine cannot represent."""

    stored: Stored
    origin: Origin
    engine: ExportFormat | None  # None keeps drafthead's own layout
    chain: int | None = None  # draft tokens per round in the serving command
    dtype: torch.dtype | None = None  # by default the narrowest type that rounds nothing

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
        from drafthead.formats.mtp_export import ModuleExport, open_module  # it extends this class

        stored = open_module(name, target) or open_stored(name)
        if changed := changed_weights(stored.folder, stored.metadata):
            raise InputError(
                f"{changed} is damaged, or was changed after drafthead wrote it. Copy or train the head again. "
                f"If the change is yours, remove drafthead.{FILES} from its {CONFIG}."
            )
        kind = ModuleExport if isinstance(stored, StoredModule) else cls
        return kind(stored, Origin(stored, target), engine, chain, dtype)

    def __post_init__(self) -> None:
        if self.engine:
            self.servable.check(self.engine)
        elif isinstance(self.stored, StoredDraftModel):
            self.stored.check_exportable(as_gguf=False)
        copies_files = not self.head and not self.is_gguf
        require(not (self.dtype and copies_files), "A draft model is copied as it is stored. Leave --dtype out.")
        self._check_chain()

    def _check_chain(self) -> None:
        longest = self.longest_chain
        require(
            self.chain is None or 1 <= self.chain <= longest, f"chain must be from 1 to {longest}, not {self.chain}."
        )

    @cached_property
    def servable(self) -> Servable:
        return Servable(self.stored, lambda: self.origin.model_info)

    @property
    def head(self) -> Head | None:
        """The loaded head, or None for a draft model."""
        return self.servable.head

    @property
    def method(self) -> Method:
        return self.servable.method

    @property
    def longest_chain(self) -> int:
        return self.servable.longest_chain

    @property
    def is_gguf(self) -> bool:
        return bool(self.engine and self.engine.reads_gguf)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The `drafthead` entry of config.json, without the user's own text. Another project's head gets a new one."""
        if not self.stored.metadata and self.head:
            return head_metadata(self.head, self.origin.model_info, {}, {}) | {"imported": True}
        metadata = {key: value for key, value in self.stored.metadata.items() if key not in ("layout", FILES)}
        arguments = metadata.get("template_args", {})
        metadata["template_args"] = public_template_args(arguments)
        if withheld := sorted(arguments.keys() - metadata["template_args"].keys()):
            metadata["withheld_template_args"] = withheld
        return metadata

    def serving(self, head: str, target_gguf: str | None = None, shared: bool = False) -> ServingConfig:
        """How to serve the export from the folder or Hub id `head`. A `shared` command names no local target."""
        origin = self.origin
        target = MERGED_TARGET if origin.is_adapter else origin.shared_name if shared else origin.name
        target_gguf = target_gguf or origin.gguf_name(self.engine, shared)
        return self.servable.serving(self.chain, ORIGINAL if origin.is_gguf else target, head, target_gguf, shared)

    def holds_tokenizer(self, serving: ServingConfig) -> bool:
        """A local target's chat template may hold the user's own text, so it is never shared."""
        return bool(self.engine and self.engine.needs_tokenizer and (self.origin.is_on_hub or not serving.shared))

    def warnings(self) -> list[str]:
        if not (engine := self.engine):
            return []
        found = [vocabulary_warning(engine, self.head.settings, self.head.shape)] if self.head else []
        found += family_format(self.stored.head_type).warnings(engine.name) + engine.warnings(self.serving(""))
        if self.servable.is_approximated(engine):
            found.append(
                f"{engine.title} has no norm_before_residual, so the export has that norm in another place, and its "
                "drafts differ a little from the head's. `drafthead eval` on the export measures them."
            )
        if self.origin.is_adapter:
            found.append(f"The target is an adapter. Merge it into its base, and put that in place of {MERGED_TARGET}.")
        if self.origin.is_gguf and not engine.reads_gguf:
            found.append(f"The target is a GGUF file. Put the checkpoint that it was made from in place of {ORIGINAL}.")
        return [warning for warning in found if warning]

    def write(self, out: Path, serving: ServingConfig, metadata: Mapping[str, Any] | None = None) -> list[Path]:
        """Write the files. An earlier export in `out` is replaced once the new one has passed; other files stay."""
        require(
            out.resolve() != self.stored.folder.resolve(), f"{out} is the head that is being exported. Change --out."
        )
        make_folder(out, "--out")
        earlier = dict(_earlier_export(out, self.engine))
        metadata = dict(self.metadata if metadata is None else metadata)
        if self.engine:
            metadata["layout"] = self.engine.name
        if withheld := metadata.get("withheld_template_args"):
            warn(
                f"The template arguments {', '.join(withheld)} hold text, so they are left out of the files. "
                "Whoever uses those must give the same arguments to their engine, or to drafthead's --template-args."
            )
        with staging(out / CONFIG) as staged:
            if isinstance(self.stored, StoredDraftModel):
                self._write_draft_model(self.stored, staged, metadata)
            else:
                self._write_head(self.stored, staged, serving, metadata)
            for file, text in (self.engine.files(serving) if self.engine else {}).items():
                write_text(staged / file, text)
            if self.holds_tokenizer(serving):  # TGI reads the chat template only from tokenizer_config.json
                self.origin.model_info.tokenizer.save_pretrained(staged, save_jinja_files=False)
            record_files(staged)
            if _may_have_been_edited(read_index(out / CONFIG), read_index(staged / CONFIG)):
                earlier.pop(CONFIG, None)
            # Nothing is lost by replacing a file with the very same bytes, whoever wrote it.
            differing = (path for path in staged.iterdir() if not _is_same_file(path, out / path.name))
            refuse_foreign([out / path.name for path in differing], earlier, "--out")
            for name in earlier.keys() - {CONFIG}:
                if is_ours(out / name, earlier):
                    (out / name).unlink()
            return move_in(staged, out, CONFIG)

    def _write_head(
        self, stored: StoredHead, folder: Path, serving: ServingConfig, metadata: Mapping[str, Any]
    ) -> None:
        """`served` is what the engine will compute, in our layout. `written` is the same in the engine's layout."""
        engine, origin = self.engine, self.origin
        head = self.servable.head_in(engine) if engine else self.head
        assert head
        tokens = {key: stored.config[key] for key in SPECIAL_TOKENS if key in stored.config}
        dtype = self.dtype or _narrowest_exact_dtype(head)
        served = head_layout(head, dtype).with_config(**tokens)
        if not stored.is_native:  # SGLang refuses a head whose context is shorter than its target's
            longest = max(head.shape.max_positions, origin.model_info.context)
            served = served.with_config(max_position_embeddings=longest)
        written = served
        if engine:
            family = family_format(stored.head_type)
            to = Destination(engine.name, serving, head.shape.target_layers, lambda: origin.model_info)
            if uses_target_output(engine, head.settings, head.shape):
                served = _without_output_layer(served, head)
            served = family.add_required_tensors(served, to)
            written = served if self.is_gguf else family.convert_to(served, to)
        write_json(folder / CONFIG, {**written.config, "drafthead": metadata})
        weights = folder / (engine.weights_file if engine else WEIGHTS)
        if self.is_gguf:
            from drafthead.formats.gguf_file import write_gguf  # only GGUF needs the gguf package

            write_gguf(weights, stored.head_type, written, origin.model_info, dtype)
        else:
            write_tensors(weights, written.tensors, {"format": "pt"}, checksum=False)
        _check_read_back(folder, head, served)

    def _write_draft_model(self, model: StoredDraftModel, folder: Path, metadata: Mapping[str, Any]) -> None:
        model_info = model.model_info
        config = read_json(model.folder / CONFIG, "draft model's configuration")
        config.pop("_name_or_path", None)
        config["drafthead"] = {"format": HEAD_FORMAT, "type": model.head_type, **metadata}
        write_json(folder / CONFIG, config)
        if self.is_gguf:
            from drafthead.formats.gguf_file import GgufFile, write_model

            tensors = write_model(
                model_info, folder / GGUF_FILE, self.dtype or model_info.stored_dtype or torch.float32
            )
            _check_same_tensors(GgufFile(folder / GGUF_FILE).tensors(), tensors)
            return
        assert model_info.weight_files  # reading this property downloads them
        for path in {path for pattern in DRAFT_MODEL_FILES for path in model.folder.glob(pattern)}:
            if not _is_same_file(path, Path(shutil.copyfile(path, folder / path.name))):
                raise RunError(f"The copy of {path} differs from it. Check the disk.")


def _is_same_file(path: Path, other: Path) -> bool:
    return other.is_file() and not other.is_symlink() and filecmp.cmp(path, other, shallow=False)


def _narrowest_exact_dtype(head: Head) -> torch.dtype:
    weights = head.state_dict().values()
    exact = (t for t in (torch.bfloat16, torch.float16) if all(torch.equal(w.to(t).float(), w) for w in weights))
    return next(exact, torch.float32)


def _without_output_layer(ours: Layout, head: Head) -> Layout:
    """Drop `lm_head` and the draft vocabulary. Any other output layer gets rows of zeros for the added tokens."""
    tensors = {name: tensor for name, tensor in ours.tensors.items() if name not in (OUTPUT, "d2t", "t2d")}
    for name in head.output_weight_names() & tensors.keys():
        zeros = tensors[name].new_zeros(head.shape.vocab_size, tensors[name].shape[1])
        tensors[name] = zeros.index_copy(0, head.vocabulary, tensors[name])
    return Layout(ours.config, tensors).with_config(draft_vocab_size=head.shape.vocab_size)


def _earlier_export(out: Path, engine: ExportFormat | None) -> Checksums:
    """The files in `out` that an export in the same format wrote. A head that was trained there is not an export."""
    config = read_index(out / CONFIG)
    metadata = config.get("drafthead")
    if not (engine and isinstance(metadata, dict) and "layout" in metadata):
        return {}
    require(
        metadata["layout"] == engine.name,
        f"{out} holds an export in the format {metadata['layout']}, which this one would remove. Change --out.",
    )
    return recorded_files(config, [path.name for path in out.iterdir()])


def _may_have_been_edited(earlier: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """An earlier config.json without checksums is known to be unedited only if it has the new one's settings."""
    metadata = earlier.get("drafthead")
    return isinstance(metadata, dict) and FILES not in metadata and {**earlier, "drafthead": new["drafthead"]} != new


def _check_read_back(folder: Path, head: Head, served: Layout) -> None:
    """Import the export in `folder` like any other project's head, and compare the result with `served`."""
    copy = open_stored(str(folder))
    _require_same(copy.head_type == head.settings.type, f"it is taken for a {copy.head_type}")
    assert isinstance(copy, StoredHead)
    found = asdict(copy.resolve_settings(None, None)) | asdict(copy.shape(None))
    expected = asdict(HeadShape.from_config(served.config, head.shape.target_layers))
    del expected["own_embedding"]  # it follows from the tensors, which are compared below
    if not any(isinstance(module, Attention) for module in head.modules()):  # the other sizes are then not stored
        expected = {size: expected[size] for size in ("hidden_size", "vocab_size", "draft_vocab_size")}
    for key, value in (expected | head.stored_settings(served.config)).items():
        _require_same(found[key] == value, f"its {key} is {found[key]}, not {value}")
    tensors = copy.tensors()  # GGUF has no `t2d`, which only repeats `d2t`
    _check_same_tensors(tensors, {name: t for name, t in served.tensors.items() if name != "t2d" or name in tensors})


def _check_same_tensors(found: Tensors, expected: Tensors) -> None:
    for name in sorted(found.keys() | expected.keys()):
        _require_same(name in found and name in expected, f"{name} is {'extra' if name in found else 'missing'}")
        _require_same(torch.equal(found[name].to(expected[name].dtype), expected[name]), f"{name} has other values")


def _require_same(condition: object, difference: str) -> None:
    if not condition:
        raise RunError(f"The export was read back and differs from its source: {difference}. It was not kept.")
