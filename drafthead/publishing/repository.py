"""A model repository on the Hugging Face Hub that is being published to."""

import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token, hf_hub_url
from huggingface_hub.errors import RepositoryNotFoundError

from drafthead.eval.report import REPORT_FILE
from drafthead.formats.contents import listed_files
from drafthead.formats.head import CONFIG
from drafthead.model import hub
from drafthead.publishing.card import CARD, PLOT, RECIPE
from drafthead.runtime.errors import InputError, RunError, first_line, require
from drafthead.runtime.hashing import file_digest
from drafthead.runtime.ownership import in_the_way, read_index
from drafthead.runtime.progress import say, warn

T = TypeVar("T")

WAITS = (1.0, 2.0, 4.0, 8.0)  # seconds before each further attempt
_LONGEST_WAIT, _PREVIEW_SECONDS = 300.0, 10.0
_BESIDE_THE_HEAD = (CARD, RECIPE, REPORT_FILE, PLOT)
_BUSY = (408, 429, 500, 502, 503, 504)
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


class Repository:
    def __init__(self, repo_id: str, public: bool) -> None:
        self.id, self._public, self._api = repo_id, public, HfApi()
        self.is_private = not public
        self._files: set[str] = set()
        self._ours: set[str] = set()  # those that drafthead published, and that nobody has changed since

    def open(self) -> str:
        """Create it if need be, which alone shows that the token and the name will do. Returns its URL."""
        require(get_token(), f"Publishing to {self.id} needs a Hugging Face token, and there is none. {_LOG_IN}")
        url = str(self._call(lambda: self._api.create_repo(self.id, private=not self._public, exist_ok=True)))
        # One that already exists gets through the above even if it is somebody else's.
        self._call(lambda: _if_offered(lambda: self._api.auth_check(self.id, write=True)))
        info = self._call(lambda: _if_offered(lambda: self._api.model_info(self.id)))
        require(
            info and info.private is not None and info.siblings is not None,
            f"The Hub does not say whether {self.id} is private and what it holds, so nothing is uploaded. "
            "Check HF_ENDPOINT: a mirror may not be able to tell.",
        )
        self._call(lambda: self._examine(info))
        if self.is_private and self._public:
            warn(f"{self.id} exists and keeps its visibility: it is private.")
        return url

    def preview(self, names: Collection[str]) -> str:
        """What publishing these files would meet, in a sentence. It only reads, and no failure is an error."""
        unknown = f"drafthead does not know whether {self.id} exists, or whether it is public"
        if not get_token():
            return f"Without a Hugging Face token, {unknown}."
        try:
            self._examine(self._api.model_info(self.id, timeout=_PREVIEW_SECONDS))
            self._refuse_foreign(names)
        except InputError as refusal:
            return f"{self.id} exists and is {self.visibility}. Publishing would be refused: {refusal}"
        except RepositoryNotFoundError as error:
            if _status(error) != 404:
                return f"The Hub does not accept the token, so {unknown}."
            return f"{self.id} does not exist, as far as this token can see. It would be created as {self.visibility}."
        except Exception as error:
            return f"The Hub did not answer ({first_line(error)}), so {unknown}."
        return f"{self.id} exists and is {self.visibility}."

    @property
    def visibility(self) -> str:
        return "private" if self.is_private else "public"

    def _examine(self, info: Any) -> None:
        self.is_private, self._files = bool(info.private), {file.rfilename for file in info.siblings}
        require(
            self.is_private or self._public,
            f"{self.id} is public, so everyone would see this head. Add --public (publish.public=true in a run), "
            "or name a private repository.",
        )
        with tempfile.TemporaryDirectory() as cache:

            def download(name: str) -> Path:
                return Path(str(self._api.hf_hub_download(self.id, name, cache_dir=cache))).resolve()

            def is_unchanged(name: str, checksum: str) -> bool:
                """A large file's ETag is its SHA-256, which saves the download."""
                etag = self._api.get_hf_file_metadata(url=hf_hub_url(self.id, name)).etag or ""
                return etag.startswith(checksum) or file_digest(download(name)) == checksum

            config = read_index(download(CONFIG)) if CONFIG in self._files else {}
            listed = listed_files(config, self._files, unrecorded=_BESIDE_THE_HEAD)
            self._ours = {name for name, checksum in listed.items() if not checksum or is_unchanged(name, checksum)}
        # Even without a clash of names, a config.json beside another model or an adapter changes how that loads.
        others = sorted(name for name in self._files if not name.startswith((".", "LICENSE")))
        require(
            "drafthead" in config or not others,
            f"{self.id} holds files that drafthead did not publish, such as {''.join(others[:1])}. "
            "Name a new or an empty repository.",
        )
        self._refuse_foreign(listed.keys() | {CONFIG, CARD, RECIPE})

    def _refuse_foreign(self, names: Collection[str]) -> None:
        if taken := sorted(self._files.intersection(names) - self._ours):
            raise in_the_way((f"{self.id}/{name}" for name in taken), "name another repository")

    def commit(self, files: Sequence[Path], message: str) -> None:
        """One commit, or none if nothing differs. Files of the earlier publication go, unless they come again."""
        self._refuse_foreign([path.name for path in files])
        if stale := sorted(self._ours - {path.name for path in files}):
            say(f"Removing {', '.join(stale)} of the earlier publication. The repository's history keeps them.")
        say(f"Uploading {sum(path.stat().st_size for path in files) / 1e6:,.1f} MB.")

        def attempt() -> None:
            operations: list[Any] = [CommitOperationAdd(path.name, path) for path in files]
            if stale:  # an attempt whose answer was lost may have removed them already
                left = {file.rfilename for file in self._api.model_info(self.id).siblings or ()}
                operations += [CommitOperationDelete(name) for name in stale if name in left]
            self._api.create_commit(self.id, operations, commit_message=message)

        def by_any_transfer() -> None:
            try:
                attempt()
            except Exception as error:
                if constants.HF_HUB_DISABLE_XET or "xet" not in str(error).lower() or _status(error) in (401, 403):
                    raise
                with _without_xet():  # mirrors and proxies often lack it, and the client does not fall back
                    attempt()

        self._call(by_any_transfer)

    def _call(self, request: Callable[[], T]) -> T:
        for wait in (*WAITS, None):
            try:
                return request()
            except InputError:
                raise
            except Exception as error:
                trouble = self._trouble(error)
                if wait is None or (wait := max(wait, _asked_wait(error))) > _LONGEST_WAIT:
                    raise RunError(f"Could not publish to {self.id}: {trouble}. Run the same command later.") from None
            say(f"Publishing: {trouble}. Trying again in {wait:g} s.")
            time.sleep(wait)
        raise AssertionError

    def _trouble(self, error: Exception) -> str:
        """Words for a failure that may pass. Any other is raised."""
        status = _status(error)
        if status in _BUSY:
            return "the Hub's rate limit was reached" if status == 429 else f"the Hub answered with status {status}"
        if status == 401:
            raise InputError(f"The Hub does not accept the token for {self.id}. {_LOG_IN}") from None
        if status in (403, 404):
            raise InputError(
                f"The token has no permission to write to {self.id} (status {status}). Check the owner's name, and "
                "that the token may write there."
            ) from None
        if status is not None or str(error).startswith("Invalid metadata"):
            reason = getattr(error, "server_message", None) or " ".join(str(error).split())[:300]
            raise InputError(f"The Hub refused to publish {self.id}: {reason}") from None
        require(not constants.HF_HUB_OFFLINE, "Publishing needs the network, and HF_HUB_OFFLINE is set. Unset it.")
        if hub.is_connection_error(error) or isinstance(error, JSONDecodeError):
            return f"the connection to the Hub failed ({first_line(error)})"
        raise error


def _response(error: BaseException) -> Any:
    return next((r for cause in hub.causes(error) if (r := getattr(cause, "response", None)) is not None), None)


def _status(error: BaseException) -> int | None:
    response = _response(error)
    return None if response is None else int(response.status_code)


def _asked_wait(error: BaseException) -> float:
    response = _response(error)
    seconds = "" if response is None else response.headers.get("Retry-After", "")
    return float(seconds) if seconds.isdecimal() else 0.0


def _if_offered(request: Callable[[], T]) -> T | None:
    """None if the endpoint, such as a mirror, lacks that route."""
    try:
        return request()
    except Exception as error:
        if _status(error) in (404, 405, 501):
            return None
        raise


@contextmanager
def _without_xet() -> Iterator[None]:
    constants.HF_HUB_DISABLE_XET = True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_XET = False
