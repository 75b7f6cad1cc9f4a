"""Excel workbooks."""

import datetime
import zipfile

import openpyxl
import pytest

from drafthead.data.reader import read_conversations
from drafthead.runtime.errors import InputError


@pytest.fixture
def workbook(tmp_path):
    def write(**sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write


def prompts(spec):
    return [row.turns[0].messages[0]["content"] for row in read_conversations(spec)]


@pytest.mark.filterwarnings("ignore:The header")
def test_cells_are_the_text_that_a_person_typed(workbook):
    cells = ["007", 12, 0.1 + 0.2, datetime.date(2024, 1, 5), True, "Ça_x000D_\nva"]
    path = workbook(Rows=[["Our prompts"], [], [None, "Prompt", "id"], *([None, cell, 1] for cell in cells)])
    assert prompts(path) == ["007", "12", "0.3", "2024-01-05", "TRUE", "Ça\nva"]
    assert read_conversations(path)[0].origin.endswith("line 4")


def test_a_formula_with_no_saved_value_is_not_taken_for_an_empty_cell(workbook):
    path = workbook(Rows=[["prompt", "input", "length"], ["a", "=A2", 1], ["b", "#N/A", 1], ["c", "d", "=LEN(A4)"]])
    with pytest.warns(UserWarning, match='lines 2, 3: its "input" is an error, or a formula'):
        assert prompts(path) == ["c\n\nd"]


def test_one_sheet_is_read_and_the_choice_is_never_a_guess(workbook):
    path = workbook(Notes=[["Ask Ann"]], Empty=[], Train=[["prompt"], ["a"]])
    with pytest.warns(UserWarning, match=r"Passed over: Notes\.$"):
        assert prompts(path) == ["a"]
    path = workbook(Train=[["prompt"], ["a"]], Test=[["prompt"], ["b"]])
    with pytest.raises(InputError, match=r"Train, Test.*::sheet=Train"):
        prompts(path)
    assert prompts(f"{path}::sheet=test") == ["b"]
    with pytest.raises(InputError, match="no sheet Dev"):
        prompts(f"{path}::sheet=Dev")


def test_a_workbook_that_is_damaged_or_unpacks_too_far_is_refused(workbook):
    path = workbook(Rows=[["prompt"], ["a"]])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", " " * 3_000_000)
    with pytest.raises(InputError, match="unpacks to"):
        prompts(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="Save it as CSV"):
        prompts(path)
