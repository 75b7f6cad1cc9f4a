"""Which GPUs vLLM gets, and with which flags. No GPU is needed, since nothing is started."""

import os
from pathlib import Path

import pytest
import torch

from drafthead.data.settings import DataSettings
from drafthead.model.info import ModelInfo
from drafthead.pipeline.engine_layout import EngineLayout
from drafthead.pipeline.engines import EngineConfig, NodeEngines
from drafthead.pipeline.job import Hardware, TargetSize
from drafthead.pipeline.recipe import load_recipe
from drafthead.runtime.errors import InputError

LLAMA_70B = Path(__file__).parents[2] / "recipes/llama-3.3-70b"


@pytest.fixture
def launched(monkeypatch):
    """The 70B recipe on nodes of eight 80 GB GPUs."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(os, "environ", {})
    target = TargetSize.of(ModelInfo(str(LLAMA_70B)))

    def layout(*overrides, device="cuda", **variables):
        os.environ.clear()
        os.environ.update({name: str(value) for name, value in variables.items()})
        recipe = load_recipe("llama-3.3-70b/eagle3", overrides)
        return EngineLayout.launched(recipe, target, Hardware.of_gpus(1, 80), torch.device(device))

    return layout


def test_the_ranks_that_train_are_numbered_anew_and_the_others_end(launched):
    numbers = {}
    for rank in range(16):
        layout = launched(RANK=rank, WORLD_SIZE=16, LOCAL_RANK=rank % 8)
        try:
            layout.keep_only_trainers()
            numbers[rank] = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        except SystemExit as ending:
            assert ending.code == 0
    assert numbers == {old: (new, 8) for new, old in enumerate([0, 1, 2, 3, 8, 9, 10, 11])}
    assert layout.engine_gpus(with_features=False) == [range(4), range(4, 8)]
    assert layout.engine_gpus(with_features=True) == [range(4, 8)]


def test_one_process_gets_all_visible_gpus_for_its_engines_unless_it_names_one(launched):
    assert launched() == EngineLayout(nodes=1, gpus=8, tp_size=4, trainers=1, serving=4)
    assert launched(device="cuda:3") == EngineLayout(nodes=1, gpus=1, tp_size=1, trainers=1, serving=0)
    whole_node = launched("distributed.target_parallel=8", RANK=0, WORLD_SIZE=8)
    assert (whole_node.trainers, whole_node.serving) == (8, 0)


@pytest.mark.parametrize("setting", ["serving_gpus=6", "serving_gpus=8", "target_parallel=16"])
def test_a_division_that_cannot_work_is_refused(setting, launched):
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        launched(f"distributed.{setting}")


def test_each_engine_sees_only_its_own_gpus_among_those_that_are_visible(tmp_path, monkeypatch):
    (tmp_path / "vllm").touch(0o755)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b,GPU-c,GPU-d,GPU-e,GPU-f")
    config = EngineConfig([range(2, 4), range(4, 6)], [2, 40, 77, 80], 8192, 256, memory_share=0.9)
    settings, info = DataSettings(engine="vllm", engine_path=str(tmp_path)), ModelInfo(str(LLAMA_70B))
    engines = NodeEngines(config, settings, info, torch.bfloat16, torch.device("cuda"), tmp_path, node=0).processes
    assert [each._environment["CUDA_VISIBLE_DEVICES"] for each in engines] == ["GPU-c,GPU-d", "GPU-e,GPU-f"]
    command = " ".join(engines[0]._command)
    assert "--tensor-parallel-size 2" in command and "--gpu-memory-utilization 0.90" in command
    assert "--enforce-eager" not in command and "--trust-remote-code" not in command
