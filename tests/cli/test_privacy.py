"""What holds prompts or replies is its owner's alone, and what is handed on holds none of the user's text."""

import json
import os
import stat

import pytest

from drafthead.eval.journal import Journal

SECRET = "PLANTED"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def readable_by_others(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".lock" not in path.parts)
    return {str(path.relative_to(folder)) for path in files if stat.S_IMODE(path.stat().st_mode) & 0o077}


@pytest.mark.parametrize("with_sources", [True, False])
def test_only_the_head_and_figures_of_a_run_can_be_read_by_others(with_sources, run, jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr(Journal, "discard", lambda _: None)
    rows = jsonl([{"prompt": f"{SECRET} {number}"} for number in range(12)])
    sources = [f"data.sources={rows}", f"eval.data={jsonl([{'prompt': SECRET}], 'eval')}"] if with_sources else []
    out = tmp_path / "run"
    assert run(*sources, "data.token_budget=100", "train.max_steps=1", f"eval.replay={out / 'replay'}").status == 0
    assert list(out.glob("eval/unfinished-*")) and list(out.glob("replay/*")) and list(out.glob("replies/features/*"))
    assert readable_by_others(out) == {
        *("head/config.json", "head/model.safetensors", "head/README.md", "train/step-00000001.safetensors"),
        *("run.json", "target.json", "metrics.jsonl", "eval/report.json", "eval/report.md", "eval/report.csv"),
    }
    assert not any(SECRET.encode() in (out / name).read_bytes() for name in readable_by_others(out))
    assert stat.S_IMODE((out / "head").stat().st_mode) == 0o755


def test_an_export_and_the_card_hold_no_text_of_the_template_arguments(run, cli, tmp_path):
    arguments = [f"data.template_args.system={SECRET}", "data.template_args.thinking=false"]
    assert run(*arguments, "data.token_budget=100", "train.max_steps=1", "stages=replies,train").status == 0
    assert SECRET not in (tmp_path / "run/head/README.md").read_text()
    for engine in ("vllm", "llamacpp", "speculators"):
        outcome = cli("export", tmp_path / "run", "--format", engine, "--out", out := tmp_path / engine)
        assert "system hold text" in outcome.out and not any(SECRET.encode() in p.read_bytes() for p in out.iterdir())
        assert json.loads((out / "config.json").read_text())["drafthead"]["template_args"] == {"thinking": False}
        assert readable_by_others(out) == {path.name for path in out.iterdir()}
