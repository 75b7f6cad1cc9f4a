"""Find a model's files, in a folder or on the Hugging Face Hub."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, metadata_load, snapshot_download
from huggingface_hub.utils import filter_repo_objects, validate_repo_id  # type: ignore[attr-defined]
from tqdm.auto import tqdm

from drafthead.model.gguf.names import hub_file
from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import user_path
from drafthead.runtime.memo import Memo
from drafthead.runtime.progress import Progress

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
WEIGHT_FILES = ("model*.safetensors",)
_BYTES_PER_MB = 10**6


def locate(name: str, role: str) -> tuple[Path, str | None]:
    """Return a model's folder, and its commit if it is on the Hub. All files but the weights are downloaded."""
    require(name.strip(), f"The {role} is empty. Name a folder or a Hub id.")
    folder = user_path(name)
    if folder.exists():
        require(folder.is_dir(), f"The {role} {name} is a file. Name the folder that holds config.json.")
        return folder, None
    require(
        is_id(name) and ":" not in name,
        f"The {role} {name} is not a folder, and not a Hub id (owner/name[@revision]) either.",
    )
    folder = _download(name, role, None, SMALL_FILES, _Silent)
    return folder, folder.name


def local_folders(name: str) -> list[Path]:
    """The folder of this name, or the cached revisions of this Hub id. Nothing is downloaded."""
    if is_id(name):
        return sorted(Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").glob("snapshots/*"))
    return [user_path(name)] if name else []


def weight_files_in(folder: Path) -> list[Path]:
    return sorted(file for pattern in WEIGHT_FILES for file in folder.glob(pattern))


def split_revision(name: str) -> tuple[str, str | None]:
    """`owner/name@revision` names a branch, a tag or a commit. A folder's name is never split."""
    repo_id, _, revision = name.partition("@")
    return (repo_id, revision) if revision and is_id(name) else (name, None)


def is_id(name: str) -> bool:
    """Whether `name` will be looked for on the Hub. In `owner/name:QUANT`, the last part picks a GGUF file."""
    repo_id, at, revision = name.partition("@")
    repo_id = with_file[0] if (with_file := hub_file(repo_id)) else repo_id
    return is_valid_id(repo_id) and bool(revision or not at) and not os.path.exists(user_path(name))  # noqa: PTH110 (never raises)


def is_valid_id(repo_id: str) -> bool:
    try:
        validate_repo_id(repo_id)
    except errors.HFValidationError:
        return False
    return True


def license_of(name: str, folder: Path, revision: str | None) -> str | None:
    """The licence on the model's card, if the card names it by one of the Hub's identifiers."""
    with suppress(Exception):  # the licence is optional, so no failure to fetch or parse the card may end a run
        if revision:
            _download(name, "model", revision, ["README.md"], _Silent)
        return known_license((metadata_load(folder / "README.md") or {})["license"])
    return None


def known_license(stated: object) -> str | None:
    return stated if isinstance(stated, str) and stated != "other" and re.fullmatch(r"[a-z0-9.+-]+", stated) else None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def is_connection_error(error: BaseException) -> bool:
    """Exception classes are compared by name, because huggingface_hub's releases use different HTTP libraries."""
    names = {kind.__name__ for cause in causes(error) for kind in type(cause).__mro__}
    return bool(names & {"TransportError", "ConnectionError", "TimeoutError"})


class _Silent(tqdm):  # type: ignore[type-arg]
    """A progress bar that prints nothing. huggingface_hub would draw its own even for files that are cached."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})


def list_files(name: str, role: str) -> list[str]:
    """The paths of a repository's files. If the Hub does not answer, they are those in the cache."""
    repo_id, revision = split_revision(name)
    with suppress(Exception):  # the download explains any failure that the cache does not make up for
        return HfApi().list_repo_files(repo_id, revision=revision)
    folder = _download(name, role, None, (), _Silent)
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def download_weights(name: str, role: str, revision: str | None, files: Sequence[str] = WEIGHT_FILES) -> Path:
    """Returns the folder of the commit."""
    with Progress(f"Downloading {name}", 0, "MB") as progress:

        class Relay(_Silent):
            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                if self.unit == "B" and self.total:
                    progress.total = max(progress.total, int(self.total) // _BYTES_PER_MB)
                    progress.advance(max(int(self.n) // _BYTES_PER_MB - progress.done, 0))

        return _download(name, role, revision, files, Relay)


def _snapshot(name: str, commit: str | None, files: Sequence[str], bars: type[_Silent]) -> Path:
    """A commit never changes, so the Hub is not asked again while all the files that it listed for one are cached."""
    api, (repo_id, asked) = HfApi(), split_revision(name)
    revision = commit or asked
    memo = Memo("snapshot", [str(constants.HF_HUB_CACHE), constants.ENDPOINT, repo_id, revision, list(files)])
    if (known := memo.read()) and all(Path(known["folder"], file).is_file() for file in known["files"]):
        return Path(known["folder"])
    wanted: dict[str, Any] = {"allow_patterns": list(files), "ignore_patterns": [] if "/" in "".join(files) else "*/*"}
    resolved, listed = _listing(api, repo_id, revision)
    expected = list(filter_repo_objects(listed or (), **wanted))
    if resolved and listed is None:
        # If the commit itself was asked for, only the default branch can be listed, and it may have newer files.
        listed = api.list_repo_files(repo_id, revision=None if asked == resolved else asked)
        for file in filter_repo_objects(listed, **wanted):
            with suppress(errors.RemoteEntryNotFoundError):
                api.hf_hub_download(repo_id, file, revision=resolved, tqdm_class=bars)
                expected.append(file)
    folder = Path(snapshot_download(repo_id, revision=revision, tqdm_class=bars, **wanted))
    if expected and revision == resolved:
        memo.write({"folder": str(folder), "files": expected})
    return folder


def _listing(api: HfApi, repo_id: str, revision: str | None) -> tuple[str | None, list[str] | None]:
    """The revision's commit, and its files unless the endpoint is a mirror that lists only by branch.

    From such a mirror `snapshot_download` fetches nothing, and returns whichever files happen to be cached. Any other
    failure gives no commit, and is left for it to explain, or to answer from the cache.
    """
    if constants.HF_HUB_OFFLINE:
        return None, None
    commit = None
    try:
        commit = api.resolve_revision(repo_id, revision=revision).resolved
        return commit, [entry.path for entry in api.list_repo_tree(repo_id, revision=commit, recursive=True)]
    except Exception as error:
        is_unlisted = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
        return commit if is_unlisted else None, None


def _download(name: str, role: str, revision: str | None, files: Sequence[str], bars: type[_Silent]) -> Path:
    repo_id, asked = split_revision(name)
    try:
        return _snapshot(name, revision, files, bars)
    except errors.GatedRepoError:
        raise InputError(
            f"The {role} {name} is gated. Accept its terms at https://huggingface.co/{repo_id}, "
            "then log in with `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"The {role} {repo_id} has no revision {revision or asked}. Check its spelling.") from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"The {role} {name} is neither a folder nor a model on the Hugging Face Hub. "
            "Check the spelling; for a private model, log in with `hf auth login`."
        ) from None
    except Exception as error:
        if not (
            isinstance(error, errors.HfHubHTTPError | errors.LocalEntryNotFoundError) or is_connection_error(error)
        ):
            raise
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
        response = getattr(cause, "response", None)
        answer = f"status {response.status_code}" if response is not None else first_line(cause)
        raise InputError(
            f"The {role} {name} is not a folder, and the Hugging Face Hub did not deliver it ({answer}). "
            "Check the spelling and the connection; for a gated or private model, log in with `hf auth login`."
        ) from None
