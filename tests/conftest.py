import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from more, and the workers use the cores

import pytest
from accelerate.state import AcceleratorState
from helpers.common import TINY_BUDGET, by_default
from helpers.hub_stand_in import TOKEN, Hub
from helpers.reply_formats import REPLY_TEMPLATES
from helpers.tiny import save_model
from helpers.vision import save_wrapper
from huggingface_hub import constants
from hypothesis import settings

from drafthead.cli.main import main
from drafthead.data import self_prompts
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target
from drafthead.runtime.progress import show_on

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

self_prompts._PROMPT_TOKENS = 24  # writing them would take a third of every tiny run


def pytest_addoption(parser):
    parser.addoption("--target-configs", type=Path, help="a folder of real config.json files to test, shrunk")
    parser.addoption("--chat-templates", type=Path, help="a folder of real chat templates to test tool calls with")


def pytest_generate_tests(metafunc):
    if "chat_template" in metafunc.fixturenames:
        folder = metafunc.config.getoption("--chat-templates")
        real = {path.stem: path.read_text() for path in sorted(folder.glob("*.jinja"))} if folder else {}
        templates = REPLY_TEMPLATES | real
        kept = [templates[name] for name in ("no_tools", "tagged_json", "channels", *real)]
        metafunc.parametrize("chat_template", by_default(templates.values(), *kept), ids=templates, scope="module")
    if "real_config" in metafunc.fixturenames:
        folder = metafunc.config.getoption("--target-configs")
        metafunc.parametrize("real_config", sorted(folder.glob("*.json")) if folder else [], ids=lambda path: path.stem)


@pytest.fixture(autouse=True)
def fresh_process_state():
    yield
    show_on(None)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return cache(lambda name="llama": save_model(tmp_path_factory.mktemp("model") / name, name))


@pytest.fixture(scope="session")
def target_of(model_folder):
    @cache
    def load(name="llama", backend="auto"):
        return load_target(ModelInfo(str(model_folder(name))), "float32", "cpu", backend)

    return load


@pytest.fixture(scope="session")
def target(target_of):
    return target_of()


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def refused(self, *words):
        """Status 2 and one line that holds all of `words`."""
        assert self.status == 2, self
        (message,) = [line for line in self.err.splitlines() if line.startswith("Error: ")]
        assert "Traceback" not in self.err
        assert all(word in message for word in words), message


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return Outcome(ending.value.code or 0, *capsys.readouterr())

    return call


@pytest.fixture
def no_kernels(monkeypatch):
    """The PyTorch code that a GPU runs, and a CPU without a compiler."""
    monkeypatch.setattr("drafthead.kernels.library._opened", lambda: None)


@pytest.fixture
def three_workers(monkeypatch):
    """`parallel_map` forks after its first item, whatever the machine's cores, and hands out small chunks."""
    for name, value in {"_SERIAL_SECONDS": 0, "_CHUNK_ITEMS": 7, "worker_count": lambda: 3}.items():
        monkeypatch.setattr(f"drafthead.runtime.parallel.{name}", value)


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes longer than a tiny evaluation. The page's own tests draw."""
    monkeypatch.setattr("drafthead.eval.output.render._image", lambda _: "")
    monkeypatch.setattr("drafthead.training.metrics.MetricsLog.plot", lambda _: None)


@pytest.fixture
def tiny_options(model_folder):
    return ["--target", model_folder(), "--max-new-tokens", 16, "--device", "cpu"]


@pytest.fixture
def evaluate(cli, tiny_options, tmp_path, no_plots):
    def call(*arguments, out="out"):
        outcome = cli("eval", *tiny_options, "--out", tmp_path / out, *arguments)
        assert outcome.status == 0, outcome
        return json.loads((tmp_path / out / "report.json").read_text())

    return call


@pytest.fixture
def run(cli, model_folder, tmp_path, no_plots):
    """A whole run on a tiny model, into tmp_path/run unless told otherwise."""

    def call(*overrides, recipe="eagle3"):
        return cli("run", recipe, f"target={model_folder()}", f"output={tmp_path / 'run'}", *TINY_BUDGET, *overrides)

    return call


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, model_folder):
    output = tmp_path_factory.mktemp("finished")
    with pytest.raises(SystemExit) as ending:
        main(["run", "eagle3", f"target={model_folder()}", f"output={output}", *TINY_BUDGET])
    show_on(None)
    assert not ending.value.code
    return output


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The client reads its environment once, when it is imported, so its constants are set too."""
    server = Hub()
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "no token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("drafthead.publishing.publish.RETRY_WAITS", (0.0, 0.0))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="rows"):
        path = tmp_path / f"{name}.jsonl"
        path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
        return path

    return write


@pytest.fixture(scope="session")
def wrapper_of(tmp_path_factory):
    """A small vision-language model: its folder, and transformers' model and processor."""

    @cache
    def make(name="idefics3"):
        folder = tmp_path_factory.mktemp("wrapper") / name
        return folder, *save_wrapper(folder, name)

    return make
