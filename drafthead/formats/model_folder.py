"""A copy of a model's folder in which some tensors have other values. Unchanged shards are linked, and not copied."""

import filecmp
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import constants
from safetensors import safe_open
from torch import Tensor

from drafthead.model import hub
from drafthead.model.info import ModelInfo
from drafthead.model.mtp_tensors import INDEX, SINGLE_FILE, tensor_files
from drafthead.runtime.errors import RunError, require
from drafthead.runtime.files import make_folder, read_json, staging, write_json, write_text
from drafthead.runtime.hashing import file_digest
from drafthead.runtime.ownership import FILES, in_the_way, is_ours, move_in, read_index
from drafthead.runtime.progress import say
from drafthead.runtime.tensor_files import is_whole_tensor_file, overwrite_tensors, write_tensors

RECORD = "drafthead.json"  # lists the files that an export wrote, since config.json stays the model's own
_ADDED_SHARD, _RENAMED_SINGLE_FILE = "model-mtp.safetensors", "model-00001-of-00001.safetensors"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx")


def check_destination(out: Path, model_info: ModelInfo, option: str = "--out") -> None:
    """Other programs trust these two folders to hold the model as it was published."""
    folders = {"the target's own folder": model_info.folder, "the Hub's cache": Path(constants.HF_HUB_CACHE)}
    for what, folder in folders.items():
        require(
            not out.resolve().is_relative_to(folder.resolve()),
            f"{out} lies in {what}, which an export never changes. Change {option}.",
        )


def write_model_folder(
    model_info: ModelInfo, tensors: Mapping[str, Tensor], out: Path, texts: Mapping[str, str]
) -> list[Path]:
    """Write the model with these `tensors`, of which it has all or none, and with the text files `texts`.

    Returns the files that are no links. An earlier export of the same model is replaced, and other files stay.
    """
    check_destination(out, model_info)
    files = tensor_files(model_info)
    shards = {path.name: path for path in sorted(set(files.values()))}
    if model_info.revision:
        hub.download_weights(model_info.base.name, model_info.role, model_info.revision, list(shards))
    for path in shards.values():
        require(is_whole_tensor_file(path), f"{path} is missing, truncated or damaged. Copy the model again.")
    make_folder(out, "--out")
    with staging(out / RECORD) as staged:
        for path in model_info.folder.iterdir():
            if path.is_file() and not (path.name.startswith(".") or path.name == RECORD or _holds_weights(path)):
                shutil.copyfile(path, staged / path.name)
        if tensors.keys().isdisjoint(files):
            shards = _add_shard(tensors, files, shards, staged)
        else:
            _rewrite_shards(tensors, files, staged)
        for name, text in texts.items():
            write_text(staged / name, text)
        written = {path.name: file_digest(path) for path in sorted(staged.iterdir())}
        linked = {name: path for name, path in shards.items() if name not in written}
        is_hard = [_link(path, staged / name) for name, path in linked.items()]
        write_json(staged / RECORD, {"format": 1, FILES: written})
        _make_way(staged, out, shards)
        move_in(staged, out, RECORD)
    if linked:
        kind = "hard links" if all(is_hard) else "symbolic links, so the target must stay where it is"
        say(f"Unchanged shards take no space: {len(linked):,} of {len(shards):,} are {kind}.")
    return [out / name for name in written]


def _holds_weights(path: Path) -> bool:
    """Weights in another form would still have the old module, and some loader might prefer them."""
    return path.name.removesuffix(".index.json").endswith(_WEIGHT_SUFFIXES) and path.name != INDEX


def _rewrite_shards(tensors: Mapping[str, Tensor], files: Mapping[str, Path], folder: Path) -> None:
    for source in {files[name] for name in tensors}:
        own = {name: tensor for name, tensor in tensors.items() if files[name] == source}
        overwrite_tensors(copy := Path(shutil.copyfile(source, folder / source.name)), own)
        _check_read_back(copy, own)


def _add_shard(
    tensors: Mapping[str, Tensor], files: Mapping[str, Path], shards: Mapping[str, Path], folder: Path
) -> dict[str, Path]:
    """Returns the model's shards by their new names. transformers would read a single file and pass over the index."""
    write_tensors(folder / _ADDED_SHARD, tensors, {"format": "pt"}, checksum=False)
    _check_read_back(folder / _ADDED_SHARD, tensors)
    names = {name: _RENAMED_SINGLE_FILE if name == SINGLE_FILE else name for name in shards}
    weight_map = {name: names[path.name] for name, path in files.items()} | dict.fromkeys(tensors, _ADDED_SHARD)
    metadata = read_json(folder / INDEX, "shard index").get("metadata") if (folder / INDEX).is_file() else None
    size = sum(path.stat().st_size for path in (*shards.values(), folder / _ADDED_SHARD))
    write_json(folder / INDEX, {"metadata": {**(metadata or {}), "total_size": size}, "weight_map": weight_map})
    return {names[name]: path for name, path in shards.items()}


def _check_read_back(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with safe_open(path, "pt") as file:
        for name, tensor in tensors.items():
            if not torch.equal(*(each.flatten().view(torch.uint8) for each in (file.get_tensor(name), tensor))):
                raise RunError(f"The export was read back, and its {name} has other values. It was not kept.")


def _link(source: Path, link: Path) -> bool:
    """Returns whether the link is a hard one, which outlives its source but cannot cross file systems."""
    try:
        link.hardlink_to(source.resolve())
    except OSError:
        link.symlink_to(source.resolve())
        return False
    return True


def _make_way(staged: Path, out: Path, shards: Mapping[str, Path]) -> None:
    """Refuse to replace a file of the user's, or to leave other weights beside the new ones. Remove what is stale."""
    earlier = read_index(out / RECORD).get(FILES)
    earlier = {**earlier, RECORD: None} if isinstance(earlier, dict) else {}

    def is_replaceable(path: Path) -> bool:
        new = shards.get(path.name) if path.name in shards else staged / path.name
        if new and path.is_file() and new.is_file() and (path.samefile(new) or filecmp.cmp(path, new, shallow=False)):
            return True
        return is_ours(path, earlier)

    present = [path for path in sorted(out.iterdir()) if os.path.lexists(staged / path.name) or _holds_weights(path)]
    if taken := [path for path in present if not is_replaceable(path)]:
        raise in_the_way(taken, "change --out")
    for path in list(out.iterdir()):
        if not os.path.lexists(staged / path.name) and is_ours(path, earlier):
            path.unlink()
