"""A document in the terminal, in Markdown and as CSV."""

import csv
import io
import re
import unicodedata
from typing import Any

import rich.table
from rich import box
from rich.text import Text

from drafthead.eval.output.document import Document, Table, printable
from drafthead.runtime.progress import say


def show(document: Document) -> None:
    for section in document.sections:
        if section.in_terminal:
            if section.table:
                say(_terminal_table(section.table))
            for note in section.notes:
                say(printable(note))


def _terminal_table(table: Table) -> rich.table.Table:
    shown = rich.table.Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    for index, title in enumerate(table.columns):
        shown.add_column(Text(printable(title)), justify="right" if index else "left", overflow="fold")
    for row in table.rows:
        shown.add_row(*(Text(printable(cell)) for cell in row))
    return shown


def markdown(document: Document) -> str:
    blocks = [f"# {escape_markdown(document.title)}"]
    for section in (section for section in document.sections if not section.samples):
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
    """Also what would turn into a link, an emoji or a formula on GitHub and the Hub."""
    return re.sub(r"[\\`*_\[\]<>|&!#~$@]|:(?! |$)|(?<=www)\.", r"\\\g<0>", printable(text), flags=re.IGNORECASE)


def csv_text(document: Document) -> str:
    columns = list(dict.fromkeys(key for record in document.records for key in record))
    text = io.StringIO()
    # Text is always quoted, so that a spreadsheet that splits at semicolons finds no cell inside it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_inert(record.get(column)) for column in columns] for record in document.records)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@")) else text
