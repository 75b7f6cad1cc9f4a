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

from drafthead.data.columns import known_columns
from drafthead.data.reader import read_conversations, read_rows
from drafthead.data.sources import json_records, records
from drafthead.data.sources.records import BadRow
from drafthead.data.sources.spec import Source
from drafthead.data.sources.tables import csv_records
from drafthead.runtime.errors import InputError
from drafthead.runtime.progress import warn

KNOWN = known_columns({})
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
    bare = ["1.50", "1e3", "12", "true"]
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
    one_a_line = "[\n" + ",\n".join(f"  {json.dumps(row)}" for row in ROWS) + "\n]"
    assert read("a.json", one_a_line.replace('"id": 1,', '"id": 1')) == [first, (3, "it is not valid JSON"), last]
    with pytest.raises(InputError, match="line 6, column 3"):
        read("a.json", ARRAY.replace('"id": 1,', '"id": 1'))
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


@pytest.mark.filterwarnings("ignore:Passed over")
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


@pytest.mark.parametrize(
    ("name", "row"), [("a.csv", "%s"), ("a.txt", "%s"), ("a.jsonl", '{"prompt": "%s"}')], ids=["csv", "txt", "jsonl"]
)
@pytest.mark.parametrize("ascii_rows", [0, 1500])
def test_a_windows_file_is_read_wherever_its_first_accent_is(read, name, row, ascii_rows):
    texts = [*["plain " * 200 + "text"] * ascii_rows, "Où est l\u2019hôtel ?"]
    content = "prompt\n" * (name == "a.csv") + "\n".join(row % text for text in texts)
    with pytest.warns(UserWarning, match="read as cp1252.*::encoding"):
        assert read(name, content.encode("cp1252")) == texts


def test_bytes_that_do_not_decode_cost_their_row_and_name_the_option(read, monkeypatch):
    plain = [f"An ordinary English question, number {number}." for number in range(400)]
    *found, (line, reason) = read("a.txt", "\n".join(["Café", *plain, "caf"]).encode() + b"\xe9")
    assert found == ["Café", *plain] and line == 402 and "::encoding" in reason
    russian = "Привет, как дела? Всё хорошо."
    assert "::encoding" in read("a.txt", russian.encode("cp1251"))[0][1]
    assert read("a.txt", russian.encode("cp1251"), "::encoding=cp1251") == [russian]
    monkeypatch.setattr(records, "_BLOCK_BYTES", 8)  # the accent then lies past all that is searched
    assert "::encoding" in read("a.txt", "\n".join([*plain, "Café"]).encode("cp1252"))[-1][1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16"])
def test_a_character_that_the_sample_cuts_in_two_misleads_nobody(read, monkeypatch, saved_as):
    monkeypatch.setattr(records, "_BLOCK_BYTES", 16)
    for text in ("x" * length + "😀é" for length in range(20)):
        assert read("a.txt", text.encode(saved_as)) == [text]


def test_fences_and_comments_are_lines_like_any_other(read):
    assert read("a.jsonl", f"# exported\n{JSONL}") == [(1, "it is not valid JSON"), *PROMPTS]
    assert read("a.csv", "prompt\n```\n") == ["```"]


@pytest.mark.parametrize(
    "text",
    [
        "Kind,Summary\nQuestion,Lost card\nFault,No sound\n",
        "Kind,Summary\n\nQuestion,Lost card\n\nFault,No sound\n",
        ",Summary\n0,Question\n1,No sound\n",
        "Summary\nQuestion\nNo sound\n",
        "Summary,\nLost card,Problem\nNo sound,Fault\n",
        "Summary,2024\nLost card,Problem\nNo sound,Problem\n",
        "Summary,,\nLost card,Problem,Ann\nNo sound,Problem,Bob\n",
        'Kind,Summary\nFault,"Hello\n\nQuestion\nNo sound"\n',
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(read, text):
    with pytest.raises(InputError, match=r"Line 1 has .*Summary.*::prompt=COLUMN"):
        read("a.csv", text)
    assert read("a.csv", text, "::prompt=summary")[-1].endswith("No sound")


@pytest.mark.parametrize("top", ["Ticket:,Kind:\n", "", "7,Question,Lost card\n"])
def test_a_table_with_no_known_header_is_refused(read, top):
    with pytest.raises(InputError, match="::prompt=COLUMN"):
        read("a.csv", f"{top}Lost card,Problem\nNo sound,Problem\n")


@pytest.mark.filterwarnings("ignore:The header")
@pytest.mark.parametrize(
    "text",
    [
        "prompt,2023,2024\nWhy?,1,2\n",
        ",prompt,0\n0,Why?,1\n",
        "question,2023\nWhy?,1\n",
        "Our survey,\nQuestion,Answer\nWhy?,So\n",
        "Our survey\nTeam,Question\nRed,Why?\n",
        "Our survey,,\nTeam,Question,Level\nRed,Why?,Easy\n",
    ],
)
def test_a_plain_header_may_hold_numbers_or_follow_a_title(read, text):
    assert read("a.csv", text) == ["Why?"]


def test_stray_quotes_are_found_below_a_cell_that_is_properly_quoted(read):
    proper = 'prompt,reply\n"Well, then",a\n"Two\nlines",b\n'
    assert read("a.csv", proper) == ["Well, then", "Two\nlines"]
    with pytest.raises(InputError, match=r"Line 5 .* line 7.*::quoting=false"):
        read("a.csv", proper + '"open,c\nnext,d\nshut",e\n')


@pytest.mark.parametrize(
    "texts",
    [
        ["Grüße aus Köln", "Er sagte „Spaß“ dazu", "Schön"],
        ["Il a dit «\xa0café\xa0» hier", "Où est la gare\xa0?"],
        ["JOSÉ\u2019s book", "A café"],
    ],
)
def test_a_windows_file_may_hold_bytes_that_are_utf8_by_chance(read, texts):
    content = "\n".join(["prompt", *texts])
    with pytest.warns(UserWarning, match="read as cp1252"):
        assert read("a.csv", content.encode("cp1252")) == texts
    assert read("a.csv", content) == read("a.csv", content.encode() + b"\nd\xe9j\xe0 \xe9t\xe9")[:-1] == texts
    assert read("a.txt", "Un \u0153uf") == ["Un \u0153uf"]


@pytest.mark.parametrize("separator", ["\t", ",", ";", ", "])
def test_stray_quotes_do_not_join_rows(read, separator):
    texts = ['"Quote me', "Next", 'A pipe of 3"', "Last"]
    table = "".join(f"{cell}{separator}{text}\n" for cell, text in [("id", "prompt"), *enumerate(texts)])
    with pytest.raises(InputError, match=r"Line 2 .* line 4.*::quoting=false"):
        read("a.csv", table)
    assert read("a.csv", table, "::quoting=false") == texts
    assert len(read("a.csv", table, "::quoting=true")) == 2


def test_a_cell_of_several_lines_is_not_taken_for_stray_quotes(read):
    assert read("a.csv", 'id,prompt\n1,"Dear Ann\nThanks, Bob"\n') == ["Dear Ann\nThanks, Bob"]
    assert read("a.tsv", 'id\tprompt\n1\t"def f():\n\tpass"\n') == ["def f():\n\tpass"]
    assert read("a.csv", 'id,prompt\n1,"a, b"\n2,"f(a)\ng(a,b)"\n') == ["a, b", "f(a)\ng(a,b)"]
    with pytest.warns(UserWarning, match="closes on line 3.*::quoting=false"):
        assert read("a.csv", 'prompt\n"one\ntwo"\n') == ["one\ntwo"]


def test_a_table_in_which_every_line_opens_a_quote_is_refused_in_linear_time(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW_CHARACTERS", 10_000)
    with pytest.raises(InputError, match="::quoting=false"):
        read("a.csv", "id,prompt\n" + 'a","b\n' * 1000)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_row_with_a_list_of_rows_is_read_as_the_options_say(read, indent):
    items = [{"input": "shown"}, {"input": "also shown"}]
    for row in ({"question": "Asked", "items": items}, {"items": items, "question": "Asked"}):
        text = json.dumps(row, indent=indent)
        with pytest.raises(InputError, match=r"::rows=items .*::prompt=question "):
            read("a.json", text)
        assert read("a.json", text, "::prompt=question") == ["Asked"]
        assert read("a.json", text, "::rows=items") == ["Asked\n\nshown", "Asked\n\nalso shown"]
    titled = json.dumps({"text": "Our set", "data": [{"prompt": "a"}, {"prompt": "b"}]}, indent=indent)
    with pytest.raises(InputError, match=r"::rows=data .*::text=text "):
        read("a.json", titled)
    assert read("a.json", titled, "::rows=data::prompt=prompt") == ["a", "b"]
    assert read("a.json", json.dumps({"prompt": "Asked", "examples": items}, indent=indent)) == ["Asked"]
    with pytest.raises(InputError, match="system beside its list"):
        read("a.json", json.dumps({"data": items, "system": "Be brief."}, indent=indent))


def test_an_array_of_messages_is_one_conversation(read):
    said = [("assistant", "Welcome"), ("user", "Hi"), ("assistant", "Hello")]
    assert read("a.json", json.dumps([{"role": role, "content": text} for role, text in said])) == ["Hi"]


def test_every_file_that_is_passed_over_is_named(tmp_path):
    (tmp_path / "set" / ".git").mkdir(parents=True)
    for name in ("a.jsonl", "b.jsonl.bak", "README.md", ".git/c.jsonl"):
        (tmp_path / "set" / name).write_text(JSONL, encoding="utf-8")
    (tmp_path / "set" / "more").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match=r": \.git, README\.md, b\.jsonl\.bak, more\.$"):
        assert len(read_conversations(tmp_path / "set")) == 3
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
        archive.writestr("b.xls", "")
    with pytest.warns(UserWarning, match=r"set\.zip: b\.xls"):
        assert len(read_conversations(tmp_path / "set.zip")) == 3


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff"), max_size=12)


@given(st.lists(st.dictionaries(TEXTS, TEXTS | st.integers(), max_size=2), max_size=4), st.data())
def test_json_rows_come_back_whole_wherever_the_window_ends(rows, data):
    rows = [{"n": number} | row for number, row in enumerate(rows)]
    indent = data.draw(st.sampled_from([None, 2]))
    text = data.draw(st.sampled_from([json.dumps(rows, indent=indent), "\n".join(map(json.dumps, rows))]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_CHUNK", data.draw(st.integers(32, 64)))
        patch.setattr(json_records, "_LOOKAHEAD", 32)
        assert [record.value for record in json_records.json_records(io.StringIO(text), "a", KNOWN, warn)] == rows


@given(st.lists(st.tuples(TEXTS, TEXTS).filter(lambda row: row[0].strip()), max_size=5), st.sampled_from(",;\t"))
def test_cells_come_back_as_the_csv_module_wrote_them(rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([("prompt", "reply"), *rows])
    found = csv_records(io.StringIO(text.getvalue()), "a", KNOWN, warn, quoting=True)
    assert [[cell.strip(" ") for cell in record.value.values()] for record in found] == [
        [cell.strip(" ") for cell in row] for row in rows
    ]


@settings(max_examples=200)
@given(st.text('{}[]",: \\apt1/', min_size=1, max_size=12))
def test_no_garbage_in_the_middle_of_jsonl_costs_another_line(garbage):
    lines = JSONL.split("\n")
    found = json_records.json_records(io.StringIO("\n".join([lines[0], garbage, *lines[1:]])), "a", KNOWN, warn)
    assert [record.value for record in found if record.line != 2] == ROWS
