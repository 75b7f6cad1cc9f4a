"""Runs whose target is in vLLM: a stand-in of the user's own, or one that the run starts."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import torch
from helpers.common import TINY_BUDGET
from helpers.loopback import serving
from helpers.ranks import Job, free_port
from helpers.tiny import save_model
from helpers.vllm_connector import VllmStandIn, installed
from safetensors.torch import load_file, save_file

from drafthead.data.endpoint import connector, pool
from drafthead.data.store import ReplyStore
from drafthead.pipeline import engines
from drafthead.runtime.http_client import HttpClient

LAYERS = [1, 2, 3, 4]
SMALL = ["head.taps=[1,2,3]", "data.token_budget=150", "data.max_new_tokens=8", "data.temperatures=0"]
SMALL += ["train.optimizer=adamw", "train.batch_tokens=96", "data.held_out=2", "eval.limit=1", "eval.max_new_tokens=6"]
SMALL += ["train.validate_every=99"]
ROWS = [{"turns": [f"the cat {number} sat", "and then?"][: 1 + (number % 3 == 0)]} for number in range(16)]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_DELAY", 0.005)
    monkeypatch.setattr(connector, "_LATE_SECONDS", 0.5)
    monkeypatch.setattr(engines, "_POLL_SECONDS", 0.02)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    return f"data.sources={path}"


@pytest.fixture(scope="module")
def command(model_folder, rows):
    return lambda output: ["run", "eagle3", f"target={model_folder()}", f"output={output}", *TINY_BUDGET, *SMALL, rows]


@pytest.fixture(scope="module")
def local(command, tmp_path_factory):
    """The same run with the target in its own process."""
    output = tmp_path_factory.mktemp("local")
    Job.start([*command(output / "run"), "eval.timing=false"], 1, output).finish()
    return output / "run"


@pytest.fixture
def storage(tmp_path):
    (tmp_path / "storage").mkdir()
    return tmp_path / "storage"


@pytest.fixture
def served(run, rows, storage, monkeypatch):
    """A run on the servers at `urls`, in which loading the target's layers is an error."""
    monkeypatch.setattr("drafthead.model.loading._from_pretrained", None)

    def call(urls, *more):
        where = [f"data.endpoint={urls}", f"data.features_dir={storage}", f"data.features_layers={LAYERS}"]
        return run(*SMALL, rows, "data.features=endpoint", *where, *more)

    return call


@pytest.fixture
def stand_in(model_folder, storage):
    return lambda **options: VllmStandIn(**{"model": model_folder(), "layers": LAYERS, "storage": storage} | options)


@pytest.fixture
def vllm(tmp_path):
    with installed(tmp_path / "vllm") as installation:
        yield installation
    assert_no_engine_is_left(installation)


def assert_no_engine_is_left(installation):
    deadline, left = time.monotonic() + 15, []
    for pid in (pid for start in installation.starts() for pid in start["pids"]):
        with suppress(psutil.NoSuchProcess):
            while (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    process.kill()
                    left.append(pid)
                time.sleep(0.02)
    assert not left


def assert_same_head(output, local):
    ours, theirs = (load_file(each / "head/model.safetensors") for each in (output, local))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


def overall(output):
    return json.loads((output / "eval/report.json").read_text())["overall"]


def known_texts(server):
    return [request for request in server.requests if request["max_tokens"] == 1]


def test_features_that_come_with_the_replies_are_the_targets_own(served, stand_in, local, storage, tmp_path):
    with serving(server := stand_in()) as url:
        outcome = served(url)
    assert outcome.status == 0 and "eval --engine vllm" in outcome.out, outcome
    for path in (local / "replies/features").iterdir():
        ours = load_file(tmp_path / "run/replies/features" / path.name)
        torch.testing.assert_close(ours, load_file(path), atol=1e-4, rtol=1e-4)
    assert_same_head(tmp_path / "run", local)
    assert not known_texts(server) and not list(storage.iterdir())
    assert overall(tmp_path / "run")["acceptance_length"] == overall(local)["acceptance_length"]
    assert str(storage) not in (tmp_path / "run/head/config.json").read_text()


@pytest.mark.parametrize("budget", [10, 300])  # tokens, of 4 layers of 32 floats
def test_known_text_is_fetched_ahead_within_the_budget(budget, served, stand_in, local, storage, tmp_path, monkeypatch):
    from drafthead.training.trainer import Trainer

    steps, original = [], Trainer._step

    def step(trainer, batch, *more):
        time.sleep(0.1)  # whatever may be fetched ahead now is
        steps.append(
            (sum(sample.length for sample in batch), sum(len(each["prompt"]) + 1 for each in known_texts(server)))
        )
        return original(trainer, batch, *more)

    monkeypatch.setattr(Trainer, "_step", step)
    with serving(server := stand_in()) as url:
        words = ["data.feature_cache_gb=0", f"data.features_ahead_gb={budget * 512 / 1e9}"]
        assert served(url, *words, "stages=[replies,train]").status == 0
    assert_same_head(tmp_path / "run", local)
    sizes, fetched = zip(*steps, strict=True)
    # Counted back from the last step, by which everything has been fetched.
    ahead = [sum(sizes[index:]) - (fetched[-1] - fetched[index]) for index in range(len(steps))]
    ahead = [tokens - size for tokens, size in zip(ahead, sizes, strict=True)]  # beyond the step that is trained
    assert all(tokens >= size for tokens, size in zip(ahead, sizes[1:], strict=False))
    assert budget - max(sizes) <= max(ahead) <= max(budget, *sizes) < sum(sizes) and not list(storage.iterdir())


def test_one_of_two_servers_may_die(served, stand_in, local, tmp_path):
    with ExitStack() as first, serving(second := stand_in()) as two:
        dying = stand_in(
            trouble=lambda _: len(known_texts(dying)) == 8 and threading.Thread(target=first.close).start()
        )
        outcome = served(
            f"{first.enter_context(serving(dying))},{two}", "data.feature_cache_gb=0", "stages=[replies,train]"
        )
    assert outcome.status == 0 and len(known_texts(second)) > len(known_texts(dying)) >= 8, outcome
    assert_same_head(tmp_path / "run", local)


@pytest.mark.parametrize(("comes_back", "validate_every"), [(True, 99), (False, 99), (False, 3)])
def test_a_server_that_dies_in_training_costs_no_step(
    comes_back, validate_every, served, stand_in, local, tmp_path, monkeypatch
):
    from drafthead.training.trainer import Trainer

    port, steps, original = free_port(), [], Trainer._step
    words = ["data.feature_cache_gb=0", "data.features_ahead_gb=0", "stages=[replies,train]"]
    words += [f"train.validate_every={validate_every}", "train.replay_prompts=0"]

    def step(trainer, batch, number, rate):
        steps.append(number)
        if number == 3:
            time.sleep(0.2)  # the next step's features arrive
            servers.close()
            if comes_back:
                threading.Timer(0.3, lambda: servers.enter_context(serving(stand_in(), port))).start()
        return original(trainer, batch, number, rate)

    monkeypatch.setattr(Trainer, "_step", step)
    with ExitStack() as servers:
        url = servers.enter_context(serving(stand_in(), port))
        outcome = served(url, *words, f"data.endpoint_wait={20 if comes_back else 0.1}")
        assert "is down" in outcome.out and outcome.status == (not comes_back), outcome
        if not comes_back:
            servers.enter_context(serving(stand_in(), port))
            assert f"after step {steps[-1]} " in served(url, *words).out
    assert steps == list(range(1, len(steps) + 1))
    assert_same_head(tmp_path / "run", local)


def test_a_server_with_other_layers_or_another_model_is_refused(served, stand_in, tmp_path):
    cases = {
        "gives no hidden states": (stand_in(layers=()), []),
        "4 layers of width 32 were expected": (stand_in(layers=[1, 2, 4]), []),
        "extracts the layers [0, 2, 3, 4]": (stand_in(layers=[0, 2, 3, 4]), ["data.features_layers=[0,2,3,4]"]),
        "state them in data.features_layers": (stand_in(), ["data.features_layers=[]"]),
        "its last layer is not 4": (stand_in(layers=[0, 1, 2, 3]), []),
        "It serves another model": (stand_in(model=save_model(tmp_path / "other", seed=1)), []),
    }
    for words, (server, more) in cases.items():
        with serving(server) as url:
            served(url, *more).refused(words, '"eagle_aux_hidden_state_layer_ids": [1, 2, 3, 4]')
        assert len(server.requests) <= 4  # the probe's


def test_the_layers_of_a_local_server_are_read_from_its_command_line(vllm, model_folder, storage):
    flags, port = connector.connector_flags([3, 1, 4], str(storage)), free_port()
    arguments = [vllm.folder / "vllm", "serve", model_folder(), *flags, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(arguments, start_new_session=True) as server:
        try:
            while not psutil.Process(server.pid).net_connections():
                time.sleep(0.02)
            time.sleep(0.05)
            assert connector.layers_in_command_line(HttpClient(f"http://127.0.0.1:{port}")) == [1, 3, 4]
            assert connector.layers_in_command_line(HttpClient(f"http://127.0.0.1:{free_port()}")) is None
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_a_server_that_samples_wrongly_is_used_for_greedy_replies_only(served, stand_in, tmp_path):
    def too_hot(asked):
        return asked["temperature"] and (200, server.answer(asked | {"temperature": 100}), {})

    with serving(server := stand_in(trouble=too_hot)) as url:
        served(url, "data.temperatures=0.7", f"output={tmp_path / 'hot'}").refused("nonsense", "data.temperatures=0")
        assert served(url, "stages=[replies]").status == 0
    assert not any(request["temperature"] == 0.7 for request in server.requests)


@pytest.mark.parametrize("way", ["outside", "dots", "link", "another file"])
def test_no_path_from_a_server_gets_a_file_of_the_users_read_or_deleted(way, served, stand_in, storage, tmp_path):
    precious = (storage if way == "another file" else tmp_path) / "precious.safetensors"
    (storage / "link.safetensors").symlink_to(precious)
    named = {"dots": storage / ".." / precious.name, "link": storage / "link.safetensors"}.get(way, precious)

    written = []

    def trouble(asked):
        answer = server.answer(asked)
        written.append(real := answer["kv_transfer_params"]["hidden_states_path"])
        if way == "another file":
            save_file({"token_ids": torch.tensor([5]), "hidden_states": torch.ones(1, 4, 32)}, precious)
        else:  # it holds just what the run wants, so only its place can keep it from being used
            while not os.path.exists(real):  # noqa: PTH110
                time.sleep(0.01)
            shutil.copy(real, precious)
        return 200, answer | {"kv_transfer_params": {"hidden_states_path": str(named)}}, {}

    with serving(server := stand_in(trouble=trouble)) as url:
        outcome = served(url, "data.endpoint_attempts=2", "data.endpoint_concurrency=1")
    assert ("of other tokens" if way == "another file" else "outside data.features_dir") in outcome.err
    # A request that was on its way when the run gave up may be written later, and is left for the next run to delete.
    assert precious.exists() and not os.path.exists(written[0])  # noqa: PTH110


def test_a_server_may_know_the_storage_folder_by_another_name(served, stand_in):
    def in_container(asked):
        answer = server.answer(asked)
        name = answer["kv_transfer_params"]["hidden_states_path"].rpartition("/")[2]
        return 200, answer | {"kv_transfer_params": {"hidden_states_path": f"/mounted/{name}"}}, {}

    with serving(server := stand_in(trouble=in_container)) as url:
        assert served(url, "stages=[replies]").status == 0


def test_the_run_starts_vllm_for_prompts_and_replies_and_stops_it_before_training(run, vllm, monkeypatch, tmp_path):
    from drafthead.model import loading

    def load(*arguments):
        assert_no_engine_is_left(vllm)
        assert ReplyStore(tmp_path / "run/replies").is_finished
        return original(*arguments)

    original = loading.load_hf_model
    monkeypatch.setattr(loading, "load_hf_model", load)
    monkeypatch.setenv("MASTER_PORT", "1")
    outcome = run(*SMALL, "data.engine=vllm", f"data.engine_path={vllm.folder}", "data.engine_args=--seed '1 2'")
    assert outcome.status == 0, outcome
    (start,), (server,) = vllm.starts(), vllm.servers.values()
    words = start["arguments"]
    assert words[-6:-2] == ["--seed", "1 2", "--host", "127.0.0.1"] and "--kv-transfer-config" not in words
    assert "MASTER_PORT" not in start["environment"] and {each["top_k"] for each in server.requests} == {-1, 50}
    key = start["environment"]["VLLM_API_KEY"].encode()
    assert not any(key in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())


def test_an_engine_that_is_killed_is_started_again(served, vllm, local, storage, tmp_path):
    def trouble(asked):
        if asked["max_tokens"] == 1 and next(requests) == 25:
            os.kill(vllm.starts()[-1]["pids"][0], signal.SIGKILL)

    requests, vllm.trouble = iter(range(10**6)), trouble
    words = ["data.engine=vllm", f"data.engine_path={vllm.folder}", "data.feature_cache_gb=0", "stages=[replies,train]"]
    outcome = served("null", *words)
    assert outcome.status == 0 and "is started again" in outcome.err, outcome
    assert ["--kv-transfer-config" in start["arguments"] for start in vllm.starts()] == [False, True, True]
    assert_same_head(tmp_path / "run", local)
    assert not list(storage.iterdir())


def test_an_engine_that_keeps_dying_or_does_not_start_ends_the_run(run, vllm):
    words = [*SMALL, "data.engine=vllm", f"data.engine_path={vllm.folder}"]
    outcome = run(*words, "data.engine_args=--break")
    assert outcome.status == 1 and "No available memory" in outcome.err and "Traceback" not in outcome.err
    vllm.trouble = lambda _: kill(vllm.starts()[-1]["pids"][0])
    outcome = run(*words, "data.endpoint_concurrency=1")
    assert outcome.status == 1 and "stopped 4 times" in outcome.err and len(vllm.starts()) == 4


def test_an_engine_that_hangs_is_started_again(run, vllm):
    vllm.trouble = lambda _: len(vllm.starts()) == 1 and time.sleep(2)
    outcome = run(
        *SMALL, "data.engine=vllm", f"data.engine_path={vllm.folder}", "data.endpoint_timeout=1", "stages=prompts"
    )
    assert outcome.status == 0 and "answers nothing" in outcome.err, outcome


def test_the_connector_is_tried_before_long_replies(served, vllm, monkeypatch, tmp_path):
    monkeypatch.setattr("drafthead.pipeline.estimate._LONG_REPLIES", 0)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    vllm.trouble = lambda asked: "kv_transfer_params" in asked and (200, {"choices": [{"token_ids": [5]}]}, {})
    outcome = served("null", "data.engine=vllm", f"data.engine_path={vllm.folder}", "data.feature_cache_gb=0")
    outcome.refused("gives no hidden states")
    assert not ReplyStore(tmp_path / "run/replies").written_shards()
    assert vllm.starts()[0]["environment"]["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:False"


def test_a_file_that_vanishes_with_its_engine_is_asked_for_again(served, stand_in, monkeypatch):
    original, calls = connector._read_and_delete, iter(range(10**6))

    def read(path, *more):
        if next(calls) == 10:
            path.unlink()
        return original(path, *more)

    monkeypatch.setattr(connector, "_read_and_delete", read)
    with serving(stand_in()) as url:
        assert "1 failed" in served(url, "stages=[replies]").out


def test_a_server_whose_files_nobody_would_delete_is_refused(run, stand_in):
    with serving(stand_in()) as url:
        run(f"data.endpoint={url}", "data.endpoint_probe=false").refused("would fill its disk")


def test_a_draft_model_is_measured_on_the_servers_replies(run, rows, stand_in, storage, tmp_path):
    where = ["data.features=endpoint", f"data.features_dir={storage}", f"data.features_layers={LAYERS}", rows]
    words = [word for word in SMALL if "taps" not in word] + [f"head.init={save_model(tmp_path / 'small', seed=1)}"]
    with serving(stand_in()) as url:
        outcome = run(*words, *where, f"data.endpoint={url}", "train.max_steps=1", recipe="draft_model")
    assert outcome.status == 0 and overall(tmp_path / "run")["rounds"], outcome


def kill(pid, number=signal.SIGKILL):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_engine_outlives_the_run(number, command, vllm, storage, tmp_path):
    asked, vllm.trouble = threading.Event(), lambda _: asked.set() or time.sleep(1)
    words = ["data.engine=vllm", f"data.engine_path={vllm.folder}", "data.features=endpoint"]
    job = Job.start([*command(tmp_path / "run"), *words, f"data.features_dir={storage}"], 1, tmp_path / "logs", _ctrl_c)
    assert asked.wait(120) and list(storage.iterdir()), job.printed
    os.kill(job.processes[0].pid, number)
    assert job.wait() != [0] and "Traceback" not in job.printed
    assert_no_engine_is_left(vllm)
    assert not list(storage.iterdir())


def _ctrl_c(_):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it


@pytest.mark.parametrize(
    ("processes", "per_node", "serving_gpus", "starts"),
    [(4, 2, 1, 4 + 2), pytest.param(2, 2, 0, 2 + 2, marks=pytest.mark.thorough)],
)
def test_each_node_has_engines_of_its_own(processes, per_node, serving_gpus, starts, command, vllm, local, tmp_path):
    """In the first case each of two nodes has one process that trains, and one whose place an engine takes."""
    words = ["data.engine=vllm", f"data.engine_path={vllm.folder}", "data.features=endpoint", "data.feature_cache_gb=0"]
    arguments = [*command(tmp_path / "run"), *words, f"distributed.serving_gpus={serving_gpus}"]
    printed = Job.start(arguments, processes, tmp_path / "logs", _on_nodes, LOCAL_WORLD_SIZE=per_node).finish()
    assert "on 2 cpu ranks" in printed and len(vllm.starts()) == starts
    assert sum(bool(known_texts(server)) for server in vllm.servers.values()) == 2
    assert_same_head(tmp_path / "run", local)
    assert overall(tmp_path / "run")["tokens"] == overall(local)["tokens"]


def _on_nodes(rank):
    os.environ["LOCAL_RANK"] = str(rank % int(os.environ["LOCAL_WORLD_SIZE"]))


def test_several_heads_share_the_replies_and_the_server(served, stand_in, tmp_path):
    with serving(stand_in()) as url:
        outcome = served(url, "head.type=[eagle3,medusa]", "train.max_steps=2")
    assert outcome.status == 0 and (tmp_path / "run/medusa/eval/report.json").exists(), outcome


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["data.features=endpoint"], "needs a server"),
        (["data.features=endpoint", "data.endpoint=http://127.0.0.1:1"], "data.features_dir"),
        (["data.engine=vllm", "data.endpoint=http://127.0.0.1:1"], "Set one of them to null"),
        (["data.engine=vllm", "data.engine_path=nowhere"], "no vllm in nowhere"),
        (["data.engine=vllm", "data.engine_args=--api_key=secret"], "cannot hold --api-key"),
        (["data.engine=vllm", "data.engine_args=it's"], "not a command line"),
        (
            ["data.features=endpoint", "data.endpoint=http://127.0.0.1:1", "data.features_dir=.", "eval.temperature=1"],
            "greedy",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words, run):
    run(*settings).refused(words)


@pytest.mark.parametrize("key", ["engine_path", "engine_args"])
def test_a_recipe_file_cannot_choose_what_runs(key, run, tmp_path):
    (tmp_path / "theirs.yaml").write_text(json.dumps({"data": {"engine": "vllm", key: sys.executable}}))
    run(recipe=tmp_path / "theirs.yaml").refused(f"data.{key}", "command line")


def test_a_checkpoint_that_transformers_would_misread_is_sent_to_vllm(run, model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "fp8")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    run(f"target={folder}").refused("modelopt", "data.features=endpoint")
