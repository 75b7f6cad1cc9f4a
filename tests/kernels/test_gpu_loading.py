"""When a Triton kernel is chosen, checked, or given up. None of this needs Triton."""

import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from drafthead.kernels import gpu


def on_cuda(index=0, dtype=torch.bfloat16, requires_grad=False):
    return SimpleNamespace(is_cuda=True, device=torch.device("cuda", index), dtype=dtype, requires_grad=requires_grad)


@pytest.fixture
def device(monkeypatch):
    """A device on which Triton runs. It records the checks, which return `outcome` or raise it."""
    device = SimpleNamespace(checks=[], outcome="kernel", is_capturing=False)

    def checked_kernel(*arguments):
        device.checks.append(arguments)
        if isinstance(device.outcome, Exception):
            raise device.outcome
        return device.outcome

    monkeypatch.setitem(sys.modules, "drafthead.kernels.gpu.checks", SimpleNamespace(checked_kernel=checked_kernel))
    monkeypatch.setattr(gpu, "_checked", {})
    monkeypatch.setattr(gpu, "_triton_finds_a_device", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: device.is_capturing)
    return device


def test_a_kernel_is_checked_once_for_each_device_dtype_and_size(device):
    for x, width in 2 * [(on_cuda(), 8), (on_cuda(), 16), (on_cuda(1), 8), (on_cuda(dtype=torch.float16), 8)]:
        assert gpu.kernel("rms_norm", print, x, width) == "kernel"
    assert len(device.checks) == 4


def test_no_check_runs_during_a_capture(device):
    found = []
    for device.is_capturing in (True, False, True):
        found.append(gpu.kernel("rms_norm", print, on_cuda(), 8))
    assert found == [None, "kernel", "kernel"]


def test_gradients_and_the_switch_take_the_twin(device, monkeypatch):
    assert gpu.kernel("rms_norm", print, on_cuda(requires_grad=True), 8) is None
    monkeypatch.setenv("DRAFTHEAD_KERNELS", "0")
    assert gpu.kernel("rms_norm", print, on_cuda(), 8) is None
    assert not device.checks


def test_a_kernel_that_does_not_compile_warns_once(device):
    device.outcome = KeyError("out of shared memory")
    with pytest.warns(match="matmul is off .*out of shared memory.*near-ties") as caught:
        assert [gpu.kernel("matmul", print, on_cuda(), 8, 8) for _ in range(2)] == [None, None]
    assert len(caught) == 1


def test_without_triton_all_twins_run_after_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    gpu._triton_finds_a_device.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [gpu.kernel(name, print, on_cuda(), 8) for name in ("rms_norm", "silu_gate")] == [None, None]
    gpu._triton_finds_a_device.cache_clear()
    (warning,) = caught
    assert "Triton cannot run" in str(warning.message) and "DRAFTHEAD_KERNELS=0" in str(warning.message)


def test_a_cpu_does_not_import_triton():
    program = "import sys, torch; from drafthead.kernels.rows import silu_gate; silu_gate(torch.ones(1, 2)); "
    subprocess.run([sys.executable, "-P", "-c", program + "assert 'triton' not in sys.modules"], check=True)
