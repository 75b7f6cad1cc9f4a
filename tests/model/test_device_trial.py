"""On a Mac, `auto` decodes on the faster device. Made-up timings stand in for MPS."""

from types import SimpleNamespace

import pytest
import torch

from drafthead.model import device_trial
from drafthead.model.device import pick_device
from drafthead.model.device_trial import decoding_device
from drafthead.model.info import ModelInfo
from drafthead.model.loading import load_target


@pytest.fixture
def mac(tmp_path, monkeypatch):
    """The seconds of a pass on each device, and the trials that were made."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: True)
    state, real = SimpleNamespace(cpu=1.0, mps=2.0, trials=0), device_trial._pass_seconds

    def seconds(sizes, stored, dtype, device):
        assert real(sizes, stored, dtype, torch.device("cpu")) > 0
        state.trials += 1
        return getattr(state, device.type)

    monkeypatch.setattr(device_trial, "_pass_seconds", seconds)
    return state


@pytest.mark.parametrize(
    ("name", "mps", "expected"),
    [("llama", 2, "cpu"), ("qwen3", 0.95, "cpu"), ("moe", 0.5, "mps"), ("qwen3_5", 2, "cpu")],
)
def test_the_clearly_faster_device_is_chosen_once(name, mps, expected, mac, model_folder):
    model_info, mac.mps = ModelInfo(str(model_folder(name))), mps
    assert decoding_device(model_info, "auto").type == expected
    mac.cpu, mac.mps = mac.mps, mac.cpu
    assert decoding_device(model_info, "auto").type == expected and mac.trials == 2


def test_another_dtype_or_chip_is_measured_anew(mac, model_folder, monkeypatch):
    model_info = ModelInfo(str(model_folder()))
    assert load_target(model_info).device.type == "cpu"
    mac.mps = 0.5
    assert decoding_device(model_info, "auto", "bfloat16").type == "mps"
    monkeypatch.setattr(device_trial, "processor", lambda: "Apple M9")
    assert decoding_device(model_info, "auto").type == "mps"


def test_nothing_is_timed_for_a_run_a_named_device_or_a_model_that_the_cpu_cannot_take(mac, model_folder, monkeypatch):
    model_info = ModelInfo(str(model_folder()))
    assert pick_device("auto").type == decoding_device(model_info, "mps").type == "mps"
    assert decoding_device(ModelInfo(str(model_folder("gpt2"))), "auto").type == "mps"
    monkeypatch.setattr(device_trial.psutil, "virtual_memory", lambda: SimpleNamespace(total=100_000))
    assert decoding_device(model_info, "auto").type == "mps" and not mac.trials
