"""Where a measurement was made."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from drafthead.kernels.library import takes
from drafthead.model.device import dtype_name
from drafthead.model.target import Target


def environment(target: Target) -> dict[str, Any]:
    on_gpu = target.device.type == "cuda"
    return {
        "backend": target.backend,
        "dtype": dtype_name(target.dtype),
        "device": target.device.type,
        "hardware": torch.cuda.get_device_name(target.device) if on_gpu else _processor(),
        "cpu_kernels": takes(target.output.weight),
        "threads": torch.get_num_threads(),
        "versions": {package: version(package) for package in ("drafthead", "torch", "transformers")},
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
