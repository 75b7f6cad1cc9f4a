"""Files as people save them, to records and on to conversations."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drafthead.data.reader import read_conversations, read_rows
from drafthead.data.sources import json_records, records
from drafthead.data.sources.records import BadRow
from drafthead.data.sources.spec import Source
from drafthead.data.sources.tables import table_records
from drafthead.runtime.errors import InputError

PROMPTS = ["Ça va?", 'Say "hi", then\nstop', "a\u2028b"]
ROWS = [{"id": number, "prompt": prompt} for number, prompt in enumerate(PROMPTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2)
CSV = 'id,prompt\n0,Ça va?\n1,"Say ""hi"", then\nstop"\n2,a\u2028b\n'


@pytest.fixture
def read(tmp_path):
    """Each row's first prompt, or its line and reason."""

    def call(name, content, options=""):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            (line, str(row)) if isinstance(row, BadRow) else row.turns[0].messages[-1]["content"]
            for _, line, row in read_rows(Source.of(f"{path}{options}"))
        ]

    return call


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "text"), [("a.jsonl", JSONL), ("a.json", ARRAY), ("a.CSV", CSV)])
def test_a_file_reads_the_same_however_it_was_saved(read, name, text):
    for saved in (
        text,
        text.encode("utf-8-sig"),
        text.encode("utf-16"),
        text.replace("\n", "\r\n"),
        text.replace("\n", "\r"),
        text.rstrip(),
        f"\n{text}\n \n\n",
        f"```{name[2:]}\n{text}\n```\n",
        text.replace("prompt", "Prompt "),
    ):
        assert read(name, saved) == PROMPTS
    for suffix, packer in ((".gz", gzip), (".bz2", bz2), (".xz", lzma)):
        assert read(name + suffix, packer.compress(text.encode())) == PROMPTS


@pytest.mark.parametrize(
    "text",
    [
        JSONL.replace("\n", ",\n"),
        JSONL.replace("\n", "\n\ufeff"),
        JSONL.replace("}\n", "}"),
        f"// exported\n{JSONL}",
        json.dumps(ROWS),
        json.dumps(PROMPTS),
        json.dumps({"version": 2, "data": ROWS}, indent=1),
        ARRAY.replace("}\n]", "},\n]"),
        "\n".join(json.dumps(row, indent=4) for row in ROWS),
        "\n".join(json.dumps([{"role": "user", "content": prompt}]) for prompt in PROMPTS),
    ],
)
def test_json_is_told_by_its_content_and_not_by_its_name(read, text):
    assert read("a.json", text) == read("a.jsonl", text) == PROMPTS


@pytest.mark.filterwarnings("ignore:The header")
@pytest.mark.parametrize(
    "text",
    [
        CSV.replace(",", ";").replace('""; then', '"", then'),
        CSV.replace(",", "\t").replace('""\t then', '"", then'),
        CSV.replace(",", ", ").replace(",  then", ", then"),
        f"sep=,\n{CSV},\n,\n",
        f"Prompt\n\n{CSV}",
        f"Exported,2024-01-05\n{CSV}id,prompt\n",
        'prompt\nÇa va?\n"Say ""hi"", then\nstop"\na\u2028b\n',
    ],
)
def test_a_table_is_found_whatever_its_separator_and_title(read, text):
    assert read("a.csv", text) == PROMPTS


def test_what_looks_like_a_number_a_date_or_nothing_stays_the_text_that_was_typed(read):
    typed = ["NA", "null", "007", "1.50", "1e3", "2024-01-05", "true", "NaN", "=1+1", "None"]
    assert read("a.csv", "\n".join(["prompt", *typed])) == read("a.txt", "\n".join(typed)) == typed
    assert read("a.jsonl", "\n".join(json.dumps({"prompt": text}) for text in typed)) == typed
    bare = ["1.50", "1e3", "12", "true", "NaN"]
    assert read("a.jsonl", "\n".join(f'{{"prompt": {text}}}' for text in bare)) == bare


def test_quotes_and_commas_are_text_where_a_table_does_not_quote(read):
    assert read("a.tsv", 'prompt\tid\n"Hi" she said\t1\n') == ['"Hi" she said']
    assert read("a.csv", "prompt\nOne, two\n") == ["One, two"]


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        ('{"messages": [', "not valid JSON"),
        ('"prompt": "headless"}', "not valid JSON"),
        ("Traceback (most recent call last):", "not valid JSON"),
        ("[" * 100_000, "64 levels"),
        ('{"prompt": "x", "a": ' + "[" * 64 + "]" * 64 + "}", "64 levels"),
        ('{"prompt": ' + "1" * 5000 + "}", "digits"),
        ('{"prompt": "caf\udce9"}', "UTF-8"),
        ('{"prompt": "\\ud800"}', "UTF-8"),
        ('{"colour": "red"}', "::prompt=COLUMN"),
        ("7", "not a JSON object"),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("at", [0, 1, 3])
def test_a_broken_line_costs_that_line_and_is_named(read, broken, reason, at):
    lines = JSONL.split("\n")
    found = read("a.jsonl", "\n".join([*lines[:at], broken, *lines[at:]]).encode(errors="surrogateescape"))
    line, given_reason = found.pop(at)
    assert found == PROMPTS and line == at + 1 and reason in given_reason


def test_a_broken_row_of_an_array_or_a_table_costs_that_row(read):
    first, _, last = PROMPTS
    assert read("a.json", ARRAY.replace('"id": 1,', '"id": 1')) == [first, (6, "it is not valid JSON"), last]
    found = read("a.csv", CSV.replace("1,", '9,"never closed\n9,one,too many\n1,'))
    assert [found[0], *found[3:]] == PROMPTS and [line for line, _ in found[1:3]] == [3, 4]
    with pytest.warns(UserWarning, match="cut short"):
        assert read("a.json", ARRAY.removesuffix("]")) == PROMPTS
    with pytest.raises(InputError, match="line 1, column"):
        read("a.json", json.dumps(ROWS).replace('"id": 1,', '"id": 1'))


@pytest.mark.parametrize(("name", "row"), [("a.jsonl", '{"prompt": "%s"}'), ("a.csv", "%s"), ("a.txt", "%s")])
def test_a_row_past_the_limit_is_dropped_and_an_endless_one_refused(read, monkeypatch, name, row):
    monkeypatch.setattr(records, "MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr(records, "MAX_LINE_CHARACTERS", 200_000)
    header = "prompt\n" * (name == "a.csv")
    first, (line, reason), last = read(name, header + "\n".join(row % text for text in ("a", "x" * 99_000, "b")))
    assert (first, line, last) == ("a", 2 + bool(header), "b") and "limit" in reason
    with pytest.raises(InputError, match="longer than 200,000"):
        read(name + ".gz", gzip.compress((header + row % ("x" * 900_000)).encode()))


def test_plain_text_is_read_by_line_by_paragraph_or_whole(read):
    text = "one\ntwo\n\n\nthree\n"
    assert read("a.txt", text) == ["one", "two", "three"]
    assert read("a.txt", text, "::format=paragraphs") == ["one\ntwo", "three"]
    assert read("a.md", text, "::format=document") == [text.strip()]


def test_columns_encodings_and_limits_can_be_named(read):
    assert read("a.csv", "Frage;x\nGrüße?;1\nb;2".encode("cp1252"), "::prompt=frage::encoding=cp1252::limit=1") == [
        "Grüße?"
    ]
    row = json.dumps({"messages": [], "log": {"asked": [{"q": "deep"}]}})
    assert read("a.jsonl", row, "::prompt=log.asked.0.q") == ["deep"]


def test_folders_patterns_and_archives_give_all_their_files(tmp_path):
    folder = tmp_path / "logs [1]"
    (folder / "old").mkdir(parents=True)
    for name, text in {"b.jsonl": JSONL, "old/state.csv": CSV, "README.txt": "no", ".hidden.jsonl": JSONL}.items():
        (folder / name).write_text(text, encoding="utf-8")
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
        archive.writestr("b.json", ARRAY)
    for spec, name in ((folder, "logs"), (f"{tmp_path}/*/**/[bs]*.*", tmp_path.name), (tmp_path / "both.zip", "both")):
        assert [row.turns[0].messages[0]["content"] for row in read_conversations(spec)] == PROMPTS * 2
        assert Source.of(spec).name.startswith(name)


@pytest.mark.parametrize(
    ("name", "content", "options", "words"),
    [
        ("a.csv", "colour,size\nred,1\n", "", "::prompt=COLUMN"),
        ("a.csv", "prompt,Prompt\na,b\n", "", "twice"),
        ("a.dat", "hello", "", "::format="),
        ("a.jsonl", b"\x89PNG\0\0\0", "", "not text"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-20], "", "Cannot read"),
        ("a.jsonl", JSONL, "::wieght=2", "Did you mean weight"),
        ("a.jsonl", JSONL, "::weight=nan", "above 0"),
        ("a.jsonl", JSONL, "::split=test", "Hub data sets"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_fix(read, name, content, options, words):
    with pytest.raises(InputError, match=words):
        read(name, content, options)


def test_skipped_rows_are_summed_up_and_a_file_of_none_is_refused(jsonl):
    with pytest.warns(UserWarning, match=r"2 of 3 rows .*lines 1, 3: it is not valid JSON"):
        (row,) = read_conversations(jsonl(["x", {"prompt": "a", "Category": 1.0, "meta": {"k": "v"}}, "}"]))
    assert row.columns == {"prompt": "a", "category": "1.0", "meta.k": "v"} and row.origin.endswith("line 2")
    with pytest.raises(InputError, match="is empty"):
        read_conversations(jsonl([""]))


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff"), max_size=12)


@given(st.lists(st.dictionaries(TEXTS, TEXTS | st.integers(), max_size=2), max_size=4), st.data())
def test_json_rows_come_back_whole_wherever_the_window_ends(rows, data):
    rows = [{"n": number} | row for number, row in enumerate(rows)]
    indent = data.draw(st.sampled_from([None, 2]))
    text = data.draw(st.sampled_from([json.dumps(rows, indent=indent), "\n".join(map(json.dumps, rows))]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_CHUNK", data.draw(st.integers(32, 64)))
        patch.setattr(json_records, "_LOOKAHEAD", 32)
        assert [record.value for record in json_records.json_records(io.StringIO(text), "a")] == rows


@given(st.lists(st.tuples(TEXTS, TEXTS).filter(lambda row: row[0].strip()), max_size=5), st.sampled_from(",;\t"))
def test_cells_come_back_as_the_csv_module_wrote_them(rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([("prompt", "reply"), *rows])
    found = table_records(io.StringIO(text.getvalue()), "a", {"prompt"})
    assert [[cell.strip(" ") for cell in record.value.values()] for record in found] == [
        [cell.strip(" ") for cell in row] for row in rows
    ]


@settings(max_examples=200)
@given(st.text('{}[]",: \\apt1/', min_size=1, max_size=12))
def test_no_garbage_in_the_middle_of_jsonl_costs_another_line(garbage):
    lines = JSONL.split("\n")
    found = json_records.json_records(io.StringIO("\n".join([lines[0], garbage, *lines[1:]])), "a")
    assert [record.value for record in found if record.line != 2] == ROWS
