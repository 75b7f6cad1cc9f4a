"""Find a model's files, in a folder or on the Hugging Face Hub."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from tqdm.auto import tqdm

from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import user_path
from drafthead.runtime.progress import Progress

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
WEIGHT_FILES = ("model*.safetensors",)
_BYTES_PER_MB = 10**6


def locate(name: str, role: str) -> tuple[Path, str | None]:
    """The folder that holds all of a model but its weights, and the commit if it came from the Hub."""
    require(name.strip(), f"The {role} is empty. Name a folder or a Hub id.")
    folder = user_path(name)
    if folder.exists():
        require(folder.is_dir(), f"The {role} {name} is a file. Name the folder that holds config.json.")
        return folder, None
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        raise InputError(f"The {role} {name} is not a folder, and not a Hub id (owner/name) either.") from None
    folder = _download(name, role, None, SMALL_FILES, _Silent)
    return folder, folder.name


class _Silent(tqdm):  # type: ignore[type-arg]
    """In place of the Hub client's own bars, which it draws even for files that it already has."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})


def download_weights(name: str, role: str, revision: str, files: Sequence[str] = WEIGHT_FILES) -> None:
    with Progress(f"Downloading {name}", 0, "MB") as progress:

        class Relay(_Silent):
            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                if self.unit == "B" and self.total:
                    progress.total = max(progress.total, int(self.total) // _BYTES_PER_MB)
                    progress.advance(max(int(self.n) // _BYTES_PER_MB - progress.done, 0))

        _download(name, role, revision, files, Relay)


def _download(name: str, role: str, revision: str | None, files: Sequence[str], bars: type[_Silent]) -> Path:
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=list(files), ignore_patterns="*/*", tqdm_class=bars
            )
        )
    except errors.GatedRepoError:
        raise InputError(
            f"The {role} {name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then log in with `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"The {role} {name} is neither a folder nor a model on the Hugging Face Hub. "
            "Check the spelling; for a private model, log in with `hf auth login`."
        ) from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__ or error
        response = getattr(cause, "response", None)
        answer = f"status {response.status_code}" if response is not None else first_line(cause)
        raise InputError(
            f"The {role} {name} is not a folder, and the Hugging Face Hub did not deliver it ({answer}). "
            "Check the spelling and the connection; for a gated or private model, log in with `hf auth login`."
        ) from None
