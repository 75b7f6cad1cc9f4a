from dataclasses import replace
from importlib.resources import files

import pytest
import yaml
from helpers.common import DEFAULT_TARGET

from drafthead.pipeline.recipe import load_recipe
from drafthead.pipeline.recipe_file import read_entries
from drafthead.runtime.errors import InputError

BUNDLED = sorted(path.name for path in files("drafthead.recipes").iterdir() if path.name.endswith(".yaml"))
TEXT = (files("drafthead.recipes") / "eagle3.yaml").read_text()


@pytest.fixture
def written(tmp_path):
    def write(content, encoding="utf-8"):
        (tmp_path / "eagle3.yaml").write_bytes(content.encode(encoding))
        return str(tmp_path / "eagle3.yaml")

    return write


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_recipe_loads_and_would_launch(name):
    assert load_recipe(name).output == f"runs/{name.removesuffix('.yaml')}"


@pytest.mark.filterwarnings("error")
def test_a_recipe_reads_the_same_however_it_was_saved(written):
    expected = load_recipe("eagle3")
    assert load_recipe(written(TEXT.replace("\n", "\r\n"), "utf-8-sig")) == expected
    assert load_recipe(written(TEXT.replace("train:", "Train:").replace("muon", "Muon"))) == expected
    plain = f"target: {DEFAULT_TARGET}\ndata:\neval.timing: true\ntrain: {{}}\n"
    assert load_recipe(written(plain, "utf-16")) == load_recipe(written(f"target: {DEFAULT_TARGET}"))


@pytest.mark.parametrize("text", [TEXT + "output: x\n", "---\n" + TEXT, TEXT.replace("seed: 0", "output: a'''b")])
def test_an_edit_that_breaks_launching_gets_a_warning(text, written):
    with pytest.warns(UserWarning, match="accelerate launch"):
        assert load_recipe(written(text)).target == DEFAULT_TARGET


def test_overrides_take_the_type_of_their_key():
    words = ["output=007", "train.learning_rate=1e-4", "data.token_budget=3e5", "eval.timing=false", "eval.nodes=null"]
    words += ["data.sources=[a.jsonl, 2024-01-05]", "eval.data=a b.jsonl,c.jsonl", "head.taps=1,2,3", "stages=train"]
    recipe = load_recipe("eagle3", [*words, "data.template_args.enable_Thinking=false", "data.template_args.n=2"])
    assert (recipe.output, recipe.train.learning_rate, recipe.data.token_budget) == ("007", 1e-4, 300_000)
    assert (recipe.data.sources, recipe.head.taps, recipe.stages) == (("a.jsonl", "2024-01-05"), (1, 2, 3), ("train",))
    assert recipe.eval == replace(recipe.eval, data=("a b.jsonl", "c.jsonl"), timing=False, nodes=None)
    assert recipe.data.template_args == {"enable_Thinking": False, "n": 2}


def test_another_target_gets_another_default_folder(tmp_path):
    assert load_recipe("eagle3", ["target=Qwen/Qwen3-0.6B"]).output == "runs/eagle3-Qwen-Qwen3-0.6B"
    for run in "ab":
        (tmp_path / run / "final").mkdir(parents=True)
    assert len({load_recipe("eagle3", [f"target={tmp_path / run / 'final'}"]).output for run in "ab"}) == 2


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.epoch=3", "Unknown key train.epoch. Did you mean train.epochs"),
        ("epochs=3", "Did you mean train.epochs"),
        ("train=3", "section"),
        ("train.epochs=two", "'two' for train.epochs.*integer"),
        ("train.epochs=0", "train.epochs must be 1 or more"),
        ("train.learning_rate=nan", "train.learning_rate"),
        ("train.optimizer=sgd", "'muon' or 'adamw'"),
        ("head.type=eagel3", "Did you mean eagle3"),
        ("stages=[trian]", "stages"),
        ("data.sources=[a", "not valid YAML"),
        ("data.replies=keep", "data.sources"),
        ("target=", "target"),
        ("data.temperatures=0,inf", "data.temperatures.*finite"),
        ("head.taps=1,x,3", "'1,x,3' for head.taps.*integer"),
        ("data.template_args=on", "data.template_args.*mapping"),
        ("format=2", "Upgrade"),
        ("verbose", "key=value"),
    ],
)
def test_a_bad_override_is_refused_by_name(override, words):
    with pytest.raises(InputError, match=words):
        load_recipe("eagle3", [override])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("target: a\ndata:\n  token_budgt: 5\n", "line 3.*data.token_budget"),
        ("target: a\ntrain:\n  epochs: 1\ntrain:\n  epochs: 2\n", "train.epochs is set twice"),
        ("target: a\ntrain:\n\tepochs: 1\n", "not valid YAML, line 3.*not tabs"),
        ("target:\u00a0a\nseed: 1\n", "no-break spaces"),
        ("target: &a [x]\noutput: *a\n", "alias"),
        ("target: a\ndata:\n  template_args: !!python/object/apply:os.getcwd []\n", "Cannot read a value"),
        ("target: a\ndata:\n  template_args: {n: !!bool maybe}\n", "Cannot read a value.*line 3"),
        ("target: a\ndata:\n  template_args: {2026-01-01: x}\n", "keys should be text"),
        ("target: a\nhead:\n  type: dflash\n  num_layers: two\n", "'two' for head.num_layers.*line 4"),
        ("target: a\nhead:\n  type: medusa\n  markov_rank: 2\n", "Unknown key head.markov_rank.*line 4"),
        ("seed: 1\n", "no target"),
        ("", "key: value"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_line(text, words, written):
    with pytest.raises(InputError, match=words):
        load_recipe(written(text))


def test_an_entry_says_whether_the_file_or_the_command_line_set_it(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("target: a/b\ndata:\n  prompts: 5\n  max_length: 64\n")
    entries = read_entries(path, ["data.prompts=7", "output=out"])
    assert {key: entry.from_file for key, entry in entries.items()} == {
        "target": True,
        "data.max_length": True,
        "data.prompts": False,
        "output": False,
    }


def test_a_recipe_in_utf16_loads_although_python_could_not_launch_it(written):
    with pytest.warns(UserWarning, match="accelerate launch.*UTF-8"):
        assert load_recipe(written(TEXT.replace("\n", "\r\n"), "utf-16")) == load_recipe("eagle3")
    with pytest.raises(InputError, match="no-break spaces"):
        load_recipe(written("target:\u00a0a\nseed: 1\n", "utf-16"))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        load_recipe(written("target: café\n", "cp1252"))


@pytest.mark.parametrize("opening", ["[", "{a: ", "- ", "? "])
def test_deep_nesting_is_refused_without_reading_on(opening, written, monkeypatch):
    scanned, fetch = [], yaml.SafeLoader.fetch_more_tokens
    monkeypatch.setattr(yaml.SafeLoader, "fetch_more_tokens", lambda loader: scanned.append(fetch(loader)))
    with pytest.raises(InputError, match="more than 32 levels deep on line 3"):
        load_recipe(written("target: a\noutput:\n  " + opening * 2000))
    assert len(scanned) < 200


def test_an_override_has_the_same_depth_limit():
    assert load_recipe("eagle3", ["data.template_args.x=" + "[" * 32 + "]" * 32]).data.template_args
    with pytest.raises(InputError, match="more than 32 levels") as refusal:
        load_recipe("eagle3", ["data.template_args.x=" + "[" * 2000])
    assert len(str(refusal.value)) < 200


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("? " + "k" * 5000 + "\n: {a: 1, b: 2}\n", "line 1.*longer than 200 characters"),
        ("target: a\ndata.template_args:\n  n: " + "1:" * 5000 + "1\n", "number of more than 1,000.*line 3"),
        ("".join(f"k{n}: 1\n" for n in range(6000)), "more than 10,000 keys and values"),
    ],
    ids=["key", "number", "count"],
)
def test_what_would_be_slow_to_read_is_refused(text, words, written):
    with pytest.raises(InputError, match=words):
        load_recipe(written(text))


def test_a_launch_line_that_is_too_deep_for_python_gets_the_warning(written):
    with pytest.warns(UserWarning, match="accelerate launch"):
        assert load_recipe(written("launch: " + "-" * 20_000 + "1\ntarget: a\n")).target == "a"
