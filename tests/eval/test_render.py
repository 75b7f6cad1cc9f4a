"""Users' text stays text in every output, and the page works in a real browser."""

import csv
import json
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from drafthead.cli.main import main
from drafthead.eval.output.document import Bars, Document
from drafthead.eval.output.plots import draw
from drafthead.eval.output.render import csv_text

NAME = "=1+1 <img src=x onerror=document.title='run'>|$x^$[red]"
CATEGORIES = ["@SUM(A1)*_a_* [link](http://a.invalid)", "-2+3;=4\x1b[2J</td>`"]
PROMPT = "</pre><script>document.title='run'</script> &amp; {{ 7*7 }} " + "the cat sat " * 4
_PROBE = """<script>addEventListener("load", () => {
    const all = (selector) => [...document.querySelectorAll(selector)];
    document.body.textContent = encodeURIComponent(JSON.stringify({
        title: document.title,
        scripts: document.scripts.length,
        images: all("img").map((image) => image.naturalWidth),
        links: all("[src], [href]").map((each) => (each.src || each.href).slice(0, 5)),
        names: all("tbody th").map((each) => each.textContent),
        prompts: all(".prompt").map((each) => each.textContent),
        colours: [".reply .accepted", ".reply span"].map((each) => getComputedStyle(all(each)[0]).backgroundColor),
        overflows: document.documentElement.scrollWidth > innerWidth,
    }));
});</script>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model_folder, finished_run):
    out = tmp_path_factory.mktemp("page")
    data = out / f"{NAME}.jsonl"
    data.write_text("".join(json.dumps({"turns": [PROMPT + each], "category": each}) + "\n" for each in CATEGORIES))
    options = ["--drafter", finished_run / "head", "--temperature", 2, "--max-new-tokens", 16, "--device", "cpu"]
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, ["eval", "--target", model_folder(), "--data", data, "--out", out, *options])))
    assert not ending.value.code
    return out


def test_the_page_in_chromium(folder, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("Chromium is not on PATH")
    # Without its content policy, which would stop the probe too, the page has only its escaping to rely on.
    page, policies = re.subn(r"<meta http-equiv.*?default-src 'none'.*?>", "", (folder / "report.html").read_text())
    (tmp_path / "page.html").write_text(page + _PROBE)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-proxy-server"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    dom = subprocess.run([browser, *flags, (tmp_path / "page.html").as_uri()], capture_output=True, timeout=120).stdout
    seen = json.loads(unquote(re.search(r"<body>(.*)</body>", dom.decode(), re.DOTALL)[1]))
    assert (policies, seen["scripts"], seen["overflows"]) == (1, 1, False) and seen["title"].startswith("Acceptance")
    assert len(seen["images"]) >= 6 and min(seen["images"]) > 500 and set(seen["links"]) == {"data:"}
    assert {NAME, CATEGORIES[0]} <= set(seen["names"]) and seen["prompts"][0] == PROMPT + CATEGORIES[0]
    assert seen["colours"][0] != seen["colours"][1]


def test_names_stay_text_in_markdown(folder):
    tokens = MarkdownIt().enable("table").parse((folder / "report.md").read_text())
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    assert {NAME, CATEGORIES[0]} <= {"".join(child.content for child in children) for children in inline}


def test_names_stay_text_in_csv_and_numbers_stay_numbers(folder):
    with (folder / "report.csv").open() as file:
        rows = list(csv.DictReader(file))
    names = [("'" + NAME, group) for group in ("", *("'" + each.replace("\x1b", " ") for each in CATEGORIES))]
    assert [(row["workload"], row["group"]) for row in rows] == [*names, ("overall", "")]
    overall = json.loads((folder / "report.json").read_text())["overall"]
    assert float(rows[-1]["acceptance_length_high"]) == overall["acceptance_length_interval"][1]
    assert csv_text(Document("", [], [{"a": -1.5, "b": "\t =1", "c": "\uff1d1"}])).endswith(
        '-1.5,"\'  =1","\'\uff1d1"\n'
    )


def test_a_name_in_a_plot_is_no_formula():
    assert b"$x^$ &lt;b&gt;" in draw(Bars("", ["$x^$ <b>"], [1.0]), "svg")
