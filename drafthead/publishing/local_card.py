"""The card in a run's own `head/`, which gets its figures after each evaluation.

It holds its own checksum. One in config.json would change with the figures, and with it the head's fingerprint.
"""

from pathlib import Path

from drafthead.eval.report import Report
from drafthead.formats.export import Export
from drafthead.formats.head import CONFIG
from drafthead.publishing.card import CARD, Card
from drafthead.publishing.measured import with_chain_of
from drafthead.publishing.privacy import shared_report
from drafthead.runtime.files import write_text
from drafthead.runtime.hashing import digest
from drafthead.runtime.ownership import FILES, is_ours, read_index
from drafthead.runtime.progress import say

_LAST_LINE = "\n<!-- drafthead updates this card after an evaluation, unless you have edited it. Checksum: "


def write_local_card(folder: Path, report: Report | None = None) -> None:
    """People copy a head's folder, so its card holds no more of the report than a published one."""
    export = with_chain_of(report, Export.open(str(folder)))
    card = Card(export, export.metadata, report=report and shared_report(report, export.origin.shared_name))
    path, text = folder / CARD, _with_checksum(card.text())
    if not (path.exists() and path.read_bytes() == text.encode()):  # a finished run writes nothing again
        write_text(path, text)


def update_local_card(folder: Path, report: Report) -> None:
    """A card that the user has edited or removed stays so."""
    if _is_unedited(folder / CARD):
        write_local_card(folder, report)
    elif (folder / CARD).exists():
        say(f"{folder / CARD} may have been edited, so it does not get the evaluation's figures.")


def _with_checksum(text: str) -> str:
    return f"{text}{_LAST_LINE}{digest(text)} -->\n"


def _is_unedited(card: Path) -> bool:
    """A card with no checksum of its own may have one among the head's files."""
    if card.is_symlink() or not card.is_file():
        return False
    text = card.read_bytes().decode(errors="replace")
    listed = read_index(card.with_name(CONFIG)).get("drafthead", {}).get(FILES, {})
    return text == _with_checksum(text.rpartition(_LAST_LINE)[0]) or is_ours(card, listed)
