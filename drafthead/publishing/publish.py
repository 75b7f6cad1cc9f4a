"""Publishing a drafter to the Hugging Face Hub: one commit with its weights, recipe, report and model card."""

import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from json import JSONDecodeError
from pathlib import Path
from typing import Any, TypeVar

import yaml
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token, hf_hub_url
from huggingface_hub.errors import RepositoryNotFoundError

from drafthead.eval.report import REPORT_FILE, Report, is_report_of, report_if_readable, run_report_folder
from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.engines import ENGINES, ExportFormat, find_engine
from drafthead.formats.export import Export
from drafthead.formats.head import CONFIG, record_files, recorded_files
from drafthead.formats.mtp_export import ModuleExport, check_publishable, refuse_shipped
from drafthead.model import hub
from drafthead.publishing.card import CARD, PLOT, RECIPE, Card
from drafthead.publishing.measured import with_chain_of
from drafthead.publishing.privacy import check_holds_no_secret, is_text_file, shared_metadata, shared_report
from drafthead.runtime.errors import InputError, RunError, first_line, require
from drafthead.runtime.files import write_json, write_text
from drafthead.runtime.hashing import file_digest
from drafthead.runtime.http_client import retry_after
from drafthead.runtime.ownership import FILES, in_the_way, read_index
from drafthead.runtime.progress import say, warn

T = TypeVar("T")

RETRY_WAITS = (1.0, 2.0, 4.0, 8.0)  # seconds before each retry
_MAX_WAIT_SECONDS, _PREVIEW_SECONDS = 300.0, 10.0
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
_MAX_PRINTED_BYTES = 50_000  # a dry run prints every text file but long ones, such as a tokenizer's
_COMMIT_MESSAGE = "Publish the {} drafter"
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


@dataclass(frozen=True)
class PublishSettings:
    """The `publish` section of a recipe, and the options of `drafthead publish`."""

    repo_id: str | None = None
    format: str | None = None  # an engine's layout; by default drafthead's own
    public: bool = False
    license: str | None = None  # by default the target's

    def __post_init__(self) -> None:
        require(
            self.repo_id is None or ("/" in self.repo_id and hub.is_valid_id(self.repo_id)),
            f"The repository (publish.repo_id) must be OWNER/NAME, in letters, digits, '-', '_' and '.', "
            f"not {self.repo_id!r}.",
        )
        require(
            self.license is None or re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", self.license),
            f"The licence must be one of the Hub's identifiers, such as apache-2.0 or mit, not {self.license!r}.",
        )
        _ = self.engine  # refuses an unknown format

    @property
    def engine(self) -> ExportFormat | None:
        return None if self.format is None else find_engine(self.format)


class Repository:
    """A model repository on the Hub. Only files that drafthead published there are ever replaced or deleted."""

    def __init__(self, repo_id: str, public: bool) -> None:
        self.id, self._public, self._api = repo_id, public, HfApi()
        self.is_private = not public
        self._files: set[str] = set()
        self._ours: set[str] = set()  # the files that drafthead published and nobody has changed since

    def open(self) -> str:
        """Create the repository if need be, check that publishing to it is allowed, and return its URL."""
        require(get_token(), f"Publishing to {self.id} needs a Hugging Face token, and there is none. {_LOG_IN}")
        url = str(self._with_retries(lambda: self._api.create_repo(self.id, private=not self._public, exist_ok=True)))
        # `create_repo` accepts an existing repository even if it is somebody else's.
        self._with_retries(lambda: _if_supported(lambda: self._api.auth_check(self.id, write=True)))
        info = self._with_retries(lambda: _if_supported(lambda: self._api.model_info(self.id)))
        require(
            info and info.private is not None and info.siblings is not None,
            f"The Hub does not say whether {self.id} is private and what it holds, so nothing is uploaded. "
            "Check HF_ENDPOINT: a mirror may not be able to tell.",
        )
        self._with_retries(lambda: self._examine(info))
        if self.is_private and self._public:
            warn(f"{self.id} exists and keeps its visibility: it is private.")
        return url

    def preview(self, names: Collection[str]) -> str:
        """Say in a sentence what publishing these files would do. This only reads, and reports failures as text."""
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
        """Note the visibility and the files, and refuse a repository that is public unasked or holds other work."""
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
            listed = recorded_files(config, self._files, unrecorded=_published_with(config))
            self._ours = {name for name, checksum in listed.items() if not checksum or is_unchanged(name, checksum)}
        if listed and FILES not in config["drafthead"] and self._has_later_commits():
            self._ours = set()  # without checksums, any of them may have been edited
        # Even if no names clash, adding a config.json would change how another model or an adapter there loads.
        others = sorted(name for name in self._files if not name.startswith((".", "LICENSE")))
        require(
            "drafthead" in config or not others,
            f"{self.id} holds files that drafthead did not publish, such as {''.join(others[:1])}. "
            "Name a new or an empty repository.",
        )
        self._refuse_foreign(listed.keys() | {CONFIG, CARD, RECIPE})

    def _has_later_commits(self) -> bool:
        """Whether anyone has committed since drafthead's last publication."""
        commits = _if_supported(lambda: self._api.list_repo_commits(self.id))
        return bool(commits and not re.fullmatch(_COMMIT_MESSAGE.format(r"\w+"), commits[0].title))

    def _refuse_foreign(self, names: Collection[str]) -> None:
        if taken := sorted(self._files.intersection(names) - self._ours):
            raise in_the_way((f"{self.id}/{name}" for name in taken), "name another repository")

    def commit(self, files: Sequence[Path], message: str) -> None:
        """Add `files` and delete the rest of the earlier publication. There is no commit if nothing differs.

        This uses `create_commit` because `upload_folder` may split an upload over Xet into several commits.
        """
        self._refuse_foreign([path.name for path in files])
        if stale := sorted(self._ours - {path.name for path in files}):
            say(f"Removing {', '.join(stale)} of the earlier publication. The repository's history keeps them.")
        say(f"Uploading {sum(path.stat().st_size for path in files) / 1e6:,.1f} MB.")

        def attempt() -> None:
            operations: list[Any] = [CommitOperationAdd(path.name, path) for path in files]
            if stale:  # an attempt whose response was lost may have deleted them already
                left = {file.rfilename for file in self._api.model_info(self.id).siblings or ()}
                operations += [CommitOperationDelete(name) for name in stale if name in left]
            self._api.create_commit(self.id, operations, commit_message=message)

        def attempt_with_fallback() -> None:
            try:
                attempt()
            except Exception as error:
                if constants.HF_HUB_DISABLE_XET or "xet" not in str(error).lower() or _status(error) in (401, 403):
                    raise
                with _without_xet():  # mirrors and proxies often lack Xet, and the client does not fall back
                    attempt()

        self._with_retries(attempt_with_fallback)

    def _with_retries(self, request: Callable[[], T]) -> T:
        for wait in (*RETRY_WAITS, None):
            try:
                return request()
            except InputError:
                raise
            except Exception as error:
                problem = self._describe_retryable(error)
                requested = 0.0 if (response := _response(error)) is None else retry_after(response.headers)
                if wait is None or (wait := max(wait, requested)) > _MAX_WAIT_SECONDS:
                    raise RunError(f"Could not publish to {self.id}: {problem}. Run the same command later.") from None
            say(f"Publishing: {problem}. Trying again in {wait:g} s.")
            time.sleep(wait)
        raise AssertionError

    def _describe_retryable(self, error: Exception) -> str:
        """Describe a failure that a retry may cure, and raise any other."""
        status = _status(error)
        if status in _RETRYABLE_STATUSES:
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


def _published_with(config: Mapping[str, Any]) -> list[str]:
    """The files that a publication with this config.json holds besides the head itself."""
    metadata = config.get("drafthead")
    engine = ENGINES.get(str(metadata.get("layout"))) if isinstance(metadata, dict) else None
    return [CARD, RECIPE, REPORT_FILE, PLOT, *([engine.settings_file[0]] if engine and engine.settings_file else [])]


def _response(error: BaseException) -> Any:
    return next((r for cause in hub.causes(error) if (r := getattr(cause, "response", None)) is not None), None)


def _status(error: BaseException) -> int | None:
    response = _response(error)
    return None if response is None else int(response.status_code)


def _if_supported(request: Callable[[], T]) -> T | None:
    """Run `request`, or return None if the endpoint, such as a mirror, lacks that route."""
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


def publish(
    head: str, settings: PublishSettings, target: str | None = None, report: Path | None = None, dry_run: bool = False
) -> None:
    """Publish the drafter `head`. `target` and `report` override the ones that its folder leads to."""
    assert settings.repo_id
    export = Export.open(head, target, settings.engine)
    refuse_shipped(export)
    if isinstance(export, ModuleExport):
        check_publishable(settings.engine)
    measured = _matching_report(export, report)
    export = with_chain_of(measured, export)
    for warning in export.warnings():
        warn(warning)
    with tempfile.TemporaryDirectory() as scratch:
        files = _write_files(export, settings, measured, Path(scratch))
        check_holds_no_secret(files, [export.stored.folder, Path.home(), Path.cwd()])
        repository = Repository(settings.repo_id, settings.public)
        if dry_run:
            _print_dry_run(files, repository)
            return
        url = repository.open()
        repository.commit(files, _COMMIT_MESSAGE.format(export.stored.head_type))
        say(f"It holds {_listing(files)}.")
    say(f"Published: {url} ({repository.visibility})")


def _upstream_license(export: Export) -> str | None:
    """The licence of the target, or of a draft model itself, for a drafter that has not recorded one."""
    with suppress(InputError):
        owner = export.stored.model_info if isinstance(export.stored, StoredDraftModel) else export.origin.model_info
        return owner.license
    return None


def _matching_report(export: Export, given: Path | None) -> Report | None:
    """Find the evaluation report. Metrics are published only with the weights that they were measured on."""
    stored = export.stored
    folder = (given.parent if given.is_file() else given) if given else run_report_folder(stored)
    report = report_if_readable(folder)
    if report and is_report_of(report, stored):
        return report
    problem = f"The report in {folder} is not of this head alone" if report else f"{folder} holds no {REPORT_FILE}"
    fix = "Measure the head with `drafthead eval --out DIR`, and give --report DIR."
    require(not given, f"{problem}. {fix}")
    warn(f"{problem}, so the card will show no acceptance. {fix}")
    return None


def _write_files(export: Export, settings: PublishSettings, report: Report | None, folder: Path) -> list[Path]:
    """Write every file anew into `folder`, so that nothing is uploaded just because it lay beside the head."""
    assert settings.repo_id
    target = export.origin.shared_name
    if not export.origin.is_on_hub:
        warn(f"The target is not on the Hub, so the files call it {target}. If it has a Hub id, give it as --target.")
    metadata = shared_metadata(export.metadata, target)
    export.write(folder, export.serving(settings.repo_id, shared=True), metadata)
    write_text(folder / RECIPE, _recipe_text(metadata.get("recipe") or _recipe_from_head(export), target))
    if report:
        from drafthead.eval.output.plots import acceptance_png  # matplotlib is slow to import

        report = shared_report(report, target)
        write_json(folder / REPORT_FILE, report)
        (folder / PLOT).write_bytes(acceptance_png(report))
    licence = settings.license or metadata.get("license") or _upstream_license(export)
    write_text(folder / CARD, Card(export, metadata, settings.repo_id, report, licence).text())
    record_files(folder)
    return sorted(folder.iterdir())


def _recipe_from_head(export: Export) -> dict[str, Any]:
    """A partial recipe for a head that did not record one, such as an imported head."""
    head = asdict(export.head.settings) if export.head else {"type": export.stored.head_type}
    kept = {key: list(v) if isinstance(v, tuple) else v for key, v in head.items() if v is not None}
    return {"head": kept, "withheld": ["data", "train"]}


def _recipe_text(recipe: Mapping[str, Any], target: str) -> str:
    """Plain YAML, without the lines that let a recipe run as Python: nobody should execute a stranger's."""
    settings = {"target": target} | {key: value for key, value in recipe.items() if key not in ("target", "withheld")}
    lines = [f"# Run it with: drafthead run {RECIPE}"]
    if withheld := recipe.get("withheld"):
        lines.append(f"# Left out, as private or not recorded: {' '.join(', '.join(withheld).split())}")
    return "\n".join([*lines, yaml.safe_dump(settings, sort_keys=False)])


def _listing(files: list[Path]) -> str:
    return ", ".join(f"{path.name} ({path.stat().st_size:,} bytes)" for path in files)


def _print_dry_run(files: list[Path], repository: Repository) -> None:
    for path in files:
        if is_text_file(path) and path.stat().st_size <= _MAX_PRINTED_BYTES:
            say(f"===== {path.name} =====\n{path.read_text(encoding='utf-8')}")
    say(f"Dry run: nothing was sent. One commit to {repository.id} would hold:")
    for path in files:
        say(f"  {_listing([path])}")
    say(repository.preview([path.name for path in files]))
