"""Heads that train on a real vLLM's features, against one that trains on our own features of the same replies.

With -s, each test prints its figures. Together they take about half an hour on two cores.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from helpers.common import DEFAULT_TARGET
from helpers.ranks import free_port
from helpers.vllm_connector import VllmStandIn
from safetensors.torch import load_file

from drafthead.data.endpoint.connector import connector_flags
from drafthead.model.info import ModelInfo
from drafthead.runtime.engine_process import VLLM, EngineProcess
from drafthead.runtime.http_client import HttpClient

PLACE = os.environ.get("DRAFTHEAD_VLLM")
pytestmark = [pytest.mark.engine, pytest.mark.skipif(not PLACE, reason="set DRAFTHEAD_VLLM to the folder of vllm")]

LAYERS = [2, 22, 27, 30]
COMMON = ["run", "eagle3", "dtype=float32", "device=cpu"]
TRAINING = ["stages=train", "train.epochs=1", "train.validate_every=999", "train.replay_prompts=0"]
ENGINE = ["data.engine=vllm", f"data.engine_path={PLACE}"]
# In this process a decoder layer cannot be given memory. One on the meta device takes none.
WITHOUT_LAYERS = """
import sys, torch, drafthead.model.loading
from drafthead.cli.main import main
def refuse(module, name, parameter):
    assert parameter is None or parameter.is_meta or not type(module).__module__.startswith("transformers") or (
        "Norm" in type(module).__name__), f"{type(module).__name__}.{name} was loaded"
torch.nn.modules.module.register_module_parameter_registration_hook(refuse)
del drafthead.model.loading._from_pretrained
main(sys.argv[1:])
"""


@contextmanager
def running(words, log, program=("-c", WITHOUT_LAYERS), **variables):
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *program, *map(str, words)], stdout=file, stderr=file, env=os.environ | variables
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def finish(words, log, **options):
    with running(words, log, **options) as process:
        assert process.wait() == 0, log.read_text()


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm")


@pytest.fixture(scope="module")
def replies(folder):
    """vLLM writes the prompts and the replies. No features are kept."""
    sizes = ["data.token_budget=16000", "data.max_new_tokens=96", "data.shard_size=32", "data.held_out=40"]
    finish([*COMMON, *ENGINE, *sizes, "stages=[prompts,replies]", f"output={folder / 'replies'}"], folder / "log")
    assert not (folder / "replies/replies/features").exists()
    return f"data.replies={folder / 'replies'}"


@pytest.fixture(scope="module")
def acceptance(folder, replies):
    """Every head is measured by our own decoder, on the same recordings."""

    def measure(run):
        data = ["--data", folder / "replies/replies/held-out.jsonl", "--replay", folder / "recordings"]
        words = ["eval", "--drafter", run, *data, "--max-new-tokens", 96, "--batch-size", 40, "--longest-chain", 0]
        finish([*words, "--out", run / "measured"], run / "measured.log", program=("-m", "drafthead"))
        return json.loads((run / "measured/report.json").read_text())["overall"]["acceptance_length"]

    return measure


@pytest.fixture(scope="module")
def is_like_local(folder, replies, acceptance):
    finish([*COMMON, *TRAINING, replies, f"output={folder / 'local'}"], folder / "log", program=("-m", "drafthead"))
    local = acceptance(folder / "local")

    def compare(run):
        served = acceptance(run)
        print(f"\nAcceptance length {served:.4f}, against {local:.4f} with local features: {served / local:.4f}")
        return local > 1.3 and served == pytest.approx(local, rel=0.01)

    return compare


def engines_of(process):
    return sorted(psutil.Process(process.pid).children(recursive=True), key=psutil.Process.create_time)


def has_trained(run, steps=10):
    with suppress(FileNotFoundError):
        return f'"step": {steps},' in (run / "metrics.jsonl").read_text()
    return False


def test_an_engine_that_is_killed_in_the_middle_costs_nothing(replies, is_like_local, tmp_path):
    words = [*COMMON, *TRAINING, *ENGINE, replies, "data.features=endpoint", "data.features_ahead_gb=0.02"]
    with running([*words, f"output={tmp_path / 'run'}"], tmp_path / "log") as process:
        wait_for(lambda: has_trained(tmp_path / "run"), process)
        engines_of(process)[-1].kill()  # a worker, as when a GPU fails
        assert process.wait() == 0, (tmp_path / "log").read_text()
    assert "is started again" in (tmp_path / "log").read_text() and is_like_local(tmp_path / "run")


@pytest.fixture(scope="module")
def storage(folder):
    (folder / "storage").mkdir()
    return folder / "storage"


@pytest.fixture(scope="module")
def servers(folder, storage):
    """Two of the user's own, with the same key. Their layers are out of order, which vLLM takes no notice of."""
    flags = [word.replace(str(LAYERS), str(LAYERS[::-1])) for word in connector_flags(LAYERS, str(storage))]
    command = [VLLM.find(PLACE, ""), "serve", DEFAULT_TARGET, "--dtype", "float32", "--enforce-eager", *flags]
    command += ["--max-model-len", "1024", "--api-key", "shared"]
    with ExitStack() as stack:
        processes = [EngineProcess(VLLM, command, folder / f"server-{number}.log") for number in range(2)]
        for process in processes:
            stack.callback(process.stop)
            process.start()
        for process in processes:
            process.wait_until_ready()
        yield processes


def own_servers(urls, storage):
    return ["data.features=endpoint", f"data.endpoint={','.join(urls)}", f"data.features_dir={storage}"]


@pytest.mark.parametrize("with_reply", [True, False])
def test_the_stand_in_answers_as_vllm_does(with_reply, servers, storage):
    info = ModelInfo(DEFAULT_TARGET)
    prompt = info.chat().encode_prompt([{"role": "user", "content": "Write the number 1000000 and then stop."}])
    body = {"model": DEFAULT_TARGET, "prompt": prompt, "max_tokens": 40, "temperature": 0, "return_token_ids": True}
    body |= {"ignore_eos": True, "stop_token_ids": sorted(info.end_tokens), "request_id": "ours"}
    body |= {"kv_transfer_params": {"include_output_tokens": with_reply}}
    with closing(HttpClient(servers[0].url, key="shared")) as client:
        real = json.loads(client.run(client.request(f"{client.root}/completions", body)).text)
    ours = VllmStandIn(info.folder, LAYERS, storage).answer(body)
    assert ours.keys() <= real.keys() and ours["id"] == real["id"]
    assert ours["choices"][0].items() <= real["choices"][0].items()
    time.sleep(2)
    paths = [Path(each["kv_transfer_params"]["hidden_states_path"]) for each in (ours, real)]
    assert len({(path.parent, path.name.rpartition("-")[0], Path(f"{path}.lock").exists()) for path in paths}) == 1
    torch.testing.assert_close(*map(load_file, paths), rtol=1e-3, atol=1e-2)  # some states are in the thousands
    for path in storage.iterdir():
        path.unlink()


def test_a_tap_that_the_server_lacks_is_refused(replies, servers, storage, tmp_path):
    words = [*COMMON, *TRAINING, replies, *own_servers([servers[0].url], storage), "head.taps=[2,21,27]"]
    with running([*words, f"output={tmp_path / 'run'}"], tmp_path / "log", DRAFTHEAD_ENDPOINT_KEY="shared") as process:
        assert process.wait() == 2
    assert f"extracts the layers {LAYERS}" in (tmp_path / "log").read_text() and not list(storage.iterdir())


def test_two_ranks_on_two_servers_of_which_one_is_killed(replies, is_like_local, servers, storage, tmp_path):
    words = [*COMMON, *TRAINING, replies, *own_servers([each.url for each in servers], storage)]
    words += ["data.features_ahead_gb=0.01", f"output={tmp_path / 'run'}"]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    meeting |= {"DRAFTHEAD_ENDPOINT_KEY": "shared", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(running(words, tmp_path / f"log-{rank}", RANK=rank, LOCAL_RANK=rank, **meeting))
            for rank in "01"
        ]
        wait_for(lambda: has_trained(tmp_path / "run", 20), ranks[0])
        assert all(each.log.read_text().count("POST /v1/completions") > 40 for each in servers)
        os.killpg(servers[1]._guardian.pid, signal.SIGKILL)
        assert [rank.wait() for rank in ranks] == [0, 0], (tmp_path / "log-0").read_text()
    assert "The others take its requests" in (tmp_path / "log-0").read_text() and not list(storage.iterdir())
    assert is_like_local(tmp_path / "run")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_engine_outlives_the_run(number, tmp_path):
    program = ("-c", f"import signal; signal.signal(2, signal.default_int_handler)\n{WITHOUT_LAYERS}")
    with running([*COMMON, *ENGINE, f"output={tmp_path / 'run'}"], tmp_path / "log", program=program) as process:
        log = tmp_path / "run/logs/vllm-0-0.log"
        wait_for(lambda: log.exists() and "startup complete" in log.read_text(), process)
        time.sleep(5)  # it is in the middle of a batch
        engines = engines_of(process)
        process.send_signal(number)
        assert process.wait(60) and len(engines) >= 3 and "Traceback" not in (tmp_path / "log").read_text()
    _, alive = psutil.wait_procs(engines, timeout=20)
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
