"""Find a GGUF model: a file, `OWNER/NAME:QUANT` on the Hub, or a model that Ollama has on disk."""

import glob
import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from drafthead.model import hub
from drafthead.model.gguf.names import OLLAMA, hub_file
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import read_json, user_path

_OLLAMA_NAME = re.compile(r"((?:\w[\w.-]*(?::\d+)?/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?")
_OLLAMA_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # the second is the Linux service's
_OLLAMA_DEFAULTS = ("registry.ollama.ai", "library")
_OLLAMA_LAYER = "application/vnd.ollama.image."
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
_COMPANIONS = re.compile(r"mmproj|imatrix|^(mtp|eagle3|dflash)-", re.IGNORECASE)  # files that are no language model


class GgufSource(NamedTuple):
    path: Path  # absolute, with links unresolved, since the parts of a split model are found by name
    public_name: str  # it holds no local path
    revision: str | None = None  # the commit, for a file from the Hub
    ollama_layers: dict[str, Path] | None = None  # the blob of each kind of layer, such as "template"


def names_gguf(name: str) -> bool:
    """Whether `name` stands for a GGUF model. A path that exists wins over any other reading."""
    if os.path.exists(path := user_path(name)):  # noqa: PTH110 (never raises)
        return path.is_file()
    is_ollama = name.startswith((OLLAMA, "hf.co/")) or (":" in name and "/" not in name and "@" not in name)
    return is_ollama or name.lower().endswith(".gguf") or bool(hub_file(hub.split_revision(name)[0]))


def locate(name: str, role: str) -> GgufSource:
    if os.path.isfile(path := user_path(name)):  # noqa: PTH113 (never raises)
        return GgufSource(path.absolute(), path.name)
    unpinned, revision = hub.split_revision(name)
    if on_hub := hub_file(unpinned):
        return _from_hub(*on_hub, revision, role)
    require(not name.lower().endswith(".gguf"), f"The {role} {name} does not exist. Check the path.")
    return _from_ollama(name.removeprefix(OLLAMA), role)


def _from_hub(repo_id: str, quantization: str, revision: str | None, role: str) -> GgufSource:
    from drafthead.model.gguf.reader import part_names  # it imports the gguf package, which other targets do not need

    repository = f"{repo_id}@{revision}" if revision else repo_id
    file = _pick_file(hub.list_files(repository, role), quantization, f"The {role} {repo_id}")
    folder = hub.download_weights(repository, role, None, [glob.escape(part) for part in part_names(file)])
    return GgufSource(folder / file, f"{repo_id}:{quantization}", folder.name)


def _pick_file(files: list[str], quantization: str, subject: str) -> str:
    """The file whose name has the `quantization` as a word of its own, preferably the last, or that has this name."""
    models = [
        file
        for file in sorted(files)
        if file.lower().endswith(".gguf") and not (_LATER_PART.search(file) or _COMPANIONS.search(Path(file).name))
    ]
    word = rf"(^|[-._]){re.escape(quantization)}"
    stems = {file: re.sub(r"(-00001-of-\d{5})?\.gguf$", "", PurePosixPath(file).name) for file in models}
    found = [file for file in models if quantization in (file, PurePosixPath(file).name)]
    for pattern in (rf"{word}$", rf"{word}[-.]"):
        found = found or [file for file in models if re.search(pattern, stems[file], re.IGNORECASE)]
    # Q4_K_M is model-Q4_K_M.gguf even where model-UD-Q4_K_M.gguf lies beside it.
    found = [file for file in found if "-UD-" not in file] or found
    require(models, f"{subject} has no GGUF file. Leave :{quantization} out, or name a repository that has one.")
    require(
        len(found) == 1,
        f"{subject} has {len(found) or 'no'} files for {quantization}. After the colon, put the quantization or the "
        f"name of one of these: {', '.join(PurePosixPath(file).name for file in (found or models)[:40])}.",
    )
    return found[0]


def _from_ollama(name: str, role: str) -> GgufSource:
    """Only Ollama's folder is read. Neither its server nor its registry is asked."""
    if not (parsed := _OLLAMA_NAME.fullmatch(name)):
        raise InputError(f"The {role} {name} is neither a path, a Hub id nor a name that `ollama list` could show.")
    parts, tag = parsed[1].split("/"), parsed[2] or "latest"
    wanted = "/".join([*_OLLAMA_DEFAULTS[: 3 - len(parts)], *parts, tag]).lower()  # Ollama ignores case
    chosen = os.environ.get("OLLAMA_MODELS")
    folders = [user_path(folder).absolute() for folder in ([chosen] if chosen else _OLLAMA_FOLDERS)]
    for folder in filter(os.path.isdir, folders):
        for manifest in sorted(folder.glob("manifests/*/*/*/*")):
            if "/".join(manifest.parts[-4:]).lower() == wanted:
                public_name = f"{OLLAMA}{parsed[1]}:{tag}"
                layers = _ollama_layers(manifest, folder / "blobs", f"The {role} {public_name}")
                return GgufSource(layers["model"], public_name, ollama_layers=layers)
    raise InputError(
        f"The {role} {name} is not among Ollama's models in {' or '.join(map(str, folders))}. Fetch it with "
        f"`ollama pull {name}`, or set OLLAMA_MODELS to the folder that holds it."
    )


def _ollama_layers(manifest: Path, blobs: Path, subject: str) -> dict[str, Path]:
    listed, layers = read_json(manifest, "manifest").get("layers"), dict[str, Path]()
    for layer in listed if isinstance(listed, list) else ():
        digest = re.fullmatch(r"sha256[:-]([0-9a-f]{64})", str(layer.get("digest"))) if type(layer) is dict else None
        if not digest:
            raise InputError(f"{subject} has a damaged manifest, {manifest}. Pull it again.")
        layers.setdefault(str(layer.get("mediaType")).removeprefix(_OLLAMA_LAYER), blobs / f"sha256-{digest[1]}")
    require("model" in layers, f"{subject} has no GGUF file: it may be a cloud model. Use one that Ollama runs here.")
    require(
        "adapter" not in layers,
        f"{subject} has an ADAPTER, which drafthead cannot apply to a GGUF file. Merge it with llama-export-lora.",
    )
    require(layers["model"].is_file(), f"{subject} lacks its weights, {layers['model']}. Pull it again.")
    return layers
