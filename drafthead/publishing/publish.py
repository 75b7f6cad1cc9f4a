"""One commit with a head, its configuration, its recipe, its report and its card."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from drafthead.eval.report import REPORT_FILE, Report, read_report
from drafthead.formats.contents import list_files
from drafthead.formats.draft_model import StoredDraftModel
from drafthead.formats.export import Export
from drafthead.formats.origin import Origin
from drafthead.formats.stored import open_stored
from drafthead.model import hub
from drafthead.publishing.card import CARD, PLOT, RECIPE, Card
from drafthead.publishing.privacy import check_holds_no_secret, shared_about, shared_report
from drafthead.publishing.repository import Repository
from drafthead.publishing.settings import PublishSettings
from drafthead.runtime.errors import InputError, require
from drafthead.runtime.files import write_json, write_text
from drafthead.runtime.progress import say, warn

_LONGEST_SHOWN = 50_000  # bytes; a tokenizer's files are longer


def publish(
    head: str, settings: PublishSettings, target: str | None = None, report: Path | None = None, dry_run: bool = False
) -> None:
    assert settings.repo_id
    stored = open_stored(head)
    export = Export(stored, Origin(stored, target), settings.engine)
    for warning in export.warnings():
        warn(warning)
    with tempfile.TemporaryDirectory() as scratch:
        files = _gather(export, settings, _report_of(export, report), Path(scratch))
        check_holds_no_secret(files, [stored.folder, Path.home(), Path.cwd()])
        repository = Repository(settings.repo_id, settings.public)
        if dry_run:
            _show(files, repository)
            return
        url = repository.open()
        repository.commit(files, f"Publish the {stored.kind} drafter")
        say(f"It holds {_listing(files)}.")
    say(f"Published: {url} ({repository.visibility})")


def _license(export: Export) -> str | None:
    """For a head that has recorded none."""
    with suppress(InputError):
        owner = export.stored.model_info if isinstance(export.stored, StoredDraftModel) else export.origin.model_info
        return hub.license_of(*owner.base)
    return None


def _report_of(export: Export, given: Path | None) -> Report | None:
    """Figures are published only with the very weights that they were measured on."""
    stored = export.stored
    folder = (given.parent if given.is_file() else given) if given else stored.folder.resolve().parent / "eval"
    report = read_report(folder)
    drafter = report["settings"]["drafter"] if report else {}
    if (drafter.get("type"), drafter.get("weights")) == (stored.kind, stored.fingerprint()):
        return report
    problem = f"The report in {folder} is not of this head alone" if report else f"{folder} holds no {REPORT_FILE}"
    fix = "Measure the head with `drafthead eval --out DIR`, and give --report DIR."
    require(not given, f"{problem}. {fix}")
    warn(f"{problem}, so the card will show no acceptance. {fix}")
    return None


def _gather(export: Export, settings: PublishSettings, report: Report | None, folder: Path) -> list[Path]:
    """Every file is written anew, so that nothing goes up just because it lay beside the head."""
    assert settings.repo_id
    target = export.origin.shared_name
    if not export.origin.is_on_hub:
        warn(f"The target is not on the Hub, so the files call it {target}. If it has a Hub id, give it as --target.")
    about = shared_about(export.about, target)
    export.write(folder, export.serving(settings.repo_id, shared=True), about)
    write_text(folder / RECIPE, _recipe_text(about.get("recipe") or _recipe_from_head(export), target))
    if report:
        from drafthead.eval.output.plots import acceptance_png  # matplotlib is slow to import

        report = shared_report(report, target)
        write_json(folder / REPORT_FILE, report)
        (folder / PLOT).write_bytes(acceptance_png(report))
    licence = settings.license or about.get("license") or _license(export)
    write_text(folder / CARD, Card(export, about, settings.repo_id, report, licence).text())
    list_files(folder)
    return sorted(folder.iterdir())


def _recipe_from_head(export: Export) -> dict[str, Any]:
    """For a head that did not record its recipe."""
    head = asdict(export.head.settings) if export.head else {"type": export.stored.kind}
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


def _show(files: list[Path], repository: Repository) -> None:
    for path in files:
        if path.suffix not in (".safetensors", ".gguf", ".png") and path.stat().st_size <= _LONGEST_SHOWN:
            say(f"===== {path.name} =====\n{path.read_text(encoding='utf-8')}")
    say(f"Dry run: nothing was sent. One commit to {repository.id} would hold:")
    for path in files:
        say(f"  {_listing([path])}")
    say(repository.preview([path.name for path in files]))
