"""An export, opened by the importer that opens anyone's head, must be the head that it was made from."""

from dataclasses import asdict
from pathlib import Path

import torch

from drafthead.formats.layouts import Layout
from drafthead.formats.stored import open_stored
from drafthead.formats.stored_head import StoredHead
from drafthead.formats.weights import Tensors
from drafthead.heads.families import family
from drafthead.heads.shape import HeadShape
from drafthead.runtime.errors import RunError

_SIZES_OF_MEDUSA = ("hidden_size", "vocab_size", "draft_vocab_size")


def check_head_files(folder: Path, kind: str, served: Layout) -> None:
    copy = open_stored(str(folder))
    _require(isinstance(copy, StoredHead) and copy.kind == kind, f"it is taken for a {copy.kind}")
    assert isinstance(copy, StoredHead)
    shape = copy.shape(None)
    found = asdict(copy.settings_within(None, None)) | asdict(shape)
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
