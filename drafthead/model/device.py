"""The choice of device and dtype."""

from typing import Literal

import torch

from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.process import is_on

DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(name: str, option: str = "device") -> torch.device:
    """`option` is what messages call the setting."""
    if name == "auto":
        if is_on("ACCELERATE_USE_CPU"):
            return torch.device("cpu")
        if torch.cuda.is_available():
            return torch.device("cuda")
        _check_driver()
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    choices = "Use auto, cpu, mps, cuda or cuda:N."
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"Unknown {option} {name!r}. {choices}") from None
    present = {
        "cpu": True,
        "mps": torch.backends.mps.is_available(),
        "cuda": (device.index or 0) < torch.cuda.device_count(),
    }
    require(device.type in present, f"Unsupported {option} {name!r}. {choices}")
    if device.type == "cuda":
        _check_driver()
    require(present[device.type], f"PyTorch finds no {option} {name!r} on this machine. Use auto or cpu.")
    return device


def _check_driver() -> None:
    """Refuse a GPU that is present but unusable. PyTorch only warns, and a GPU's work would then take a CPU weeks."""
    if torch.cuda.is_available() or not torch.cuda.device_count():  # NVML counts GPUs even if CUDA cannot start
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise InputError(
            f"This machine has a GPU, but PyTorch {torch.__version__} cannot use it: "
            f"{first_line(error).partition('. Please')[0]}. It needs a driver for CUDA {torch.version.cuda}. "
            "Update the driver, or install a build of PyTorch for the CUDA version that nvidia-smi shows. "
            "To use the CPU instead, set device=cpu in a run, or pass --device cpu."
        ) from error


def has_fast_bfloat16(device: torch.device) -> bool:
    """Without hardware support bfloat16 still runs, but its matmuls are up to 100 times slower."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return (
        torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.cpu._is_avx512_bf16_supported()
    )


def pick_dtype(
    name: str, device: torch.device, stored: torch.dtype | None, *, verifies_drafts: bool = True
) -> torch.dtype:
    """`auto` keeps the checkpoint's 16-bit type where the device is fast in it, and leaves float32 as it is.

    A CPU verifies drafts in float32, because in bfloat16 the size of a pass decides near-ties on most of its paths.
    The kernels still store bfloat16 weights as such, so a pass reads no more bytes. Work that has no drafter, which
    is a run's reply writing and training, may use bfloat16 there.
    """
    if name != "auto":
        require(name in _DTYPES, f"Unknown dtype {name!r}. Use auto, {', '.join(_DTYPES)}.")
        return _DTYPES[name]
    if device.type == "cpu" and verifies_drafts:
        return torch.float32
    if stored == torch.bfloat16 and has_fast_bfloat16(device):
        return torch.bfloat16
    if stored in (torch.bfloat16, torch.float16) and device.type != "cpu":
        return torch.float16
    return torch.float32


def head_dtype(target_dtype: torch.dtype) -> torch.dtype:
    """Heads never compute in float16, because the target's hidden states can come close to overflowing it."""
    return torch.bfloat16 if target_dtype == torch.bfloat16 else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
