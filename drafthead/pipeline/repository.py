"""A model repository on the Hugging Face Hub that is being published to."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token

from drafthead.model import hub
from drafthead.runtime.errors import InputError, RunError, first_line, require
from drafthead.runtime.progress import say, warn

T = TypeVar("T")

WAITS = (1.0, 2.0, 4.0, 8.0)  # seconds before each further attempt
_LONGEST_WAIT = 300.0
_BUSY = (408, 429, 500, 502, 503, 504)
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


class Repository:
    def __init__(self, repo_id: str, public: bool) -> None:
        """Creates it if need be: only that shows that the token and the name will do."""
        require(get_token(), f"Publishing to {repo_id} needs a Hugging Face token, and there is none. {_LOG_IN}")
        self.id, self._api = repo_id, HfApi()
        self.url = str(self._call(lambda: self._api.create_repo(repo_id, private=not public, exist_ok=True)))
        # One that already exists gets through the above even if it is somebody else's.
        self._call(lambda: _if_offered(lambda: self._api.auth_check(repo_id, write=True)))
        info = self._call(lambda: _if_offered(lambda: self._api.model_info(repo_id)))
        self.is_private: bool | None = info.private if info else None
        self._files = {file.rfilename for file in (info.siblings if info else None) or ()}
        if "config.json" in self._files:
            require(
                self._call(lambda: _if_offered(self._holds_a_drafter)) is not False,
                f"{repo_id} holds a model that drafthead did not publish, and it would be replaced. Name another.",
            )
        if self.is_private == public:
            warn(f"{repo_id} exists and keeps its visibility: it is {'private' if public else 'PUBLIC'}.")

    def _holds_a_drafter(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            config = self._api.hf_hub_download(self.id, "config.json", cache_dir=folder)
            return b'"drafthead"' in Path(str(config)).read_bytes()

    def commit(self, files: Sequence[Path], is_replaced: Callable[[str], bool], message: str) -> None:
        """One commit, or none if nothing differs. Files for which `is_replaced` holds go, unless they come again."""
        stale = sorted(set(filter(is_replaced, self._files)) - {path.name for path in files})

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
    """A mirror need not answer what only tells more about a repository."""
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
