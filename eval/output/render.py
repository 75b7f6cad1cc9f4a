"""Render a document in the terminal, or as Markdown, CSV and HTML files beside its JSON file."""

import base64
import csv
import io
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import rich.table
from jinja2 import Environment, PackageLoader, StrictUndefined
from rich import box
from rich.text import Text

from drafthead.eval.output.document import Bars, Document, Lines, Table, printable
from drafthead.runtime.files import make_folder, staging, write_json, write_text
from drafthead.runtime.ownership import FILES, checksums, free_number, move_in, read_index, refuse_foreign
from drafthead.runtime.progress import say


def show(document: Document) -> None:
    if document.opening:
        say(f"\n{printable(document.opening)}")
    for section in document.sections:
        if section.in_terminal:
            if section.table:
                say(_terminal_table(section.table))
            for note in section.notes:
                say(printable(note))


def _terminal_table(table: Table) -> rich.table.Table:
    rendered = rich.table.Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    for index, title in enumerate(table.columns):
        rendered.add_column(Text(printable(title)), justify="right" if index else "left", overflow="fold")
    for row in table.rows:
        rendered.add_row(*(Text(printable(cell)) for cell in row))
    return rendered


def markdown(document: Document) -> str:
    blocks = [f"# {escape_markdown(document.title)}", *filter(None, [escape_markdown(document.opening)])]
    for section in (section for section in document.sections if not section.examples):
        blocks.append(f"## {escape_markdown(section.title)}")
        if table := section.table:
            head, *rows = (f"| {' | '.join(map(escape_markdown, row))} |" for row in (table.columns, *table.rows))
            blocks.append("\n".join([head, "|---|" + "--:|" * (len(table.columns) - 1), *rows]))
        if section.notes:
            blocks.append("\n".join(f"- {escape_markdown(note)}" for note in section.notes))
        for name, command in section.commands.items():
            blocks += [f"{escape_markdown(name)}:", "\n".join(f"    {line}" for line in command.splitlines())]
    return "\n\n".join(blocks) + "\n"


def escape_markdown(text: str) -> str:
    """Escape Markdown's syntax, and also what GitHub or the Hub would turn into a link, an emoji or a formula."""
    return re.sub(r"[\\`*_\[\]<>|&!#~$@]|:(?! |$)|(?<=www)\.", r"\\\g<0>", printable(text), flags=re.IGNORECASE)


def csv_text(document: Document) -> str:
    columns = list(dict.fromkeys(key for record in document.records for key in record))
    text = io.StringIO()
    # Text is always quoted, so that a spreadsheet that splits at semicolons finds no cell inside it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_escape_formula(record.get(column)) for column in columns] for record in document.records)
    return text.getvalue()


def _escape_formula(value: Any) -> Any:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@")) else text


def html_page(document: Document) -> str:
    """One self-contained HTML file, which loads nothing and runs no script."""
    environment = Environment(
        loader=PackageLoader("drafthead.eval.output", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable_value,
    )
    return environment.get_template("page.html.jinja").render(document=document, image=_image, alt_text=_alt_text)


def _printable_value(value: Any) -> Any:
    return printable(value, keeping="\n\t\u200c\u200d") if isinstance(value, str) else value


def _image(plot: Bars | Lines) -> str:
    from drafthead.eval.output.plots import draw  # matplotlib is slow to import

    return "data:image/svg+xml;base64," + base64.b64encode(draw(plot, "svg")).decode()


def _alt_text(plot: Bars | Lines) -> str:
    return plot.axis if isinstance(plot, Bars) else f"{plot.y_axis}, by {plot.x_axis.lower()}"


_RENDERERS = {".md": markdown, ".csv": csv_text, ".html": html_page}
_SUFFIXES = (*_RENDERERS, ".json")
# A report or a tuning has the first set of keys, and a comparison the second.
_RESULT_KEYS = ({"format", "settings", "overall", "workloads"}, {"format", "baseline", "comparisons"})


def prepare_result_folder(path: Path) -> None:
    """Before any long work, make sure that a result can be written. `path` is that of its JSON file."""
    check_result_files(path, "--out")
    make_folder(path.parent, "--out")


def check_result_files(path: Path, option: str) -> None:
    """Refuse to go on if one of the result's four file names is taken by a file that drafthead did not write."""
    paths, earlier = [path.with_suffix(suffix) for suffix in _SUFFIXES], read_index(path)
    listed: dict[str, str | None] = {}
    if any(keys <= earlier.keys() for keys in _RESULT_KEYS):
        listed = earlier[FILES] if isinstance(earlier.get(FILES), dict) else _renderings_among(paths)
        listed[path.name] = None
    refuse_foreign(paths, listed, option)


def _renderings_among(paths: Sequence[Path]) -> dict[str, str | None]:
    """For a result that lists no files. Every rendering names the acceptance length or the speedup."""
    pattern = re.compile(rb"acceptance.length|speedup", re.IGNORECASE)
    return {path.name: None for path in paths if path.is_file() and pattern.search(path.read_bytes())}


def write_result(path: Path, result: Mapping[str, Any], document: Document) -> None:
    """Write the JSON file and its three renderings. An earlier result there is renamed with a number."""
    with staging(path) as staged:
        for suffix, render in _RENDERERS.items():
            is_private = suffix == ".html" and any(section.examples for section in document.sections)
            write_text(staged / path.with_suffix(suffix).name, render(document), is_private)
        write_json(staged / path.name, {**result, FILES: checksums(staged, path.name)})
        check_result_files(path, "the folder")
        if path.exists():
            number = free_number(path.parent, (f"{path.stem}.{{}}{suffix}" for suffix in _SUFFIXES))
            for earlier in filter(Path.exists, map(path.with_suffix, _SUFFIXES)):
                earlier.rename(path.with_suffix(f".{number}{earlier.suffix}"))
            say(f"The earlier {path.stem} is now {path.with_suffix(f'.{number}.json')}.")
        move_in(staged, path.parent, path.name)


def print_location(path: Path) -> None:
    say(f"\nOpen {path.with_suffix('.html')} for all of it. The same folder has it as JSON, CSV and Markdown.")
